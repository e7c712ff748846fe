# Fine-tunes ViT-H/14 on ImageNet-1k at 518 px. It follows the ViT paper (arXiv 2010.11929, Table
# 2).
#
#   deepspeed launch/finetune.sh finetune_imagenet_518 init=RUN data.root=DATASET
#
# The published top-1 accuracy is 88.55%, after pretraining on the private JFT-300M dataset. There
# is no published result from ImageNet-21k. The score is that of the averaged weights, which the
# run writes to averaged/. This has not been reproduced with vitscale.
base: finetune_imagenet_384
model:
  resolution: 518
train:
  micro_batch_size: 8
  average: 0.9999
