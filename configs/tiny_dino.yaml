# Pretrains the tiny model without labels, with DINOv2.
#
#   deepspeed launch/pretrain.sh tiny_dino data.root=DATASET knn.data=LABELLED
#
# It is not from a paper, so there is no published result. docs/measurements.md has our results on
# CIFAR-10.
base: tiny_fast
augment:
  crop: true
  min_area: 0.32
  color_jitter: 0.4
  saturation_jitter: 0.2
  hue_jitter: 0.1
  jitter_probability: 0.8
  grayscale: 0.2
train:
  objective: dino
  epochs: 1.5
  batch_size: 64
  lr: 1e-3
objective:
  local_crops: 4
  local_min_area: 0.1
  second_blur: 0
  local_blur: 0
  second_solarize: 0
  hidden: 256
  bottleneck: 64
  prototypes: 512
  ibot_weight: 0.5
  koleo_weight: 0.03
  koleo_group: 32
  momentum: 0.95
  start_temperature: 0.03
  temperature: 0.03
  backbone_rate: 7
