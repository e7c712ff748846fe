"""Finds the fastest of the settings that leave the mathematics alone, one setting at a time."""

from collections.abc import Callable, Iterator

from vitscale.console import log
from vitscale.tools.plan.bench_report import Report, Trial
from vitscale.training.cost.layout import micro_batch_size

_WORTH_CHANGING = 1.02  # Less than that may be noise.


def tune(
    first: Report, measure: Callable[[list[str]], Report | None], cores: int, is_vit: bool
) -> Report:
    """The report of the fastest settings, with all the trials.

    `measure` gives None for overrides that cannot run. `cores` are those of one rank.
    """
    best, kept = first, dict[str, object]()
    trials = [Trial(overrides=[], images_per_second=first.images_per_second)]

    def best_so_far() -> Report:
        return best

    for key, values in _choices(best_so_far, cores, is_vit):
        for value in values:
            overrides = [f"{name}={each}".lower() for name, each in (kept | {key: value}).items()]
            log.info("Trying %s", " ".join(overrides))
            found = measure(overrides)
            rate = found.images_per_second if found else None
            trials.append(Trial(overrides=overrides, images_per_second=rate))
            if found and found.images_per_second > _WORTH_CHANGING * best.images_per_second:
                best, kept[key] = found.model_copy(update={"overrides": overrides}), value
    return best.model_copy(update={"trials": trials})


def _choices(
    best: Callable[[], Report], cores: int, is_vit: bool
) -> Iterator[tuple[str, list[object]]]:
    """Each key's other values, given the best settings so far. The loader comes first."""
    on_gpu = best().device != "cpu"
    if best().data_wait > 0.02 and best().workers < (most := max(1, cores - 1)):
        yield "data.workers", [most]
    if best().activation_checkpointing:
        others = ["selective"] if best().activation_checkpointing is True else []
        yield "train.activation_checkpointing", [*others, False]
    now = best()
    limits = 2 * now.micro_batch_size, max(1, now.micro_batch_size // 2)
    sizes = {micro_batch_size(now.batch_size, now.ranks, limit) for limit in limits}
    yield "train.micro_batch_size", [*sorted(sizes - {now.micro_batch_size}, reverse=True)]
    now = best()
    if (
        now.zero_stage == 3
        or now.batch_size > now.ranks * now.micro_batch_size > now.micro_batch_size
    ):
        yield "train.zero_stage", [stage for stage in (1, 2) if stage != now.zero_stage]
    yield "train.compile", [not best().compile]
    if on_gpu and is_vit and best().precision != "fp32":
        yield "train.attention", ["cudnn", "flash"]
