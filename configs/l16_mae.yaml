# Pretrains ViT-L/16 without labels, as a masked autoencoder. It is b16_mae with a larger model.
#
#   deepspeed launch/pretrain.sh l16_mae data.root=DATASET
#
# The published ImageNet top-1 accuracy is 85.9%, after finetune_mae with the changes that it lists.
# This has not been reproduced with vitscale.
base: b16_mae
model:
  name: L/16
