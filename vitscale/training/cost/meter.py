"""How fast a run goes, and where its time and memory go."""

import time
from collections.abc import Iterator
from typing import TypeVar

import torch

from vitscale.distributed.devices import peak_flops, peak_memory
from vitscale.distributed.group import Group

T = TypeVar("T")


class Meter:
    """Measures from one `restart` or `read` to the next `read`."""

    def __init__(self, group: Group, batch_size: int, dtype: torch.dtype) -> None:
        self._group, self._batch_size = group, batch_size
        self.peak_flops = peak_flops(group.device, dtype)
        self.restart(0)

    def restart(self, step: int) -> None:
        self._step, self._started, self._waited = step, time.perf_counter(), 0.0

    def wait_for(self, batches: Iterator[T]) -> T:
        started = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - started
        return batch

    def read(self, step: int, loss: torch.Tensor, image_flops: float) -> dict[str, float]:
        """Collective. The loss is averaged over the ranks; waiting and memory are the worst."""
        memory = peak_memory(self._group.device)
        ranks = self._group.gather([loss.item(), self._waited, memory, self.peak_flops])
        seconds = time.perf_counter() - self._started
        rate = (step - self._step) * self._batch_size / seconds
        self.restart(step)
        return {
            "loss": ranks[:, 0].mean().item(),
            "images_per_second": rate,
            "mfu": rate * image_flops / ranks[:, 3].sum().item(),
            "data_wait": min(1.0, ranks[:, 1].max().item() / seconds),
            "peak_memory_gb": ranks[:, 2].max().item() / 1e9,
        }
