"""The labelled images that a probe of frozen features is fitted to, and those it is scored on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError

SUPPORT_SPLIT = "train"


@dataclass(frozen=True, eq=False)
class LabelledSplits:
    dataset: Dataset
    split: str
    train_images: int
    images: int

    @classmethod
    def of(
        cls, dataset: Dataset, split: str | None, train_images: int | None, images: int | None
    ) -> Self:
        split = scored_split(dataset, split)
        fitted, scored = (dataset.split(name).samples for name in (SUPPORT_SPLIT, split))
        return cls(
            dataset, split, min(train_images or fitted, fitted), min(images or scored, scored)
        )

    def fitted_to(self) -> SplitReader:
        return spread(self.dataset, SUPPORT_SPLIT, self.train_images)

    def scored_on(self) -> SplitReader:
        return spread(self.dataset, self.split, self.images)


def scored_split(dataset: Dataset, wanted: str | None) -> str:
    """Refuses a dataset that no probe can be fitted to and scored on."""
    split = wanted or dataset.held_out_split()
    if len(dataset.classes) < 2:
        raise UserError(f"A probe needs at least two classes, and {dataset.root} has one.")
    if split is None or split == SUPPORT_SPLIT:
        raise UserError(
            f"A probe learns from {SUPPORT_SPLIT}, so it needs another split of "
            f"{dataset.root} to be scored on. `vitscale shard --val-per-class N` makes one."
        )
    dataset.split(split)
    return split


def spread(dataset: Dataset, split: str, count: int) -> SplitReader:
    """That many samples: the first, or evenly spaced ones if the split may be sorted by class."""
    stored = dataset.split(split)
    if count >= stored.samples or (stored.shuffled and len(stored.parts) == 1):
        return SplitReader(dataset, split, only=range(min(count, stored.samples)))
    return SplitReader(dataset, split, only=np.arange(count) * stored.samples // count)
