"""Chooses a dataset's one intensity range for the images that are deeper than 8 bits."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from data_prep.ambiguity import AmbiguousError
from data_prep.shard_job import ShardJob
from vitscale.console import counted, log
from vitscale.data.intensity import (
    FEW_LEVELS,
    SIXTEEN_BITS,
    Depth,
    Intensity,
    intensity_text,
    parse_intensity,
)
from vitscale.errors import UserError

# "auto": the images await the range that spans them all. None: the dataset has no range, so 16-bit
# images keep their upper 8 bits, and other deep ones await one.
Scaling = Intensity | Literal["auto"] | None
_RUINED_LEVELS = 4
_STEPS = 4  # Images are binned by their contrast, in so many steps for each doubling.


class _Bin(NamedTuple):
    """Images of about the same contrast."""

    images: int
    bulk: Intensity  # It spans the bulk of each one's values.
    example: str


class DeepImages(BaseModel):
    """A summary of the images that are deeper than 8 bits."""

    span: Intensity | None = None
    images: int = 0
    sixteen_bit: int = 0  # Those that are unsigned 16-bit.
    bins: dict[int, _Bin] = {}

    def add(self, file: str, depth: Depth) -> None:
        self.span = joined([self.span, depth.span])
        self.images += 1
        self.sixteen_bit += depth.is_16_bit
        if depth.bulk:
            step = math.floor(_STEPS * math.log2(depth.bulk[1] - depth.bulk[0]))
            self._add_bin(step, _Bin(1, depth.bulk, file))

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        whole = cls()
        for part in parts:
            whole.span = joined([whole.span, part.span])
            whole.images += part.images
            whole.sixteen_bit += part.sixteen_bit
            for step, images in part.bins.items():
                whole._add_bin(step, images)
        return whole

    def flattened_by(self, intensity: Intensity, levels: int) -> list[_Bin]:
        """The images that the range leaves with at most so many of the 256 levels."""
        low, high = intensity
        return [
            each
            for step, each in sorted(self.bins.items())
            if 2 ** (step / _STEPS) * 255 <= levels * (high - low)
            or not (each.bulk[0] < high and each.bulk[1] > low)
        ]

    def typical_range(self) -> Intensity | None:
        """A range that spans most of the images, unless their contrasts are too far apart."""
        reach = _STEPS * math.log2(256 / FEW_LEVELS)
        windows = [
            [each for step, each in self.bins.items() if first <= step < first + reach]
            for first in sorted(self.bins)
        ]
        best = max(windows, key=_count, default=[])
        is_most = 2 * _count(best) > _count(self.bins.values())
        return joined(each.bulk for each in best) if is_most else None

    def _add_bin(self, step: int, new: _Bin) -> None:
        if old := self.bins.get(step):
            bulk = min(old.bulk[0], new.bulk[0]), max(old.bulk[1], new.bulk[1])
            new = _Bin(old.images + new.images, bulk, min(old.example, new.example))
        self.bins[step] = new


def _count(bins: Iterable[_Bin]) -> int:
    return sum(each.images for each in bins)


def stated_scaling(job: ShardJob) -> Scaling:
    """The scaling that the job or its dataset states. A later split takes the dataset's range."""
    existing = job.existing()
    fixed = existing.intensity if existing else None
    if job.intensity in (None, "auto"):
        return fixed or ("auto" if job.intensity or not existing else None)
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


def choose_range(job: ShardJob, scaling: Scaling, deep: DeepImages) -> Intensity | None:
    """The range to store the images with. Stops if it would flatten them, unless it was stated."""
    fixed = scaling if isinstance(scaling, tuple) else None
    if deep.span is None:
        if job.intensity:
            log.warning("--intensity changed no image, as none is deeper than 8 bits.")
        return fixed
    low, high = deep.span
    span = low, high if high > low else low + 1
    if job.intensity:
        return fixed or span
    is_16_bit = deep.sixteen_bit == deep.images
    if not fixed and 0 < deep.sixteen_bit < deep.images:
        evidence = "The source has 16-bit images, and also float, signed or 32-bit ones."
        raise _unclear_range(job, evidence, deep, span, None)
    if scaling is None and not is_16_bit:
        evidence = f"The new images need an intensity range, and {job.root} was made without one."
        raise _unclear_range(job, evidence, deep, span, None)
    fills_16_bits = is_16_bit and (scaling is None or 2 * (high - low) > SIXTEEN_BITS[1])
    intensity = fixed or (SIXTEEN_BITS if fills_16_bits else span)

    # Some images may be much fainter than the rest, since their brightness is part of the signal.
    flat = deep.flattened_by(intensity, FEW_LEVELS)
    ruined = deep.flattened_by(intensity, _RUINED_LEVELS)
    total = _count(deep.bins.values())
    evidence = (
        f"With the intensity range {intensity_text(intensity)}, {_count(flat):,} of "
        f"{counted(total, 'image')} keep at most {FEW_LEVELS} of 256 levels"
    )
    if 2 * _count(flat) > total or 10 * _count(ruined) > total:
        if scaling == "auto" and not (is_16_bit or deep.typical_range()):
            log.info("No one intensity range suits most images, so each is scaled by its own.")
            return None
        evidence += f". {flat[0].example} is one of them."
        raise _unclear_range(job, evidence, deep, intensity, fixed)
    if flat:
        log.warning("%s, as they are much fainter than the others: %s", evidence, flat[0].example)
    return intensity if scaling else None


def refuse_unscaled(job: ShardJob, deep: DeepImages) -> None:
    """Stop `index` if 16-bit images would be nearly black, as it loads their upper 8 bits."""
    flat = deep.flattened_by(SIXTEEN_BITS, FEW_LEVELS)
    if 2 * _count(flat) > _count(deep.bins.values()):
        evidence = (
            f"{counted(_count(flat), 'image')}, such as {flat[0].example}, use little of their 16 "
            "bits and would be nearly black, since index cannot rescale them."
        )
        raise AmbiguousError(job, evidence, {"To make scaled copies": {}})


def _unclear_range(
    job: ShardJob, evidence: str, deep: DeepImages, intensity: Intensity, fixed: Intensity | None
) -> AmbiguousError:
    text = intensity_text(intensity)
    readings: dict[str, dict[str, Any]] = {
        f"To store the values {text} as black and white": {"intensity": text}
    }
    if typical := deep.typical_range():
        changes: dict[str, Any] = {"intensity": "{:g},{:g}".format(*typical)}
        if fixed:  # A dataset has one range.
            description = "To give these images a dataset of their own"
            changes |= {"dataset": f"{job.dataset.rstrip('/')}-2", "append": False}
        else:
            description = "To keep the contrast of most images, and clip the other values"
        readings[description] = changes
    return AmbiguousError(job, evidence, readings)
