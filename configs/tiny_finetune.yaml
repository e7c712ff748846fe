# Fine-tunes the tiny model at 64 px. That is twice its pretraining resolution, and the method is
# the paper's.
#
#   deepspeed launch/finetune.sh tiny_finetune init=runs/tiny data.root=DATASET
#
# The model is not from the paper, so there is no published result. docs/measurements.md has our
# results on CIFAR-10.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: cifar-10
augment:
  crop: false
model:
  resolution: 64
train:
  epochs: 3
  batch_size: 128
  optimizer: sgd
  lr: 0.03
  clip: 1.0
  schedule: cosine
  warmup_fraction: 0.1
