"""Ranged reads from MinIO for each second of this process's CPU time, signed and through s3fs.

The sizes are those of one sample at a short side of 256, of a block of 32 such samples, and of a
block of originals. The loader makes the first kind with data.balance, or on sorted shards.
"""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from s3_proxy import proxied_s3

from vitscale.storage.locations import Location
from vitscale.storage.signed_reads import SWITCH_VARIABLE

FILE_BYTES, ROUNDS = 64_000_000, 5
READS = {32_000: 600, 1_000_000: 150, 3_500_000: 50}  # In each round, by their size.


def rate(file: Location, size: int, signed: bool) -> float:
    os.environ[SWITCH_VARIABLE] = str(int(signed))
    starts = [number * size % (FILE_BYTES - size) for number in range(READS[size])]
    began = time.process_time()
    with ThreadPoolExecutor(8) as pool:
        received = sum(pool.map(lambda start: len(file.read(start, start + size)), starts))
    return received / size / (time.process_time() - began)


if __name__ == "__main__":
    options, rows = harness.parser(__doc__, reads_images=False).parse_args(), []
    with tempfile.TemporaryDirectory() as folder, proxied_s3(Path(folder)):
        file = Location("s3://lab/shard")
        file.write(os.urandom(FILE_BYTES))
        for size in READS:
            rounds = [[rate(file, size, signed) for signed in (True, False)] for _ in range(ROUNDS)]
            ours, peer = map(statistics.median, zip(*rounds, strict=True))
            rows.append(harness.rate_row(f"reads of {size // 1000:,} kB", ours, peer))
    harness.show(rows, options.json)
