"""model.json: what a folder of weights holds. A checkpoint is such a folder with more in it."""

import hashlib
import re
from dataclasses import fields
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError, model_validator

from vitscale.config import Loss, Resolution
from vitscale.console import log
from vitscale.data.class_list import read_class_list
from vitscale.documents import Document, UnknownFieldError
from vitscale.errors import DamagedFileError, UserError, some
from vitscale.models.config import Architecture
from vitscale.storage import Location

HUB = "hf://"
MODEL = "model"  # The kind of file that holds weights. Other kinds hold optimizer state.
AVERAGE = "average"  # The kind that holds a checkpoint's averaged weights.
OBJECTIVE = "objective."  # Tensors that only the training objective uses have names that start so.


class Preprocessing(BaseModel):
    """Pixels in [0, 1] become (pixel - mean) / std. See EvalTransform for `crop`."""

    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    crop: float | None = None
    filter: Literal["bilinear", "bicubic"] = "bilinear"
    # The values of images deeper than 8 bits that are black and white, as in the training data.
    intensity: tuple[float, float] | None = Field(
        default=None, exclude_if=lambda value: value is None
    )


class ModelInfo(BaseModel):
    """All that is needed, besides the tensors, to use a model."""

    architecture: Architecture
    preprocessing: Preprocessing
    loss: Loss
    classes: list[str]

    def renamed(self, file: str | None) -> Self:
        """With the outputs named by a file's lines."""
        if file is None:
            return self
        names = read_class_list(file, distinct=False)  # ImageNet has two classes called crane.
        if len(names) != len(self.classes):
            raise UserError(
                f"{file} has {len(names):,} names, but the model has {len(self.classes):,} outputs."
            )
        return self.model_copy(update={"classes": names})

    def at(self, resolution: object) -> Self:
        """At a resolution as users give it: 384, "384x512" or (384, 512). None changes nothing."""
        if resolution is None:
            return self
        try:
            architecture = self.architecture.at(TypeAdapter(Resolution).validate_python(resolution))
        except ValidationError:
            raise UserError(
                f"A resolution looks like 384 or 384x512, not {resolution!r}."
            ) from None
        except ValueError as error:
            raise UserError(str(error)) from None
        return self.model_copy(update={"architecture": architecture})

    def outputs_for(self, classes: list[str], option: str = "--classes") -> list[int]:
        """The model's output for each of a dataset's classes, matched by name."""
        outputs = {name: output for output, name in enumerate(self.classes)}
        if not self.classes:
            raise UserError("These weights have no head, so they cannot classify. Fine-tune them.")
        twice = {name for output, name in enumerate(self.classes) if outputs[name] != output}
        if ambiguous := sorted(twice.intersection(classes)):
            raise UserError(
                f"Several outputs are called {some(ambiguous)}. Name them with {option}."
            )
        if unknown := [name for name in classes if name not in outputs]:
            raise UserError(
                f"The model has no output for {len(unknown)} of the dataset's classes: "
                f"{some(unknown)}.\nIts own are {some(self.classes)}. "
                f"Name its outputs with {option}, or fine-tune a new head on this dataset."
            )
        return [outputs[name] for name in classes]


class TensorFile(BaseModel):
    name: str
    kind: str
    tensors: list[str]
    sha256: str


class Progress(BaseModel):
    """The counters of a run."""

    step: int = 0
    skipped_steps: int = 0
    damaged_samples: int = 0
    best_top1: float | None = None
    best_step: int | None = None
    loss_scaler: dict[str, float] = {}
    validated_on: str | None = None  # What `best_top1` was measured on.


class Description(Document):
    FILE: ClassVar = "model.json"
    FORMAT: ClassVar = "vitscale-weights"
    VERSION: ClassVar = 2

    progress: Progress
    files: list[TensorFile]
    model: ModelInfo

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_unknown_fields(cls, content: Any, validate: Any) -> Any:
        """Without a setting that it was trained with, a model would compute something else."""
        description = validate(content)
        if isinstance(content, dict) and isinstance(stated := content["model"], dict):
            known = {
                "architecture": {field.name for field in fields(description.model.architecture)},
                "preprocessing": set(Preprocessing.model_fields),
            }
            parts = (part for part in known if isinstance(stated[part], dict))
            if unknown := [f"{p}.{key}" for p in parts for key in stated[p] if key not in known[p]]:
                raise UnknownFieldError(some(unknown))
        return description

    @property
    def oldest_version(self) -> int:
        return 2 if self.model.preprocessing.intensity else 1

    @property
    def weight_files(self) -> list[TensorFile]:
        return [file for file in self.files if file.kind == MODEL]

    @property
    def fingerprint(self) -> str:
        digests = "".join(file.sha256 for file in self.weight_files)
        return hashlib.sha256(digests.encode()).hexdigest()[:16]


def checkpoint_folder(run: Location, step: int) -> Location:
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoint_steps(run: Location) -> list[int]:
    """The steps that have a folder, committed or not, newest first."""
    names = (re.fullmatch(r"step-(\d{8,})", name) for name in (run / "checkpoints").entries())
    return sorted((int(name[1]) for name in names if name), reverse=True)


def is_foreign(where: str) -> bool:
    """Whether WEIGHTS are another library's: a hub name, a file, or a folder with config.json."""
    if where.startswith(HUB):
        return True
    given = Location.of(where)
    if given.is_folder():
        return (given / "config.json").exists() and not Description.is_in(given)
    return given.exists() and not _is_own_file(given)


def _is_own_file(file: Location) -> bool:
    return file.name.endswith(".safetensors") and Description.is_in(file.parent)


def locate_weights(where: str | Location) -> tuple[Location, Description]:
    """Resolve a weights folder, a checkpoint or a run (its final weights, or else its latest)."""
    given = Location.of(where)
    if not given.is_folder() and _is_own_file(given):
        given = given.parent
    for folder in (given, given / "final"):
        if Description.is_in(folder):
            return folder, Description.read(folder)
    for step in checkpoint_steps(given):
        if Description.is_in(folder := checkpoint_folder(given, step)):
            try:
                description = Description.read(folder)
            except DamagedFileError as error:
                log.warning("%s", error)
                continue
            log.info("%s has not finished: using its checkpoint at step %d.", given, step)
            return folder, description
    problem = "it holds no finished model or checkpoint" if given.exists() else "it does not exist"
    raise UserError(
        f"There are no weights at {given}: {problem}.\n"
        "Give a run, a checkpoint, a transformers or timm folder, a .npz, or hf://owner/name."
    )
