# Fine-tuning on ImageNet-1k at 384 px, as in the paper (arXiv 2010.11929, Appendix B.1.1).
#
#   deepspeed launch/finetune.sh finetune_imagenet_384 init=RUN data.root=DATASET
#
# Published top-1 from ImageNet-21k: B/16 83.97%, L/16 85.15%, H/14 85.13%, each at the best of
# the rates 0.003, 0.01, 0.03 and 0.06. Not reproduced with vitscale.
# Patch 14 does not divide 384: for H/14 add model.resolution=378.
data:
  planned_for: imagenet-1k
model:
  resolution: 384
train:
  steps: 20000
  batch_size: 512
  micro_batch_size: 32
  loss: softmax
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
