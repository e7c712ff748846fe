# Pretrains ViT-L/16 on ImageNet-21k. It follows the ViT paper (arXiv 2010.11929, Table 3).
#
#   deepspeed launch/pretrain.sh l16_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 85.15% after finetune_imagenet_384, and 85.30% after
# finetune_imagenet_512. This has not been reproduced with vitscale.
base: b16_i21k
model:
  name: L/16
train:
  micro_batch_size: 128
