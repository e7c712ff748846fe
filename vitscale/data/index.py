"""A shard's index: one fixed-size record a sample, so any stretch of it is one ranged read."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

NO_LABEL = -1


def record_type(max_labels: int) -> np.dtype:
    """Where the image lies in the tar, its CRC-32, and its labels padded with NO_LABEL.

    `odd` marks an image in an adopted shard that needs converting, such as a CMYK JPEG.
    """
    place = [("offset", "<u8"), ("size", "<u4"), ("crc", "<u4"), ("odd", "?")]
    return np.dtype([*place, ("labels", "<i4", (max_labels,))])


def pad_labels(labels: Sequence[Sequence[int]]) -> np.ndarray:
    """Each sample's labels as a row of one array, at least one column wide."""
    width = max([1, *map(len, labels)])
    rows = [[*row, *[NO_LABEL] * (width - len(row))] for row in labels]
    return np.array(rows, dtype=np.int64).reshape(len(labels), width)


class Entry(NamedTuple):
    """One sample's record in an index."""

    offset: int
    size: int
    crc: int
    odd: bool
    labels: list[int]

    @classmethod
    def of(cls, offset: int, image: bytes, labels: list[int], odd: bool = False) -> "Entry":
        return cls(offset, len(image), zlib.crc32(image), odd, labels)


def pack_index(entries: Sequence[Entry]) -> np.ndarray:
    padded = pad_labels([entry.labels for entry in entries])
    rows = [(*entry[:4], labels) for entry, labels in zip(entries, padded, strict=True)]
    return np.array(rows, record_type(padded.shape[1]))


def unpack_index(data: bytes, max_labels: int) -> list[Entry]:
    kind = record_type(max_labels)
    return [
        Entry(offset, size, crc, odd, [n for n in padded.tolist() if n != NO_LABEL])
        for offset, size, crc, odd, padded in np.frombuffer(
            data, kind, len(data) // kind.itemsize
        ).tolist()
    ]


def with_more_labels(data: bytes, max_labels: int, more: Mapping[int, list[int]]) -> np.ndarray:
    """An index in which the samples at some places have gained labels."""
    old = np.frombuffer(data, record_type(max_labels))
    rows = {at: sorted({*old["labels"][at].tolist(), *more[at]} - {NO_LABEL}) for at in more}
    new = np.empty(len(old), record_type(max(max_labels, *map(len, rows.values()))))
    for name in Entry._fields[:-1]:
        new[name] = old[name]
    new["labels"] = NO_LABEL
    new["labels"][:, :max_labels] = old["labels"]
    for place, labels in rows.items():
        new["labels"][place, : len(labels)] = labels
    return new
