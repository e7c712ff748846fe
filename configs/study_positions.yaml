# Sweeps the kinds of position embedding on ViT-B/16. It follows the ViT paper's ablation (arXiv
# 2010.11929, Appendix D.4).
#
#   vitscale sweep study_positions data.root=IMAGENET_21K fewshot.data=IMAGENET_1K
#
# The published 5-shot accuracy is 61.4% with no position embedding, and 64.0% to 64.3% with any
# other kind. The paper pretrains on the private JFT-300M dataset. This has not been reproduced
# with vitscale.
base: b16_i21k
sweep:
  metric: fewshot_5
  variants:
    - {name: none, model.position: none}
    - {name: 1d, model.position: learned}
    - {name: 1d-every, model.position: learned, model.position_at: every}
    - {name: 1d-shared, model.position: learned, model.position_at: shared}
    - {name: 2d, model.position: learned_2d}
    - {name: 2d-every, model.position: learned_2d, model.position_at: every}
    - {name: 2d-shared, model.position: learned_2d, model.position_at: shared}
    - {name: relative, model.position: relative}
    - {name: sincos, model.position: sincos}
