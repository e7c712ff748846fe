"""Runs a model on the CPU while the caller decodes the next batch and stores the last."""

import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from vitscale.data.loader import Batch


def overlapped(
    forward: Callable[[Tensor], Tensor], batches: Iterable[Batch], device: torch.device
) -> Generator[tuple[Batch, Tensor], None, None]:
    """Yields each batch and its outputs, which a CPU computes in the background.

    Each half of a batch has half of the threads. A small model keeps those busier than all.
    """
    threads = torch.get_num_threads()
    if device.type != "cpu" or threads == 1:
        yield from ((batch, forward(batch.images)) for batch in batches)
        return
    torch.set_num_threads(-(-threads // 2))  # New threads take this number too.
    try:
        with ThreadPoolExecutor(2) as pool:
            started = ((batch, pool.map(forward, batch.images.chunk(2))) for batch in batches)
            # Pairing each batch with the next starts that one before this one is awaited.
            for current, _ in itertools.pairwise(itertools.chain(started, [None])):
                assert current is not None
                yield current[0], torch.cat(list(current[1]))
    finally:
        torch.set_num_threads(threads)
