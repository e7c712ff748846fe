# A ViT that a laptop can train: width 128, depth 4, 4 heads, patch 8, at 32 px.
#
#   deepspeed launch/pretrain.sh tiny data.root=DATASET
#
# No published result: it is not from the paper. docs/results.md has ours on CIFAR-10.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: cifar-10
augment:
  crop: false  # Six epochs are too few for it to pay.
model:
  name: tiny/8
  resolution: 32
  pre_logits: false
train:
  epochs: 6
  batch_size: 128
  loss: softmax
  lr: 1.5e-3
  betas: [0.9, 0.95]
  weight_decay: 0.05
  clip: 1.0
  schedule: linear
  warmup_fraction: 0.15
