"""A loss: train.loss=examples.focal_loss:focal loss.gamma=2"""

from torch import Tensor

from vitscale.api import NonNegative
from vitscale.losses import softmax_loss


def focal(
    logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float, gamma: NonNegative = 2
) -> Tensor:
    """Cross-entropy that counts easy images for less (arXiv 1708.02002). One value per image."""
    losses = softmax_loss(logits, labels, weights, smoothing)
    return (1 - (-losses).exp()).clamp(min=1e-6) ** gamma * losses
