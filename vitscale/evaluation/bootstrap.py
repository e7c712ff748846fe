"""Confidence intervals, from resampling the images with replacement."""

import math

import numpy as np

from vitscale.console import progress
from vitscale.evaluation.assessment import Assessment

RESAMPLES = 1000
_VALUES_AT_ONCE, _RESAMPLES_AT_ONCE = 2**21, 100


def intervals(found: Assessment, resamples: int) -> dict[str, tuple[float, float]]:
    """The central 95% of each metric's resamples, moved so that their mean is the metric.

    Repeated images bias mAP, macro F1 and the calibration error. With few images in each class
    that bias is larger than the spread, and plain percentiles would not contain the metric.

    Sampling noise adds to the calibration error and never cancels, so its lower end subtracts that.
    """
    if not resamples:
        return {}
    count, rng, parts = len(found.numbers), np.random.default_rng(0), []
    noises: list[float] = []
    rows = max(count, len(found.names), len(found.ranking.thresholds.scores))
    at_once = min(_RESAMPLES_AT_ONCE, max(1, _VALUES_AT_ONCE // rows))
    with progress("bootstrap", resamples) as advance:
        for done in range(0, resamples, at_once):
            draws = rng.integers(count, size=(min(at_once, resamples - done), count))
            weights = np.stack([np.bincount(each, minlength=count) for each in draws], axis=1)
            parts.append(found.weighted(weights.astype(np.float32)))
            noises += found.calibration.noise(weights).tolist()
            advance(len(draws))

    result, scores = {}, found.scores()
    for name in parts[0]:
        values = np.concatenate([part[name] for part in parts])
        if math.isfinite(scores[name]) and len(values := values[np.isfinite(values)]):
            ends = scores[name] + np.quantile(values, [0.025, 0.975]) - values.mean()
            if name == "ece":
                ends[0] = scores[name] - np.quantile(noises, 0.95)
            low, high = ends.clip(0, None if name == "loss" else 1).tolist()
            result[name] = min(low, scores[name]), max(high, scores[name])
    return result
