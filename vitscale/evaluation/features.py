"""Writes a split's features as .npz parts. Parts that an earlier attempt finished are kept."""

import hashlib
import io
import itertools
import math
from functools import lru_cache
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from vitscale.console import counted, log
from vitscale.data.index import NO_LABEL
from vitscale.data.manifest import WORK_FOLDER, Dataset
from vitscale.data.names import sample_names
from vitscale.data.preprocessing import Preprocessing
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.inference import Inference
from vitscale.models.classifier import Classifier, Output
from vitscale.storage.documents import Document
from vitscale.storage.locations import Location

PART_BYTES = 200_000_000


class Features(Document):
    FILE: ClassVar = "features.json"
    FORMAT: ClassVar = "vitscale-features"
    VERSION: ClassVar = 1

    features: str
    shape: tuple[int, ...]  # Of one image's.
    weights: str  # A hash of the model's tensors.
    resolution: tuple[int, int]
    preprocessing: Preprocessing
    precision: str
    dataset: str  # The split's fingerprint.
    split: str
    classes: list[str]
    parts: list[str]


class _Part(NamedTuple):
    name: str
    shard: int
    samples: range  # Numbered within the split.


def embed(
    inference: Inference,
    model: Classifier,
    dataset: Dataset,
    split: str,
    features: Output,
    destination: str | Location,
) -> None:
    """All ranks call this, and each writes whole parts."""
    folder, reader = Location.of(destination), SplitReader(dataset, split)
    world, info = inference.world, inference.info
    blank = torch.zeros(1, 3, *info.architecture.resolution, device=inference.device)
    with torch.no_grad():
        shape = tuple(inference.model(blank, output=features).shape[1:])
    parts = _parts(reader, max(1, PART_BYTES // (4 * math.prod(shape))))
    description = Features(
        features=features,
        shape=shape,
        weights=weights_digest(model),
        resolution=info.architecture.resolution,
        preprocessing=info.preprocessing,
        precision=inference.precision,
        dataset=dataset.fingerprint(split),
        split=split,
        classes=dataset.classes,
        parts=[part.name for part in parts],
    )
    present = _check(folder, description)
    _meet(inference)
    if world.is_leader and Features.FILE not in present:
        description.write(folder / WORK_FOLDER)
    _meet(inference)

    missing = [part for part in parts if part.name not in present]
    first, last = (len(missing) * rank // world.size for rank in (world.rank, world.rank + 1))
    _write(inference, reader, missing[first:last], features, folder)
    _meet(inference)
    if world.is_leader:
        description.write(folder)
        (folder / WORK_FOLDER).remove()
        size = "x".join(map(str, shape))
        log.info("%s has %s features for %s.", folder, size, counted(len(reader), "image"))


def _parts(reader: SplitReader, most: int) -> list[_Part]:
    spans = [
        (shard, range(first, min(first + most, end)))
        for shard, (start, end) in enumerate(itertools.pairwise(reader.starts.tolist()))
        for first in range(start, end, most)
    ]
    return [_Part(f"part-{number:06d}.npz", *span) for number, span in enumerate(spans)]


def _check(folder: Location, description: Features) -> set[str]:
    """The names that are there already."""
    present = {name for name in folder.entries() if not name.endswith(".partial")}
    for place in (folder, folder / WORK_FOLDER):
        if Features.is_in(place) and Features.read(place) == description:
            return present
    present |= {name for name in (folder / WORK_FOLDER).entries() if not name.endswith(".partial")}
    if present - {WORK_FOLDER} or (folder.exists() and not folder.is_folder()):
        raise UserError(f"{folder} holds other files or other features. Choose a new folder.")
    return present


def _write(
    inference: Inference, reader: SplitReader, parts: list[_Part], output: Output, folder: Location
) -> None:
    size = inference.batch_size
    spans = [[p.samples[i : i + size] for i in range(0, len(p.samples), size)] for p in parts]
    batches = inference.outputs(reader, output, list(itertools.chain(*spans)))
    names_in = lru_cache(1)(lambda n: np.array(list(sample_names(reader.root, reader.shards[n]))))
    for part, its_spans in zip(parts, spans, strict=True):
        features, labels = [], []
        for batch, values in itertools.islice(batches, len(its_spans)):
            padded = batch.labels.where(batch.weights > 0, NO_LABEL)
            extra = reader.shards[part.shard].max_labels - padded.shape[1]
            labels.append(torch.nn.functional.pad(padded, (0, extra), value=NO_LABEL).cpu())
            features.append(values.cpu())
        readable = (torch.cat(labels)[:, 0] != NO_LABEL).numpy()
        names = names_in(part.shard)[np.array(part.samples) - reader.starts[part.shard]][readable]
        np.savez(
            file := io.BytesIO(),
            features=torch.cat(features).numpy()[readable],
            keys=names[:, 0],
            sources=names[:, 1],
            labels=torch.cat(labels).numpy()[readable],
        )
        (folder / part.name).write(file.getvalue())
    batches.close()


def weights_digest(model: Classifier) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _meet(inference: Inference) -> None:
    inference.summed(torch.zeros(1, device=inference.device)).item()
