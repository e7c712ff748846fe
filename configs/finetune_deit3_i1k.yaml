# Fine-tunes an ImageNet-21k DeiT III on ImageNet-1k. It follows arXiv 2204.07118 and the
# README_revenge.md of its code, for ViT-B/16.
#
#   deepspeed launch/finetune.sh finetune_deit3_i1k init=RUN data.root=DATASET
#
# The published top-1 accuracy is 85.7%. With model.drop_path at 0.05, 0.4 and 0.45 it is 83.1% for
# S/16, 87.0% for L/16 and 87.2% for H/14. This has not been reproduced with vitscale.
data:
  planned_for: imagenet-1k
augment:
  simple_crop: true
  three_augment: true
  color_jitter: 0.3
  cutmix: 1.0
model:
  resolution: 224
  drop_path: 0.15
  uniform_drop_path: true
  skip_dropped: true
train:
  epochs: 50
  batch_size: 2048
  micro_batch_size: 64
  label_smoothing: 0.1
  optimizer: lamb
  lr: 3e-4
  final_lr: 1e-5
  weight_decay: 0.02
  clip: 1.0
  warmup_fraction: 0.1
eval:
  crop: 1.0
