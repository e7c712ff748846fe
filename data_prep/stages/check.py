"""Stage 2, the map: check one task's images and write them ordered by a hash of their bytes.

A task writes one part, or several if it is large. A part's `.bin` holds a frame for each image
(a line of JSON, then the image), and its `.table` a TABLE record for each frame. The task's
Report is written last.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cv2
import numpy as np
from pydantic import BaseModel

from data_prep.images import Decoded, decode_fully, for_storage
from data_prep.layout.pattern import folder_of
from data_prep.overlap import Exclusions, signature
from data_prep.pixel_survey import PixelSurvey
from data_prep.samples import Sample, sample_options, samples
from data_prep.shard_job import ShardJob, content_key, read_json, write_json
from data_prep.sources.listing import has_changed
from data_prep.sources.source import LABELLED_KINDS, Piece, Source
from data_prep.stages.scan import Scan
from vitscale.data.images import BadImageError, reads_heic
from vitscale.data.manifest import HELD_OUT_SPLITS
from vitscale.errors import UserError
from vitscale.storage.locations import Location, MissingFileError

TABLE = np.dtype(
    [("hash", ">u8", (2,)), ("offset", "<u8"), ("size", "<u4"), ("group", "<u4"), ("mark", "<u8")]
)
BUCKETS = 256  # By a hash's first byte.
OVERLAP = "in an excluded set"
_PART_BYTES = 250_000_000
_PARALLEL_READS = 16

Group = tuple[str, tuple[str, ...]]  # A split and class names.


class LeftOut(NamedTuple):
    split: str
    file: str
    reason: str
    detail: str


class Part(BaseModel):
    name: str
    groups: list[Group]  # What a record's `group` means.
    buckets: list[int]  # Where each bucket starts in the table, and where the last one ends.
    files: list[tuple[str, int]]  # Each file's name and group.


class Report(BaseModel):
    parts: list[Part] = []
    rejected: list[LeftOut] = []
    excluded: list[LeftOut] = []
    pixels: PixelSurvey = PixelSurvey()


class _Frame(NamedTuple):
    digest: bytes
    file: str
    group: Group
    content: bytes
    signature: np.ndarray | None
    mark: int  # In an append: the stored image's length and CRC-32, as an index has them.


def report_names(job: ShardJob, scan: Scan) -> list[str]:
    shared = {"layout", "labelled_shards", "numbering", "exclusions", "scaling"}
    own = [
        job.seed,
        job.short_side,
        sample_options(job),
        reads_heic(),
        job.append,
    ]
    options = content_key([own, scan.model_dump(include=shared)])
    return [f"{task.key}-{options}" for task in scan.tasks]


def part_file(job: ShardJob, name: str, suffix: str) -> Location:
    return job.work / "parts" / f"{name}.{suffix}"


def read_report(job: ShardJob, name: str) -> Report:
    return Report(**read_json(part_file(job, name, "json")))


def map_task(job: ShardJob, scan: Scan, number: int, name: str) -> None:
    if not part_file(job, name, "json").exists():
        cv2.setNumThreads(0)
        write_json(part_file(job, name, "json"), _Mapper(job, scan, name).run(number).model_dump())
    if copies := scan.tasks[number].copies:
        (job.work / "copies" / copies).remove()


def stored_form(
    file: str, data: bytes, decoded: Decoded, short_side: int | None
) -> tuple[dict[str, Any], bytes]:
    """A frame's header and its image."""
    image = for_storage(data, decoded, short_side)
    header = {
        "source": file,
        "extension": image.extension,
        "width": image.width,
        "height": image.height,
    }
    return header, image.data


class _Mapper:
    def __init__(self, job: ShardJob, scan: Scan, name: str) -> None:
        self._job, self._scan, self._name, self._report = job, scan, name, Report()
        self._exclusions = Exclusions(job, scan.exclusions) if scan.exclusions else None
        numbering = scan.numbering
        self._listed = (
            set(numbering.wanted or numbering.classes or ()) if numbering.is_filter else None
        )
        self._dropped = set(numbering.dropped)

    def run(self, number: int) -> Report:
        frames, size = [], 0
        for item in self._items(number):
            try:
                frame = self._frame(item)
            except BadImageError as error:
                left_out = LeftOut(item.split, item.name, error.reason, error.detail)
                self._report.rejected.append(left_out)
                continue
            if frame:
                frames.append(frame)
                size += len(frame.content)
            if size >= _PART_BYTES:
                self._write_part(frames)
                frames, size = [], 0
        self._write_part(frames)
        return self._report

    def _frame(self, item: Sample) -> _Frame | None:
        job, (file, split, labels, _, data) = self._job, item
        if isinstance(data, BadImageError):
            raise data
        if not labels:
            raise BadImageError("no class", "it has no class folder or label")
        names = sorted({self._scan.numbering.name(label) for label in labels})
        kept = [
            n for n in names if n not in self._dropped and (not self._listed or n in self._listed)
        ]
        if not kept:
            self._report.excluded.append(LeftOut(split, file, "class not listed", names[0]))
            return None
        exclusions = self._exclusions if split not in HELD_OUT_SPLITS else None
        if exclusions and (match := exclusions.exact(data)):
            self._report.excluded.append(LeftOut(split, file, OVERLAP, match))
            return None
        decoded = decode_fully(data, job.short_side, self._scan.scaling)
        self._report.pixels.add(file, decoded)
        if decoded.span:  # The write stage converts it, once the range is known.
            header, content = {"source": file}, data
        else:
            header, content = stored_form(file, data, decoded, job.short_side)
        return _Frame(
            hashlib.sha256(b"%d:" % job.seed + data).digest()[:16],
            file,
            (split, tuple(kept)),
            json.dumps(header).encode() + b"\n" + content,
            signature(decoded.pixels) if exclusions else None,
            len(content) << 32 | zlib.crc32(content) if job.append else 0,
        )

    def _write_part(self, frames: list[_Frame]) -> None:
        if self._exclusions:
            matches = iter(
                self._exclusions.matches([f.signature for f in frames if f.signature is not None])
            )
            judged = [(f, None if f.signature is None else next(matches)) for f in frames]
            self._report.excluded += [
                LeftOut(f.group[0], f.file, OVERLAP, m) for f, m in judged if m
            ]
            frames = [frame for frame, match in judged if not match]
        if not frames:
            return
        groups = {group: n for n, group in enumerate(dict.fromkeys(f.group for f in frames))}
        files = [(frame.file, groups[frame.group]) for frame in frames]
        frames = sorted(frames, key=lambda frame: frame.digest)
        table = np.zeros(len(frames), TABLE)
        table["hash"] = np.frombuffer(b"".join(f.digest for f in frames), ">u8").reshape(-1, 2)
        table["group"] = [groups[frame.group] for frame in frames]
        table["size"] = [len(frame.content) for frame in frames]
        table["mark"] = [frame.mark for frame in frames]
        table["offset"] = table["size"].cumsum() - table["size"]
        buckets = np.searchsorted([frame.digest[0] for frame in frames], range(BUCKETS + 1))
        name = f"{self._name}-{len(self._report.parts)}"
        part_file(self._job, name, "bin").write(b"".join(frame.content for frame in frames))
        part_file(self._job, name, "table").write(table.tobytes())
        part = Part(name=name, groups=list(groups), buckets=buckets.tolist(), files=files)
        self._report.parts.append(part)

    def _items(self, number: int) -> Iterator[Sample]:
        job, scan, task = self._job, self._scan, self._scan.tasks[number]
        source, copies = Source.of(job), job.work / "copies" / str(task.copies)
        pieces = [Piece(*fields) for fields in read_json(job.work / "tasks" / task.key)]
        copied = b""
        if task.copies:
            try:
                copied = copies.read()
            except MissingFileError:
                (job.work / "scan.json").remove()
                raise UserError(f"{copies} has gone from scratch. Run the command again.") from None

        for piece in pieces:
            if piece.kind == "skipped folder" and (split := scan.layout.place(folder_of(piece))[0]):
                self._report.excluded.append(LeftOut(split, piece.name, piece.kind, piece.note))

        def read(piece: Piece) -> Iterator[Sample]:
            copy = (
                copied[piece.start : piece.start + piece.size] if piece.stored == "copy" else None
            )
            return samples(job, source, scan.layout, scan.labelled_shards, piece, copy)

        if source.given.is_local or any(p.kind in (*LABELLED_KINDS, "tar") for p in pieces):
            for piece in pieces:
                yield from read(piece)
        else:  # One request for each image, so several at a time.
            with ThreadPoolExecutor(_PARALLEL_READS) as pool:
                for found in pool.map(lambda piece: list(read(piece)), pieces):
                    yield from found
        _refuse_changed_archives(source, pieces)


def _refuse_changed_archives(source: Source, pieces: list[Piece]) -> None:
    """The scan's offsets would give other images than its names. A loose file is read as it is."""
    packed = (p for p in pieces if p.stored != "file" or p.kind in ("tar", *LABELLED_KINDS))
    for name, piece in {piece.home or piece.name: piece for piece in packed}.items():
        if has_changed(source.home_of(piece), piece.stamp):
            raise UserError(f"{name} has changed since it was listed. Run this command again.")
