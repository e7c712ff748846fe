# Distils a teacher into ViT-S/16. It follows "A good teacher is patient and consistent" (arXiv
# 2106.05237): both models see the same crop and mixup, and no label is used.
#
#   deepspeed launch/pretrain.sh s16_distill objective.teacher=WEIGHTS data.root=DATASET
#
# There is no published result for a ViT: that paper's student is a ResNet-50, which reaches 82.8%
# on ImageNet. The optimizer's values are usual ones for a ViT, and have not been tuned.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: imagenet-1k
augment:
  mixup: 1.0
model:
  name: S/16
  resolution: 224
  pre_logits: false
train:
  objective: distill
  epochs: 300
  batch_size: 4096
  micro_batch_size: 256
  lr: 1e-3
  weight_decay: 0.05
  clip: 1.0
  warmup_steps: 5000
eval:
  crop: 0.875
