"""Measures the links between the ranks, and judges them against what a recipe sends."""

import time

import torch
import torch.distributed as dist

from vitscale.config.schema import Recipe
from vitscale.console import counted
from vitscale.distributed.devices import device_memory, peak_flops
from vitscale.distributed.group import Group
from vitscale.distributed.hardware import GPU
from vitscale.errors import UserError
from vitscale.tools.plan.speed import Cluster, step_time
from vitscale.tools.plan.workload import workload
from vitscale.training.engine.precision import DTYPES, choose_precision

SLOW_REMEDY = (
    "Run this with NCCL_DEBUG=INFO: NET/Socket in the log means that NCCL is not using InfiniBand "
    "(see docs/cluster.md). If the network is what it should be, use train.gradient_dtype=bf16, "
    "fewer nodes, or a larger batch."
)
_MOST_WAITING = 1 / 3  # Of a step.
_USUAL_MFU = 0.4


def bus_bandwidth(group: Group) -> float:
    """The bytes a second that each rank sends in a large all-reduce. Collective."""
    ranks, size = group.world.size, 256_000_000 if group.device.type == "cuda" else 16_000_000
    times = []
    for _ in range(4):
        data = torch.ones(size // 4, device=group.device)
        group.gather([data[0].item()])
        started = time.perf_counter()
        dist.all_reduce(data)
        if data[-1].item() != ranks:
            raise RuntimeError("An all-reduce gave a wrong sum.")
        times.append(time.perf_counter() - started)
    return size * 2 * (ranks - 1) / ranks / min(times)


def judge_bandwidth(recipe: Recipe, group: Group, bandwidth: float, ranks: int) -> tuple[bool, str]:
    """Whether `bandwidth` is enough for the recipe on `ranks` such devices, and why."""
    world, device = group.world, group.device
    if ranks > world.size and world.nodes == 1:
        raise UserError("a job of several nodes needs a measurement on at least two.")
    precision = choose_precision(recipe.train.precision, device)
    train = recipe.train.model_copy(update={"precision": precision})
    work = workload(recipe.model_copy(update={"train": train}), None, None)
    tflops = peak_flops(device, DTYPES[precision]) / 1e12
    gpu = GPU("", tflops, device_memory(device) / 1e9, link_gb_per_s=bandwidth / 1e9)
    step = step_time(work, Cluster("", gpu, 1, ranks, _USUAL_MFU, network_gbit=0))
    waiting = step.communication / step.total
    return waiting <= _MOST_WAITING, (
        f"{work.model.name} on {counted(ranks, 'rank')} would wait for it {waiting:.0%} of the time"
    )
