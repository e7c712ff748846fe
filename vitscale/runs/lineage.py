"""Where a run came from, and where in the data that and its rollbacks have put its steps."""

from typing import Self

from pydantic import BaseModel

from vitscale.runs.migration import Conventions, conventions_of


class Parent(BaseModel, frozen=True):
    """The checkpoint that a fork began from."""

    id: str | None  # None for a checkpoint that had been taken out of its run's folder.
    path: str  # Of the run, or of such a checkpoint.
    step: int
    version: int  # Of the format that the first ancestor began in, which decides random draws.
    changes: dict[str, str]  # What the fork changed, by key.

    @property
    def conventions(self) -> Conventions:
        return conventions_of(self.version)


class DataPosition(BaseModel, frozen=True):
    """How a run departs from "step s trains on the positions from s times the batch size"."""

    order_batch_size: int | None = None  # What the sample order was laid out for, if another.
    offset: int = 0  # Added to every position.
    extra_images: int = 0  # Trained on before the fork, less its step times the batch size.
    # Each is a number of steps done, and the batches that are then skipped.
    passed: tuple[tuple[int, int], ...] = ()
    rollbacks: tuple[int, ...] = ()  # The step of each spike that this run has rolled back.

    def shift(self, steps_done: int, batch_size: int) -> int:
        """The offset of the next step's positions."""
        return self.offset + batch_size * sum(n for at, n in self.passed if at <= steps_done)

    def rolled_back(self, spike: int, steps_done: int) -> Self:
        """The position after a rollback.

        The step after `steps_done` then takes the batch that came after the spike's.
        """
        passed = (*self.passed, (steps_done, spike - steps_done))
        return self.model_copy(update={"passed": passed, "rollbacks": (*self.rollbacks, spike)})

    def forked(self, step: int, before: int, now: int, same_order: bool) -> "DataPosition":
        """The position for a fork at `step`, from the batch size `before` to `now`."""
        if same_order and before == now:
            return self.model_copy(update={"rollbacks": ()})
        surplus = step * (before - now)
        data_position = DataPosition(extra_images=self.extra_images + surplus)
        if not same_order:
            return data_position
        place = {
            "order_batch_size": self.order_batch_size or before,
            "offset": self.shift(step, before) + surplus,
        }
        return data_position.model_copy(update=place)
