"""Reads the images in a piece of a source."""

import io
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from data_prep.sources.archives import TAR_SUFFIX, tar_members
from data_prep.sources.parquet import ParquetImages
from data_prep.sources.source import Piece, Source, is_litter
from data_prep.sources.webdatasets import Label, webdataset_records
from vitscale.data.images import BadImageError, check_file_size
from vitscale.errors import UserError
from vitscale.storage.locations import MissingFileError


class Item(NamedTuple):
    name: str
    labels: list[Label]  # Empty unless the source or --labels gives some.
    data: bytes | BadImageError


def items(source: Source, piece: Piece, copy: bytes | None) -> Iterator[Item]:
    """`copy` holds the piece's bytes if it is stored as a copy."""
    home, title = source.home_of(piece), "" if piece.kind == "image" else source.title_of(piece)

    def content() -> IO[bytes]:
        return home.open(piece.start, piece.size) if copy is None else io.BytesIO(copy)

    if piece.kind == "tar":
        folder = TAR_SUFFIX.sub("", piece.name)
        for name, size, _, read, _ in tar_members(content(), title):
            if not is_litter(name):
                yield Item(f"{folder}/{name}", [], _limited(size, read))
    elif piece.kind == "webdataset":
        for record in webdataset_records(content(), title):
            if record.image is None:
                lack = BadImageError("not an image", "the sample has no image member")
                yield Item(f"{piece.name}/{record.key}", record.labels, lack)
            else:
                data = _limited(record.image.size, record.data.__bytes__)
                yield Item(f"{piece.name}/{record.image.name}", record.labels, data)
    elif piece.kind == "parquet":
        for name, image, labels in ParquetImages(home.open(), title, source.label_columns).rows(
            piece.start
        ):
            yield Item(f"{piece.name}/{name}", labels, image)
    elif piece.kind == "unsafe name":
        yield Item(piece.name, [], BadImageError("unsafe name", "it leads out of the archive"))
    elif piece.kind == "broken link":
        problem = BadImageError("unreadable", piece.note) if piece.note else None
        yield Item(piece.name, [], problem or _limited(0, None))
    elif piece.kind != "skipped folder":

        def read_image() -> bytes:
            if copy is not None:
                return copy
            if piece.stored == "file":
                return home.read()
            return source.read_member(piece)

        try:
            yield Item(piece.name, list(piece.labels), _limited(piece.size, read_image))
        except UserError as error:
            if not (home.is_local or isinstance(error, MissingFileError)):
                raise  # A store's refusal, such as of expired credentials, is not about this file.
            yield Item(piece.name, [], BadImageError("unreadable", str(error)))


def _limited(size: int, read: Callable[[], bytes] | None) -> bytes | BadImageError:
    if read is None:
        return BadImageError("unreadable", "a link to nothing in the archive, or a pipe")
    try:
        check_file_size(size)
    except BadImageError as error:
        return error
    return read()
