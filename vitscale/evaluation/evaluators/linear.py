"""The accuracy of a linear probe of frozen features."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vitscale.evaluation.evaluators.evaluator import Score
from vitscale.evaluation.evaluators.probe import Probe

if TYPE_CHECKING:
    from vitscale.evaluation.inference import Inference


class Linear(Probe):
    """A logistic regression, whose penalty a tenth of the training images choose."""

    prefix, metrics = "linear_", ("top1",)

    def evaluate(self, inference: Inference) -> dict[str, Any]:
        from vitscale.evaluation.metrics.intervals import of_accuracy
        from vitscale.evaluation.probes.linear import score_linear

        splits, classes = (self.training_samples(), self.samples()), len(self.dataset.classes)
        top1, penalty, count = score_linear(inference, *splits, classes)
        return {"top1": Score(top1, of_accuracy(top1, count)), "penalty": penalty, "count": count}
