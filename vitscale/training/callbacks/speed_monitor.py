"""Measures how fast a run goes, and where its time and memory go."""

import time
from collections.abc import Mapping

from vitscale.distributed.devices import peak_flops, peak_memory
from vitscale.training.callback import Callback, Step
from vitscale.training.phases import phase_at


class SpeedMonitor(Callback):
    """Adds to each row the speed since the row before it, without the time spent evaluating."""

    def pre_train(self) -> None:
        engine = self.trainer.engine
        self.peak_flops = peak_flops(engine.device, engine.dtype)
        self.restart()

    def restart(self) -> None:
        self._step, self._clock = self.trainer.progress.step, self._training_clock()
        self._waited = self.trainer.seconds["data"]

    def metrics(self, step: Step) -> Mapping[str, float]:
        """The speed, and the worst rank's wait for data and memory. Collective."""
        trainer, job = self.trainer, self.trainer.job
        waited, memory = trainer.seconds["data"] - self._waited, peak_memory(trainer.group.device)
        waits, memories, peaks = trainer.group.gather([waited, memory, self.peak_flops]).T
        seconds = self._training_clock() - self._clock
        rate = (step.number - self._step) * job.recipe.train.batch_size / seconds
        self.restart()
        return {
            "images_per_second": rate,
            "mfu": rate * job.cost.flops(phase_at(job.phases, step.number)) / peaks.sum().item(),
            "data_wait": min(1.0, waits.max().item() / seconds),
            "peak_memory_gb": memories.max().item() / 1e9,
        }

    def _training_clock(self) -> float:
        return time.perf_counter() - self.trainer.seconds["evaluation"]
