"""The k-nearest-neighbour accuracy of frozen features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vitscale.data.manifest import Dataset
from vitscale.evaluation.evaluators.evaluator import Score, Scores
from vitscale.evaluation.evaluators.probe import Probe

if TYPE_CHECKING:
    from vitscale.evaluation.inference import Inference


class KNN(Probe):
    """A weighted vote of the training images that are nearest by cosine, as in DINO."""

    prefix, split_key, metrics = "knn_", "knn.split", ("top1",)
    at_start = chooses_best = True

    def __init__(
        self,
        data: Dataset,
        split: str | None,
        k: int,
        train_images: int | None = None,
        images: int | None = None,
        every: int | None = None,
    ) -> None:
        super().__init__(data, split, train_images, images)
        self.k, self.every = k, every

    def by_k(self, inference: Inference, ks: Sequence[int]) -> tuple[dict[int, Score], int]:
        """The top-1 accuracy for each k, and the number of images that it is of."""
        from vitscale.evaluation.metrics.intervals import of_accuracy
        from vitscale.evaluation.probes.knn import score_knn

        classes = len(self.dataset.classes)
        top1, count = score_knn(inference, self.training_samples(), self.samples(), classes, ks)
        return {k: Score(value, of_accuracy(value, count)) for k, value in top1.items()}, count

    def evaluate(self, inference: Inference) -> Scores:
        scores, _ = self.by_k(inference, [self.k])
        return {"top1": scores[self.k]}

    def conditions(self, metric: str, crop: float | None) -> list[object]:
        images, framing = super().conditions(metric, crop)
        sizes = f"{self.images} images, {self.k} of {self.train_images} neighbours"
        return [images, sizes, framing]
