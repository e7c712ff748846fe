# Sweeps ViTs, hybrids and ResNets for accuracy against FLOPs. It follows the ViT paper (arXiv
# 2010.11929, Section 4.4).
#
#   vitscale sweep study_compute data.root=IMAGENET_21K fewshot.data=IMAGENET_1K
#
# The published finding is that ViTs need less pretraining compute than ResNets, and that hybrids
# lead on small budgets. The paper pretrains on the private JFT-300M dataset, and scores after
# fine-tuning. This has not been reproduced with vitscale.
base: b16_i21k
train:
  micro_batch_size: auto
sweep:
  metric: fewshot_5
  x: flops
  variants:
    - {name: B32, series: ViT, model.name: B/32}
    - {name: B16, series: ViT, model.name: B/16}
    - {name: L32, series: ViT, model.name: L/32}
    - {name: L16, series: ViT, model.name: L/16}
    - {name: H14, series: ViT, model.name: H/14}
    - {name: R50+B32, series: Hybrid, model.name: R50+B/32}
    - {name: R50+B16, series: Hybrid, model.name: R50+B/16}
    - {name: R50+L32, series: Hybrid, model.name: R50+L/32}
    - {name: R50+L16, series: Hybrid, model.name: R50+L/16}
    - {name: R50x1, series: ResNet, model.name: R50x1, model.dropout: 0}
    - {name: R50x2, series: ResNet, model.name: R50x2, model.dropout: 0}
    - {name: R101x1, series: ResNet, model.name: R101x1, model.dropout: 0}
    - {name: R152x1, series: ResNet, model.name: R152x1, model.dropout: 0}
    - {name: R152x2, series: ResNet, model.name: R152x2, model.dropout: 0}
    - {name: R200x3, series: ResNet, model.name: R200x3, model.dropout: 0}
