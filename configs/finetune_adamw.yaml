# Fine-tunes any weights on a dataset of any size, with AdamW. It has layer-wise learning-rate decay
# and label smoothing, and with enough images mixup, CutMix, RandAugment and stochastic depth.
#
#   deepspeed launch/finetune.sh finetune_adamw init=RUN data.root=DATASET
#
# It is not from the paper, so there is no published result. docs/measurements.md has ours on few
# images. The values for many images are usual ones, and have not been tuned.
data:
  planned_for: imagenet-1k
augment:
  min_area: 0.08
  randaugment_ops: 2
  mixup: 0.8
  cutmix: 1.0
model:
  drop_path: 0.1
train:
  epochs: 30
  batch_size: 512
  micro_batch_size: 64
  label_smoothing: 0.1
  optimizer: adamw
  lr: 5e-4
  layer_decay: 0.75
  weight_decay: 0.05
  clip: 1.0
  schedule: cosine
  warmup_fraction: 0.1
small_data:
  train.lr: 5e-5
  train.head_lr_scale: 20
  train.batch_size: 16
  train.epochs: 5
  augment.min_area: 0.6
  augment.randaugment_ops: 0
  augment.mixup: 0
  augment.cutmix: 0
  model.drop_path: 0
eval:
  crop: 0.875
sweep:
  grid:
    train.lr: [3e-5, 1e-4, 3e-4, 1e-3]
    data.holdout: 0.02
