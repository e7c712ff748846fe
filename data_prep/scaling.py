"""Settles a dataset's one range for images deeper than 8 bits, and says if it ruins some."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from data_prep.shard_job import ShardJob
from vitscale.console import counted, log
from vitscale.data.intensity import FEW_LEVELS, Intensity, intensity_text, parse_intensity
from vitscale.errors import UserError

# With None, 16-bit images keep their upper 8 bits, and other deep ones are treated as with "auto".
Scaling = Intensity | Literal["auto"] | None
_DIM_LEVELS = 64  # What 14 bits of 16 leave.


def stated_scaling(job: ShardJob) -> Scaling:
    """A later split takes the dataset's range."""
    existing = job.existing()
    fixed = existing.intensity if existing else None
    if job.intensity in (None, "auto"):
        return fixed or ("auto" if job.intensity else None)
    stated = parse_intensity(str(job.intensity))
    if fixed and stated != fixed:
        raise UserError(
            f"{job.root} already has the intensity range {intensity_text(fixed)}. "
            "Leave out --intensity."
        )
    return stated


def joined(ranges: Iterable[Intensity | None]) -> Intensity | None:
    found = [each for each in ranges if each]
    return (min(low for low, _ in found), max(high for _, high in found)) if found else None


def settled_range(
    job: ShardJob, scaling: Scaling, found: Intensity | None, has_scaled: bool
) -> Intensity | None:
    """`found` spans the images that await the range. `has_scaled` is whether others did not."""
    intensity = scaling if isinstance(scaling, tuple) else found
    if found:
        intensity = found[0], found[1] if found[1] > found[0] else found[0] + 1
        option = f"--intensity {intensity_text(intensity)}"
        if has_scaled:
            raise UserError(
                "The source has 16-bit images, and also float, signed or 32-bit ones, which span "
                f"{intensity_text(found)}. Give them one range with --intensity."
            )
        if scaling:
            log.info("The images' values span the range of %s.", option)
        else:
            log.warning(
                "The source has float, signed or 32-bit images. They are scaled to 8 bits from "
                "their lowest and highest value, as with %s. Give that or another range.",
                option,
            )
    existing = job.existing()
    if intensity and existing and not existing.intensity:
        log.warning("The earlier splits of %s were stored without an intensity range.", job.root)
    return intensity


def warn_of_lost_detail(job: ShardJob, levels: Counter[int], intensity: Intensity | None) -> None:
    """`levels` counts the deep images by `levels_kept`."""
    if job.intensity and not levels:
        log.warning("--intensity changed no image, as none is deeper than 8 bits.")
    most = _DIM_LEVELS if levels and max(levels) <= _DIM_LEVELS else FEW_LEVELS
    if flat := sum(count for kept, count in levels.items() if kept <= most):
        log.warning(
            "%s kept at most %d of 256 levels, and may look nearly black or flat, with the "
            "intensity range %s. Shard into a new folder with --intensity %s.",
            *(counted(flat, "image"), most, intensity_text(intensity or (0.0, 65535.0))),
            "LOW,HIGH for the values that matter" if intensity else "auto, or LOW,HIGH",
        )
