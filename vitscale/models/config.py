"""The shape of a Vision Transformer or a ResNet, and what follows from it by arithmetic."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

Position = Literal["learned", "learned_2d", "relative", "sincos", "none"]
Placement = Literal["stem", "every", "shared"]
# Whose epsilons the standardised convolutions and their group norms have.
Epsilons = Literal["google", "timm"]

# Table 1 of the paper, Ti and S from its authors' later work, and a size for trying things out.
SIZES = {
    "tiny": {"depth": 4, "width": 128, "heads": 4},
    "Ti": {"depth": 12, "width": 192, "heads": 3},
    "S": {"depth": 12, "width": 384, "heads": 6},
    "B": {"depth": 12, "width": 768, "heads": 12},
    "L": {"depth": 24, "width": 1024, "heads": 16},
    "H": {"depth": 32, "width": 1280, "heads": 16},
}
RESNETS = {
    26: (2, 2, 2, 2),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def named_size(name: str) -> dict[str, Any]:
    """The settings that a name stands for: L/16 (or ViT-L/16, or l16), R50+B/16, or R50x1."""
    text, depths = name.strip().lower(), "|".join(map(str, RESNETS))
    if match := re.fullmatch(rf"(?:bit[-_]?)?r(?:esnet)?({depths})?(?:x([1-9]\d?))?", text):
        stages, channels = RESNETS[int(match[1] or 50)], 64 * int(match[2] or 1)
        return {"kind": "resnet", "stages": stages, "channels": channels}
    if match := re.fullmatch(rf"(?:r({depths})\+)?(?:vit[-_]?)?([a-z]+)[/_-]?([1-9]\d*)", text):
        patch, stem = int(match[3]), {}
        if match[1]:
            stages = RESNETS[int(match[1])]
            # For a finer grid the paper moves the fourth stage's layers into the third.
            stem = {"stages": stages if patch >= 32 else (*stages[:2], sum(stages[2:]))}
        for size, shape in SIZES.items():
            if size.lower() == match[2]:
                return {**shape, "patch": patch, **stem}
    raise ValueError(
        f"{name!r} is not a model name. Write SIZE/PATCH, such as L/16, with a size from "
        f"{', '.join(SIZES)}; a hybrid, such as R50+B/16; or a ResNet, such as R152x2."
    )


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    pixels: int  # Of its output.

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.kernel**2


def convolutions(
    stages: tuple[int, ...], channels: int, resolution: tuple[int, int]
) -> Iterator[Convolution]:
    """Those of a bottleneck ResNet's root and stages."""

    def pixels(stride: int) -> int:
        return math.prod(math.ceil(side / stride) for side in resolution)

    if stages:
        yield Convolution(3, channels, 7, pixels(2))
    inputs, before = channels, pixels(4)
    for stage, units in enumerate(stages):
        middle, after = channels << stage, pixels(4 << stage)
        yield Convolution(inputs, 4 * middle, 1, after)
        for _ in range(units):
            yield Convolution(inputs, middle, 1, before)
            yield Convolution(middle, middle, 3, after)
            yield Convolution(middle, 4 * middle, 1, after)
            inputs, before = 4 * middle, after


def _check_norms(layers: list[Convolution]) -> None:
    if any(layer.pixels == 1 and 32 % layer.outputs == 0 for layer in layers):
        raise ValueError(
            "The ResNet's group norms would have groups of one value. Give it more channels, "
            "fewer stages or a higher resolution."
        )


@dataclass(frozen=True)
class ViTConfig:
    resolution: tuple[int, int]  # height, width
    patch: int  # In pixels of the image, also in a hybrid.
    width: int
    depth: int
    heads: int
    mlp: int
    classes: int
    pre_logits: bool = False
    pool: Literal["token", "mean"] = "token"
    position: Position = "learned"
    position_at: Placement = "stem"
    # The grid whose coordinates fixed positions span, if the model has since been resized.
    position_extent: tuple[int, int] | None = None
    stride: int | None = None  # Less than `patch` makes patches overlap.
    stages: tuple[int, ...] = ()  # The units in each stage of a hybrid's ResNet.
    channels: int = 64  # Of that ResNet's root.
    epsilons: Epsilons = "google"
    activation: Literal["gelu_tanh", "gelu"] = "gelu_tanh"
    norm_eps: float = 1e-6
    dropout: float = 0.0
    drop_path: float = 0.0
    kind: Literal["vit"] = "vit"
    qk_norm: bool = False

    def __post_init__(self) -> None:
        if self.step > self.patch:
            raise ValueError(f"A stride of {self.stride} would skip pixels between the patches.")
        if self.patch % self.reduction or self.step % self.reduction:
            raise ValueError(
                f"A ResNet with {len(self.stages)} stages shrinks the image {self.reduction} "
                f"times, so the patch size and the stride must be multiples of {self.reduction}."
            )
        for side in self.resolution:
            if side < self.patch or (side - self.patch) % self.step:
                below = self.patch + max(side - self.patch, 0) // self.step * self.step
                stride = f" at a stride of {self.step}" if self.step != self.patch else ""
                raise ValueError(
                    f"The patch size {self.patch}{stride} does not divide the resolution {side}. "
                    f"Use a resolution of {below} or {below + self.step}."
                )
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}.")
        if self.width % (parts := {"sincos": 4, "learned_2d": 2}.get(self.position, 1)):
            raise ValueError(f"{self.position} positions need a width divisible by {parts}.")
        if self.position_at != "stem" and self.position in ("none", "relative"):
            raise ValueError(
                f"position_at={self.position_at} says where an embedding is added to the tokens, "
                f"and position={self.position} adds none."
            )
        if not self.stages and self.channels != 64:
            raise ValueError("channels is the width of a hybrid's ResNet, but there are no stages.")
        _check_norms(self.convolutions)

    def at(self, resolution: tuple[int, int]) -> Self:
        """This architecture at another resolution."""
        extent = (self.position_extent or self.grid) if self.position == "sincos" else None
        return replace(self, resolution=resolution, position_extent=extent)

    @property
    def step(self) -> int:
        """Pixels from one patch to the next."""
        return self.stride or self.patch

    @property
    def reduction(self) -> int:
        """How many times smaller than the image is what the patches are cut from."""
        return 2 << len(self.stages) if self.stages else 1

    @property
    def patch_inputs(self) -> int:
        """The channels of what the patches are cut from."""
        return self.channels * self.reduction if self.stages else 3

    @property
    def grid(self) -> tuple[int, int]:
        rows, columns = (1 + (side - self.patch) // self.step for side in self.resolution)
        return rows, columns

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def tokens(self) -> int:
        return self.patches + (self.pool == "token")

    @property
    def position_shape(self) -> tuple[int, int, int] | None:
        """Of the learned positions: the tables, the entries of each, and their width."""
        (rows, columns), tables = self.grid, self.depth if self.position_at == "every" else 1
        return {
            "learned": (tables, self.tokens, self.width),
            "learned_2d": (tables, rows + columns, self.width // 2),
            "relative": (self.depth, (2 * rows - 1) * (2 * columns - 1), self.width // self.heads),
        }.get(self.position)

    @property
    def name(self) -> str:
        shape = {"depth": self.depth, "width": self.width, "heads": self.heads}
        stem = f"R{2 + 3 * sum(self.stages)}+" if self.stages else ""
        for size, known in SIZES.items():
            if known == shape and self.mlp == 4 * self.width:
                return f"{stem}ViT-{size}/{self.patch}"
        return f"{stem}ViT (depth {self.depth}, width {self.width}, patch {self.patch})"

    @property
    def parameters(self) -> int:
        d = self.width
        resnet = sum(c.weights + 2 * c.outputs for c in self.convolutions)
        block = 4 * d * d + 2 * d * self.mlp + 9 * d + self.mlp
        block += self.qk_norm * 4 * d // self.heads
        stem = resnet + (self._patch_values + 1) * d + (self.pool == "token") * d
        top = 2 * d + self.pre_logits * (d + 1) * d + (d + 1) * self.classes
        return stem + math.prod(self.position_shape or [0]) + self.depth * block + top

    @property
    def training_flops(self) -> int:
        """The matrix products of one image's forward and backward pass, two FLOPs a term."""
        d, n = self.width, self.tokens
        block = n * (4 * d * d + 2 * d * self.mlp) + 2 * n * n * d
        resnet = sum(c.weights * c.pixels for c in self.convolutions)
        stem = resnet + self.patches * self._patch_values * d
        top = self.pre_logits * d * d + d * self.classes
        return 3 * 2 * (stem + self.depth * block + top)

    @property
    def convolutions(self) -> list[Convolution]:
        return list(convolutions(self.stages, self.channels, self.resolution))

    @property
    def _patch_values(self) -> int:
        return self.patch_inputs * (self.patch // self.reduction) ** 2


@dataclass(frozen=True)
class ResNetConfig:
    """The paper's baseline, BiT (arXiv 1912.11370)."""

    resolution: tuple[int, int]
    stages: tuple[int, ...]
    classes: int
    channels: int = 64
    pre_logits: bool = False
    epsilons: Epsilons = "google"
    kind: Literal["resnet"] = "resnet"

    def __post_init__(self) -> None:
        if not self.stages:
            raise ValueError("A ResNet needs at least one stage.")
        _check_norms(self.convolutions)

    def at(self, resolution: tuple[int, int]) -> Self:
        return replace(self, resolution=resolution)

    @property
    def width(self) -> int:
        return self.channels * 2 << len(self.stages)

    @property
    def depth(self) -> int:
        return sum(self.stages)

    @property
    def name(self) -> str:
        return f"BiT-R{2 + 3 * self.depth}x{self.channels / 64:g}"

    @property
    def parameters(self) -> int:
        # A norm follows the root and each convolution that is not on a shortcut.
        shortcuts = sum(4 * self.channels << stage for stage in range(len(self.stages)))
        body = sum(c.weights + 2 * c.outputs for c in self.convolutions) - 2 * shortcuts
        return body + (self.width + 1) * (self.pre_logits * self.width + self.classes)

    @property
    def training_flops(self) -> int:
        top = self.width * (self.pre_logits * self.width + self.classes)
        return 3 * 2 * (sum(c.weights * c.pixels for c in self.convolutions) + top)

    @property
    def convolutions(self) -> list[Convolution]:
        return list(convolutions(self.stages, self.channels, self.resolution))


Architecture = ViTConfig | ResNetConfig
