"""Writes a split's features as .npz parts. Parts that an earlier attempt finished are kept."""

import hashlib
import io
import itertools
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple
from zipfile import BadZipFile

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
from vitscale.evaluation.parts import LOCK, PartWriter, group_of
from vitscale.evaluation.ranges import check_range
from vitscale.evaluation.reuse import check_unchanged
from vitscale.models.classifier import Classifier, Output
from vitscale.storage.documents import Document
from vitscale.storage.locations import Location, is_partial_file

PART_BYTES = 200_000_000


class Features(Document):
    """features.json: what a folder's features were computed from, and the names of its parts."""

    FILE: ClassVar = "features.json"
    FORMAT: ClassVar = "vitscale-features"
    VERSION: ClassVar = 1

    features: str
    shape: tuple[int, ...]  # Of one image's.
    weights: str  # A hash of the model's tensors.
    architecture: dict[str, Any] | None = None  # Earlier releases did not record it.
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
    """Writes a split's features to a folder.

    Collective: each rank writes whole parts. A damaged sample ends the job.
    """
    folder, reader = Location.of(destination), SplitReader(dataset, split)
    info = inference.info
    check_range(dataset, info.preprocessing.intensity)
    blank = torch.zeros(1, 3, *info.architecture.resolution, device=inference.device)
    with torch.no_grad():
        shape = tuple(inference.model(blank, output=features).shape[1:])
    parts = _parts(reader, max(1, PART_BYTES // (4 * math.prod(shape))))
    description = Features(
        features=features,
        shape=shape,
        weights=weights_digest(model),
        architecture=info.model_dump(mode="json")["architecture"],
        resolution=info.architecture.resolution,
        preprocessing=info.preprocessing,
        precision=inference.precision,
        dataset=dataset.fingerprint(split),
        split=split,
        classes=dataset.classes,
        parts=[part.name for part in parts],
    )
    group, work = group_of(inference.world), folder / WORK_FOLDER

    def begin() -> tuple[PartWriter, list[_Part]]:
        _check(folder, description)
        writer, present = PartWriter.taking_over(folder, work), folder.entries()
        description.write(work)
        missing = [p for p in parts if p.name not in present or not _is_whole(folder, p)]
        if missing:
            writer.check()
            (folder / Features.FILE).remove()
        return writer, missing

    def finish() -> None:
        writer.check()
        description.write(folder)
        work.remove()
        size = "x".join(map(str, shape))
        log.info("%s has %s features for %s.", folder, size, counted(len(reader), "image"))

    writer, missing = group.on_leader(begin)
    writer.complete(missing, partial(_computed, inference, reader, features, folder), group)
    group.on_leader(finish)


def _parts(reader: SplitReader, most: int) -> list[_Part]:
    spans = [
        (shard, range(first, min(first + most, end)))
        for shard, (start, end) in enumerate(itertools.pairwise(reader.starts.tolist()))
        for first in range(start, end, most)
    ]
    return [_Part(f"part-{number:06d}.npz", *span) for number, span in enumerate(spans)]


def _check(folder: Location, description: Features) -> None:
    """Refuses a folder that holds anything but these features."""
    remedy = "Choose a new folder."
    for place in (folder, folder / WORK_FOLDER):
        if Features.is_in(place):
            stored, now = Features.read(place).model_dump(), description.model_dump()
            stored["architecture"] = stored["architecture"] or now["architecture"]
            check_unchanged(f"{folder} holds other features,", stored, now, remedy)
            return
    present = {*folder.entries(), *(folder / WORK_FOLDER).entries().keys() - {LOCK}}
    others = [name for name in present - {WORK_FOLDER} if not is_partial_file(name)]
    if others or (folder.exists() and not folder.is_folder()):
        raise UserError(f"{folder} holds other files. {remedy}")


def _is_whole(folder: Location, part: _Part) -> bool:
    """Whether a part's file has a row for each of its samples."""
    try:
        return len(np.load((folder / part.name).open())["labels"]) == len(part.samples)
    except (BadZipFile, EOFError, KeyError, ValueError):
        return False


def _computed(
    inference: Inference,
    reader: SplitReader,
    output: Output,
    folder: Location,
    parts: Sequence[_Part],
) -> Generator[tuple[Location, bytes], None, None]:
    size = inference.batch_size
    spans = [[p.samples[i : i + size] for i in range(0, len(p.samples), size)] for p in parts]
    names_in = lru_cache(1)(lambda n: np.array(list(sample_names(reader.root, reader.shards[n]))))
    with closing(inference.outputs(reader, output, list(itertools.chain(*spans)))) as batches:
        for part, its_spans in zip(parts, spans, strict=True):
            features, labels = [], []
            for batch, values in itertools.islice(batches, len(its_spans)):
                padded = batch.labels.where(batch.weights > 0, NO_LABEL)
                extra = reader.shards[part.shard].max_labels - padded.shape[1]
                labels.append(torch.nn.functional.pad(padded, (0, extra), value=NO_LABEL).cpu())
                features.append(values.cpu())
            names = names_in(part.shard)[np.array(part.samples) - reader.starts[part.shard]]
            np.savez(
                file := io.BytesIO(),
                features=torch.cat(features).numpy(),
                keys=names[:, 0],
                sources=names[:, 1],
                labels=torch.cat(labels).numpy(),
            )
            yield folder / part.name, file.getvalue()


def weights_digest(model: Classifier) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
