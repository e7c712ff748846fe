# Pretrains ViT-H/14 on ImageNet-21k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh h14_deit3_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 87.2%, after finetune_deit3_i1k. This has not been
# reproduced with vitscale. `vitscale plan` estimates 140 H100-hours.
base: b16_deit3_i21k
model:
  name: H/14
  resolution: 126
  drop_path: 0.5
train:
  epochs: 90
  warmup_fraction: 0.0556  # 5 epochs.
