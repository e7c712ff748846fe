"""What `evaluate` prints: the metrics with their intervals, and a table of the classes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vitscale.config.metrics import METRICS
from vitscale.console import counted
from vitscale.errors import escaped
from vitscale.evaluation.metrics.assessment import Assessment
from vitscale.evaluation.metrics.intervals import as_interval
from vitscale.evaluation.metrics.metric_intervals import class_intervals

Intervals = Mapping[str, tuple[float, float]]
RATES = {"precision": "precision", "recall": "recall", "f1": "F1", "ap": "AP", "auroc": "AUROC"}
_ALL_UP_TO, _HARDEST = 30, 5


def class_table(found: Assessment) -> dict[str, dict[str, Any]]:
    """The scores of each class that has images or is predicted. An undefined rate is None."""
    classes = found.classes
    rates = {name: getattr(classes, name).tolist() for name in RATES}
    ends = class_intervals(found)
    return {
        found.names[output]: {
            "count": int(classes.images[output]),
            "predicted": int(classes.predicted[output]),
            **{name: _defined(values[output]) for name, values in rates.items()},
            "intervals": {
                name: as_interval(ends[name][:, output])
                for name, values in rates.items()
                if math.isfinite(values[output])
            },
        }
        for output in np.flatnonzero(classes.images + classes.predicted)
    }


def hardest_first(table: Mapping[str, Mapping[str, Any]], multi_label: bool) -> list[str]:
    """The classes that have images, by their F1 or their recall."""
    key = "f1" if multi_label else "recall"
    return sorted((name for name in table if table[name]["count"]), key=lambda n: table[n][key])


def facts(found: Assessment, intervals: Intervals) -> dict[str, Any]:
    scores = found.scores()
    return {
        **{name: _defined(value) for name, value in scores.items()},
        "loss": scores["loss"],  # Programs rely on a number here, even if it is not finite.
        "multi_label": found.multi_label,
        "score_bins": found.ranking.bins,
        "intervals": intervals,
        "by_class": class_table(found),
    }


def metric_rows(found: Assessment, intervals: Intervals) -> list[list[str]]:
    """Each metric's title, value and interval."""
    rows = []
    for name, value in found.scores().items():
        if metric := METRICS.get(name):
            ends = " to ".join(map(metric.form.format, intervals.get(name, ())))
            rows.append(
                [metric.title, metric.form.format(value) if math.isfinite(value) else "-", ends]
            )
    return rows


def metric_lines(found: Assessment, intervals: Intervals) -> list[str]:
    heading = [["", "95% interval", ""]] if intervals else []
    rows = [[value, ends, title] for title, value, ends in metric_rows(found, intervals)]
    return [*_aligned([*heading, *rows]), *notes(found)]


def notes(found: Assessment) -> list[str]:
    lines = []
    if found.multi_label:
        lines.append("The dataset is multi-label. A label is predicted at a probability above 50%.")
    if bins := found.ranking.bins:
        lines.append(f"mAP and AUROC are approximate: the scores were rounded to {bins:,} levels.")
    return lines


def class_lines(found: Assessment, every_class: bool) -> list[str]:
    table = class_table(found)
    names = hardest_first(table, found.multi_label)
    listed = names if every_class or len(names) <= _ALL_UP_TO else names[:_HARDEST]
    rows = [[*class_cells(table[name]), escaped(name)] for name in listed]
    lines = ["Classes, the hardest first, with 95% intervals:"]
    lines += _aligned([["images", *RATES.values(), ""], *rows])
    if rest := len(names) - len(listed):
        lines.append(f"  and {rest:,} more, which --per-class lists")
    if absent := len(found.outputs) - len(names):
        lines.append(f"  and {counted(absent, 'class', 'classes')} with no image here")
    return lines


def class_cells(scores: Mapping[str, Any]) -> list[str]:
    """A class's row: its images, and each rate with its interval in whole percent, rounded out."""
    cells = dict.fromkeys(RATES, "-")
    for rate, (low, high) in scores["intervals"].items():
        cells[rate] = f"{scores[rate]:.1%} ({math.floor(100 * low)}-{math.ceil(100 * high)})"
    return [f"{scores['count']:,}", *cells.values()]


def _defined(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns the columns to the right, but for the last, which has the names."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(["", *map(str.rjust, cells, widths), name]).rstrip() for *cells, name in rows]
