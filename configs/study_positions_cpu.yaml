# Runs study_positions at a size for a CPU. It compares the kinds of position embedding.
#
#   vitscale sweep study_positions_cpu data.root=CIFAR_10 fewshot.data=CIFAR_10
#
# To score on the test images, add data.val_split=test and fewshot.split=test.
# There is no published result at this size. docs/measurements.md compares our results with the
# paper's findings.
base: micro
sweep:
  variants:
    - {name: none, model.position: none}
    - {name: 1d, model.position: learned}
    - {name: 1d-every, model.position: learned, model.position_at: every}
    - {name: 1d-shared, model.position: learned, model.position_at: shared}
    - {name: 2d, model.position: learned_2d}
    - {name: 2d-every, model.position: learned_2d, model.position_at: every}
    - {name: 2d-shared, model.position: learned_2d, model.position_at: shared}
    - {name: relative, model.position: relative}
    - {name: sincos, model.position: sincos}
