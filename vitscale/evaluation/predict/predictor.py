"""Labels for image files."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image

from vitscale.data.files import FileFeed, ImageFile, Stored, decoded
from vitscale.data.images import MAX_BYTES
from vitscale.data.intensity import Intensity
from vitscale.data.loader import device_batches
from vitscale.data.transforms import EvalTransform
from vitscale.errors import UserError, escaped
from vitscale.evaluation.predict.overlap import overlapped
from vitscale.models.classifier import Classifier
from vitscale.storage.locations import Location
from vitscale.weights.description import ModelInfo

_BATCH_BYTES = 32_000_000  # A batch of large files ends early, since several are read ahead.
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Prediction(NamedTuple):
    """One file's likeliest outputs, best first, or else the `error` that it caused."""

    name: str
    outputs: list[int]
    probabilities: list[float]
    passing: int = 0  # How many of them reach the threshold. All that do are there.
    error: str | None = None


@dataclass(frozen=True)
class Predictor:
    """Classifies image files in batches."""

    model: Classifier  # On its device, and in evaluation mode.
    info: ModelInfo
    top: int = 5
    threshold: float | None = None
    batch_size: int = 32
    precision: str = "fp32"
    workers: int = 0
    is_range_stated: bool = False  # Whether the user gave the intensity range.

    def predictions(
        self, groups: Iterable[Iterable[ImageFile]]
    ) -> Generator[Prediction, None, None]:
        """Yields each file's prediction, in order.

        No batch spans two groups, so a group's results depend on it alone.
        """
        info, device = self.info, next(self.model.parameters()).device
        info.outputs_for([])  # Refuses a model with no head.
        waiting: deque[list[str]] = deque()

        def spans() -> Iterator[list[ImageFile]]:
            for files in itertools.chain.from_iterable(map(self._batches, groups)):
                waiting.append([file.name for file in files])
                yield files

        feed = FileFeed(EvalTransform.of(info), info.preprocessing.intensity, self.is_range_stated)
        sizes = self.batch_size, self.workers
        batches = device_batches(feed, spans(), *sizes, info.preprocessing, device)
        with closing(batches), closing(overlapped(self._logits, batches, device)) as outputs:
            for batch, logits in outputs:
                yield from self._ranked(waiting.popleft(), logits, batch.damaged)

    def as_json(self, found: Prediction) -> dict[str, Any]:
        result: dict[str, Any] = {"image": found.name}
        if found.error:
            return result | {"error": found.error}
        labels = [self.info.classes[output] for output in found.outputs]
        best = zip(labels[: self.top], found.probabilities, strict=False)
        result["predictions"] = [{"label": label, "probability": p} for label, p in best]
        return result if self.threshold is None else result | {"labels": labels[: found.passing]}

    def _batches(self, files: Iterable[ImageFile]) -> Iterator[list[ImageFile]]:
        batch, size = [], 0
        for file in files:
            batch.append(file)
            size += file.content.size if isinstance(file.content, Stored) else len(file.content)
            if len(batch) == self.batch_size or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    @torch.no_grad()
    def _logits(self, images: torch.Tensor) -> torch.Tensor:
        dtype = _DTYPES.get(self.precision)
        with torch.autocast(images.device.type, dtype, enabled=dtype is not None):
            return self.model(images).float()

    def _ranked(
        self, names: list[str], logits: torch.Tensor, errors: dict[int, str]
    ) -> Iterator[Prediction]:
        scores, passing = _probabilities(logits, self.info), [0] * len(names)
        if self.threshold is not None:
            passing = (scores >= self.threshold).sum(1).tolist()
        best = logits.topk(min(max(self.top, *passing), len(self.info.classes))).indices
        columns = best.tolist(), scores.gather(1, best).tolist(), logits.isfinite().all(1).tolist()
        for row, (outputs, probabilities, is_finite) in enumerate(zip(*columns, strict=True)):
            if row in errors:
                yield Prediction(names[row], [], [], error=errors[row])
            elif is_finite:
                kept = max(self.top, passing[row])
                yield Prediction(names[row], outputs[:kept], probabilities[:kept], passing[row])
            else:
                remedy = "Its training may have diverged: try an earlier checkpoint."
                raise UserError(
                    f"The model's outputs for {escaped(names[row])} are not finite numbers. "
                    f"{'Use --precision bf16 or fp32.' if self.precision == 'fp16' else remedy}"
                )


def read_image(name: str, intensity: Intensity | None = None) -> Image.Image:
    """Decodes a file that has already been labelled."""
    data = Location.of(name).read(0, MAX_BYTES + 1)
    return Image.fromarray(decoded(data, intensity, is_stated=True))


def best_labels(logits: torch.Tensor, info: ModelInfo, top: int) -> list[list[dict[str, Any]]]:
    best = logits.topk(min(top, len(info.classes))).indices
    return [
        [{"label": info.classes[n], "probability": row[n].item()} for n in outputs]
        for outputs, row in zip(best.tolist(), _probabilities(logits, info).cpu(), strict=True)
    ]


def _probabilities(logits: torch.Tensor, info: ModelInfo) -> torch.Tensor:
    return logits.sigmoid() if info.loss == "sigmoid" else logits.softmax(1)
