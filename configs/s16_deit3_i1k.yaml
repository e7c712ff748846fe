# Pretrains ViT-S/16 on ImageNet-1k, as DeiT III (arXiv 2204.07118) does.
#
#   deepspeed launch/pretrain.sh s16_deit3_i1k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 81.4%, and 83.4% after finetune_deit3. This has not been
# reproduced with vitscale. `vitscale plan` estimates 19 H100-hours.
base: b16_deit3_i1k
model:
  name: S/16
  resolution: 224
  drop_path: 0.05
train:
  lr: 4e-3
