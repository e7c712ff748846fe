"""Warns of whatever makes a run slower than it could be."""

import time
from collections.abc import Mapping

from vitscale.console import counted, log
from vitscale.data.demand import cache_warning
from vitscale.training.callback import Callback

# The log says so when ranks have waited this share of the time for their loader, for this long.
STARVED_SHARE, STARVED_SECONDS = 0.2, 30.0


class BottleneckMonitor(Callback):
    """Judges the layout before the first step, and then watches the loader. For the leader."""

    def __init__(self) -> None:
        self._starved_since: float | None = None
        self._warn_after = STARVED_SECONDS

    def pre_train(self) -> None:
        job, loader, group = self.trainer.job, self.trainer.loader, self.trainer.group
        on_gpu = group.device.type == "cuda"
        warnings = job.layout.warnings(job.cost.blocks, loader.image_seconds if on_gpu else None)
        if on_gpu and loader.workers < min(loader.cores, 16):
            warnings.append(
                f"Each GPU has {counted(loader.workers, 'loader worker')}, and may need "
                f"{loader.cores}. Give each rank more cores (--cpus-per-gpu, data.workers), "
                "or shard with --short-side."
            )
        cache, epochs = job.sampling.cache, job.images_after(job.steps) / job.samples
        if cache and (warning := cache_warning(cache.held_share, group.world.nodes, epochs)):
            warnings.append(warning)
        for warning in warnings:
            log.warning("%s", warning)

    def log_metrics(self, row: Mapping[str, float]) -> None:
        if (share := row.get("data_wait")) is None:
            return
        now = time.monotonic()
        if share < STARVED_SHARE or self._starved_since is None:  # A first row has the start-up.
            self._starved_since = now
        elif now - self._starved_since >= self._warn_after:
            self._starved_since, self._warn_after = now, 4 * self._warn_after + 60
            log.warning(
                "The loader is the bottleneck: a rank waits for it %.0f%% of the time. Give it "
                "more cores (data.workers), shards made with --short-side, or data.cache_dir.",
                100 * share,
            )
