"""Keeps Python's garbage collector from pausing a GPU's steps."""

import gc

from vitscale.training.callback import Callback, Step


class GarbageCollector(Callback):
    """Freezes all that was imported and compiled, which a full collection would otherwise walk."""

    def post_step(self, step: Step) -> None:
        trainer = self.trainer
        if step.number == trainer.first_step + 1 and trainer.engine.device.type == "cuda":
            gc.collect()
            gc.freeze()

    def close(self, error: BaseException | None) -> None:
        if self.trainer.engine.device.type == "cuda":
            gc.unfreeze()
