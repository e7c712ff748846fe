"""Takes a fixed number of samples from a split."""

import numpy as np

from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader


def spread(dataset: Dataset, split: str, count: int) -> SplitReader:
    """A reader of `count` samples of a split.

    They are the first, or evenly spaced ones if the split may be sorted by class.
    """
    stored = dataset.split(split)
    if count >= stored.samples or (stored.shuffled and len(stored.parts) == 1):
        return SplitReader(dataset, split, only=range(min(count, stored.samples)))
    return SplitReader(dataset, split, only=np.arange(count) * stored.samples // count)
