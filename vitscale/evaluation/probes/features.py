"""Frozen features in memory, and how many dimensions they really use."""

from typing import NamedTuple

import torch
from torch import Tensor

from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.inference import Inference, readable_rows


class LabelledFeatures(NamedTuple):
    """This rank's share of the readable samples that have one label."""

    features: Tensor
    labels: Tensor
    numbers: Tensor


def labelled_features(inference: Inference, reader: SplitReader) -> LabelledFeatures:
    # Filled in place, since joining the batches would take twice the memory.
    room, device = len(reader) // inference.world.size + 2 * inference.batch_size, inference.device
    features = torch.empty(room, inference.info.architecture.width, device=device)
    labels, numbers = torch.empty(2, room, dtype=torch.long, device=device)
    filled = 0
    for batch, pooled in inference.outputs(reader, "pooled"):
        (rows,) = ((batch.weights > 0).sum(1) == 1).nonzero(as_tuple=True)
        place, filled = slice(filled, filled + len(rows)), filled + len(rows)
        features[place], labels[place] = pooled[rows], batch.labels[rows, 0]
        numbers[place] = batch.positions.start + rows
    if not inference.summed(torch.tensor([filled], device=device)).item():
        raise UserError(f"{reader.root} has no readable image with exactly one label.").everywhere()
    return LabelledFeatures(features[:filled], labels[:filled], numbers[:filled])


def effective_rank(inference: Inference, reader: SplitReader) -> float:
    """RankMe (arXiv 2210.02885): the exponential of the entropy of the singular values."""
    width = inference.info.architecture.width
    gram = torch.zeros(width, width, dtype=torch.float64, device=inference.device)
    for batch, pooled in inference.outputs(reader, "pooled"):
        readable = pooled[readable_rows(batch)].double()
        gram += readable.mT @ readable
    if not inference.summed(gram).isfinite().all():
        return torch.nan
    values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return torch.special.entr(values / values.sum()).sum().exp().item()
