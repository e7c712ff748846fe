"""Average precision and AUROC of each class against the rest, in bounded memory.

Both depend only on how many negatives outscore each positive. A small split keeps all its scores.
A large one keeps those of the positives, and a histogram of each class's negatives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from vitscale.data.index import NO_LABEL

EXACT_SCORES = 2**24  # The most images times classes whose scores are all kept.
HISTOGRAM_CELLS = 2**25  # Of four bytes each, divided among the classes.
_MOST_BINS = 2**16
_SPREAD = 8  # Half of the bins are for log-odds between minus this and this.

Sum = Callable[[Tensor], Tensor]  # Over the ranks, in place.


def log_odds(logits: Tensor, activation: str) -> Tensor:
    """Of each class's probability. Unlike probabilities, they do not round to 0 or 1 in fp32."""
    if activation == "softmax":
        top, place = logits.max(1, keepdim=True)
        shifted = logits - top
        logs = shifted.sub_(shifted.exp().scatter_(1, place, 0).sum(1, keepdim=True).log1p())
        logits = logs.sub_(logs.expm1().neg_().log_())
    return logits.nan_to_num(-1e30, 1e30, -1e30)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where the whole is 0."""
    return part / np.where(whole > 0, whole, np.nan)


def adder(groups: np.ndarray, count: int, rows: np.ndarray, width: int) -> sparse.csr_array:
    """A matrix that adds each of `rows`, of an array that has `width` of them, to its group."""
    return sparse.csr_array((np.ones(len(rows), np.float32), (groups, rows)), (count, width))


class Thresholds(NamedTuple):
    """The distinct scores of each class's positives: class by class, and the highest first."""

    classes: np.ndarray
    scores: np.ndarray
    starts: np.ndarray  # Where each class begins, and then where the last one ends.
    positives: sparse.csr_array  # Adds up the images at each.

    @classmethod
    def of(cls, labels: np.ndarray, scores: np.ndarray, class_count: int) -> Self:
        """Both arrays have a row for each image, and a column for each of its labels."""
        images, places = np.nonzero(labels != NO_LABEL)
        classes, scores = labels[images, places], scores[images, places]
        order = np.lexsort((-scores, classes))
        images, classes, scores = images[order], classes[order], scores[order]
        is_new = np.append(True, (classes[1:] != classes[:-1]) | (scores[1:] != scores[:-1]))
        classes, scores = classes[is_new], scores[is_new]
        positives = adder(is_new.cumsum() - 1, len(classes), images, len(labels))
        return cls(classes, scores, classes.searchsorted(np.arange(class_count + 1)), positives)

    def running(self, values: np.ndarray) -> np.ndarray:
        """For each threshold, the sum over it and the higher ones of its class."""
        sums = values.cumsum(0, dtype=np.float64)
        return sums - (sums - values)[self.starts[self.classes]]

    def by_class(self, values: np.ndarray) -> np.ndarray:
        count = len(self.classes)
        rows = np.ones(count), np.arange(count), self.starts
        return sparse.csr_array(rows, (len(self.starts) - 1, count)) @ values


class Negatives(NamedTuple):
    above: np.ndarray  # For each threshold.
    tied: np.ndarray
    accepted: np.ndarray  # For each class: those with a probability above one half,
    total: np.ndarray  # and all of them.


class ClassRanks(NamedTuple):
    """A row for each class, and a column for each weighting of the images."""

    ap: np.ndarray
    auroc: np.ndarray
    positives: np.ndarray
    negatives: np.ndarray
    true_positives: np.ndarray  # These two have a probability above one half.
    false_positives: np.ndarray


@dataclass(frozen=True)
class Ranking:
    thresholds: Thresholds
    negatives: Callable[[np.ndarray], Negatives]  # Given the images' weights.
    bins: int | None = None  # For each class, if the scores were rounded.

    def measure(self, weights: np.ndarray) -> ClassRanks:
        """`weights` has a row for each image, and says how often each column counts it."""
        thresholds, others = self.thresholds, self.negatives(weights)
        here = thresholds.positives @ weights
        found, wrong = thresholds.running(here), others.above + others.tied
        if self.bins:  # Scores in one bin are not really tied, so a positive is taken to be midway.
            found, wrong = found - (here - 1) / 2, wrong - others.tied / 2
        positives = thresholds.by_class(here)
        precisions = thresholds.by_class(here * found / np.maximum(found + wrong, 1))
        lost = thresholds.by_class(here * (others.above + others.tied / 2))
        return ClassRanks(
            ap=ratio(precisions, positives),
            auroc=1 - ratio(lost, positives * others.total),
            positives=positives,
            negatives=others.total,
            true_positives=thresholds.by_class(here * (thresholds.scores > 0)[:, None]),
            false_positives=others.accepted,
        )


class AllScores:
    def __init__(self, images: int, classes: int, device: torch.device) -> None:
        self._scores = torch.zeros(images, classes, device=device)

    def add(self, rows: slice, scores: Tensor, labels: Tensor, is_negative: Tensor) -> None:
        self._scores[rows] = scores

    def ranking(self, summed: Sum, readable: Tensor, labels: np.ndarray) -> Ranking:
        """`labels` are those of the `readable` images."""
        scores = summed(self._scores).cpu()[readable].numpy()
        count, classes = scores.shape
        thresholds = Thresholds.of(labels, np.take_along_axis(scores, labels, 1), classes)
        # Slot 2t has the scores just above threshold t, 2t + 1 its ties, and the last the others.
        slots, rest = np.empty(scores.shape, np.int32), 2 * len(thresholds.scores)
        for column, start in enumerate(thresholds.starts[:-1]):
            own = -thresholds.scores[start : thresholds.starts[column + 1]]
            values = -scores[:, column]
            place = own.searchsorted(values)
            slot = 2 * (start + place) + (np.append(own, np.inf)[place] == values)
            slots[:, column] = np.where(place < len(own), slot, rest)
        images, places = np.nonzero(labels != NO_LABEL)
        slots[images, labels[images, places]], scores[images, labels[images, places]] = rest, 0
        starts = np.arange(count + 1, dtype=np.int32) * classes
        ones = np.ones(slots.size, np.float32)
        in_slots = sparse.csc_array((ones, slots.ravel(), starts), (rest + 1, count))
        accepted = sparse.csr_array(scores > 0).T

        def negatives(weights: np.ndarray) -> Negatives:
            sums = in_slots @ weights
            between, tied = sums[:rest:2], sums[1:rest:2]
            total = weights.sum(0) - thresholds.by_class(thresholds.positives @ weights)
            above = thresholds.running(between + tied) - tied
            return Negatives(above, tied, accepted @ weights, total)

        return Ranking(thresholds, negatives)


class BinnedScores:
    """It does not know which image a negative was, so no weights change the negatives."""

    def __init__(self, images: int, classes: int, most_labels: int, device: torch.device) -> None:
        self._half = min(_MOST_BINS, HISTOGRAM_CELLS // classes) // 2
        self._counts = torch.zeros(classes, 2 * self._half, dtype=torch.int32, device=device)
        self._own = torch.zeros(images, most_labels, dtype=torch.int32, device=device)

    def add(self, rows: slice, scores: Tensor, labels: Tensor, is_negative: Tensor) -> None:
        # Bin 0 has the highest scores, and the first half of the bins those above 0.
        bins = scores.div(scores.abs().add_(_SPREAD)).mul_(-self._half).floor_().add_(self._half)
        bins = bins.clamp_(0, 2 * self._half - 1).long()
        self._counts.scatter_add_(1, bins.T, is_negative.T.int())
        self._own[rows, : labels.shape[1]] = bins.gather(1, labels)

    def ranking(self, summed: Sum, readable: Tensor, labels: np.ndarray) -> Ranking:
        counts, half = summed(self._counts), self._half
        levels = half - summed(self._own).cpu()[readable].numpy()
        thresholds = Thresholds.of(labels, levels, len(counts))
        classes, bins = (
            torch.from_numpy(each).to(counts.device).long()
            for each in (thresholds.classes, half - thresholds.scores)
        )
        tied = counts[classes, bins]
        counts.cumsum_(1)
        parts = counts[classes, bins] - tied, tied, counts[:, half - 1], counts[:, -1]
        fixed = Negatives(*(part.cpu().double().numpy()[:, None] for part in parts))
        return Ranking(thresholds, lambda weights: fixed, 2 * half)


def score_store(
    images: int, classes: int, most_labels: int, device: torch.device
) -> AllScores | BinnedScores:
    """The choice does not depend on the ranks, and so neither does the result."""
    if images * classes <= EXACT_SCORES:
        return AllScores(images, classes, device)
    return BinnedScores(images, classes, most_labels, device)
