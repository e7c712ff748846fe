# Trains the tiny model with Muon, timm's initialisation, and at first half of the patches.
#
#   deepspeed launch/pretrain.sh tiny_faster data.root=DATASET
#
# It is not from the paper, so there is no published result. benchmarks/accuracy.py compares it
# with timm.
base: tiny_fast
train:
  epochs: 1.75
  batch_size: 192
  micro_batch_size: 192
  initialisation: timm
  lr: 6e-3
  momentum: 0.8
  patch_drop: 0.5
