"""Classification, the objective of supervised pretraining and of fine-tuning."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from vitscale.training.objective import LossFunction, Model, Objective, Outcome

if TYPE_CHECKING:
    from torch import Tensor

    from vitscale.data.loader import Batch


class Supervised(Objective):
    """Minimises `train.loss` between the model's logits and the labels."""

    @cached_property
    def criterion(self) -> Callable[..., Tensor]:
        """With the signature of the functions in `vitscale.losses`."""
        recipe = self.setup.recipe
        return recipe.plugin("loss") or _built_in(recipe.train.loss)

    def loss(self, model: Model, batch: Batch) -> Tensor | Outcome:
        return self.label_loss(model(batch.images, keep=batch.keep), batch)

    def label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        smoothing = self.setup.recipe.train.label_smoothing
        return self.criterion(logits.float(), batch.labels, batch.weights, smoothing).mean()


def classification(loss: str, smoothing: float = 0) -> LossFunction:
    """The same with a built-in loss, for code that has no recipe."""
    criterion = _built_in(loss)

    def objective(model: Model, batch: Batch) -> Tensor:
        logits = model(batch.images, keep=batch.keep)
        return criterion(logits, batch.labels, batch.weights, smoothing).mean()

    return objective


def _built_in(loss: str) -> Callable[..., Tensor]:
    from vitscale.losses import LOSSES  # It imports torch, which checking a recipe does not need.

    return LOSSES[loss]
