"""The keys of a recipe, with their types and defaults. docs/recipes.md describes each one."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from vitscale.errors import UserError
from vitscale.models.config import Placement, Position, named_size


def parse_resolution(value: Any) -> Any:
    """224, "224x320" or [224, 320], as (height, width)."""
    if isinstance(value, str):
        value = value.lower().split("x") if "x" in value.lower() else [value, value]
    return [value, value] if isinstance(value, int) else value


def parse_list(value: Any) -> Any:
    """5, "1,5" or [1, 5], as a list."""
    return value if isinstance(value, list | tuple) else str(value).replace(",", " ").split()


def _parse_freeze(value: Any) -> Any:
    if isinstance(value, bool):  # Not to be taken for a number of blocks.
        return "backbone" if value else None
    return value.lower() if isinstance(value, str) else value


Count = Annotated[int, Field(gt=0)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Resolution = Annotated[tuple[Count, Count], BeforeValidator(parse_resolution)]
Word = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Loss = Literal["softmax", "sigmoid"]
KnownDataset = Literal["imagenet-21k", "imagenet-1k", "cifar-10", "oxford-pets"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class DataSettings(Section):
    root: str | None = None
    train_split: str = "train"
    val_split: str | None = None
    holdout: Rate = 0
    subset: Share = 1
    workers: Whole | None = None
    max_damaged: Rate = 0.01
    cache_dir: str | None = None
    cache_gb: Positive = 100
    planned_for: Annotated[KnownDataset | None, Word] = None


class AugmentSettings(Section):
    crop: bool = True
    min_area: Share = 0.05
    flip: bool = True
    randaugment_ops: Whole = 0
    randaugment_magnitude: Annotated[float, Field(ge=0, le=30)] = 10
    mixup: NonNegative = 0
    cutmix: NonNegative = 0


class ModelSettings(Section):
    name: str | None = None
    resolution: Resolution | None = None
    patch: Count | None = None
    width: Count | None = None
    depth: Count | None = None
    heads: Count | None = None
    mlp: Count | None = None
    pre_logits: bool | None = None
    pool: Annotated[Literal["token", "mean"] | None, Word] = None
    position: Annotated[Position | None, Word] = None
    position_at: Annotated[Placement | None, Word] = None
    stride: Count | None = None
    stages: tuple[Count, ...] | None = None
    channels: Count | None = None
    activation: Annotated[Literal["gelu_tanh", "gelu"] | None, Word] = None
    norm_eps: Positive | None = None
    dropout: Rate = 0
    drop_path: Rate = 0

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        if name is not None:
            named_size(name)
        return name

    def architecture(self) -> dict[str, Any]:
        """The architecture's fields that the recipe states: the named size, then single keys."""
        stated = self.model_dump(exclude={"name"}, exclude_none=True)
        return {**(named_size(self.name) if self.name else {}), **stated}


class TransferSettings(Section):
    interpolation: Annotated[Literal["bilinear", "bicubic"], Word] = "bilinear"
    head: Annotated[Literal["linear", "mlp", "keep"], Word] = "linear"
    classes: str | None = None
    freeze: Annotated[Literal["backbone"] | Whole | None, BeforeValidator(_parse_freeze)] = None


class TrainSettings(Section):
    steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count = 4096
    micro_batch_size: Annotated[Count | Literal["auto"], Word] = 128
    objective: Annotated[Literal["supervised", "masked_patch"], Word] = "supervised"
    loss: Annotated[Loss, Word] = "softmax"
    label_smoothing: Rate = 0

    optimizer: Annotated[Literal["adamw", "sgd", "muon"], Word] = "adamw"
    lr: Positive = 1e-3
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    momentum: Rate = 0.9
    weight_decay: NonNegative = 0
    clip: NonNegative = 0
    schedule: Annotated[Literal["cosine", "linear"], Word] = "cosine"
    final_lr: NonNegative = 0
    warmup_steps: Whole | None = None
    warmup_fraction: Rate | None = None
    layer_decay: Share = 1
    average: Rate = 0

    patch_drop: Rate = 0
    start_resolution: Resolution | None = None
    full_from: Share = 0.8

    zero_stage: Annotated[Literal["auto"] | Annotated[int, Field(ge=1, le=3)], Word] = "auto"
    precision: Annotated[Precision, Word] = "auto"
    gradient_dtype: Annotated[Literal["fp32", "bf16"], Word] = "fp32"
    compile: Annotated[Literal["auto"] | bool, Word] = "auto"
    fp8: bool = False
    attention: Annotated[Literal["auto", "cudnn", "flash", "efficient", "math"], Word] = "auto"
    activation_checkpointing: Annotated[bool | Literal["selective"], Word] = False
    profile: Whole = 0

    log_every: Count = 50
    checkpoint_every: Count | None = None
    checkpoint_minutes: Positive | None = 30
    keep_checkpoints: Count = 3
    keep_best: bool = True
    max_skipped_steps: Count = 25
    timeout_minutes: Positive = 30

    def total_steps(self, samples: int) -> int:
        if self.steps is not None:
            return self.steps
        if self.epochs is None:
            raise UserError("The recipe has no duration. Set train.steps or train.epochs.")
        return math.ceil(self.epochs * samples / self.batch_size)


class EvalSettings(Section):
    every: Count | None = None
    crop: Share | None = None


class FewshotSettings(Section):
    data: str | None = None
    split: str | None = None
    shots: Annotated[tuple[Count, ...], BeforeValidator(parse_list), Field(min_length=1)] = (5,)
    seeds: Count = 3
    every: Count | None = None


class SweepSettings(Section):
    """Only `vitscale sweep` reads these."""

    grid: dict[str, Any] = {}
    variants: list[dict[str, Any]] = []
    metric: str | None = None
    x: str | None = None


class RunSettings(Section):
    dir: str | None = None


class TrackingSettings(Section):
    enabled: bool = True
    uri: str | None = None
    experiment: str | None = None
    parent: str | None = None


class Recipe(Section):
    seed: Whole = 0
    init: str | None = None
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings = ModelSettings()
    transfer: TransferSettings = TransferSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    fewshot: FewshotSettings = FewshotSettings()
    sweep: SweepSettings = SweepSettings()
    run: RunSettings = RunSettings()
    tracking: TrackingSettings = TrackingSettings()
    deepspeed: dict[str, Any] = {}


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            if not isinstance(branch.get(section), dict):
                branch[section] = {}
            branch = branch[section]
        branch[name] = value
    return tree
