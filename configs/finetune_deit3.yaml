# Fine-tunes an ImageNet-1k DeiT III at 384 px, keeping its head. It follows the DeiT III paper
# (arXiv 2204.07118) and the README_revenge.md of its code, for ViT-B/16.
#
#   deepspeed launch/finetune.sh finetune_deit3 init=WEIGHTS data.root=DATASET transfer.classes=FILE
#
# The published top-1 accuracy is 85.0%, and 85.8% for L/16 with model.drop_path=0.4. At 224 px the
# rates are 0.2 for B/16, 0.45 for L/16 and 0.55 for H/14. This has not been reproduced with vitscale.
# For other classes, use finetune_dinov2: this learning rate is too low for a new head.
data:
  planned_for: imagenet-1k
augment:
  min_area: 0.08
  randaugment_variant: timm
  randaugment_ops: 2
  randaugment_magnitude: 9
  mixup: 0.8
  cutmix: 1.0
model:
  resolution: 384
  drop_path: 0.15
  uniform_drop_path: true
transfer:
  head: keep
train:
  epochs: 20
  batch_size: 512
  micro_batch_size: 32
  label_smoothing: 0.1
  lr: 1e-5
  schedule: constant  # The source has a cosine from 1e-5 to 1e-5.
  weight_decay: 0.1
  warmup_fraction: 0.25
eval:
  crop: 1.0
