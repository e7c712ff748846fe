"""Mixup and CutMix, on the device. Positions 2i and 2i + 1 are partners."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from vitscale.config.data_settings import AugmentSettings
from vitscale.data.loader import Batch
from vitscale.data.order import generator


class Mix(NamedTuple):
    """One draw for a whole global batch."""

    own: float  # The weight of a sample's own labels.
    box: tuple[slice, slice] | None  # What CutMix takes from the partner; mixup has none.

    @classmethod
    def draw(cls, settings: AugmentSettings, seed: int, step: int, size: tuple[int, int]) -> Self:
        """Draw a step's mixup or CutMix. With both switched on, each takes half of the steps."""
        rng = generator(seed, "mixup", step)
        if not settings.cutmix or (settings.mixup and rng.random() < 0.5):
            weight = rng.betavariate(settings.mixup, settings.mixup)
            return cls(max(weight, 1 - weight), None)
        reach = math.sqrt(1 - rng.betavariate(settings.cutmix, settings.cutmix)) / 2
        rows, columns = (
            slice(round(side * max(centre - reach, 0)), round(side * min(centre + reach, 1)))
            for side, centre in zip(size, (rng.random(), rng.random()), strict=True)
        )
        area = (rows.stop - rows.start) * (columns.stop - columns.start)
        return cls(1 - area / math.prod(size), (rows, columns))

    def apply(self, batch: Batch, positions: range) -> Batch:
        """Mix each pair of a batch loaded in whole pairs, and keep the rows at `positions`."""
        first, own = positions.start - batch.positions.start, self.own
        rows = slice(first, first + len(positions))

        def partner(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)[rows]

        if self.box is None:
            images = torch.lerp(partner(batch.images), batch.images[rows], own)
        else:
            images = batch.images[rows].clone()
            images[:, :, *self.box] = partner(batch.images[:, :, *self.box])
        return Batch(
            positions,
            images,
            torch.cat([batch.labels[rows], partner(batch.labels)], dim=1),
            torch.cat([own * batch.weights[rows], (1 - own) * partner(batch.weights)], dim=1),
            {position: where for position, where in batch.damaged.items() if position in positions},
        )
