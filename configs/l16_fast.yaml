# Pretrains ViT-L/16 on ImageNet-21k with less compute. This is not the paper's method.
#
#   deepspeed launch/pretrain.sh l16_fast data.root=DATASET
#
# It has no published result, and it has not run on a GPU. docs/training.md gives the evidence.
base: l16_i21k
train:
  patch_drop: 0.5
  full_from: 0.9
  compile: true
