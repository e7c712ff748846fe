"""Stage 1, one task: list the source, cut it into map tasks, and refuse what cannot work."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from data_prep import attempts
from data_prep.labels.labelling import labels_key
from data_prep.labels.numbering import Numbering
from data_prep.layout.pattern import Layout
from data_prep.overlap import prepare_exclusions
from data_prep.reading import Reading
from data_prep.scaling import Scaling, stated_scaling
from data_prep.shard_job import VAL, ShardJob, content_key, read_json, write_json
from data_prep.sources.source import Piece, Source
from data_prep.space import check_space, stored_bytes
from vitscale.console import log, printable, progress
from vitscale.data.images import reads_heic
from vitscale.data.intensity import Intensity
from vitscale.storage import tables
from vitscale.storage.locations import Location

_TASK_FILES = 4096
_TASK_BYTES = 200_000_000


class Task(BaseModel):
    key: str
    bytes: int
    copies: str | None = None  # The name of its file of copies, if it has one.


class Scan(BaseModel):
    inputs: str  # A key of all that it was made from.
    layout: Layout
    labelled_shards: bool  # If so, the files beside them are not images to shard.
    numbering: Numbering
    exclusions: str | None
    tasks: list[Task]
    scaling: Scaling = None
    source_intensity: Intensity | None = None  # If the source is a dataset that has one.
    doubts: list[str] = []

    @classmethod
    def read(cls, job: ShardJob) -> "Scan":
        return cls(**read_json(job.work / "scan.json"))


def scan(job: ShardJob) -> Scan:
    source = Source(job.source)
    job.check_free([*filter(None, [job.split, VAL if job.val_per_class else None])])
    reading, scaling, side_inputs = Reading(job), stated_scaling(job), _side_inputs(job)
    attempts.begin(job)
    # To walk the files again takes little time, but to list the archives among them may take hours.
    earlier = Scan.read(job) if (job.work / "scan.json").exists() else None
    stamp = source.current_stamp(job.root) if earlier else ""
    if earlier and earlier.inputs == _scan_key(job, stamp, side_inputs):
        result = earlier
        job.check_free(result.layout.split_names)
        for doubt in result.doubts:
            log.warning("%s", doubt)
    else:
        result = _list(job, reading, scaling, side_inputs)
        stamp = reading.source.stamp
        write_json(job.work / "scan.json", result.model_dump())
    attempts.record(job, inputs=content_key([stamp, side_inputs]))
    attempts.claim(job, [*result.layout.split_names, *[VAL] * bool(job.val_per_class)])
    return result


def inputs_key(job: ShardJob) -> str:
    """Changes with any file that the job reads."""
    return content_key([Source(job.source).current_stamp(job.root), _side_inputs(job)])


def _side_inputs(job: ShardJob) -> str:
    classes = tables.read_bytes(Location.of(job.classes)) if job.classes else b""
    excluded = [Source(where).current_stamp(job.root) for where in job.exclude]
    return content_key([labels_key(job), hashlib.sha256(classes).hexdigest(), excluded])


def _scan_key(job: ShardJob, stamp: str, side_inputs: str) -> str:
    existing = job.existing()
    fixed = existing and existing.model_dump(exclude={"splits"})
    later = {"dataset", "check_space", "shard_bytes", "shard_samples", "val_per_class"}
    options = job.model_dump(exclude=later | {"min_per_class"})
    given = Location.of(job.source).url
    return content_key(
        [options, bool(job.val_per_class), given, stamp, side_inputs, fixed, reads_heic()]
    )


def _list(job: ShardJob, reading: Reading, scaling: Scaling, side_inputs: str) -> Scan:
    source = reading.source
    source.spool = Path(job.work.url) if job.work.is_local else None
    size = source.archive.size() if source.archive else 0
    if copying := source.needs_copying():
        check_space(job, stored_bytes(Piece("", size, "tar"), job.short_side), copies=size)
    exclusions = prepare_exclusions(job)

    tasks, output, held = [], 0, []
    with progress("list", size or None, in_bytes=True) as advance:
        for pieces, copies in _cut(reading.pieces()):
            key = content_key([source.given.url, pieces])
            task = Task(key=key, bytes=sum(p.size for p in pieces), copies=key if copies else None)
            if copies and not (job.work / "copies" / key).exists():
                (job.work / "copies" / key).write(b"".join(copies))
            copies.clear()
            if reading.labelled:
                held.append(pieces)
            else:
                write_json(job.work / "tasks" / key, pieces)
            tasks.append(task)
            output += sum(stored_bytes(piece, job.short_side) for piece in pieces)
            advance(task.bytes)

    with _noting_warnings() as doubts:
        layout = reading.conclude()
    labelled = iter(reading.labelled)
    for task, pieces in zip(tasks, held, strict=False):
        pairs = zip(pieces, labelled, strict=False)
        pieces = [revised._replace(start=piece.start) for piece, revised in pairs]
        task.key = content_key([source.given.url, pieces])
        write_json(job.work / "tasks" / task.key, pieces)
    job.check_free(layout.split_names)
    if not copying:
        check_space(job, output, copies=0)
    return Scan(
        inputs=_scan_key(job, source.stamp, side_inputs),
        layout=layout,
        labelled_shards=reading.survey.has_labelled_shards,
        numbering=reading.numbering,
        exclusions=exclusions,
        tasks=tasks,
        scaling=scaling,
        source_intensity=source.manifest.intensity if source.manifest else None,
        doubts=doubts,
    )


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """A rerun that reuses the scan gives them again."""
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            warnings.append(printable(record.getMessage()))
        return True

    log.addFilter(note)
    try:
        yield warnings
    finally:
        log.removeFilter(note)


def _cut(pieces: Iterable[tuple[Piece, bytes | None]]) -> Iterator[tuple[list[Piece], list[bytes]]]:
    """Tasks, each with the copies that it needs. They start small, to keep every worker busy."""
    task: list[Piece] = []
    copies: list[bytes] = []
    files = size = task_size = copied = 0
    for piece, data in pieces:
        if data is not None:
            piece, copied = piece._replace(start=copied), copied + len(data)
            copies.append(data)
        task.append(piece)
        files, size, task_size = files + 1, size + piece.size, task_size + piece.size
        most_bytes = min(_TASK_BYTES, 16_000_000 + size // 32)
        if len(task) >= min(_TASK_FILES, 64 + files // 32) or task_size >= most_bytes:
            yield task, copies
            task, copies, task_size, copied = [], [], 0, 0
    if task:
        yield task, copies
