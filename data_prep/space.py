"""How much room sharding needs, checked before the work."""

import shutil
from pathlib import Path

from data_prep.shard_job import TRAIN, ShardJob
from data_prep.sources.source import Piece
from vitscale.console import byte_size, log
from vitscale.data.manifest import HELD_OUT_SPLITS
from vitscale.errors import UserError
from vitscale.storage.locations import Location

TAR_BYTES_A_SAMPLE = 2_800  # Three headers, the label, the JSON and padding.
_TYPICAL_IMAGE_BYTES = 90_000  # In ImageNet-21k.


def stored_bytes(piece: Piece, short_side: int | None) -> int:
    """Roughly what a piece comes to in shards. How many images a tar holds is not yet known."""
    images = 1 if piece.kind == "image" else piece.size / _TYPICAL_IMAGE_BYTES
    shrunk = images * 0.45 * short_side**2 if short_side else piece.size
    return round(min(piece.size, shrunk) + images * TAR_BYTES_A_SAMPLE)


def check_space(job: ShardJob, output: int, copies: int) -> None:
    """Log the room that is needed, and refuse a disk that lacks it.

    Scratch holds the checked images until the end. Copies of pieces go as they are checked.
    """
    scratch = max(output, copies)
    log.info(
        "This needs about %s of scratch space in %s, and %s for the dataset.",
        *(byte_size(scratch), job.work, byte_size(output)),
    )
    if not job.check_space:
        return
    needs = [(job.work, scratch), (job.root, output)]
    if job.work.is_local and job.root.is_local and _disk(job.work)[0] == _disk(job.root)[0]:
        needs = [(job.work, max(copies, 2 * output))]
    for folder, needed in needs:
        if folder.is_local and needed > (free := _disk(folder)[1] + _already_written(job, folder)):
            raise UserError(
                f"Sharding needs about {byte_size(needed)} at {folder}, where there is room for "
                f"{byte_size(free)}.\nMake room, put --scratch on another disk, shrink the images "
                "with --short-side, or try anyway with --no-check-space."
            )


def _disk(folder: Location) -> tuple[int, int]:
    """The device that holds a folder, or would, and its free bytes."""
    path = next(p for p in (Path(folder.url), *Path(folder.url).parents) if p.exists())
    return path.stat().st_dev, shutil.disk_usage(path).free


def _already_written(job: ShardJob, folder: Location) -> int:
    """The bytes on a folder's disk that were written by an attempt that is being resumed."""
    existing = job.existing()
    unfinished = {job.split} if job.split else {TRAIN, *HELD_OUT_SPLITS}
    places = [
        job.work,
        *(job.root / s for s in unfinished if not existing or s not in existing.splits),
    ]
    here = (Path(p.url) for p in places if p.is_local and _disk(p)[0] == _disk(folder)[0])
    return sum(file.lstat().st_size for place in here for file in place.rglob("*"))
