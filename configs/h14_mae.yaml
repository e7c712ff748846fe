# Pretrains ViT-H/14 without labels, as a masked autoencoder. It is b16_mae with a larger model.
#
#   deepspeed launch/pretrain.sh h14_mae data.root=DATASET
#
# The published ImageNet top-1 accuracy is 86.9%, after finetune_mae with the changes that it lists.
# This has not been reproduced with vitscale.
base: b16_mae
model:
  name: H/14
train:
  micro_batch_size: 128
