"""Which images a few-shot probe is fitted to, and which it is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from vitscale.data.manifest import Dataset
from vitscale.data.order import uniform
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError, first_few
from vitscale.evaluation.splits import SUPPORT_SPLIT, scored_split


@dataclass(frozen=True, eq=False)
class FewshotTask:
    dataset: Dataset
    split: str
    shots: tuple[int, ...]
    seeds: int
    labels: np.ndarray  # Of the training images.

    @classmethod
    def of(
        cls, dataset: Dataset, split: str | None, shots: Sequence[int] | None, seeds: int
    ) -> Self:
        """With no `shots`, those of the paper's that the smallest class can fill."""
        split = scored_split(dataset, split)
        labels = SplitReader(dataset, SUPPORT_SPLIT).sole_labels()
        counts = np.bincount(labels[labels >= 0], minlength=len(dataset.classes))
        shots = sorted(set(shots or [n for n in (1, 5, 10, 25) if n <= counts.min()] or [1]))
        if small := [dataset.classes[n] for n in np.flatnonzero(counts < shots[-1])]:
            raise UserError(
                f"{shots[-1]} shots need as many training images with one label in every class, "
                f"which {first_few(small)} lack. The smallest class has {counts.min()}."
            )
        return cls(dataset, split, tuple(shots), seeds, labels)

    @cached_property
    def support(self) -> np.ndarray:
        """Sample numbers as (seeds, classes, most shots). Fewer shots take the first ones."""
        labels, classes = self.labels, np.arange(len(self.dataset.classes))
        chosen = []
        for seed in range(self.seeds):
            order = np.lexsort((uniform(seed, "fewshot", range(1), len(labels))[0], labels))
            firsts = np.searchsorted(labels[order], classes)
            chosen.append(order[firsts[:, None] + np.arange(self.shots[-1])])
        return np.stack(chosen)
