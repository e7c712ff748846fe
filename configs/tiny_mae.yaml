# Pretrains the tiny model without labels, as a masked autoencoder.
#
#   deepspeed launch/pretrain.sh tiny_mae data.root=DATASET
#
# It is not from a paper, so there is no published result. docs/measurements.md has our results on
# CIFAR-10.
base: tiny_fast
train:
  objective: mae
  epochs: 6
objective:
  mask_ratio: 0.5
  decoder_width: 64
  decoder_depth: 1
  decoder_heads: 2
