"""What the objectives that hide patches require of a model."""

from vitscale.errors import UserError
from vitscale.models.config import Architecture, ViTConfig


def plain_vit(model: Architecture, method: str) -> ViTConfig:
    if model.kind != "vit" or model.stages or model.step != model.patch:
        raise UserError(
            f"{method} needs a plain ViT: convolutions and overlapping patches would see the "
            "pixels that are meant to be hidden."
        )
    if model.ragged:
        side = model.resolution[0] // model.patch * model.patch
        raise UserError(
            f"{method} needs a resolution that the patch size divides. Set model.resolution={side}."
        )
    return model
