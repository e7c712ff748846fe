"""Compares every file of a dataset with the manifest."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from vitscale.console import progress
from vitscale.data.manifest import Dataset, Shard
from vitscale.storage.locations import Location, MissingFileError

_CHUNK = 32_000_000


def verify(dataset: Dataset, workers: int = 8) -> list[str]:
    """A sentence for each file that is missing or has changed."""

    def check(shard: Shard) -> list[str]:
        found = (
            _problem(shard.tar(dataset.root), shard.sha256, shard.bytes),
            _problem(dataset.root / shard.index, shard.index_sha256, shard.index_bytes),
        )
        return [problem for problem in found if problem]

    shards = [shard for split in dataset.manifest.splits.values() for shard in split.shards]
    problems = []
    with progress("verify", len(shards)) as advance, ThreadPoolExecutor(workers) as pool:
        for found in pool.map(check, shards):
            problems += found
            advance(1)
    return problems


def _problem(file: Location, sha256: str, size: int) -> str | None:
    try:
        actual = file.size()
    except MissingFileError:
        return f"{file} is missing."
    if actual != size:
        return f"{file} has {actual:,} bytes and should have {size:,}."
    digest = hashlib.sha256()
    for start in range(0, size, _CHUNK):
        digest.update(file.read(start, min(start + _CHUNK, size)))
    return None if digest.hexdigest() == sha256 else f"{file} has changed: its checksum differs."
