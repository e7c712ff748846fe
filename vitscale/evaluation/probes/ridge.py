"""Ridge regression from frozen features to targets of +1 and -1, in closed form."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

RIDGE = 1024.0
CONSTANT = 100.0  # The bias's input. It is large so that the penalty hardly holds the bias back.


class Ridge(NamedTuple):
    """A fitted ridge regression, with the mean and std that standardise its features."""

    mean: Tensor
    std: Tensor
    weights: Tensor  # (width + 1, classes)

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, classes: int) -> Self:
        features = features.double()
        mean, std = features.mean(0), features.std(0, correction=0) + 1e-5
        x = F.pad((features - mean) / std, (0, 1), value=CONSTANT)
        penalty = RIDGE * torch.eye(min(x.shape), dtype=x.dtype, device=x.device)
        if len(x) < x.shape[1]:  # The dual form has the smaller system.
            targets = 2 * F.one_hot(labels, classes).double() - 1
            return cls(mean, std, x.T @ torch.linalg.solve(x @ x.T + penalty, targets))
        # x^T targets, without the targets: they would be vast with many classes.
        moments = 2 * x.new_zeros(classes, x.shape[1]).index_add(0, labels, x) - x.sum(0)
        return cls(mean, std, torch.linalg.solve(x.T @ x + penalty, moments.T))

    def scores(self, features: Tensor) -> Tensor:
        return F.pad((features - self.mean) / self.std, (0, 1), value=CONSTANT) @ self.weights
