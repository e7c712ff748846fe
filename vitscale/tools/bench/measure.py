"""Takes a job's steps for some seconds, and finds where their time goes."""

import itertools
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from vitscale.console import log
from vitscale.distributed.devices import device_memory
from vitscale.distributed.group import Group
from vitscale.distributed.signals import StopRequest
from vitscale.errors import Stopped
from vitscale.models.classifier import Classifier
from vitscale.tools.plan.bench_report import PARTS, Report
from vitscale.training.job import Job
from vitscale.training.objective import Objective
from vitscale.training.session import started_engine
from vitscale.training.steps import Step, Steps


class Stopwatch:
    """Called as each part of a step ends. On a GPU it reads the GPU's clock, and does not wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self("")

    def __call__(self, part: str) -> None:
        now: Any = time.perf_counter()
        if self._on_gpu:
            (now := torch.cuda.Event(enable_timing=True)).record()
        self._marks.append((part, now))

    def milliseconds(self) -> dict[str, float]:
        if self._on_gpu:
            torch.cuda.synchronize()
        totals = dict.fromkeys(PARTS, 0.0)
        for (_, start), (part, end) in itertools.pairwise(self._marks):
            totals[part] += start.elapsed_time(end) if self._on_gpu else 1e3 * (end - start)
        return totals


def measure(
    job: Job,
    build_model: Callable[[], Classifier],
    objective: Objective,
    group: Group,
    seconds: float,
    stop: StopRequest,
) -> Report:
    """Collective. The first steps compile, and the next use up what the loader made meanwhile."""
    device, on_gpu, numbers = group.device, group.device.type == "cuda", itertools.count(1)
    with (
        started_engine(job, build_model, group, objective) as (engine, state),
        closing(Steps(job, engine, objective, group, steps_done=0)) as steps,
    ):
        skipped, flops = 0, job.cost.flops(job.phases[0])

        def take_for(duration: float) -> tuple[int, Step]:
            nonlocal skipped
            deadline = time.monotonic() + duration
            while True:
                number = next(numbers)
                step = steps.take(number, lambda: [stop.signal, time.monotonic() >= deadline])
                skipped += not engine.step_was_applied
                if average := job.recipe.train.average:
                    state.update_average(average, number)
                stopping, is_time = step.news.max(0)
                if stopping:
                    raise Stopped("Stopped before the measurement was complete.")
                if is_time:
                    return number, step

        take_for(0)
        warm, _ = take_for(seconds / 4)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        group.gather([0])  # The clocks start together, with the devices idle.
        engine.clock = stopwatch = Stopwatch(device)
        steps.meter.restart(warm)
        skipped = 0
        last, step = take_for(seconds)
        speed = steps.meter.read(last, step.loss, flops)
        parts = group.gather(list(stopwatch.milliseconds().values())).mean(0) / (last - warm)
        if skipped and group.world.is_leader:
            log.warning("%d of the steps had no finite gradient, and so no update.", skipped)

        return Report(
            images_per_second=speed["images_per_second"],
            mfu=speed["mfu"],
            data_wait=speed["data_wait"],
            peak_memory_gb=speed["peak_memory_gb"],
            step_ms=dict(zip(PARTS, parts.tolist(), strict=True)),
            steps=last - warm,
            model=job.model.architecture.name,
            gflops_per_image=flops / 1e9,
            data=str(job.dataset.root),
            device=torch.cuda.get_device_name(device) if on_gpu else "cpu",
            peak_tflops=steps.meter.peak_flops / 1e12,
            device_memory_gb=device_memory(device) / 1e9,
            ranks=job.ranks,
            nodes=group.world.nodes,
            batch_size=job.recipe.train.batch_size,
            micro_batch_size=job.layout.micro_batch_size,
            zero_stage=job.layout.zero_stage,
            precision=engine.precision,
            compile=engine.compiler.enabled,
            activation_checkpointing=job.recipe.train.activation_checkpointing,
            workers=steps.workers,
        )
