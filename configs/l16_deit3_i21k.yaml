# Pretrains ViT-L/16 on ImageNet-21k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh l16_deit3_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 87.0% after finetune_deit3_i1k, and 87.7% at 384 px. This
# has not been reproduced with vitscale. `vitscale plan` estimates 620 H100-hours.
base: b16_deit3_i21k
model:
  name: L/16
  drop_path: 0.3
