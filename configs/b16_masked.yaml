# Pretrains ViT-B/16 without labels, by masked patch prediction. It follows the ViT paper (arXiv
# 2010.11929, Appendix B.1.2).
#
#   deepspeed launch/pretrain.sh b16_masked data.root=DATASET
#
# The published ImageNet top-1 accuracy is 79.9%, after a million steps on the private JFT-300M
# dataset and then fine-tuning. This has not been reproduced with vitscale.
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
