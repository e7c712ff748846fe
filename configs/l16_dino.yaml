# Pretrains ViT-L/16 without labels, with DINOv2 (arXiv 2304.07193). It follows the short
# ImageNet-1k configuration of that paper's code, with the blurs that its models really saw.
#
#   deepspeed launch/pretrain.sh l16_dino data.root=DATASET knn.data=LABELLED
#
# The published ImageNet accuracy is 81.6% by k-NN, and 82.9% by a linear probe. This has not been
# reproduced with vitscale, which clips one norm for the backbone and the head together, and
# whose pixels are in [-1, 1].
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
  filter: bicubic
model:
  name: L/16
  resolution: 224
  activation: gelu
  interpolation: bicubic_centres
  layer_scale: 1e-5
  drop_path: 0.3
  uniform_drop_path: true
  skip_dropped: true
train:
  objective: dino
  steps: 125000
  batch_size: 2048
  micro_batch_size: 64
  initialisation: timm
  lr: 5.66e-3
  final_lr: 1e-6
  warmup_fraction: 0.1
  weight_decay: 0.04
  final_weight_decay: 0.4
  layer_decay: 0.9
  clip: 3.0
eval:
  crop: 0.875
