# Pretrains ViT-H/14 on ImageNet-21k with less compute. This is not the paper's method.
#
#   deepspeed launch/pretrain.sh h14_fast data.root=DATASET
#
# It has no published result, and it has not run on a GPU. docs/training.md gives the evidence.
base: l16_fast
model:
  name: H/14
train:
  micro_batch_size: 64
