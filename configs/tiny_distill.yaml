# Trains the tiny model to give a teacher's features, or its logits if it has a head.
#
#   deepspeed launch/pretrain.sh tiny_distill objective.teacher=WEIGHTS data.root=DATASET
#
# It is not from a paper, so there is no published result. docs/measurements.md has our results on
# CIFAR-10.
base: tiny_fast
train:
  objective: distill
