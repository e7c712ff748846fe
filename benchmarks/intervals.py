"""How often each metric's 95% interval contains the true value, on simulated splits.

    python benchmarks/intervals.py [--trials 1000] [--only WORD] [--json]

Each case is a population of images with made-up logits, whose metrics are the true values. Splits
are drawn from it at random, and scored by the code that `vitscale evaluate` runs.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy import special

from vitscale.data.loader import Batch
from vitscale.evaluation.metrics import ranking
from vitscale.evaluation.metrics.assess import assess
from vitscale.evaluation.metrics.assessment import Assessment
from vitscale.evaluation.metrics.metric_intervals import intervals

LEAST = 0.93
_BATCH_SCORES = 2**17


@dataclass(frozen=True)
class Population:
    classes: int
    signal: float  # How many standard deviations a class's own images score above the others.
    imbalance: float = 1  # The commonest class over the rarest.
    sharpness: float = 1  # At 1 the model is calibrated, and above it overconfident.
    multi_label: bool = False
    images: int = 200_000

    @cached_property
    def drawn(self) -> tuple[np.ndarray, np.ndarray]:
        """The logits, and each image's labels, padded with -1."""
        rng, shares = np.random.default_rng(0), np.geomspace(self.imbalance, 1, self.classes)
        shares /= shares.sum()
        noise = rng.standard_normal((self.images, self.classes), np.float32)
        if self.multi_label:  # A third of the images have no label, and some are harder.
            truth = rng.random(noise.shape) < shares
            noise = 0.8 * noise + 0.6 * rng.standard_normal((self.images, 1), np.float32)
            order = np.argsort(~truth, axis=1, kind="stable")[:, : truth.sum(1).max()]
            labels = np.where(np.take_along_axis(truth, order, 1), order, -1)
            prior = special.logit(shares) - self.signal**2 / 2
        else:
            labels = rng.choice(self.classes, (self.images, 1), p=shares)
            truth, prior = labels == np.arange(self.classes), np.log(shares)
        logits = self.sharpness * (self.signal * (noise + self.signal * truth) + prior)
        return logits.astype(np.float32), labels

    @cached_property
    def true_values(self) -> dict[str, float]:
        with mock.patch.object(ranking, "EXACT_SCORES", np.inf):
            return self.assessed(np.arange(self.images)).scores()

    def assessed(self, numbers: np.ndarray) -> Assessment:
        logits, labels = (torch.from_numpy(each[numbers]) for each in self.drawn)
        size = _BATCH_SCORES // self.classes

        def outputs(*_: object) -> Iterator[tuple[Batch, torch.Tensor]]:
            for first in range(0, len(numbers), size):
                rows, own = range(len(numbers))[first : first + size], labels[first : first + size]
                batch = Batch(rows, torch.empty(0), own.clamp(0), (own >= 0).float(), {})
                yield batch, logits[first : first + size]

        loss = "sigmoid" if self.multi_label else "softmax"
        info = SimpleNamespace(classes=list(map(str, range(self.classes))), loss=loss)
        inference: Any = SimpleNamespace(info=info, device="cpu", outputs=outputs, summed=_itself)
        reader: Any = _Split(numbers)
        reader.shards = [SimpleNamespace(max_labels=labels.shape[1])]
        return assess(inference, reader, multi_label=self.multi_label)


class _Split(list[int]):
    shards: list[SimpleNamespace]


def _itself(values: torch.Tensor) -> torch.Tensor:
    return values


POPULATIONS = {
    "ordinary": Population(10, signal=2, sharpness=1.5),
    "calibrated": Population(10, signal=2),
    "near-perfect": Population(10, signal=4.5, sharpness=1.5),
    "rare classes": Population(10, signal=2, imbalance=100, sharpness=1.5),
    "rare disease": Population(2, signal=1.5, imbalance=30, sharpness=0.7),
    "many classes": Population(100, signal=3, imbalance=10, sharpness=1.3, images=100_000),
    "multi-label": Population(10, signal=2, imbalance=20, sharpness=1.5, multi_label=True),
}
# The images of a split, and whether it is scored as those beyond `ranking.EXACT_SCORES` are.
SIZES = ((30, False), (300, False), (3000, False), (10_000, True))
CASES = [(title, *size) for title in POPULATIONS for size in SIZES]
CASES.append(("near-perfect", 50_000, True))


def coverage(population: Population, images: int, binned: bool, trials: int) -> dict[str, float]:
    """For each metric, the share of the splits on which its interval held the true value."""
    rng, truth = np.random.default_rng(images), population.true_values
    held, given = Counter[str](), Counter[str]()
    limits = {"EXACT_SCORES": ranking.EXACT_SCORES}
    if binned:  # With the levels that 21,841 classes get, and a third of the images sampled.
        cells = ranking.HISTOGRAM_CELLS // 21_841 * population.classes
        sampled = images * population.classes // 3 + population.classes
        limits = {"EXACT_SCORES": 0, "HISTOGRAM_CELLS": cells, "SAMPLED_SCORES": sampled}
    with mock.patch.multiple(ranking, **limits):
        for _ in range(trials):
            found = population.assessed(rng.integers(population.images, size=images))
            for name, (low, high) in intervals(found).items():
                given[name] += 1
                held[name] += low <= truth[name] <= high
    return {name: held[name] / given[name] for name in given}


def main() -> None:
    import harness  # It changes sys.modules, and a test imports this file.

    arguments = harness.parser(__doc__, reads_images=False)
    arguments.add_argument("--trials", type=int, default=1000, help="splits for each case")
    arguments.add_argument("--only", default="", help="only the cases with this in their names")
    options, rows = arguments.parse_args(), []
    for title, images, binned in CASES:
        if options.only in (case := f"{title}, {images} images{', binned' * binned}"):
            found = coverage(POPULATIONS[title], images, binned, options.trials)
            rows += [harness.rate_row(f"{case}: {key}", found[key], LEAST) for key in found]
    harness.show(rows, options.json)


if __name__ == "__main__":
    main()
