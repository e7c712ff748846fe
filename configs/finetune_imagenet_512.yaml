# Fine-tunes ViT-L/16 on ImageNet-1k at 512 px. It follows the ViT paper (arXiv 2010.11929, Table
# 2).
#
#   deepspeed launch/finetune.sh finetune_imagenet_512 init=RUN data.root=DATASET
#
# After pretraining on ImageNet-21k, the published top-1 accuracy is 85.30%. That is the score of
# the averaged weights, which the run writes to averaged/. This has not been reproduced with
# vitscale.
base: finetune_imagenet_384
model:
  resolution: 512
train:
  micro_batch_size: 16
  average: 0.9999
