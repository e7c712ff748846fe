"""Walks the tables of all parts in hash order.

That order is the global shuffle, and it puts copies of one image side by side. The tables are
read one hash range at a time, so memory does not grow with the dataset.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from data_prep.pixel_survey import PixelSurvey
from data_prep.shard_job import ShardJob
from data_prep.stages.check import BUCKETS, TABLE, Group, part_file, read_report
from vitscale.data.manifest import HELD_OUT_SPLITS
from vitscale.errors import UserError

_RECORDS_IN_MEMORY = 500_000
MAX_COPIES = 1_000_000  # Of one image. Its sample holds all their names.

Frame = tuple[int, int, int]  # The number of a part, and an offset and a size in it.


class Sample(NamedTuple):
    key: str
    split: str
    labels: tuple[str, ...]
    frames: list[Frame]  # One for each copy.
    mark: int = 0


class Tables:
    def __init__(self, job: ShardJob, reports: list[str]) -> None:
        self._job = job
        self.parts: list[str] = []
        numbers: dict[Group, int] = {}
        self._buckets, self._group_numbers = [], []
        self.pixels: list[PixelSurvey] = []
        for report in (read_report(job, name) for name in reports):
            self.pixels.append(report.pixels)
            for part in report.parts:
                self.parts.append(part.name)
                self._buckets.append(np.array(part.buckets))
                found = [numbers.setdefault(group, len(numbers)) for group in part.groups]
                self._group_numbers.append(np.array(found, np.uint32))
        self.groups = list(numbers)
        self.known: set[tuple[str, str]] = set()  # The split and key of samples to pass over.
        self.leaked = 0  # Training images that a held-out split has too, as of the last walk.

    def samples(self, without: Collection[str] = ()) -> Iterator[Sample]:
        """Copies are merged, except in held-out splits, whose counts must match published ones."""
        found = self._samples(without)
        return (s for s in found if (s.split, s.key) not in self.known) if self.known else found

    def _samples(self, without: Collection[str]) -> Iterator[Sample]:
        groups = [
            (split, tuple(n for n in names if n not in without)) for split, names in self.groups
        ]
        self.leaked = 0
        for digest, copies in itertools.groupby(self._records(), key=lambda record: record[0]):
            merged: dict[str, Sample] = {}
            is_held_out = False
            for number, (_, group, frame, mark) in enumerate(copies):
                if number >= MAX_COPIES:
                    raise UserError(
                        f"The source has over {MAX_COPIES:,} copies of one image, which is the "
                        "limit. Delete them, or give one of them to --exclude."
                    )
                split, labels = groups[group]
                if not labels:
                    continue
                if split in HELD_OUT_SPLITS:
                    is_held_out = True
                    key = f"{digest}-{number}" if number else digest
                    yield Sample(key, split, labels, [frame], mark)
                elif first := merged.get(split):
                    first.frames.append(frame)
                    merged[split] = first._replace(labels=tuple({*first.labels, *labels}))
                else:
                    merged[split] = Sample(digest, split, labels, [frame], mark)
            self.leaked += is_held_out and bool(merged)
            yield from merged.values()

    def _records(self) -> Iterator[tuple[str, int, Frame, int]]:
        total = sum(int(buckets[-1]) for buckets in self._buckets)
        stride = max(1, BUCKETS // math.ceil(total / _RECORDS_IN_MEMORY)) if total else 0
        for low in range(0, BUCKETS, stride) if total else ():
            spans = [(part, low, min(low + stride, BUCKETS)) for part in range(len(self.parts))]
            with ThreadPoolExecutor(1 if self._job.work.is_local else 16) as pool:
                tables = list(pool.map(lambda span: self._read(*span), spans))
            parts = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
            table = np.concatenate(tables)
            order = np.lexsort((table["hash"][:, 1], table["hash"][:, 0]))  # Ties keep their order.
            table, parts = table[order], parts[order]
            hashes = table["hash"].astype(">u8").tobytes().hex()
            columns = (parts, table["offset"], table["size"], table["group"], table["mark"])
            for i, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
                yield hashes[32 * i : 32 * i + 32], row[3], (row[0], row[1], row[2]), row[4]

    def _read(self, part: int, low: int, high: int) -> np.ndarray:
        start, end = (int(self._buckets[part][n]) * TABLE.itemsize for n in (low, high))
        file = part_file(self._job, self.parts[part], "table")
        table = np.frombuffer(file.read(start, end) if end > start else b"", TABLE).copy()
        table["group"] = self._group_numbers[part][table["group"]]
        return table
