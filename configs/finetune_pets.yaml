# Fine-tuning on a small dataset, such as Oxford Pets or Flowers, at 384 px (arXiv 2010.11929,
# Appendix B.1.1).
#
#   deepspeed launch/finetune.sh finetune_pets init=RUN data.root=DATASET
#
# The published results are at the best of the rates that `vitscale sweep finetune_pets` tries.
# Not reproduced with vitscale.
base: finetune_cifar
data:
  planned_for: oxford-pets
train:
  steps: 500
  warmup_steps: 100
sweep:
  grid:
    data.holdout: 0.1
