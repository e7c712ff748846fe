# Fine-tunes on a small dataset, such as Pets or Flowers, at 384 px. It follows the ViT paper
# (arXiv 2010.11929, Appendix B.1.1).
#
#   deepspeed launch/finetune.sh finetune_pets init=RUN data.root=DATASET
#
# The published results on Oxford Pets and Flowers use the best of the learning rates that
# `vitscale sweep finetune_pets` tries. They have not been reproduced with vitscale.
base: finetune_cifar
data:
  planned_for: oxford-pets
train:
  steps: 500
  warmup_steps: 100
sweep:
  grid:
    data.holdout: 0.1
