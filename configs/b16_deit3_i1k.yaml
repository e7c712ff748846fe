# Pretrains ViT-B/16 on ImageNet-1k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh b16_deit3_i1k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 83.8% after finetune_deit3 at 224 px, and 85.0% at 384
# px. This has not been reproduced with vitscale. `vitscale plan` estimates 44 H100-hours.
base: b16_deit3_i21k
model:
  name: B/16
  resolution: 192
  drop_path: 0.2
data:
  planned_for: imagenet-1k
  repeats: 3
augment:
  simple_crop: false
  min_area: 0.08
  mixup: 0.8
train:
  epochs: 800
  loss: bce
  label_smoothing: 0
  lr: 3e-3
  weight_decay: 0.05
  warmup_fraction: 0.00625  # 5 epochs.
