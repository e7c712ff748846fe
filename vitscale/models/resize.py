"""The same model at another resolution: the patch size stays and the sequence grows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vitscale.models.classifier import Classifier
from vitscale.models.config import Architecture, Interpolation
from vitscale.models.positions import resize_table


def with_resolution(
    model: Classifier, resolution: tuple[int, int], method: Interpolation | None = None
) -> Classifier:
    """`model` for images of (height, width) pixels. All other weights are shared with it."""
    new = model.config.at(resolution)
    new = new.with_own_positions() if method else new
    resized = model.from_weights(new, resized_weights(model, new, method)).train(model.training)
    for name, parameter in resized.named_parameters():
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    return resized


def resized_weights(
    model: Classifier, new: Architecture, method: Interpolation | None = None
) -> dict[str, Tensor]:
    old, weights = model.config, model.state_dict()
    if old.kind == "vit" and new.kind == "vit" and "pos_embed" in weights:
        weights["pos_embed"] = resize_table(old, weights["pos_embed"], new.position_grid, method)
    if old.kind == "vit" and new.kind == "vit" and old.patch != new.patch:
        name = "patch_embed.proj.weight"
        weights[name] = resized_kernels(weights[name], new.patch)
    return weights


def resized_kernels(kernels: Tensor, side: int) -> Tensor:
    """FlexiViT's resize (arXiv 2212.08013): kernels for patches that are resized bilinearly.

    A larger patch gives exactly the same token, and a smaller one the nearest in least squares.
    """
    basis = torch.eye(kernels.shape[-1], dtype=torch.float64)[None]
    resize = F.interpolate(basis, side, mode="linear")[0]  # (old, new), along either axis.
    inverse = torch.linalg.pinv(resize)
    return (inverse @ kernels.double() @ inverse.mT).to(kernels.dtype)
