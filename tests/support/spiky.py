"""An objective with planted batches that wreck the model."""

from vitscale.training.objective import Objective
from vitscale.training.supervised import classification


class Spiky(Objective):
    """The images at each of `positions`, and the `count` after it, teach the opposite, loudly."""

    def __init__(self, setup, positions: tuple[int, ...] = (), count: int = 24):
        super().__init__(setup)
        self.planted = [range(start, start + count) for start in positions]

    def loss(self, model, batch):
        if any(batch.positions.start in span for span in self.planted):
            wrong = (batch.labels + 1) % self.setup.architecture.classes
            return 300 * classification("softmax")(model, batch._replace(labels=wrong))
        return classification("softmax")(model, batch)
