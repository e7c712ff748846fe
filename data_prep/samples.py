"""Gives each image in a piece of a source its split, its labels and its group."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from data_prep.labels.cells import cut_cell
from data_prep.layout.pattern import Layout, folder_of
from data_prep.shard_job import TRAIN, ShardJob
from data_prep.sources.items import items
from data_prep.sources.source import LABELLED_KINDS, Piece, Source, as_labelled
from vitscale.data.images import BadImageError
from vitscale.data.manifest import UNLABELLED
from vitscale.data.sources.webdatasets import Label


class Sample(NamedTuple):
    """An image as the source gives it, before it is checked."""

    name: str
    split: str
    labels: list[Label]  # Empty for an image that is known to show none of the classes.
    group: str | None  # Such as a patient. None: the image is a group by itself.
    data: bytes | BadImageError


def sample_options(job: ShardJob) -> list[object]:
    """The options that a sample depends on, beyond the piece and the layout."""
    return [
        bool(job.tables),
        job.label_columns,
        job.label_separator,
        job.include,
        job.group_column,
        job.group_pattern,
    ]


class SampleReader:
    """Reads the pieces of a source as the scan has settled."""

    def __init__(
        self, job: ShardJob, source: Source, layout: Layout, labelled_shards: bool
    ) -> None:
        self._job, self._source, self._labelled_shards = job, source, labelled_shards
        self._place, self._found_pattern = cache(layout.place), layout.group_pattern

    def samples(self, piece: Piece, copy: bytes | None) -> Iterator[Sample]:
        """The images of one piece. `copy` holds the piece's bytes if it is stored as a copy."""
        job, labelled_shards = self._job, self._labelled_shards
        if labelled_shards:
            if piece.kind not in (*LABELLED_KINDS, "tar", "broken link"):
                return  # A README or the like.
            piece = as_labelled(piece)
        split, folder_class = self._place(folder_of(piece))
        if not (split := split if piece.split is None else piece.split):
            return
        # Groups that nobody stated only divide train. They take no image out of it.
        pattern = job.group_pattern or (self._found_pattern if split == TRAIN else None)
        for name, labels, data, group in items(self._source, piece, copy):
            if labelled_shards and job.unlabelled:
                labels = [UNLABELLED]
            elif labelled_shards and labels and job.label_separator:
                cells = [label for label in labels if isinstance(label, str)]
                labels = [n for c in cells for n in cut_cell(c, job.label_separator)] or labels
            elif folder_class and not (job.tables or labelled_shards):
                labels = [folder_class]
            if labels is None and isinstance(data, bytes):
                data = BadImageError("no class", "it has no class folder or label")
            if pattern and (found := re.search(pattern, name)):
                group = found[1]
            yield Sample(name, split, labels or [], group or None, data)
