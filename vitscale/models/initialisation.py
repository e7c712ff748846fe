"""Alternatives to the ViT paper's initialisation, which a new model's layers give themselves."""

from torch import nn

from vitscale.models.vit import ViT


def initialise_as_timm(model: ViT) -> None:
    """Initialises a ViT as timm, DeiT III and DINOv2 do.

    A small model's matrices then start several times smaller.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None and name != "head":  # The loss decides the head's.
                nn.init.zeros_(layer.bias)
    model.patch_embed.proj.reset_parameters()


def initialise_as_mae(model: ViT) -> None:
    """Initialises a ViT as MAE does.

    The patch embedding counts as a linear layer, but keeps a convolution's bias.
    """
    initialise_linears_as_mae(model)
    projection = model.patch_embed.proj
    projection.reset_parameters()
    nn.init.xavier_uniform_(projection.weight.detach().flatten(1))
    if model.cls_token is not None:
        nn.init.normal_(model.cls_token, std=0.02)


def initialise_linears_as_mae(module: nn.Module) -> None:
    """Applies Xavier initialisation to each whole matrix.

    So q, k and v together start narrower than each would alone.
    """
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
