"""The classification metrics of a model's own head."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vitscale.config.metrics import METRICS
from vitscale.data.manifest import Dataset
from vitscale.data.multi_label import is_multi_label
from vitscale.evaluation.evaluators.evaluator import Evaluator, Score, Scores

if TYPE_CHECKING:
    from vitscale.evaluation.inference import Inference
    from vitscale.evaluation.metrics.assessment import Assessment


class Classification(Evaluator):
    """Accuracy, F1, mAP, AUROC and calibration. `vitscale evaluate` and validation both run it."""

    prefix, split_key = "val_", "data.val_split"
    scores_average = chooses_best = True

    def __init__(
        self,
        data: Dataset,
        split: str | None,
        multi_label: bool | None = None,
        multi_label_metric: str = "map",
    ) -> None:
        super().__init__(data, split)
        self.multi_label = is_multi_label(data, multi_label)
        usual = multi_label_metric if self.multi_label else "top1"
        names = (n for n, each in METRICS.items() if self.multi_label or not each.multi_label_only)
        self.metrics = list(dict.fromkeys([usual, *names]))

    def assess(self, inference: Inference, outputs: list[int] | None = None) -> Assessment:
        """The result for each image. `outputs` are the model's for the dataset's classes."""
        from vitscale.evaluation.metrics.assess import assess

        return assess(inference, self.samples(), outputs, self.multi_label)

    def evaluate(self, inference: Inference) -> Scores:
        from vitscale.evaluation.metrics.diagnoses import collapse
        from vitscale.evaluation.metrics.metric_intervals import intervals

        found = self.assess(inference)
        self.warning, ends = collapse(found), intervals(found)
        return {name: Score(value, ends.get(name)) for name, value in found.scores().items()}

    def conditions(self, metric: str, crop: float | None) -> list[object]:
        kind = ["multi-label"] if self.multi_label and metric != "val_top1" else []
        return [*super().conditions(metric, crop), *kind]
