"""DINOv2's head, its masks and its losses (arXiv 2304.07193)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitscale.data.order import uniform
from vitscale.models.positions import Grid

STUDENT_TEMPERATURE = 0.1
_BOXES = 16  # Of a mask. They cover more than is needed, and the last are cut short.


class Prototypes(nn.Module):
    """A linear layer with weight normalisation and no bias."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.trunc_normal_(torch.empty(count, width), std=0.02))
        self.gain = nn.Parameter(torch.ones(count, 1))

    def forward(self, y: Tensor) -> Tensor:
        return y @ (self.gain * F.normalize(self.weight, dim=1)).mT


class MaskToken(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.zeros(width))

    def forward(self, patches: Tensor, masked: Tensor) -> Tensor:
        return torch.where(masked.view(*patches.shape[:3], 1), self.token, patches)


class Head(nn.Module):
    """One for class tokens and patch tokens alike."""

    def __init__(self, width: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        layers = [nn.Linear(*s) for s in ((width, hidden), (hidden, hidden), (hidden, bottleneck))]
        for layer in layers:
            # 0.02 at the published size. In a narrower head, biases would soon drown the signal.
            nn.init.trunc_normal_(layer.weight, std=0.02 * (2048 / hidden) ** 0.5)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.prototypes, self.mask = Prototypes(bottleneck, prototypes), MaskToken(width)

    def forward(self, y: Tensor) -> Tensor:
        y = self.mlp(y)
        return self.prototypes(F.normalize(y, dim=-1, eps=1e-6 if y.element_size() < 4 else 1e-12))


def block_masks(seed: int, positions: range, grid: Grid) -> np.ndarray:
    """(2, images, patches). One of an image's two global crops has 10% to 50% masked, in boxes."""
    (rows, columns), count = grid, len(positions)
    patches = rows * columns
    draws = uniform(seed, "block masks", positions, 2 + 4 * _BOXES + patches)
    wanted = np.maximum(1, (0.1 + 0.4 * draws[:, :1]) * patches).astype(int)
    area, aspect, top, left = np.split(draws[:, 2 : 2 + 4 * _BOXES, None], 4, axis=1)
    area, aspect = 4 + area * np.maximum(wanted[..., None] - 4, 0), (1 / 0.3) ** (2 * aspect - 1)
    inside = np.ones((count, _BOXES, patches), bool)
    for side, length, start, place in (
        (rows, np.sqrt(area * aspect), top, np.arange(patches) // columns),
        (columns, np.sqrt(area / aspect), left, np.arange(patches) % columns),
    ):
        length = length.round().clip(1, side)
        start = np.floor(start * (side - length + 1))
        inside &= (start <= place) & (place < start + length)
    # Patches are masked in the order of the first box that covers them, and then at random.
    turn = np.where(inside.any(1), inside.argmax(1), _BOXES + draws[:, -patches:])
    masked = turn.argsort(axis=1, kind="stable").argsort(axis=1) < wanted
    is_first = draws[:, 1:2] < 0.5
    return np.stack([masked & is_first, masked & ~is_first])


def targets(logits: Tensor, centre: Tensor, temperature: float) -> Tensor:
    return ((logits - centre) / temperature).softmax(-1)


def log_probabilities(logits: Tensor) -> Tensor:
    return (logits.float() / STUDENT_TEMPERATURE).log_softmax(-1)


def dino_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """For each image, the mean over all pairs of a teacher's crop and another of the student's.

    `student` has logits (crops, images, prototypes), and `teacher` targets for the first two crops.
    """
    logs = log_probabilities(student)
    every, same = teacher.sum(0) * logs.sum(0), (teacher * logs[:2]).sum(0)
    return -(every - same).sum(-1) / (2 * len(student) - 2)


def koleo_loss(features: Tensor, group: int) -> Tensor:
    """For each of (..., images, width): minus the log distance to the nearest in its group."""
    unit = F.normalize(features.float(), dim=-1, eps=1e-8).unflatten(-2, (-1, group))
    with torch.no_grad():
        nearest = (unit @ unit.mT - 3 * torch.eye(group, device=unit.device)).argmax(-1)
    others = unit.gather(-2, nearest[..., None].expand_as(unit))
    return -(F.pairwise_distance(unit, others, eps=1e-8) + 1e-8).log().flatten(-2)


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
