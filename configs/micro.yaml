# Trains the smallest ViT, for about a minute on a CPU. It has width 64 and depth 2, and is the
# base of the CPU studies.
#
#   deepspeed launch/pretrain.sh micro data.root=DATASET
#
# It is not from the paper, so there is no published result. docs/measurements.md has our results on
# CIFAR-10.
base: tiny
model:
  width: 64
  depth: 2
  activation: gelu
train:
  steps: 800
  lr: 3e-3
  log_every: 200
eval:
  every: 100000  # Validate only at the end.
