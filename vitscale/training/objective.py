"""What a stage minimises."""

from collections.abc import Callable

from torch import Tensor

from vitscale.config.schema import Loss
from vitscale.data.loader import Batch
from vitscale.losses import LOSSES

# From the model and a micro-batch to the mean loss over its images.
Objective = Callable[[Callable[..., Tensor], Batch], Tensor]


def classification(loss: Loss, smoothing: float = 0) -> Objective:
    def objective(model: Callable[..., Tensor], batch: Batch) -> Tensor:
        logits = model(batch.images, keep=batch.keep)
        return LOSSES[loss](logits, batch.labels, batch.weights, smoothing).mean()

    return objective
