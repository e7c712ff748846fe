"""The effective rank of the features, which falls when a self-supervised model collapses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vitscale.data.manifest import Dataset
from vitscale.evaluation.evaluators.evaluator import Evaluator, Scores
from vitscale.evaluation.splits import spread

if TYPE_CHECKING:
    from vitscale.evaluation.inference import Inference

_IMAGES = 2048


class EffectiveRank(Evaluator):
    """RankMe on training images. It runs at each validation, and beside each k-NN evaluation."""

    prefix, metrics, at_start = "effective_", (), True

    def __init__(self, data: Dataset, split: str, knn_every: int | None = None) -> None:
        super().__init__(data, split)
        self.reading(lambda: spread(data, split, _IMAGES))
        self._knn_every = knn_every

    def evaluate(self, inference: Inference) -> Scores:
        from vitscale.evaluation.probes.features import effective_rank

        return {"rank": effective_rank(inference, self.samples())}

    def is_due(self, step: int, default_every: int) -> bool:
        return any(step % every == 0 for every in (default_every, self._knn_every) if every)
