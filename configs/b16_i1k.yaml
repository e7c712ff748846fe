# Pretrains ViT-B/16 on ImageNet-1k alone. It follows the ViT paper (arXiv 2010.11929, Table 3).
#
#   deepspeed launch/pretrain.sh b16_i1k data.root=DATASET
#
# The published ImageNet top-1 accuracy is 77.91%, after finetune_imagenet_384. This has not been
# reproduced with vitscale.
data:
  planned_for: imagenet-1k
model:
  name: B/16
  resolution: 224
  dropout: 0.1
train:
  epochs: 300
  batch_size: 4096
  micro_batch_size: 256
  loss: sigmoid
  lr: 3e-3
  weight_decay: 0.3
  clip: 1.0
  schedule: cosine
  warmup_steps: 10000
eval:
  crop: 0.875
