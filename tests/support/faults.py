"""Training whose loss is spoiled on the last rank at some steps."""

import json
import sys
from pathlib import Path

import torch

from tests.support.runs import changed_loss, train

FAULTS = {
    "nan": lambda loss: loss * torch.nan,
    "infinite-loss": lambda loss: loss + torch.inf,  # Its gradient is finite.
    "infinite-gradient": lambda loss: loss + (loss - loss.detach()).sqrt(),  # Its value is finite.
}


def train_with_fault(words, fault, steps):
    def spoiled(loss, batch):
        step, place = divmod(batch.positions.stop, 24)
        return FAULTS[fault](loss) if place == 0 and step in steps else loss

    with changed_loss(spoiled):
        train(words)


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        train_with_fault(*case)
