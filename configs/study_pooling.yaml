# Sweeps the class token against average pooling on ViT-B/16. It tries several learning rates, as
# the ViT paper does (arXiv 2010.11929, Appendix D.3).
#
#   vitscale sweep study_pooling data.root=IMAGENET_21K fewshot.data=IMAGENET_1K
#
# The published finding is that they do equally well: the class token at a learning rate of 8e-4,
# and average pooling at 3e-4. The paper pretrains on the private JFT-300M dataset. This has not
# been reproduced with vitscale.
base: b16_i21k
sweep:
  metric: fewshot_5
  grid:
    model.pool: [token, mean]
    train.lr: [1e-4, 3e-4, 8e-4, 2e-3]
