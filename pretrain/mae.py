"""The masked autoencoder (arXiv 2111.06377): predict the pixels of the patches that are hidden."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor

from pretrain.masking import plain_vit
from vitscale.api import (
    Batch,
    Classifier,
    Count,
    Model,
    Objective,
    Setup,
    UserError,
    attach,
    compiled,
    label_settings,
    to_device,
    uniform,
)
from vitscale.models.config import ViTConfig
from vitscale.models.initialisation import initialise_as_mae
from vitscale.models.mae import Decoder, decoder_config, moments, patch_values, reconstruct
from vitscale.models.vit import ViT


class MAE(Objective):
    """Encodes the visible patches, from which a small decoder predicts the others' pixels."""

    uses_labels = False
    inherited = ("decoder_width", "decoder_depth", "decoder_heads", "decoder_mlp", "normalise")
    decayed = ("cls_token", "reg_token", "pos_embed", "objective.mask_token")

    def __init__(
        self,
        setup: Setup,
        mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75,
        normalise: bool = True,
        decoder_width: Count = 512,
        decoder_depth: Count = 8,
        decoder_heads: Count = 16,
        decoder_mlp: Count | None = None,
    ) -> None:
        super().__init__(setup)
        self.mask_ratio, self.normalise = mask_ratio, normalise
        self._sizes = decoder_width, decoder_depth, decoder_heads, decoder_mlp or 4 * decoder_width

    @property
    def encoder(self) -> ViTConfig:
        return plain_vit(self.setup.architecture, "MAE")

    @property
    def decoder(self) -> ViTConfig:
        width, _, heads, _ = self._sizes
        if width % heads or width % 4:
            raise UserError(
                f"objective.decoder_width={width} must be divisible by 4 and by "
                f"objective.decoder_heads={heads}."
            )
        return decoder_config(self.encoder, *self._sizes)

    def check(self) -> None:
        recipe, patches = self.setup.recipe, self.decoder.patches
        unused = {
            **label_settings(recipe),
            "augment.mixup": recipe.augment.mixup,
            "augment.cutmix": recipe.augment.cutmix,
            "train.head_lr_scale": recipe.train.head_lr_scale != 1,
            "train.patch_drop": recipe.train.patch_drop,
            "model.pre_logits": self.encoder.pre_logits,
        }
        self.refuse("MAE reads no labels, and drops patches by objective.mask_ratio", unused)
        if self.encoder.pool == "attention":
            raise UserError("MAE would not train an attention pool. Set model.pool=mean.")
        start = recipe.train.start_resolution
        if patches < 2 or (start and max(start) < 2 * self.encoder.patch):
            key = "model.resolution" if patches < 2 else "train.start_resolution"
            raise UserError(f"MAE needs at least two patches. Raise {key}.")

    def build_model(self, starting_model: Callable[[], Classifier]) -> Classifier:
        model, recipe = starting_model(), self.setup.recipe
        if isinstance(model, ViT) and not recipe.init and recipe.train.initialisation == "paper":
            initialise_as_mae(model)
        return attach(model, Decoder(self.decoder, self.encoder.width), recipe)

    def loss(self, model: Model, batch: Batch) -> Tensor:
        images, patch = batch.images, self.encoder.patch
        patches = images.shape[2] * images.shape[3] // patch**2
        noise = uniform(self.setup.recipe.seed, "masking", batch.positions, patches)
        return self.loss_with(model, images, noise)

    def loss_with(self, model: Model, images: Tensor, noise: np.ndarray) -> Tensor:
        """The reconstruction loss when the patches with the least `noise` are visible."""
        order = to_device(noise.argsort(axis=1, kind="stable"), images.device)
        visible, hidden = order.tensor_split([self._visible(noise.shape[1])], dim=1)

        def predict(encoder: Any, pixels: Tensor) -> Tensor:
            return reconstruct(encoder, encoder.objective, pixels, visible, hidden)

        predicted = model(images, through=predict)
        return _pixel_error(predicted, images, self.encoder.patch, hidden, self.normalise)

    def _visible(self, patches: int) -> int:
        return max(1, int(patches * (1 - self.mask_ratio)))


@compiled
def _pixel_error(
    predicted: Tensor, images: Tensor, patch: int, hidden: Tensor, normalise: bool
) -> Tensor:
    target = patch_values(images, patch, hidden)
    if normalise:
        mean, std = moments(target)
        target = (target - mean) / std
    return (predicted.float() - target).square().mean()
