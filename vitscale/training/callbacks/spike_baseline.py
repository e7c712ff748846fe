"""Tells a loss spike from the run's ordinary noise.

Only the global batch's loss and gradient norm are read, and the baseline is saved with the run, so
every layout and every resume finds the same spikes.
"""

import math

Baseline = dict[str, float]

_WARMUP_STEPS = 5  # A baseline judges nothing until it has seen this many,
_LEARNING_STEPS = 20  # and only gross spikes until this many.
_WINDOW_STEPS = 50
# The least rise of the loss, over its highest mean so far, and the least factor of the norm.
_ORDINARY, _GROSS = (0.05, 4), (2, 100)
_RECENT_STEPS = 10
_RECOVERED = 0.01  # A loss is back if it is within its noise, or this share of its highest mean.
_CLIP_STDS = 3  # In standard deviations: the most that one step counts for in the baseline.


def is_spike(baseline: Baseline, loss: float, norm: float, threshold: float) -> bool:
    if baseline.get("steps", 0) < _WARMUP_STEPS:
        return False
    return any(
        value - baseline[name] > max(threshold * baseline[f"{name}_variance"] ** 0.5, least)
        for name, value, least in _signals(baseline, loss, norm)
    )


def updated(baseline: Baseline, loss: float, norm: float) -> Baseline:
    """The baseline with its moving means and variances updated.

    A spike hardly moves them, but a lasting change does in time.
    """
    steps = baseline.get("steps", 0) + 1
    new, weight = {**baseline, "steps": steps}, 1 / min(steps, _WINDOW_STEPS)
    for name, value, least in _signals(baseline, loss, norm):
        mean, variance = baseline.get(name, value), baseline.get(f"{name}_variance", 0)
        reach = max(_CLIP_STDS * variance**0.5, least / 2) if steps > _WARMUP_STEPS else math.inf
        change = max(-reach, min(value - mean, reach))
        new[name] = mean + weight * change
        new[f"{name}_variance"] = (1 - weight) * (variance + weight * change**2)
    new["highest_loss"] = max(baseline.get("highest_loss", 0), abs(new["loss"]))
    return new


def with_ordinary_loss(baseline: Baseline, loss: float) -> Baseline:
    """The baseline with the level and noise of the last few steps updated.

    Its own mean and variance lag behind a falling loss.
    """
    weight = 1 / _RECENT_STEPS
    level = (1 - weight) * baseline.get("recent_loss", loss) + weight * loss
    jump = loss - baseline.get("last_loss", loss)  # Unlike a deviation, it has little of the trend.
    variance = (1 - weight) * baseline.get("recent_variance", 0) + weight * jump**2 / 2
    return {**baseline, "recent_loss": level, "recent_variance": variance, "last_loss": loss}


def watched(baseline: Baseline, step: int) -> Baseline:
    """Notes a spike that begins at `step`, and the level that the loss must come back to."""
    noise = baseline.get("recent_variance", baseline["loss_variance"]) ** 0.5
    margin = max(noise, _RECOVERED * baseline["highest_loss"])
    level = baseline.get("recent_loss", baseline["loss"]) + margin
    return {**baseline, "watched_step": step, "watched_level": level}


def unwatched(baseline: Baseline) -> Baseline:
    return {name: value for name, value in baseline.items() if not name.startswith("watched_")}


def unsettled(baseline: Baseline) -> Baseline:
    """The baseline, set to learn a new level quickly when the loss may move for a good reason."""
    return {**baseline, "steps": min(baseline.get("steps", 0), _WARMUP_STEPS)}


def _signals(baseline: Baseline, loss: float, norm: float) -> list[tuple[str, float, float]]:
    """The watched signals.

    Each has a name, a value, and the least rise that matters however steady it has been.
    """
    share, factor = _GROSS if baseline.get("steps", 0) < _LEARNING_STEPS else _ORDINARY
    return [
        ("loss", loss, share * baseline.get("highest_loss", 0)),
        ("log_norm", math.log(norm + 1e-30), math.log(factor)),
    ]
