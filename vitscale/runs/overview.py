"""Finds the runs under a folder or a bucket, and says how each stands."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, NamedTuple

from vitscale.console import log
from vitscale.data.manifest import WORK_FOLDER, Manifest
from vitscale.errors import DamagedFileError, UserError, VitscaleError
from vitscale.runs.folder import RunFolder, RunRecord, checkpoint_folder, whole_checkpoints
from vitscale.runs.lock import state_of_holder
from vitscale.runs.metrics import last_row
from vitscale.storage.locations import Location, MissingFileError
from vitscale.weights.description import Description, Progress

_PARALLEL_REQUESTS = 32


class Standing(NamedTuple):
    """A run's state, progress and best score."""

    path: str
    state: Literal["running", "stopped", "failed", "finished"]
    step: int
    steps: int
    seconds_left: float | None  # At its latest speed.
    best_top1: float | None
    best_step: int | None
    parent: str | None
    parent_step: int | None
    best_metric: str
    best_value: float | None


def standing(run: RunFolder) -> Standing:
    record, is_finished = RunRecord.read(run.root), run.is_finished()
    state = "finished" if is_finished else state_of_holder(run.root)
    saved = Description.read(run.final).progress if is_finished else _newest_progress(run)
    row, parent = {} if is_finished else last_row(run.metrics), record.parent
    logged = 0 if state == "stopped" else row.get("step", 0)
    step = max(saved.step, logged, parent.step if parent else 0)
    steps, rate = record.setting("train.steps"), row.get("images_per_second")
    left = (steps - step) * record.setting("train.batch_size") / rate if rate else None
    origin: tuple[str | None, int | None] = (parent.path, parent.step) if parent else (None, None)
    best = saved.best_top1, saved.best_step
    return Standing(
        str(run.root), state, step, steps, left, *best, *origin, saved.best_metric, saved.best_value
    )


def standings(folder: Location) -> list[Standing]:
    """The state of each run under a folder, sorted by path.

    A run that cannot be read is named in a warning.
    """
    if not folder.is_folder():
        raise UserError(f"There is no folder at {folder}. Name the one that holds your runs.")
    found, level, seen = list[Standing](), [folder], {folder.resolved()}
    with ThreadPoolExecutor(1 if folder.is_local else _PARALLEL_REQUESTS) as pool:
        while level:
            visits, level = list(pool.map(_visit, level)), []
            for run, inner in visits:
                found += filter(None, [run])
                for each in inner:
                    if (real := each.resolved()) not in seen:  # Links may lead in a circle.
                        seen.add(real)
                        level.append(each)
    return sorted(found, key=lambda run: run.path)


def _visit(folder: Location) -> tuple[Standing | None, list[Location]]:
    """The run that is there, or else the folders to look into."""
    try:
        entries = folder.entries()
        if RunRecord.FILE in entries:
            return standing(RunFolder(folder)), []
    except VitscaleError as error:
        log.warning("%s is left out. %s", folder, error)
        return None, []
    if entries.keys() & {Manifest.FILE, WORK_FOLDER}:
        return None, []
    return None, [folder / n for n, size in entries.items() if size is None and n[0] != "."]


def _newest_progress(run: RunFolder) -> Progress:
    for step in whole_checkpoints(run.root):
        with suppress(DamagedFileError, MissingFileError):  # A live run may have just deleted it.
            return Description.read(checkpoint_folder(run.root, step)).progress
    return Progress()
