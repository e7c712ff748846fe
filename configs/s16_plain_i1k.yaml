# Trains the plain ViT-S/16 baseline on ImageNet-1k. It follows arXiv 2205.01580.
#
#   deepspeed launch/pretrain.sh s16_plain_i1k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 76.5%, with no fine-tuning. This has not been reproduced
# with vitscale.
data:
  planned_for: imagenet-1k
augment:
  randaugment_ops: 2
  randaugment_magnitude: 10
  mixup: 0.2
model:
  name: S/16
  resolution: 224
  pool: mean
  position: sincos
train:
  epochs: 90
  batch_size: 1024
  micro_batch_size: 512
  lr: 1e-3
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup_steps: 10000
eval:
  crop: 0.875
