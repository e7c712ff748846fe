"""How a step is spread over the ranks, what that costs the host, and when it wastes the GPUs."""

from dataclasses import dataclass
from typing import Self

from vitscale.config.keys import flatten
from vitscale.config.schema import Recipe
from vitscale.console import counted
from vitscale.models.config import Architecture

# The `deepspeed` settings that zero/lean.py obeys, or that do not concern it, by prefix.
_LEAN_SETTINGS = (
    "gradient_clipping",
    "fp16.",
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_",
    "steps_per_print",
)
_MANY_RANKS = 32

# The host's time to launch work on a GPU. These are estimates, at 16 microseconds an operation.
_EAGER_BLOCK_SECONDS, _COMPILED_BLOCK_SECONDS = 0.7e-3, 0.5e-3  # Forward and backward.
_UPDATE_SECONDS = 3e-3
_ZERO_3_SLICE_SECONDS = 55e-6  # For each block and rank, as measured on a fake process group.


@dataclass(frozen=True)
class Layout:
    recipe: Recipe
    ranks: int
    micro_batch_size: int

    @property
    def accumulation(self) -> int:
        return self.recipe.train.batch_size // (self.ranks * self.micro_batch_size)

    @property
    def zero_stage(self) -> int:
        """With one micro-batch, stage 2 sends no more than stage 1. With more, it sends each."""
        if (stage := self.recipe.train.zero_stage) != "auto":
            return stage
        return 2 if self.ranks > 1 and self.accumulation == 1 else 1

    def at_stage(self, stage: int) -> Self:
        train = self.recipe.train.model_copy(update={"zero_stage": stage})
        recipe = self.recipe.model_copy(update={"train": train})
        return type(self)(recipe, self.ranks, self.micro_batch_size)

    @property
    def settings_for_deepspeed_alone(self) -> list[str]:
        """With any of these, DeepSpeed reduces the gradients and steps in its own way."""
        settings = flatten(self.recipe.deepspeed)
        if settings.get("zero_optimization.overlap_comm"):
            del settings["zero_optimization.overlap_comm"]
        return [f"deepspeed.{key}" for key in settings if not key.startswith(_LEAN_SETTINGS)]

    @property
    def is_lean(self) -> bool:
        """Whether zero/lean.py reduces the gradients and steps."""
        return self.zero_stage < 3 and not self.settings_for_deepspeed_alone

    def compiles(self, on_gpu: bool) -> bool:
        """Under ZeRO-3, a compiled block may hold on to the weights that were gathered for it."""
        wanted = self.recipe.train.compile
        return on_gpu and self.zero_stage < 3 if wanted == "auto" else wanted

    def host_seconds(self, model: Architecture) -> float:
        """The least that a step takes on GPUs, however few images it has."""
        block = _COMPILED_BLOCK_SECONDS if self.compiles(on_gpu=True) else _EAGER_BLOCK_SECONDS
        if self.zero_stage == 3:
            block += _ZERO_3_SLICE_SECONDS * self.ranks
        return self.accumulation * model.depth * block + _UPDATE_SECONDS

    def describe_communication(self) -> str:
        stage, chosen = self.zero_stage, self.recipe.train.zero_stage == "auto"
        if stage < 3 and (settings := self.settings_for_deepspeed_alone):
            how = f"DeepSpeed's own, slower gradient reduction runs, because of {settings[0]}"
        elif stage == 1 and self.accumulation > 1:
            how = "gradients are sent once a step, during the last micro-batch's backward pass"
        else:
            how = "gradients are sent during each backward pass"
        micro_batches = counted(self.accumulation, "micro-batch", "micro-batches")
        return f"ZeRO-{stage}{f', chosen for {micro_batches} a step' * chosen}: {how}."

    def doubts(self, model: Architecture, image_seconds: float | None) -> list[str]:
        """Why this layout would be slow. `image_seconds` is a GPU's time for an image, if any."""
        found, share = [], self.recipe.train.batch_size // self.ranks
        if self.zero_stage == 3 and self.ranks >= _MANY_RANKS:
            found.append(
                f"ZeRO-3 is slow on {self.ranks} ranks: DeepSpeed slices every tensor for every "
                "rank in each micro-batch. Use train.zero_stage=auto unless the model does not "
                "fit; ViT-H/14 does."
            )
        elif image_seconds and share * image_seconds < self.host_seconds(model):
            remedy = "fewer GPUs, or " * (self.ranks > 1) + "a larger train.batch_size"
            found.append(
                f"A micro-batch of {counted(self.micro_batch_size, 'image')} is too small to keep "
                f"a GPU busy: a step computes for about {1e3 * share * image_seconds:.3g} ms, and "
                f"the host needs about {1e3 * self.host_seconds(model):.3g} ms to launch it. "
                f"Use {'a larger train.micro_batch_size' if self.accumulation > 1 else remedy}."
            )
        return found
