"""Accuracy on a split, with every sample counted exactly once on any number of ranks."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.inference import Inference
from vitscale.losses import LOSSES


class Verdicts(NamedTuple):
    """An entry for each sample that could be read. Classes are numbered as the model's outputs."""

    label: Tensor  # Its first.
    predicted: Tensor
    top1: Tensor
    top5: Tensor
    loss: Tensor

    def scores(self) -> dict[str, float]:
        means = {name: getattr(self, name).mean().item() for name in ("top1", "top5", "loss")}
        return {**means, "count": len(self.label)}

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


def judge(inference: Inference, reader: SplitReader, outputs: list[int] | None = None) -> Verdicts:
    """A prediction is right if it is any of a sample's labels. `outputs` are the classes' own."""
    info, device = inference.info, inference.device
    output_of = torch.tensor(outputs or range(len(info.classes)), device=device)
    table = torch.zeros(len(reader), 1 + len(Verdicts._fields), dtype=torch.float64, device=device)
    for batch, logits in inference.outputs(reader, "logits"):
        labels, best = output_of[batch.labels], logits.topk(min(5, logits.shape[1])).indices
        hits = ((best[:, :, None] == labels[:, None]) & (batch.weights[:, None] > 0)).any(2)
        loss = LOSSES[info.loss](logits, labels, batch.weights)
        columns = (batch.weights.any(1), labels[:, 0], best[:, 0], hits[:, 0], hits.any(1), loss)
        rows = slice(batch.positions.start, batch.positions.stop)
        table[rows] = torch.stack([column.double() for column in columns], dim=1)
    table = inference.summed(table).cpu()
    if not table[:, 0].any():
        raise UserError(f"No sample could be read. Run: vitscale verify {reader.root}")
    return Verdicts(*table[table[:, 0] > 0, 1:].T)
