# Runs study_pooling at a size for a CPU. It compares the class token with average pooling at
# several learning rates.
#
#   vitscale sweep study_pooling_cpu data.root=CIFAR_10 fewshot.data=CIFAR_10
#
# To score on the test images, add data.val_split=test and fewshot.split=test.
# There is no published result at this size. docs/measurements.md compares our results with the
# paper's findings.
base: micro
sweep:
  grid:
    model.pool: [token, mean]
    train.lr: [1e-3, 3e-3, 1e-2]
