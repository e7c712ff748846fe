"""Classification losses for sparse targets (see Batch), one value for each image, in fp32."""

import torch
from torch import Tensor
from torch.nn import functional as F


def sigmoid_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    smoothing: float = 0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Binary cross-entropy summed, not averaged, over the classes.

    It equals softplus(z) - y z for each class, so no dense target is needed. A class's weight
    multiplies the loss of its positives, as PyTorch's `pos_weight` does.
    """
    logits = logits.float()
    gains = logits if class_weights is None else logits + (class_weights - 1) * F.logsigmoid(logits)
    return F.softplus(logits).sum(1) - _times_target(gains, labels, weights, smoothing)


def bce_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    smoothing: float = 0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """DeiT III's binary cross-entropy: averaged over classes, with a target of 1 for each mixed."""
    is_used = weights > 0
    repeats = ((labels[:, :, None] == labels[:, None]) & is_used[:, None]).sum(2).clamp(min=1)
    return (
        sigmoid_loss(logits, labels, is_used / repeats, smoothing, class_weights) / logits.shape[1]
    )


def softmax_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    smoothing: float = 0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Cross-entropy. Several labels divide an image's probability, and none give it no target."""
    shares = weights / weights.sum(1, keepdim=True).clamp(min=1e-30)
    logs = torch.log_softmax(logits.float(), dim=1)
    gains = logs if class_weights is None else class_weights * logs
    return -_times_target(gains, labels, shares, smoothing)


def _times_target(values: Tensor, labels: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """The sum of y times `values`, where y is (1 - smoothing) * target + smoothing / classes."""
    chosen = (weights * values.gather(1, labels)).sum(1)
    return chosen.lerp(values.mean(1), smoothing) if smoothing else chosen


LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss, "bce": bce_loss}
