"""What a step of l16_i21k costs on many ranks, beside its budgets. It needs no GPU and no images.

The training loop runs as rank 0 of PyTorch's fake process group, whose collectives move nothing.
The loader reads from a store that counts its requests, and pretends to hold ImageNet-21k.
"""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import fake_ranks
import harness
import storage_load


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = harness.parser(__doc__, reads_images=False)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--counts", action="store_true", help="time nothing")
    parser.add_argument("--no-storage", action="store_true", help="leave the loader's rows out")
    options = parser.parse_args()

    rows = []
    loads = {} if options.no_storage else in_own_process(storage_load.measure, options.set)
    for ranks, (requests, share) in loads.items():
        rows.append(harness.limit_row(f"storage requests, {ranks} ranks", requests, 200))
        rows.append(harness.limit_row(f"bytes read / bytes used, {ranks} ranks", share, 1.2))
    exposed, waits = in_own_process(fake_ranks.counts, 64, options.set)
    rows.append(harness.limit_row("bytes a parameter outside backward, 64 ranks", exposed, 2.5))
    rows.append(harness.limit_row("waits of the host for the device", waits, 1))
    if not options.counts:
        ratio = in_own_process(fake_ranks.host_time, 256, options.set)
        rows.append(
            harness.limit_row("host time / bare forward and backward, 256 ranks", ratio, 1.3)
        )
    harness.show(rows, options.json)
    if missed := [row["name"] for row in rows if row["ratio"] < 1]:
        sys.exit(f"Over budget: {'; '.join(missed)}")
