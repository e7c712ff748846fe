# Runs study_data at a size for a CPU. It plots 5-shot accuracy against the amount of pretraining
# data.
#
#   vitscale sweep study_data_cpu data.root=CIFAR_10 fewshot.data=CIFAR_10
#
# To score on the test images, add data.val_split=test and fewshot.split=test.
# There is no published result at this size. docs/measurements.md compares our results with the
# paper's findings.
base: micro
sweep:
  metric: fewshot_5
  x: images
  grid:
    data.subset: [0.01, 0.05, 0.2, 1]
  variants:  # With 16 or 32 channels, each group norm would be an instance norm.
    - {name: ViT}
    - name: ResNet
      model: {name: resnet, stages: [1, 1], channels: 20, width: null, depth: null, activation: null}
