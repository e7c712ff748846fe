"""Whether a model was right about each sample."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Verdicts(NamedTuple):
    """The result for each sample that could be read.

    Classes are numbered as the model's outputs.
    """

    label: Tensor  # Its first.
    predicted: Tensor
    top1: Tensor
    top5: Tensor
    loss: Tensor

    def per_class(self, names: list[str]) -> dict[str, dict[str, float]]:
        counts = self.label.long().bincount().tolist()
        hits = self.label.long().bincount(self.top1).tolist()
        return {names[n]: {"top1": hits[n] / c, "count": c} for n, c in enumerate(counts) if c}

    def most_confused(self, names: list[str], limit: int) -> list[dict[str, Any]]:
        wrong = torch.stack([self.label, self.predicted], 1)[self.top1 == 0].long().tolist()
        return [
            {"label": names[label], "predicted": names[predicted], "count": count}
            for (label, predicted), count in Counter(sorted(map(tuple, wrong))).most_common(limit)
        ]
