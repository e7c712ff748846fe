"""What one pass over a split found, and the metrics that follow from it.

Every metric is a function of how often each image is counted. Counting each once gives the
metric, and counting them at random gives its bootstrap distribution.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from vitscale.config.metrics import METRICS
from vitscale.data.index import NO_LABEL
from vitscale.evaluation.calibration import Calibration
from vitscale.evaluation.ranking import Ranking, adder, ratio
from vitscale.evaluation.verdicts import Verdicts


class ClassScores(NamedTuple):
    """A row for each output of the model, and a column for each weighting. NaN is undefined."""

    images: np.ndarray
    predicted: np.ndarray
    right: np.ndarray
    specificity: np.ndarray  # Only for multi-label data.
    ap: np.ndarray
    auroc: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return ratio(self.right, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return ratio(self.right, self.images)

    @property
    def f1(self) -> np.ndarray:
        return ratio(2 * self.right, self.images + self.predicted)


@dataclass(frozen=True)
class Assessment:
    names: list[str]  # Of the model's outputs.
    outputs: np.ndarray  # The output for each of the dataset's classes.
    multi_label: bool
    # These have an entry for each image that could be read.
    numbers: np.ndarray  # Its number in the reader.
    labels: np.ndarray  # A row of the dataset's classes, padded with NO_LABEL.
    verdicts: Verdicts
    worst: np.ndarray  # The output about which the model was most confidently wrong,
    wrongness: np.ndarray  # and the log-odds of that answer: -inf if it made no mistake.
    ranking: Ranking
    calibration: Calibration

    def scores(self) -> dict[str, float]:
        """One that is undefined, such as AUROC with a single class, is NaN."""
        measured = {name: each.item() for name, each in self.weighted(self._once).items()}
        return {**measured, "count": len(self.numbers)}

    @cached_property
    def classes(self) -> ClassScores:
        """With each image counted once, and so without the columns."""
        return ClassScores(*(each[:, 0] for each in self._by_class(self._once)))

    def weighted(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Each metric for each column of `weights`, which has a row for each image."""
        classes, verdicts, total = self._by_class(weights), self.verdicts, weights.sum(0)
        found = {
            "top1": verdicts.top1.numpy() @ weights / total,
            "top5": verdicts.top5.numpy() @ weights / total,
            "loss": verdicts.loss.numpy() @ weights / total,
            "balanced_accuracy": _mean(classes.recall),
            "macro_f1": _mean(classes.f1),
            "map": _mean(classes.ap),
            "auroc": _mean(classes.auroc),
            "ece": self.calibration.error(weights),
        }
        if self.multi_label:
            decided = (classes.images + classes.predicted).sum(0)
            found["balanced_accuracy"] = _mean((classes.recall + classes.specificity) / 2)
            found["micro_f1"] = ratio(2 * classes.right.sum(0), decided)
            found["exact_match"] = np.isneginf(self.wrongness).astype(float) @ weights / total
        return {name: found[name] for name in METRICS if name in found}

    def per_label(self) -> Verdicts:
        """With multi-label data, an image's verdict is repeated under each of its labels."""
        if not self.multi_label:
            return self.verdicts
        images, places = np.nonzero(self.labels != NO_LABEL)
        label = torch.from_numpy(self.outputs[self.labels[images, places]])
        return Verdicts(*(each[images] for each in self.verdicts))._replace(label=label)

    @cached_property
    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        """Each image's label and predicted output. It is right under its first label, or wrong."""
        label, predicted, is_right = (each.long().numpy() for each in self.verdicts[:3])
        return label, np.where(is_right, label, predicted)

    def _by_class(self, weights: np.ndarray) -> ClassScores:
        ranks = self.ranking.measure(weights)

        def placed(values: np.ndarray, elsewhere: float) -> np.ndarray:
            whole = np.full((len(self.names), weights.shape[1]), elsewhere, np.float64)
            whole[self.outputs] = values
            return whole

        if self.multi_label:
            accepted = ranks.true_positives + ranks.false_positives
            counts = [placed(each, 0) for each in (ranks.positives, accepted, ranks.true_positives)]
        else:
            counts = [(each @ weights).astype(np.float64) for each in self._counters]
        specificity = 1 - ratio(ranks.false_positives, ranks.negatives)
        rates = (placed(each, np.nan) for each in (specificity, ranks.ap, ranks.auroc))
        return ClassScores(*counts, *rates)

    @cached_property
    def _counters(self) -> list[sparse.csr_array]:
        """They add up each output's images, its predictions, and its right predictions."""
        label, predicted = self.answers
        every, right = np.arange(len(label)), np.flatnonzero(label == predicted)
        pairs = (label, every), (predicted, every), (label[right], right)
        return [adder(groups, len(self.names), rows, len(label)) for groups, rows in pairs]

    @property
    def _once(self) -> np.ndarray:
        return np.ones((len(self.numbers), 1), np.float32)


def _mean(values: np.ndarray) -> np.ndarray:
    """Over the classes for which it is defined."""
    return ratio(np.nansum(values, 0), (~np.isnan(values)).sum(0))
