# Pretrains the hybrid R50+B/16 on ImageNet-21k. It uses the plain ViT's recipe.
#
#   deepspeed launch/pretrain.sh r50_b16_i21k data.root=DATASET
#
# There is no published result, because the paper pretrains its hybrids on the private JFT-300M
# dataset.
#
# For the other hybrids, set model.name to R26+S/32 or R50+L/32.
base: b16_i21k
model:
  name: R50+B/16
train:
  micro_batch_size: 128
