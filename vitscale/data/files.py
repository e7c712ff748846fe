"""A feed of users' own image files, which may be in any format, or no images at all."""

import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from vitscale.data.images import MAX_BYTES, BadImageError, bare_jpeg_size
from vitscale.data.index import NO_LABEL
from vitscale.data.intensity import FEW_LEVELS, SIXTEEN_BITS, Intensity, intensity_text, to_8_bits
from vitscale.data.reader import request_threads
from vitscale.data.transforms import EvalTransform, decode
from vitscale.data.whole_images import open_whole_image
from vitscale.errors import UserError, VitscaleError
from vitscale.storage.locations import Location, MissingFileError, StorageError

_LARGEST_GAP = 100_000  # The bytes between two images that are read to save a request.


class Stored(NamedTuple):
    """A whole file, or `size` bytes from `start` within one."""

    file: Location
    start: int | None = None
    size: int = 0
    crc: int | None = None


class ImageFile(NamedTuple):
    """A named image to be read."""

    name: str
    content: Stored | bytes | str  # Where its bytes are, the bytes, or why there are none.


class FetchedFiles(NamedTuple):
    """The bytes of one batch's files, or why they could not be read."""

    positions: range
    contents: list[bytes | str]
    damaged: dict[int, str]  # Why each unreadable file is so, by its row.


@dataclass(frozen=True)
class FileFeed:
    """A feed of image files.

    A span is a list of files. One that cannot be read is blank in its batch.
    """

    transform: EvalTransform
    intensity: Intensity | None
    is_stated: bool  # Whether the user gave that range.
    window: None = None

    def shape(self, count: int) -> tuple[int, int, int, int]:
        return count, *self.transform.resolution, 3

    def fetch_together(self, spans: Sequence[Sequence[ImageFile]]) -> list[FetchedFiles]:
        return [FetchedFiles(range(len(files)), _contents(files), {}) for files in spans]

    def decode(self, fetched: FetchedFiles, images: np.ndarray) -> np.ndarray:
        for row, content in enumerate(fetched.contents):
            if isinstance(content, bytes):
                try:
                    pixels = decoded(content, self.intensity, self.is_stated)
                    images[row] = self.transform.of_pixels(pixels)
                    continue
                except BadImageError as error:
                    content = str(error)
            images[row], fetched.damaged[row] = 0, content
        return np.full((len(fetched.positions), 1), NO_LABEL)


def decoded(data: bytes, intensity: Intensity | None, is_stated: bool) -> np.ndarray:
    if len(data) <= MAX_BYTES and bare_jpeg_size(data):
        with suppress(ValueError, KeyError):  # Pillow is more lenient, or else names the fault.
            return decode(data)
    return np.asarray(as_trained(open_whole_image(data), intensity, is_stated))


def as_trained(image: Image.Image, intensity: Intensity | None, is_stated: bool) -> Image.Image:
    """The image in 8-bit RGB, as `shard` stored the training images.

    A deep image that would lose its detail may be dark, or may have another range than those had.
    It is refused, unless the user has stated the range.
    """
    rgb, levels = to_8_bits(image, intensity)
    if levels and levels <= FEW_LEVELS and not is_stated:
        assumed = intensity_text(intensity or SIXTEEN_BITS)
        raise BadImageError(
            "no intensity range",
            f"the range {assumed} leaves it {levels} of 256 levels; give the right one as "
            f"--intensity LOW,HIGH, or confirm this one with --intensity {assumed}",
        )
    return rgb


def _contents(files: Sequence[ImageFile]) -> list[bytes | str]:
    stored = [file.content for file in files if isinstance(file.content, Stored)]
    is_local = all(each.file.is_local for each in stored)
    each = map if is_local else request_threads(os.getpid()).map
    found = itertools.chain.from_iterable(each(_read_run, _runs(stored)))
    return [next(found) if isinstance(f.content, Stored) else f.content for f in files]


def _runs(stored: list[Stored]) -> Iterator[list[Stored]]:
    """Neighbours within one file, which share a read."""
    run: list[Stored] = []
    for each in stored:
        if run and not _follows(each, run[-1]):
            yield run
            run = []
        run.append(each)
    if run:
        yield run


def _follows(later: Stored, earlier: Stored) -> bool:
    if later.start is None or earlier.start is None or later.file != earlier.file:
        return False
    return 0 <= later.start - earlier.start - earlier.size <= _LARGEST_GAP


def _read_run(run: list[Stored]) -> list[bytes | str]:
    (file, first, size, _), last = run[0], run[-1]
    try:
        if first is None:  # A size means that it has been found to be a file within the limit.
            return [file.read() if size and file.is_local else file.read(0, MAX_BYTES + 1)]
        data = file.read(first, (last.start or 0) + last.size)
    except VitscaleError as error:
        # An outage is not about these files. Nor is a refusal, if their folder is refused too.
        if not file.is_local and not isinstance(error, UserError):
            raise
        if size and file.is_local and not file.parent.exists():
            raise StorageError(
                f"{file.parent} has vanished since it was listed. Run the command again."
            ) from None
        if size and not file.is_local and not isinstance(error, MissingFileError):
            file.parent.exists()
        return [str(error)] * len(run)
    offsets = [(each.start or 0) - first for each in run]
    return [_checked(data[n : n + each.size], each) for n, each in zip(offsets, run, strict=True)]


def _checked(data: bytes, stored: Stored) -> bytes | str:
    if len(data) < stored.size:
        return f"truncated ({stored.file} ends within it)"
    if stored.crc is not None and zlib.crc32(data) != stored.crc:
        return f"damaged (it fails its checksum in {stored.file})"
    return data
