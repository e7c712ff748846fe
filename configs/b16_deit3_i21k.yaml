# Pretrains ViT-B/16 on ImageNet-21k. It follows DeiT III (arXiv 2204.07118) and the
# README_revenge.md of its code.
#
#   deepspeed launch/pretrain.sh b16_deit3_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 85.7% after finetune_deit3_i1k, and 86.7% at 384 px. This
# has not been reproduced with vitscale, whose pixels are in [-1, 1]. `vitscale plan` estimates 230
# H100-hours.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: imagenet-21k
augment:
  simple_crop: true
  filter: bicubic
  three_augment: true
  color_jitter: 0.3
  cutmix: 1.0
model:
  name: B/16
  resolution: 224
  pre_logits: false
  activation: gelu
  interpolation: bicubic_centres
  layer_scale: 1e-4
  drop_path: 0.1
  uniform_drop_path: true
  skip_dropped: true
train:
  epochs: 240
  batch_size: 2048
  micro_batch_size: 128
  label_smoothing: 0.1
  initialisation: timm
  optimizer: lamb
  lr: 1e-3
  final_lr: 1e-5
  weight_decay: 0.02
  clip: 1.0
  warmup_fraction: 0.0208  # 5 epochs.
eval:
  crop: 1.0
