# Pretrains the tiny model without labels, by masked patch prediction.
#
#   deepspeed launch/pretrain.sh tiny_masked data.root=DATASET
#
# It is not from the paper, so there is no published result. docs/measurements.md has our results on
# CIFAR-10.
base: tiny_fast
train:
  objective: masked_patch
  epochs: 3
