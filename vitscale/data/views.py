"""Several differently augmented views of each image."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitscale.config.schema import AugmentSettings
from vitscale.data.transforms import TrainTransform


@dataclass(frozen=True)
class View:
    """A view has random draws of its own. What it leaves as None is as for `batch.images`."""

    resolution: tuple[int, int] | None = None
    augment: AugmentSettings | None = None


@dataclass(frozen=True)
class ViewsTransform:
    """Packs the views' pixels into one column, so that the loader moves them as one image."""

    transforms: tuple[TrainTransform, ...]

    @property
    def seed(self) -> int:
        return self.transforms[0].seed

    @property
    def resolution(self) -> tuple[int, int]:
        return sum(math.prod(each.resolution) for each in self.transforms), 1

    def __call__(self, data: bytes, position: int) -> np.ndarray:
        return np.concatenate([each(data, position).reshape(-1, 1, 3) for each in self.transforms])

    def unpack(self, packed: Any) -> list[Any]:
        """From a tensor (n, 3, pixels, 1) to one of (n, 3, height, width) for each view."""
        sizes = [each.resolution for each in self.transforms]
        columns = packed[..., 0].split(list(map(math.prod, sizes)), dim=2)
        return [column.unflatten(2, size) for column, size in zip(columns, sizes, strict=True)]
