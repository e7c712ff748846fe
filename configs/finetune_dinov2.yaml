# Fine-tunes DINOv2 or DINOv3 at 224 px. The DINOv2 paper (arXiv 2304.07193, Table 5) fine-tunes
# with DeiT III's method, so the optimizer and the augmentation are those of finetune_deit3.
#
#   deepspeed launch/finetune.sh finetune_dinov2 init=hf://facebook/dinov2-base data.root=DATASET
#
# The published top-1 accuracy on ImageNet-1k is 88.5%, for ViT-g/14. This has not been reproduced
# with vitscale. The head's higher learning rate is not from the paper: it lets a new head learn while
# the blocks change little. Nor are the values under small_data. `vitscale sweep` tries the grid.
base: finetune_deit3
model:
  resolution: 224
transfer:
  head: linear
train:
  micro_batch_size: 64
  head_lr_scale: 100
  clip: 1.0
small_data:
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
    train.lr: [3e-6, 1e-5, 3e-5]
    data.holdout: 0.02
