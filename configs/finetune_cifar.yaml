# Fine-tunes on CIFAR-10 or CIFAR-100 at 384 px. It follows the ViT paper (arXiv 2010.11929,
# Appendix B.1.1).
#
#   deepspeed launch/finetune.sh finetune_cifar init=RUN data.root=DATASET
#
# The published top-1 accuracy of L/16, pretrained on ImageNet-21k, is 99.15% on CIFAR-10 and
# 93.25% on CIFAR-100, at the best of the learning rates 0.001, 0.003, 0.01 and 0.03. This has not
# been reproduced with vitscale.
base: finetune_imagenet_384
data:
  planned_for: cifar-10
train:
  steps: 10000
sweep:
  grid:
    train.lr: [0.001, 0.003, 0.01, 0.03]
    data.holdout: 0.02
