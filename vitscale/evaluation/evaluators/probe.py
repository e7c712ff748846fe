"""What the probes of frozen features share: they are fitted to one split, and scored on another."""

from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.evaluator import Evaluator
from vitscale.evaluation.splits import spread

SUPPORT_SPLIT = "train"


class Probe(Evaluator):
    """An evaluator that first learns from labelled training images. The model needs no head."""

    def __init__(
        self,
        data: Dataset,
        split: str | None,
        train_images: int | None = None,
        images: int | None = None,
    ) -> None:
        """Chooses at most `train_images` of the training images, and `images` of the split."""
        if len(data.classes) < 2:
            raise UserError(f"A probe needs at least two classes, and {data.root} has one.")
        if (split or data.held_out_split()) in (None, SUPPORT_SPLIT):
            raise UserError(
                f"A probe learns from {SUPPORT_SPLIT}, so it needs another split of "
                f"{data.root} to be scored on. `vitscale shard --val-per-class N` makes one."
            )
        super().__init__(data, split)
        fitted, scored = (data.split(name).samples for name in (SUPPORT_SPLIT, self.split))
        self.train_images = min(train_images or fitted, fitted)
        self.images = min(images or scored, scored)

    def training_samples(self) -> SplitReader:
        return spread(self.dataset, SUPPORT_SPLIT, self.train_images)

    def samples(self) -> SplitReader:
        return spread(self.dataset, self.split, self.images)

    @property
    def fingerprint(self) -> str:
        return f"{self.dataset.fingerprint(SUPPORT_SPLIT)} {super().fingerprint}"
