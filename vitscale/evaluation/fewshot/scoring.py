"""A model's few-shot accuracy, for each number of shots."""

from typing import NamedTuple

import numpy as np
import torch

from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.fewshot.task import FewshotTask
from vitscale.evaluation.inference import Inference
from vitscale.evaluation.metrics.intervals import Interval, of_accuracy, over_seeds
from vitscale.evaluation.probes.ridge import Probe
from vitscale.evaluation.splits import SUPPORT_SPLIT


class Scores(NamedTuple):
    mean: float
    std: float  # Over the seeds.
    top1: list[float]  # For each seed.
    images: int  # That were scored.

    @property
    def interval(self) -> Interval:
        """Of the mean, over the choice of the scored images and of the shots."""
        each = [of_accuracy(top1, self.images) for top1 in self.top1]
        return over_seeds(self.top1, each)


def score_fewshot(inference: Inference, task: FewshotTask) -> dict[int, Scores]:
    """On what the head would see. Each image goes through the model once, on one rank."""
    probes, device = _fitted(inference, task), inference.device
    hits = torch.zeros(1 + len(probes), dtype=torch.int64, device=device)
    for batch, features in inference.outputs(SplitReader(task.dataset, task.split), "pre_logits"):
        guesses = torch.stack([probe.scores(features).argmax(1) for probe in probes])
        right = ((guesses[..., None] == batch.labels) & (batch.weights > 0)).any(2)
        hits += torch.cat([batch.weights.any(1)[None], right]).sum(1)
    count, *totals = inference.summed(hits).tolist()
    if not count:
        raise UserError(f"No sample could be read. Run: vitscale verify {task.dataset.root}")
    top1 = np.reshape(totals, (len(task.shots), task.seeds)) / count
    return {
        shots: Scores(float(row.mean()), float(row.std()), row.tolist(), count)
        for shots, row in zip(task.shots, top1, strict=True)
    }


def _fitted(inference: Inference, task: FewshotTask) -> list[Probe]:
    """For each number of shots, one for each seed."""
    numbers, rows = np.unique(task.support, return_inverse=True)
    device, classes = inference.device, len(task.dataset.classes)
    # The last column says whether the sample could be read.
    table = torch.zeros(len(numbers), inference.info.architecture.head_inputs + 1, device=device)
    reader = SplitReader(task.dataset, SUPPORT_SPLIT, only=numbers)
    for batch, features in inference.outputs(reader, "pre_logits"):
        readable = batch.weights.any(1, keepdim=True)
        table[batch.positions.start : batch.positions.stop] = torch.cat([features, readable], 1)
    inference.summed(table)
    probes = []
    for shots in task.shots:
        labels = torch.arange(classes, device=device).repeat_interleave(shots)
        for chosen in rows.reshape(task.support.shape):
            support = table[chosen[:, :shots].flatten()]
            readable = support[:, -1] > 0
            probes.append(Probe.fit(support[readable, :-1], labels[readable], classes))
    return probes
