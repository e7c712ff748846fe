"""The peers of kernels.py: a recipe's step with timm, lightly or transformers, on the mock H100.

Each is one compiled graph from uint8 pixels to the loss, under bf16 autocast. Mixing and masks
are left to the loader, and so cost the device nothing.
"""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import harness  # noqa: F401
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pretrain.pretraining import architecture
from tests.mock_gpu.libraries import CUDA
from tests.mock_gpu.steps import Measured, measure, no_random_initialisation
from vitscale.config.recipes import load_recipe
from vitscale.config.schema import Recipe
from vitscale.models.config import ViTConfig
from vitscale.tools.plan.workload import planned_dataset
from vitscale.training.cost.layout import micro_batch_size
from vitscale.training.objective import objective_plugin


class Peer(nn.Module):
    """Its forward pass gives the loss of what `host_batch` makes."""

    def __init__(self, recipe: Recipe, shape: ViTConfig) -> None:
        super().__init__()
        self.recipe, self.shape = recipe, shape
        self.settings = objective_plugin(recipe).fixed_settings()

    def host_batch(self, images: int) -> list[Tensor]:
        return [pixels(images, self.shape.resolution)]

    def after_step(self) -> None:
        pass


class Supervised(Peer):
    def __init__(self, recipe: Recipe, shape: ViTConfig) -> None:
        super().__init__(recipe, shape)
        self.model = timm_vit(shape)

    def host_batch(self, images: int) -> list[Tensor]:
        return [*super().host_batch(images), torch.zeros(images, dtype=torch.long), torch.ones(())]

    def forward(self, images: Tensor, labels: Tensor, mix: Tensor) -> Tensor:
        from timm.data.mixup import mixup_target
        from timm.loss import BinaryCrossEntropy, SoftTargetCrossEntropy

        train, logits = self.recipe.train, self.model(normalised(images))
        if self.recipe.augment.mixup or self.recipe.augment.cutmix:
            labels = mixup_target(labels, self.shape.classes, mix, train.label_smoothing)
            if train.loss == "softmax":
                return SoftTargetCrossEntropy()(logits, labels)
        if train.loss == "softmax":
            return F.cross_entropy(logits, labels, label_smoothing=train.label_smoothing)
        return BinaryCrossEntropy(train.label_smoothing, sum_classes=True)(logits, labels)


class MAE(Peer):
    def __init__(self, recipe: Recipe, shape: ViTConfig) -> None:
        from transformers import ViTMAEConfig, ViTMAEForPreTraining

        super().__init__(recipe, shape)
        settings = self.settings
        config = ViTMAEConfig(
            image_size=shape.resolution[0],
            patch_size=shape.patch,
            hidden_size=shape.width,
            num_hidden_layers=shape.depth,
            num_attention_heads=shape.heads,
            intermediate_size=shape.mlp,
            hidden_dropout_prob=shape.dropout,
            decoder_hidden_size=settings["decoder_width"],
            decoder_num_hidden_layers=settings["decoder_depth"],
            decoder_num_attention_heads=settings["decoder_heads"],
            decoder_intermediate_size=settings["decoder_mlp"] or 4 * settings["decoder_width"],
            mask_ratio=settings["mask_ratio"],
            norm_pix_loss=settings["normalise"],
            attn_implementation="sdpa",
        )
        self.model = ViTMAEForPreTraining(config).train()

    def forward(self, images: Tensor) -> Tensor:
        return self.model(normalised(images)).loss


class DINO(Peer):
    """As in lightly's DINOv2 example, but with one head, one call of it, and static shapes: every
    micro-batch has the mean number of masked patches.
    """

    def __init__(self, recipe: Recipe, shape: ViTConfig) -> None:
        from lightly.loss import DINOLoss, KoLeoLoss
        from lightly.loss.ibot_loss import IBOTPlusPlusPatchLoss
        from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM

        super().__init__(recipe, shape)
        hidden, bottleneck, count = map(self.settings.get, ("hidden", "bottleneck", "prototypes"))
        vit = timm_vit(shape, dynamic_img_size=True)
        self.student = MaskedVisionTransformerTIMM(vit, None, "skip", False, "skip")
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()
        warnings.filterwarnings("ignore", ".*weight_norm. is deprecated")
        self.student.head, self.teacher.head = (
            DINOv2ProjectionHead(shape.width, hidden, bottleneck, count) for _ in range(2)
        )
        self.teacher.requires_grad_(False)
        # Unlike IBOTPatchLoss, this one does not break the graph. It is given only masked patches.
        self.ibot = IBOTPlusPlusPatchLoss(count)
        self.dino, self.koleo = DINOLoss(count), KoLeoLoss()

    def host_batch(self, images: int) -> list[Tensor]:
        shape, settings = self.shape, self.settings
        side = settings["local_resolution"] or shape.resolution[0] * 96 // 224
        return [
            pixels(2 * images, shape.resolution),
            pixels(settings["local_crops"] * images, (side, side)),
            torch.zeros(2 * images, shape.tokens, dtype=torch.bool),
            torch.zeros(round(0.3 * shape.patches * images), dtype=torch.long),
        ]

    def forward(self, crops: Tensor, local_crops: Tensor, mask: Tensor, masked: Tensor) -> Tensor:
        crops, images = normalised(crops), len(crops) // 2
        with torch.no_grad():
            tokens = self.teacher.encode(crops)
            teacher = self.teacher.head(torch.cat([tokens.flatten(0, 1)[masked], tokens[:, 0]]))
        tokens = self.student.encode(crops, mask=mask)
        local = self.student.encode(normalised(local_crops))[:, 0]
        student = self.student.head(torch.cat([tokens.flatten(0, 1)[masked], tokens[:, 0], local]))
        patches = len(masked)
        return (
            self.dino(teacher[patches:].split(images), student[patches:].split(images))
            + self.ibot(teacher[None, :patches], student[None, :patches])
            + 0.1 * sum(map(self.koleo, tokens[:, 0].chunk(2)))
        )

    @torch.no_grad()
    def after_step(self) -> None:
        torch._foreach_lerp_([*self.teacher.parameters()], [*self.student.parameters()], 0.008)


PEERS = {"supervised": Supervised, "mae": MAE, "dino": DINO}


def pixels(images: int, resolution: tuple[int, int]) -> Tensor:
    return torch.empty(images, *resolution, 3, dtype=torch.uint8)


def normalised(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2) / 127.5 - 1


def timm_vit(shape: ViTConfig, **options: Any) -> nn.Module:
    import timm

    model = timm.models.VisionTransformer(
        shape.resolution,
        shape.patch,
        num_classes=shape.classes,
        embed_dim=shape.width,
        depth=shape.depth,
        num_heads=shape.heads,
        mlp_ratio=shape.mlp / shape.width,
        act_layer=shape.activation,
        init_values=shape.layer_scale,
        pos_drop_rate=shape.dropout,
        proj_drop_rate=shape.dropout,
        weight_init="skip",
        **options,
    )
    if shape.pre_logits:
        model.head = nn.Sequential(nn.Linear(shape.width, shape.width), nn.Tanh(), model.head)
    for number, block in enumerate(model.blocks):
        if rate := shape.drop_path_of(number):
            block.drop_path1 = block.drop_path2 = timm.layers.DropPath(rate)
    return model


def updater(recipe: Recipe, parameters: list[Tensor]) -> Callable[[], object]:
    """Clips and steps. timm's LAMB moves the fewest bytes when compiled, with no foreach."""
    train = recipe.train
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if train.optimizer == "lamb":
        from timm.optim import Lamb

        for group in groups:
            group["step"] = torch.zeros((), device=CUDA)
        lamb = Lamb(groups, train.lr, max_grad_norm=train.clip or None, foreach=False)
        return torch.compile(lamb.step, dynamic=False)
    if train.optimizer != "adamw":
        raise ValueError(f"No peer has train.optimizer={train.optimizer}.")
    adamw = torch.optim.AdamW(groups, train.lr, fused=True)

    def update() -> None:
        if train.clip:
            nn.utils.clip_grad_norm_(parameters, train.clip)
        adamw.step()

    return update


def measure_peer(name: str, *settings: str, **options: Any) -> Measured:
    """On one GPU. The options are those of `measure`."""
    recipe = load_recipe(name, settings)
    train, shape = recipe.train, architecture(recipe, planned_dataset(recipe)[2])
    images = micro_batch_size(train.batch_size, 1, train.micro_batch_size)
    accumulation = train.batch_size // images
    with no_random_initialisation():
        peer = PEERS[train.objective](recipe, shape).to(CUDA, memory_format=torch.channels_last)
    trained = [parameter for parameter in peer.parameters() if parameter.requires_grad]
    update = updater(recipe, trained)
    batch = [tensor.pin_memory() for tensor in peer.host_batch(images)]

    @torch.compile(dynamic=False, fullgraph=True)
    def loss(*inputs: Tensor) -> Tensor:
        return peer(*inputs) / accumulation

    def take_step(_: int) -> None:
        for _ in range(accumulation):
            with torch.autocast("cuda", torch.bfloat16):
                value = loss(*(tensor.to(CUDA, non_blocking=True) for tensor in batch))
            value.backward()
        update()
        peer.zero_grad()
        peer.after_step()

    measured = measure(take_step, **options)
    measured.images = train.batch_size
    measured.parameters = sum(math.prod(parameter.shape) for parameter in trained)
    return measured
