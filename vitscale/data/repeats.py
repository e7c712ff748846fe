"""Repeated augmentation (arXiv 1901.09335): several copies of each image in one batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class RepeatedOrder:
    """An order that repeats samples within each batch.

    A batch takes the next samples of `order`, and then starts on them again until it is full.
    Copies are far apart, so mixup does not pair them, and neighbours on disk stay neighbours.
    """

    order: Callable[[range], np.ndarray]
    batch_size: int
    repeats: int
    window: None = None

    def __call__(self, positions: range) -> np.ndarray:
        distinct = -(-self.batch_size // self.repeats)
        steps, within = np.divmod(np.arange(positions.start, positions.stop), self.batch_size)
        places = steps * distinct + within % distinct
        first = int(places.min(initial=positions.start))
        return self.order(range(first, int(places.max(initial=0)) + 1))[places - first]
