# Fine-tunes an MAE on ImageNet-1k. It follows the MAE paper (arXiv 2111.06377, Table 9) and the
# FINETUNE.md of its code, for ViT-B/16.
#
#   deepspeed launch/finetune.sh finetune_mae init=hf://timm/vit_base_patch16_224.mae data.root=DATASET
#
# The published top-1 accuracy is 83.6%. This has not been reproduced with vitscale. The values
# under small_data are not from the paper, and have not been tuned.
#
# For L/16 (85.9%), add train.epochs=50 train.warmup_fraction=0.1 train.lr=4e-3
# train.layer_decay=0.75 model.drop_path=0.2. H/14 (86.9%) differs from that in model.drop_path=0.3.
data:
  planned_for: imagenet-1k
augment:
  min_area: 0.08
  filter: bicubic
  randaugment_variant: timm
  randaugment_ops: 2
  randaugment_magnitude: 9
  random_erasing: 0.25
  mixup: 0.8
  cutmix: 1.0
model:
  position: learned
  pool: mean
  last_norm: after_pool
  drop_path: 0.1
train:
  epochs: 100
  batch_size: 1024
  micro_batch_size: 64
  label_smoothing: 0.1
  lr: 2e-3
  final_lr: 1e-6
  layer_decay: 0.65
  weight_decay: 0.05
  warmup_fraction: 0.05
small_data:
  train.lr: 2.5e-4
  train.head_lr_scale: 4
  train.batch_size: 16
  train.epochs: 5
  augment.min_area: 0.6
  augment.randaugment_ops: 0
  augment.random_erasing: 0
  augment.mixup: 0
  augment.cutmix: 0
  model.drop_path: 0
eval:
  crop: 0.875
