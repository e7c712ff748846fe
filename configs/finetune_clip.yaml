# Fine-tunes CLIP's ViT-B/16 on ImageNet-1k. It follows "CLIP Itself is a Strong Fine-tuner" (arXiv
# 2212.06138).
#
#   deepspeed launch/finetune.sh finetune_clip init=hf://openai/clip-vit-base-patch16 data.root=DATASET
#
# The published top-1 accuracy is 85.7%, for the averaged weights. This has not been reproduced with
# vitscale. The values under small_data are not from the paper, and have not been tuned.
base: finetune_mae
augment:
  mixup: 0
  cutmix: 0
model:
  drop_path: 0
train:
  epochs: 50
  batch_size: 2048
  lr: 6e-4
  layer_decay: 0.6
  warmup_fraction: 0.2
  average: 0.9998
small_data:
  train.lr: 5e-5
  train.head_lr_scale: 20
  train.batch_size: 16
  train.epochs: 5
