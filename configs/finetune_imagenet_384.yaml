# Fine-tunes on ImageNet-1k at 384 px. It follows the ViT paper (arXiv 2010.11929, Appendix B.1.1).
#
#   deepspeed launch/finetune.sh finetune_imagenet_384 init=RUN data.root=DATASET
#
# After pretraining on ImageNet-21k, the published top-1 accuracy is 83.97% for B/16, 85.15% for
# L/16 and 85.13% for H/14, each at the best of the learning rates 0.003, 0.01, 0.03 and 0.06. This
# has not been reproduced with vitscale.
#
# For H/14, add model.resolution=378, because a patch size of 14 does not divide 384.
data:
  planned_for: imagenet-1k
model:
  resolution: 384
train:
  steps: 20000
  batch_size: 512
  micro_batch_size: 32
  optimizer: sgd
  lr: 0.01
  momentum: 0.9
  clip: 1.0
  schedule: cosine
  warmup_steps: 500
sweep:
  grid:
    train.lr: [0.003, 0.01, 0.03, 0.06]
    data.holdout: 0.01
