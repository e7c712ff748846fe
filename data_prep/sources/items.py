"""Reads the images in a piece of a source."""

import io
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from data_prep.sources.source import Piece, Source
from vitscale.data.images import BadImageError, check_file_size
from vitscale.data.index import unpack_index
from vitscale.data.sources.archives import TAR_SUFFIX, tar_members
from vitscale.data.sources.listing import is_litter
from vitscale.data.sources.webdatasets import Label, webdataset_records


class Item(NamedTuple):
    """One image of a piece, with any labels and group that come with it."""

    name: str
    labels: list[Label] | None  # None unless the source or --labels gives them.
    data: bytes | BadImageError
    group: str | None = None


def items(source: Source, piece: Piece, copy: bytes | None) -> Iterator[Item]:
    """The images in a piece. `copy` holds the piece's bytes if it is stored as a copy."""
    home, title = source.home_of(piece), "" if piece.kind == "image" else source.title_of(piece)

    def content() -> IO[bytes]:
        return home.open(piece.start, piece.size) if copy is None else io.BytesIO(copy)

    if piece.kind == "tar":
        folder = TAR_SUFFIX.sub("", piece.name)
        for name, size, _, read, _ in tar_members(content(), title):
            if not is_litter(name):
                yield Item(f"{folder}/{name}", None, _limited(size, read))
    elif piece.kind == "webdataset":
        indexed = _indexed_labels(source, piece)
        for record in webdataset_records(content(), title, source.group_column):
            if record.image is None:
                lack = BadImageError("not an image", "the sample has no image member")
                yield Item(f"{piece.name}/{record.key}", None, lack)
            else:
                labels = indexed.get(record.image.offset, record.labels or record.no_labels)
                data = _limited(record.image.size, record.data.__bytes__)
                yield Item(f"{piece.name}/{record.image.name}", labels, data, record.group)
    elif piece.kind == "parquet":
        for row in source.parquet_table(piece).rows(piece.start):
            yield Item(f"{piece.name}/{row.name}", row.labels, row.image, row.group)
    elif piece.kind == "unsafe name":
        yield Item(piece.name, None, BadImageError("unsafe name", "it leads out of the archive"))
    elif piece.kind == "broken link":
        problem = BadImageError("unreadable", piece.note) if piece.note else None
        yield Item(piece.name, None, problem or _limited(0, None))
    elif piece.kind != "skipped folder":

        def read_image() -> bytes:
            if copy is not None:
                return copy
            if piece.stored == "file":
                return home.read()
            return source.read_member(piece)

        labels = None if piece.labels is None else list[Label](piece.labels)
        yield Item(piece.name, labels, _limited(piece.size, read_image), piece.group)


def _indexed_labels(source: Source, piece: Piece) -> dict[int | None, list[Label]]:
    """The labels in the index of one of our shards, by their images' offsets.

    Only a shard's index has the labels that appends have added.
    """
    if not (shard := source.own_shards.get(piece.name)):
        return {}
    entries = unpack_index(shard.index_file(source.folder).read(), shard.max_labels)
    return {entry.offset: list(entry.labels) for entry in entries}


def _limited(size: int, read: Callable[[], bytes] | None) -> bytes | BadImageError:
    if read is None:
        return BadImageError("unreadable", "a link to nothing in the archive, or a pipe")
    try:
        check_file_size(size)
    except BadImageError as error:
        return error
    return read()
