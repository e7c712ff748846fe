# Pretrains ViT-L/16 on ImageNet-21k with AugReg's strong augmentation. It follows arXiv 2106.10270.
#
#   deepspeed launch/pretrain.sh l16_augreg_i21k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 85.59%, after fine-tuning at 384 px. This has not been
# reproduced with vitscale.
base: b16_augreg_i21k
augment:
  randaugment_magnitude: 20
  mixup: 0.5
model:
  name: L/16
train:
  micro_batch_size: 128
