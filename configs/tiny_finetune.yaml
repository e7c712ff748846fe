# Transfers a `tiny` run at twice its resolution, with the paper's fine-tuning method.
#
#   deepspeed launch/finetune.sh tiny_finetune init=runs/tiny data.root=DATASET
#
# No published result: it is not from the paper. docs/results.md has ours on CIFAR-10.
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
  loss: softmax
  optimizer: sgd
  lr: 0.03
  clip: 1.0
  schedule: cosine
  warmup_fraction: 0.1
