# Pretrains ViT-B/16 without labels, as a masked autoencoder. It follows the MAE paper (arXiv
# 2111.06377) and the PRETRAIN.md of its code.
#
#   deepspeed launch/pretrain.sh b16_mae data.root=DATASET
#
# The published ImageNet top-1 accuracy is 83.6%, after finetune_mae. This has not been reproduced
# with vitscale, whose pixels are in [-1, 1], and whose encoder has big_vision's sin-cos positions.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: imagenet-1k
augment:
  min_area: 0.2
  filter: bicubic
model:
  name: B/16
  resolution: 224
  position: sincos
  activation: gelu
  interpolation: bicubic_centres
train:
  objective: mae
  epochs: 1600
  batch_size: 4096
  micro_batch_size: 256
  lr: 2.4e-3
  betas: [0.9, 0.95]
  weight_decay: 0.05
  warmup_fraction: 0.025
eval:
  crop: 0.875
