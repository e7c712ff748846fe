"""Another start for a new ViT than the paper's, which its layers give themselves."""

from torch import nn

from vitscale.models.vit import ViT


def initialise_as_timm(model: ViT) -> None:
    """As DeiT III and DINOv2 do too. A small model's matrices then start several times smaller."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None and name != "head":  # The loss decides the head's.
                nn.init.zeros_(layer.bias)
    model.patch_embed.proj.reset_parameters()
