"""The built-in metrics by name: what each is called, how it is shown, and which end is best."""

from typing import Literal, NamedTuple

Goal = Literal["max", "min"]


class Metric(NamedTuple):
    """A metric's title, its best end, and its number format."""

    title: str
    goal: Goal = "max"
    form: str = "{:.2%}"
    multi_label_only: bool = False


METRICS = {
    "top1": Metric("top-1"),
    "top5": Metric("top-5"),
    "loss": Metric("loss", "min", "{:.4g}"),
    "balanced_accuracy": Metric("balanced accuracy"),
    "macro_f1": Metric("macro F1"),
    "micro_f1": Metric("micro F1", multi_label_only=True),
    "exact_match": Metric("exact match", multi_label_only=True),
    "map": Metric("mAP"),
    "auroc": Metric("AUROC"),
    "ece": Metric("calibration error", "min"),
}


def metric_logged_as(key: str) -> Metric:
    """The metric behind a key of metrics.jsonl, such as val_average_map."""
    if key.startswith("val_"):
        name = key.removeprefix("val_").removeprefix("average_")
        if name in METRICS:
            return METRICS[name]
    if key.startswith(("fewshot_", "knn_")):
        return Metric(key)
    return Metric(key, "min" if "loss" in key else "max", "{:.4g}")
