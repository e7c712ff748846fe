"""Gives each image in a piece of a source its split, its labels and its group."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from data_prep.labels.cells import cut_cell
from data_prep.layout.pattern import Layout, folder_of
from data_prep.shard_job import ShardJob
from data_prep.sources.items import items
from data_prep.sources.source import LABELLED_KINDS, Piece, Source, as_labelled
from data_prep.sources.webdatasets import Label
from vitscale.data.images import BadImageError
from vitscale.data.manifest import UNLABELLED


class Sample(NamedTuple):
    """An image as the source gives it, before it is checked."""

    name: str
    split: str
    labels: list[Label]  # Empty for an image that is known to show none of the classes.
    group: str | None  # Such as a patient. None: the image is a group by itself.
    data: bytes | BadImageError


def sample_options(job: ShardJob) -> list[object]:
    """The options that `samples` depends on, beyond the piece and the layout."""
    return [
        bool(job.tables),
        job.label_columns,
        job.label_separator,
        job.include,
        job.group_column,
        job.group_pattern,
    ]


def samples(
    job: ShardJob,
    source: Source,
    layout: Layout,
    labelled_shards: bool,
    piece: Piece,
    copy: bytes | None,
) -> Iterator[Sample]:
    """The images of one piece. `copy` holds the piece's bytes if it is stored as a copy."""
    if labelled_shards:
        if piece.kind not in (*LABELLED_KINDS, "tar", "broken link"):
            return  # A README or the like.
        piece = as_labelled(piece)
    split, folder_class = layout.place(folder_of(piece))
    if not (split := split if piece.split is None else piece.split):
        return
    for name, labels, data, group in items(source, piece, copy):
        if labelled_shards and job.unlabelled:
            labels = [UNLABELLED]
        elif labelled_shards and labels and job.label_separator:
            cells = [label for label in labels if isinstance(label, str)]
            labels = [n for cell in cells for n in cut_cell(cell, job.label_separator)] or labels
        elif folder_class and not (job.tables or labelled_shards):
            labels = [folder_class]
        if labels is None and isinstance(data, bytes):
            data = BadImageError("no class", "it has no class folder or label")
        if job.group_pattern and (found := re.search(job.group_pattern, name)):
            group = found[1]
        yield Sample(name, split, labels or [], group or None, data)
