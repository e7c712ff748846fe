"""Classification, the objective of supervised pretraining and of fine-tuning."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING

from vitscale.training.objective import Model, Objective, Outcome

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from vitscale.data.loader import Batch


class Supervised(Objective):
    """Minimises `train.loss` between the model's logits and the labels."""

    uses_class_weights = True

    @cached_property
    def criterion(self) -> Callable[..., Tensor]:
        """The loss function, with the signature of the functions in `vitscale.losses`."""
        recipe = self.setup.recipe
        return recipe.plugin("loss") or _built_in(recipe.train.loss)

    def loss(self, model: Model, batch: Batch) -> Tensor | Outcome:
        # `keep` has the patches that train.patch_drop leaves, or is None.
        return self.label_loss(model(batch.images, keep=batch.keep), batch)

    def label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The mean loss. Each image's target is its `labels`, in the shares of their `weights`."""
        smoothing = self.setup.recipe.train.label_smoothing
        arguments = logits.float(), batch.labels, batch.weights, smoothing
        if self.setup.class_weights is None:
            return self.criterion(*arguments).mean()
        # Dividing by the weights' sum, as PyTorch does, would make micro-batches matter.
        return self.criterion(*arguments, self._class_weights(logits.device)).mean()

    @cached_property
    def _class_weights(self) -> Callable[[torch.device], Tensor]:
        """A function from a device to the class weights on it, which are copied there once."""
        import torch

        return cache(lambda device: torch.tensor(self.setup.class_weights, device=device))


def _built_in(loss: str) -> Callable[..., Tensor]:
    # These import torch, which checking a recipe does not need.
    from vitscale.losses import LOSSES
    from vitscale.models.compiling import compiled

    return compiled(LOSSES[loss])
