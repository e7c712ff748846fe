# Pretrains ViT-L/16 on ImageNet-1k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh l16_deit3_i1k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 84.9% after finetune_deit3 at 224 px, and 85.8% at 384
# px. This has not been reproduced with vitscale. `vitscale plan` estimates 110 H100-hours.
base: b16_deit3_i1k
model:
  name: L/16
  drop_path: 0.45
