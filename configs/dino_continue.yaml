# Continues any ViT's pretraining on your own images, with DINOv2. Published weights have no heads,
# so new ones learn for a fifth of the run before the backbone moves, and then it moves slowly.
#
#   deepspeed launch/pretrain.sh dino_continue init=hf://facebook/dinov2-small data.root=DATASET
#
# There is no published result. Add knn.data=LABELLED to see whether your features improve.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: imagenet-1k
augment:
  min_area: 0.32
  color_jitter: 0.4
  saturation_jitter: 0.2
  hue_jitter: 0.1
  jitter_probability: 0.8
  grayscale: 0.2
train:
  objective: dino
  steps: 20000
  batch_size: 256
  micro_batch_size: 32
  lr: 5e-4
  final_lr: 1e-6
  warmup_fraction: 0.05
  weight_decay: 0.04
  layer_decay: 0.9
  clip: 3.0
objective:
  momentum: 0.994
  frozen_backbone: 0.2
  backbone_rate: 0.04
  koleo_group: 32
eval:
  crop: 0.875
