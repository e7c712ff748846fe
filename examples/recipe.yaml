# yaml-language-server: $schema=../configs/recipe.schema.json
# All four examples together. From the repository's root:
#
#   vitscale pretrain examples/recipe.yaml data.root=DATASET
base: tiny
train:
  objective: examples.mean_teacher:MeanTeacher
  loss: examples.focal_loss:focal
augment:
  transform: examples.cutout:cutout
eval:
  evaluator: examples.confidence:confidence
objective:
  decay: 0.95
loss:
  gamma: 1
