# Trains a small ViT at 32 px, on a laptop if need be. It has width 128, depth 4, 4 heads and a
# patch size of 8.
#
#   deepspeed launch/pretrain.sh tiny data.root=DATASET
#
# It is not from the paper, so there is no published result. docs/measurements.md has our results on
# CIFAR-10.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: cifar-10
augment:
  crop: false  # Six epochs are too few for random crops to help.
model:
  name: tiny/8
  resolution: 32
  pre_logits: false
train:
  epochs: 6
  batch_size: 128
  lr: 1.5e-3
  betas: [0.9, 0.95]
  weight_decay: 0.05
  clip: 1.0
  schedule: linear
  warmup_fraction: 0.15
