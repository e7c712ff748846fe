# Trains the tiny model with Muon, to the same accuracy in less time.
#
#   deepspeed launch/pretrain.sh tiny_fast data.root=DATASET
#
# It is not from the paper, so there is no published result. tiny_faster improves on it.
base: tiny
model:
  activation: gelu  # The exact GELU, as in timm, which is faster on a CPU.
train:
  epochs: 2.5
  optimizer: muon
  lr: 7e-3
  warmup_fraction: 0.05
