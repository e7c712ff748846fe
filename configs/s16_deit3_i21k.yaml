# Pretrains ViT-S/16 on ImageNet-21k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh s16_deit3_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 83.1% after finetune_deit3_i1k, and 84.8% at 384 px. This
# has not been reproduced with vitscale. `vitscale plan` estimates 63 H100-hours.
base: b16_deit3_i21k
model:
  name: S/16
  drop_path: 0.05
