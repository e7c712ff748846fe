# Pretrains ViT-H/14 on ImageNet-21k. It follows the ViT paper (arXiv 2010.11929, Table 3).
#
#   deepspeed launch/pretrain.sh h14_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 85.13%, after finetune_imagenet_384. This has not been
# reproduced with vitscale.
base: b16_i21k
model:
  name: H/14
train:
  micro_batch_size: 64
