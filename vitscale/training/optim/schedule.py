"""The learning rate of each step."""

import math

from vitscale.config.schema import TrainSettings


def learning_rate(step: int, steps: int, warmup_steps: int, train: TrainSettings) -> float:
    """The rate of a step, counted from 1: a linear warm-up, then decay towards `final_lr`."""
    if step <= warmup_steps:
        return train.lr * step / warmup_steps
    done = (step - 1 - warmup_steps) / (steps - warmup_steps)
    left = 1 - done if train.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.final_lr + (train.lr - train.final_lr) * left
