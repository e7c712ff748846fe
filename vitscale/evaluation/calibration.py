"""How far a model's probabilities are from the rates at which it is right."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BINS = 15  # Of equal width, as in Guo et al. (arXiv 1706.04599).


class Calibration(NamedTuple):
    gaps: np.ndarray  # For each image and bin, the sum of the outcomes less the probabilities.
    totals: np.ndarray  # For each bin: the predictions, and their probabilities and outcomes.

    def error(self, weights: np.ndarray) -> np.ndarray:
        """The expected calibration error, for each resample's column of the images' weights."""
        return np.abs(self.gaps.T @ weights).sum(0) / self.totals[:, 0].sum()

    def noise(self, weights: np.ndarray) -> np.ndarray:
        """The error that each resample would have if the model were perfectly calibrated."""
        return self.error(weights - 1)

    def curve(self) -> np.ndarray:
        """For each bin that is not empty: its predictions, mean probability and mean outcome."""
        filled = self.totals[self.totals[:, 0] > 0]
        return np.column_stack([filled[:, 0], filled[:, 1:] / filled[:, :1]])


def binned(probabilities: Tensor, outcomes: Tensor) -> Tensor:
    """From (images, predictions) to (images, BINS, 3), with the columns of `totals`."""
    bins = (probabilities * BINS).ceil_().long().sub_(1).clamp_(0, BINS - 1)
    sums = torch.zeros(3, len(bins), BINS, dtype=torch.float64, device=bins.device)
    sums[0].scatter_add_(1, bins, sums.new_ones(()).expand_as(bins))
    sums[1].scatter_add_(1, bins, probabilities.double())
    sums[2].scatter_add_(1, bins, outcomes.double())
    return sums.permute(1, 2, 0)
