"""How fast a run goes, and where its time and memory go."""

import resource
import time
from collections.abc import Iterator
from typing import TypeVar

import psutil
import torch

from vitscale import hardware
from vitscale.training.group import Group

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


def device_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The datasheet's rate for a known GPU in 16 bits; otherwise that of a timed matrix product."""
    on_gpu = device.type == "cuda"
    gpu = hardware.identify(torch.cuda.get_device_name(device)) if on_gpu else None
    if gpu and dtype != torch.float32:
        return gpu.tflops * 1e12
    size = 8192 if on_gpu else 768 if dtype == torch.float32 else 128  # CPUs may emulate 16 bits.
    matrix, times = torch.ones(size, size, device=device, dtype=dtype), []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
