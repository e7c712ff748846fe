"""An objective with planted batches that wreck the model, and the spike monitor on its own."""

from types import SimpleNamespace
from unittest import mock

from vitscale.runs.lineage import DataPosition
from vitscale.training.callback import Step
from vitscale.training.callbacks.spike_monitor import SpikeMonitor
from vitscale.training.supervised import Supervised
from vitscale.weights.description import Progress


class Spiky(Supervised):
    """The images at each of `positions`, and the `count` after it, teach the opposite, loudly."""

    def __init__(self, setup, positions: tuple[int, ...] = (), count: int = 24):
        super().__init__(setup)
        self.planted = [range(start, start + count) for start in positions]

    def loss(self, model, batch):
        if any(batch.positions.start in span for span in self.planted):
            wrong = (batch.labels + 1) % self.setup.architecture.classes
            return 300 * super().loss(model, batch._replace(labels=wrong))
        return super().loss(model, batch)


def monitored(losses, recipe, rollbacks=()):
    """The steps of the spikes that a run with these losses goes past. It may raise RollBack."""
    monitor, position = SpikeMonitor(), DataPosition(rollbacks=rollbacks)
    phases = [SimpleNamespace(steps=range(len(losses)))]
    job = SimpleNamespace(recipe=recipe, data_position=position, phases=phases, parent=None)
    monitor.trainer = mock.Mock(job=job, progress=Progress(), tags={})
    monitor.pre_train()
    for number, loss in enumerate(losses, 1):
        monitor.post_step(Step(number, False, 0.1, loss, 1.0, True, True, {}))
    return monitor.trainer.progress.spikes
