# Fine-tunes SigLIP's image tower, with its attention pool, on ImageNet-1k at 384 px. It follows
# configs/transfer.py of big_vision, the code that trained SigLIP, which is the ViT paper's method.
#
#   deepspeed launch/finetune.sh finetune_siglip init=hf://google/siglip-base-patch16-224 data.root=DATASET
#
# There is no published result: the SigLIP paper (arXiv 2303.15343) does not fine-tune its towers.
# Choose the learning rate with `vitscale sweep`. For a patch size of 14, add model.resolution=378.
base: finetune_imagenet_384
small_data:  # The ViT paper's values for Pets and Flowers.
  train.steps: 500
  train.warmup_steps: 100
eval:
  crop: 0.857
sweep:
  grid:
    train.lr: [0.001, 0.003, 0.01, 0.03]
