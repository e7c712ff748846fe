# Runs study_compute at a size for a CPU. It plots accuracy against pretraining FLOPs for a ViT, a
# hybrid and a ResNet.
#
#   vitscale sweep study_compute_cpu data.root=CIFAR_10 fewshot.data=CIFAR_10
#
# To score on the test images, add data.val_split=test and fewshot.split=test.
# There is no published result at this size. docs/measurements.md compares our results with the
# paper's findings.
base: micro
sweep:
  x: flops
  grid:
    train.steps: [200, 800]
  variants:  # With 16 or 32 channels, each group norm would be an instance norm.
    - {name: ViT}
    - name: Hybrid
      model: {stages: [1], channels: 20, depth: 1}
    - name: ResNet
      model: {name: resnet, stages: [1, 1], channels: 20, width: null, depth: null, activation: null}
