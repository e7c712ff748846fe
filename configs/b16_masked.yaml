# ViT-B/16 by masked patch prediction, which needs no labels (arXiv 2010.11929, Appendix B.1.2).
#
#   deepspeed launch/pretrain.sh b16_masked data.root=DATASET
#
# Published: 79.9% ImageNet top-1 after fine-tuning, from a million steps on the private JFT-300M.
# Not reproduced with vitscale.
data:
  root: ${oc.env:VITSCALE_DATA,null}
  planned_for: imagenet-21k
model:
  name: B/16
  resolution: 224
train:
  objective: masked_patch
  steps: 1000000
  batch_size: 4096
  micro_batch_size: 256
  lr: 2e-4
  schedule: cosine
  warmup_steps: 10000
