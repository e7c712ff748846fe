"""DINOv2's head, its masks and its KoLeo loss (arXiv 2304.07193)."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitscale.api import compiled, uniform
from vitscale.models.positions import Grid

_BOXES = 16  # Of a mask. They cover more than is needed, and the last are cut short.
_MIN_MASKED, _MAX_MASKED = 0.1, 0.5  # The shares of a masked crop's patches.


class Prototypes(nn.Module):
    """The matrix of a linear layer with weight normalisation and no bias."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.trunc_normal_(torch.empty(count, width), std=0.02))
        self.gain = nn.Parameter(torch.ones(count, 1))

    def forward(self) -> Tensor:
        return self.gain * F.normalize(self.weight, dim=1)


class MaskToken(nn.Module):
    """A learned embedding that replaces those of the masked patches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(width))

    @compiled
    def forward(self, patches: Tensor, masked: Tensor) -> Tensor:
        return torch.where(masked.view(*patches.shape[:3], 1), self.token, patches)


class Head(nn.Module):
    """The projection head, for class tokens and patch tokens alike, and the mask token."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        layers = [nn.Linear(*s) for s in ((width, hidden), (hidden, hidden), (hidden, bottleneck))]
        for layer in layers:
            # 0.02 at the published size. In a narrower head, biases would soon drown the signal.
            nn.init.trunc_normal_(layer.weight, std=0.02 * (2048 / hidden) ** 0.5)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes, self.mask = Prototypes(bottleneck, prototypes), MaskToken(width)

    @compiled
    def forward(self, *features: Tensor) -> tuple[Tensor, Tensor]:
        """All rows' unit embeddings in fp32, and the prototypes, whose products are the logits."""
        dtype = self.prototypes.weight.dtype
        y = self.mlp(torch.cat([each.to(dtype) for each in features]))
        embeddings = F.normalize(y.float(), dim=-1, eps=1e-6 if y.element_size() < 4 else 1e-12)
        return embeddings, self.prototypes()


def block_masks(seed: int, positions: range, grid: Grid) -> np.ndarray:
    """The masks, as (2, images, patches). One of an image's global crops has 10% to 50% masked."""
    (rows, columns), count = grid, len(positions)
    patches = rows * columns
    draws = uniform(seed, "block masks", positions, 2 + 4 * _BOXES + patches)
    shares = _MIN_MASKED + (_MAX_MASKED - _MIN_MASKED) * draws[:, :1]
    mask_counts = np.maximum(1, shares * patches).astype(int)
    area, aspect, top, left = np.split(draws[:, 2 : 2 + 4 * _BOXES, None], 4, axis=1)
    area = 4 + area * np.maximum(mask_counts[..., None] - 4, 0)
    aspect = (1 / 0.3) ** (2 * aspect - 1)
    inside = np.ones((count, _BOXES, patches), bool)
    for side, length, start, place in (
        (rows, np.sqrt(area * aspect), top, np.arange(patches) // columns),
        (columns, np.sqrt(area / aspect), left, np.arange(patches) % columns),
    ):
        length = length.round().clip(1, side)
        start = np.floor(start * (side - length + 1))
        inside &= (start <= place) & (place < start + length)
    # Patches are masked in the order of the first box that covers them, and then at random.
    priority = np.where(inside.any(1), inside.argmax(1), _BOXES + draws[:, -patches:])
    masked = priority.argsort(axis=1, kind="stable").argsort(axis=1) < mask_counts
    is_first = draws[:, 1:2] < 0.5
    return np.stack([masked & is_first, masked & ~is_first])


def masked_tokens(masks: np.ndarray, prefix_tokens: int) -> tuple[np.ndarray, ...]:
    """The masked tokens' indices among all crops', as `take_rows` takes them, and loss weights.

    Other tokens follow with the weight 0, up to a number that depends only on the shape of `masks`.
    It is six standard deviations above the mean, so one micro-batch in a billion needs more.
    """
    _, images, patches = masks.shape
    spread = 6 * (_MAX_MASKED - _MIN_MASKED) / math.sqrt(12 * images)
    share = min(_MAX_MASKED, (_MIN_MASKED + _MAX_MASKED) / 2 + spread)
    count = max(images * math.ceil(share * patches), int(masks.sum()))
    weights = masks / masks.sum(2, keepdims=True).clip(min=1) / (2 * images)
    weights = np.pad(weights.astype(np.float32), ((0, 0), (0, 0), (prefix_tokens, 0))).ravel()
    order = np.argsort(weights == 0, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    rows = order[: count if masks.any() else 0]
    return rows, places, weights[rows]


@compiled
def koleo_loss(features: Tensor, group: int) -> Tensor:
    """Minus the log distance from each of (..., images, width) to the nearest in its group."""
    unit = F.normalize(features.float(), dim=-1, eps=1e-8).unflatten(-2, (-1, group))
    with torch.no_grad():
        # A new model's features are so alike that their cosines would all round to 1.
        centred = unit - unit.mean(-2, keepdim=True)
        closeness = 2 * centred @ centred.mT - centred.square().sum(-1)[..., None, :]
        itself = torch.eye(group, dtype=torch.bool, device=unit.device)
        nearest = closeness.masked_fill(itself, -torch.inf).argmax(-1)
    others = unit.gather(-2, nearest[..., None].expand_as(unit))
    return -(F.pairwise_distance(unit, others, eps=1e-8) + 1e-8).log().flatten(-2)
