"""Makes sharding a transaction: one writer at a time, and nothing in the way of the next.

A command holds the dataset's lock. It also keeps a record, its attempt, of the splits that it may
have begun to write. The record outlives a kill, so the next command knows which files to clear,
and it tells the jobs of a SLURM chain, which hold no lock between them, when they were superseded.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import BaseModel

from data_prep.shard_job import (
    ATTEMPTS,
    EXCLUDED,
    LOCK,
    PREVIEW,
    REJECTS,
    ShardJob,
    content_key,
    is_partial_file,
    is_shard_file,
    read_json,
    remove_if_empty,
    unpublished_files,
    write_json,
)
from data_prep.top_files import restore_top_files
from vitscale.console import log
from vitscale.console.redaction import redact
from vitscale.data.manifest import WORK_FOLDER, Manifest
from vitscale.errors import UserError
from vitscale.runs.lock import RunLock
from vitscale.storage.locations import Location, MissingFileError


class SupersededError(UserError):
    """Another command now has the right to write."""


class Attempt(BaseModel):
    split: str | None  # With `scratch`, it says where the work in progress is.
    scratch: str | None
    options: str  # A key of the command.
    source: str  # A key of the source's path.
    inputs: str = ""  # A key of the content of all that it reads.
    splits: list[str] = []  # Those whose folders it may have written to.
    plan: str = ""  # A key of the shards that are to be written.
    publishing: list[str] = []  # The splits that it is adding to the manifest.
    appending: str = ""  # A key of the manifest that an append is about to write.

    @classmethod
    def of(cls, job: ShardJob) -> Self:
        return cls(
            split=job.split,
            scratch=redact(Location.of(job.scratch).url) if job.scratch else None,
            options=content_key(job.model_dump(exclude={"check_space", "dataset"})),
            source=content_key(Location.of(job.source).url),
        )

    @property
    def name(self) -> str:
        return content_key([self.split, self.scratch])

    def is_in(self, manifest: Manifest) -> bool:
        if self.appending:
            return self.appending == content_key(manifest.model_dump())
        return bool(self.publishing) and set(self.publishing) <= manifest.splits.keys()


def read_attempt(job: ShardJob) -> Attempt | None:
    try:
        return Attempt(**read_json(_folder(job) / Attempt.of(job).name))
    except MissingFileError:
        return None


def begin(job: ShardJob) -> None:
    """Take over the work of any earlier attempt in the same place."""
    attempt, earlier = Attempt.of(job), read_attempt(job)
    if earlier and earlier.appending and (existing := job.existing()):
        restore_top_files(job.root, existing)
    attempt.splits = earlier.splits if earlier else []
    if attempt != earlier:
        _write(job, attempt)


def own_attempt(job: ShardJob, plan: str | None = None) -> Attempt:
    attempt = read_attempt(job)
    if (
        not attempt
        or attempt.options != Attempt.of(job).options
        or plan not in (None, attempt.plan)
    ):
        raise SupersededError(f"Another command has taken over {job.root}, so this one has ended.")
    return attempt


def record(job: ShardJob, **fields: object) -> None:
    _write(job, own_attempt(job).model_copy(update=fields))


def claim(job: ShardJob, splits: Iterable[str]) -> None:
    """Take the right to write these splits from any other unfinished attempt."""
    record(job, splits=sorted({*own_attempt(job).splits, *splits}))
    mine = own_attempt(job)
    discard_others(job, lambda other: not set(other.splits).isdisjoint(mine.splits))


def discard_others(job: ShardJob, is_superseded: Callable[[Attempt], bool]) -> None:
    for other in _all(job):
        if other.name != Attempt.of(job).name and is_superseded(other):
            log.info("Clearing what an unfinished command with other options left in %s.", job.root)
            discard(job, other, keep=job.work)


def discard(job: ShardJob, attempt: Attempt, keep: Location | None = None) -> None:
    """Delete all of an attempt that is not in the manifest. Its record goes last."""
    existing = job.existing()
    for split in attempt.splits:
        for name in unpublished_files(job.root, existing, split):
            if is_shard_file(split, name):
                (job.root / split / name).remove()
        remove_if_empty(job.root / split)
    if attempt.appending and existing:
        restore_top_files(job.root, existing)
    if attempt.splits and not existing:
        for name in (REJECTS, EXCLUDED, PREVIEW):
            (job.root / name).remove()
    for folder in (_folder(job), *[job.root] * bool(attempt.splits or attempt.publishing)):
        for name in filter(is_partial_file, folder.entries()):
            (folder / name).remove()
    is_own = attempt.name == Attempt.of(job).name
    place = {} if is_own else {"split": attempt.split, "scratch": attempt.scratch}
    work = job.model_copy(update=place).work
    if work != keep and (is_own or "***" not in work.url):  # A record holds no credentials.
        work.remove()
    (_folder(job) / attempt.name).remove()
    remove_if_empty(_folder(job))
    remove_if_empty(job.root / WORK_FOLDER)


def finish_published(job: ShardJob, inputs: Callable[[], str]) -> bool:
    """Clear up after commands that were killed once their splits were in the manifest.

    Returns whether one of them was this very command, on inputs that have not changed since.
    """
    existing, is_done = job.existing(), False
    for attempt in _all(job) if existing else ():
        if existing and attempt.is_in(existing):
            is_done |= attempt.options == Attempt.of(job).options and attempt.inputs == inputs()
            discard(job, attempt)
    return is_done


@contextmanager
def locked(job: ShardJob, wait: bool = False) -> Iterator[Callable[[], None]]:
    """Hold the dataset's lock. Yields a function that raises if the lock has been lost."""
    folder, is_new = job.root / WORK_FOLDER / LOCK, not job.root.exists()
    lock = _acquire(job, folder, wait)

    def check() -> None:
        try:
            lock.check()
        except UserError:
            raise SupersededError(f"Another command has taken over {job.root}.") from None

    try:
        yield check
    finally:
        lock.close()
        for name in (folder / "locks").entries():
            if not (name.isdecimal() and int(name) > lock.number):
                (folder / "locks" / name).remove()
        for emptied in (folder / "locks", folder, folder.parent, *[job.root] * is_new):
            remove_if_empty(emptied)


def _acquire(job: ShardJob, folder: Location, wait: bool) -> RunLock:
    while True:
        try:
            return RunLock(folder)
        except UserError as error:
            if not str(error).startswith("Another job"):
                raise
            if not wait:
                raise UserError(
                    f"Another command is writing {job.root}. Wait until it has ended, or stop it."
                ) from None
        time.sleep(10)


def _folder(job: ShardJob) -> Location:
    return job.root / WORK_FOLDER / ATTEMPTS


def _all(job: ShardJob) -> list[Attempt]:
    return [Attempt(**content) for content in job.attempts()]


def _write(job: ShardJob, attempt: Attempt) -> None:
    write_json(_folder(job) / attempt.name, attempt.model_dump())
