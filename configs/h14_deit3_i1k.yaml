# Pretrains ViT-H/14 on ImageNet-1k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh h14_deit3_i1k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 85.2%, after finetune_deit3 at 224 px. This has not been
# reproduced with vitscale. `vitscale plan` estimates 140 H100-hours.
base: b16_deit3_i1k
model:
  name: H/14
  resolution: 154
  drop_path: 0.6
