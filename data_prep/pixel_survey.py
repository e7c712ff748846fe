"""What decoding shows about a source as a whole: its intensity range, and whether it has masks."""

from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from data_prep.images import Decoded
from data_prep.layout.pattern import Layout
from data_prep.masks import looks_like_mask, refuse_masks
from data_prep.scaling import DeepImages, Scaling, choose_range
from data_prep.shard_job import ShardJob
from data_prep.sources.selection import EVERYTHING
from data_prep.spelling import is_annotation_file
from vitscale.data.intensity import Intensity

_LEAST_MASKS = 0.05  # Of the images. Fewer are taken for plain drawings.


class PixelSurvey(BaseModel):
    """One task's findings."""

    images: int = 0
    deep: DeepImages = DeepImages()
    masks: list[str] = []  # The files that look, or are named, like masks.

    def add(self, file: str, decoded: Decoded) -> None:
        self.images += 1
        if decoded.depth:
            self.deep.add(file, decoded.depth)
        if looks_like_mask(decoded.pixels, decoded.is_jpeg) or is_annotation_file(file):
            self.masks.append(file)


def review_pixels(
    job: ShardJob,
    layout: Layout,
    scaling: Scaling,
    surveys: Sequence[PixelSurvey],
    files: Iterable[str],
) -> Intensity | None:
    """The dataset's intensity range. Stops if that is in doubt, or if some `files` are masks."""
    masks = {file for survey in surveys for file in survey.masks}
    images = sum(survey.images for survey in surveys)
    if EVERYTHING not in job.include and _LEAST_MASKS * images < len(masks) < images:
        refuse_masks(job, layout, masks, list(files))
    return choose_range(job, scaling, DeepImages.merged(survey.deep for survey in surveys))
