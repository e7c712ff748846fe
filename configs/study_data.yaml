# Sweeps the amount of pretraining data. It measures 5-shot accuracy with one recipe for all
# subsets, as the ViT paper does (arXiv 2010.11929, Section 4.3).
#
#   vitscale sweep study_data data.root=IMAGENET_21K fewshot.data=IMAGENET_1K
#
# The published finding is that ResNets lead on small subsets and ViTs on large ones, from 9 to 300
# million images of the private JFT-300M dataset. The subsets here have the same proportions. This
# has not been reproduced with vitscale.
base: b16_i21k
model:
  dropout: 0
train:
  steps: 300000  # Every subset trains for the same number of steps.
  micro_batch_size: 64
sweep:
  metric: fewshot_5
  x: images
  grid:
    data.subset: [0.03, 0.1, 0.3, 1]
  variants:
    - {name: ViT-B32, model.name: B/32}
    - {name: ViT-L32, model.name: L/32}
    - {name: ViT-L16, model.name: L/16}
    - {name: R50x1, model.name: R50x1}
    - {name: R152x2, model.name: R152x2}
