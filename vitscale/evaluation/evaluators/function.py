"""The evaluator for a user's plain function."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vitscale.data.manifest import Dataset
from vitscale.evaluation.evaluators.evaluator import Evaluator, Scores

if TYPE_CHECKING:
    from vitscale.evaluation.inference import Inference


class Function(Evaluator):
    """Calls the user's `f(inference, samples)` with the run's validation images."""

    split_key = "data.val_split"

    def __init__(self, data: Dataset, split: str | None, is_labelled: bool) -> None:
        super().__init__(data, split)
        self._is_labelled = is_labelled

    def evaluate(self, inference: Inference) -> Scores:
        assert self.plugin
        return self.plugin(inference, self.samples())

    def conditions(self, metric: str, crop: float | None) -> list[object]:
        """What must stay the same to compare scores. Runs with no labels record the code alone."""
        return super().conditions(metric, crop) if self._is_labelled else self._code()
