"""DINOv2 (arXiv 2304.07193): a student matches its own moving average on other crops.

Every term is a mean over images. The centres are of the global batch, and KoLeo compares images in
groups of fixed positions, so nothing depends on ranks or micro-batches.
"""

import copy
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pretrain.dino_parts import (
    Head,
    block_masks,
    dino_loss,
    entropy,
    koleo_loss,
    log_probabilities,
    targets,
)
from vitscale.config.setting import Count, NonNegative, Positive, Rate, Share, Whole
from vitscale.data.loader import Batch, to_device
from vitscale.data.views import View
from vitscale.errors import UserError
from vitscale.models.classifier import Classifier
from vitscale.models.config import ViTConfig
from vitscale.training.objective import (
    AppliedStep,
    Model,
    Objective,
    Outcome,
    Setup,
    label_settings,
)
from vitscale.training.optim.schedule import cosine
from vitscale.training.restoring import attach
from vitscale.training.teachers import computing_in

_CENTRE_MOMENTUM = 0.9
_PATCH_EMBEDDING_RATE = 0.2
Probability = Annotated[float, Field(ge=0, le=1)]


class DINO(Objective):
    uses_labels = False
    saved, result = ("teacher", "centres"), "teacher"
    inherited = ("hidden", "bottleneck", "prototypes")

    def __init__(
        self,
        setup: Setup,
        local_crops: Whole = 8,
        local_resolution: Count | None = None,
        local_min_area: Share = 0.05,
        second_blur: Probability = 0.9,
        local_blur: Probability = 0.5,
        second_solarize: Probability = 0.2,
        hidden: Count = 2048,
        bottleneck: Count = 256,
        prototypes: Count = 65_536,
        ibot_weight: NonNegative = 1.0,
        koleo_weight: NonNegative = 0.1,
        koleo_group: Annotated[int, Field(ge=2)] = 64,
        momentum: Rate = 0.992,
        start_temperature: Positive = 0.04,
        temperature: Positive = 0.07,
        temperature_fraction: Share = 0.3,
        frozen_prototypes: Rate = 0.01,
        frozen_backbone: Rate = 0.0,
        backbone_rate: Positive = 1.0,
    ) -> None:
        super().__init__(setup)
        self.local_crops, self._local_resolution = local_crops, local_resolution
        self._second = {"blur": second_blur, "solarize": second_solarize}
        self._local = {"blur": local_blur, "min_area": local_min_area}
        self._head = hidden, bottleneck, prototypes
        self.ibot_weight, self.koleo_weight = ibot_weight, koleo_weight
        self.group_size = koleo_group if koleo_weight else 1
        self._momentum = momentum
        self._temperatures = start_temperature, temperature, temperature_fraction
        self._frozen, self._backbone_rate = (frozen_prototypes, frozen_backbone), backbone_rate

    @property
    def config(self) -> ViTConfig:
        model = self.setup.architecture
        if model.kind != "vit":
            raise UserError("DINOv2 masks patches and reads tokens, and so needs a ViT.")
        return model

    @property
    def local_config(self) -> ViTConfig:
        """By default a local crop's side is 96/224 of a global one's, in whole patches."""
        config = self.config
        usual = config.patch + config.step * max(0, round(min(config.grid) * 96 / 224) - 1)
        try:
            return config.at((self._local_resolution or usual,) * 2)
        except ValueError as error:
            raise UserError(f"objective.local_resolution: {error}") from None

    def check(self) -> None:
        recipe, config = self.setup.recipe, self.config
        self.refuse(
            "DINOv2 reads no labels",
            {**label_settings(recipe), "model.pre_logits": config.pre_logits},
        )
        cheaper = {
            "train.head_lr_scale": recipe.train.head_lr_scale != 1,
            "train.patch_drop": recipe.train.patch_drop,
            "train.start_resolution": recipe.train.start_resolution,
            "augment.crop=false": not recipe.augment.crop,
        }
        self.refuse("DINOv2 has crops, masks and learning rates of its own", cheaper)
        if config.pool not in ("token", "mean"):
            pool = "token" if config.has_class_token else "mean"
            raise UserError(f"DINOv2 trains a class token or a mean. Set model.pool={pool}.")
        if self.local_crops and self._local["min_area"] > recipe.augment.min_area:
            raise UserError(
                "Local crops cover objective.local_min_area to augment.min_area of an image. Raise "
                "augment.min_area, whose published value is 0.32."
            )
        _ = self.local_config

    def extra_views(self) -> list[View]:
        """`batch.images` is the first global crop."""
        local = self._local | {"max_area": self.setup.recipe.augment.min_area}
        small = View(self.local_config.resolution, local)
        return [View(augment=self._second), *[small] * self.local_crops]

    def build_model(self, starting_model: Callable[[], Classifier]) -> Classifier:
        model = attach(starting_model(), Head(self.config.width, *self._head), self.setup.recipe)
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.centres = torch.zeros(2, self._head[2])  # Of class tokens' logits, and of patches'.
        return model

    def rate_factors(self, step: int, steps: int) -> dict[str, float]:
        """A frozen backbone then takes as long again to reach its learning rate."""
        (prototypes, backbone), done = self._frozen, (step - 1) / steps
        rate = self._backbone_rate * (min(1, max(0, done / backbone - 1)) if backbone else 1)
        return {
            "": rate,
            "patch_embed.": rate * _PATCH_EMBEDDING_RATE,
            "objective.": 1,
            "objective.prototypes.": float(done >= prototypes),
        }

    def temperature(self, step: int, steps: int) -> float:
        start, end, fraction = self._temperatures
        return start + (end - start) * min(1, (step - 1) / steps / fraction)

    def momentum(self, step: int, steps: int) -> float:
        return cosine(self._momentum, 1, (step - 1) / steps)

    def schedule(self, step: int, steps: int) -> object:
        return [each(step, steps) for each in (self.rate_factors, self.temperature, self.momentum)]

    def loss(self, model: Model, batch: Batch) -> Outcome:
        own, device = batch.own, batch.images.device
        crops = torch.cat([batch.images, batch.views[0]])
        masks = block_masks(self.setup.recipe.seed, batch.positions, self.config.grid)
        masks &= bool(self.ibot_weight)
        counted = np.zeros_like(masks)
        counted[:, own] = masks[:, own]
        # Each masked patch's crop, its number, and its share of that crop's loss.
        which = counted.reshape(len(crops), -1).nonzero()
        share = 1 / counted.sum(2, dtype=np.float32).ravel()[which[0]]
        masked, shares, *chosen = (to_device(a, device) for a in (masks, share, *which))

        def student(network: Any, images: Tensor) -> tuple[Tensor, ...]:
            whole, patches = _encoded(network, images, masked)
            features = whole.unflatten(0, (2, -1))
            tokens = [features[:, own].flatten(0, 1)]
            if self.local_crops:
                small = torch.cat([view[own] for view in batch.views[1:]])
                tokens.append(network.features(small.to(images.dtype)))
            return features, network.objective(torch.cat([*tokens, patches[*chosen]]))

        features, logits = model(crops, through=student)
        count = features[0, own].shape[0]
        with computing_in(logits.dtype, device):
            whole, patches = _encoded(self.teacher, crops, None)
            tokens = whole.unflatten(0, (2, -1))[:, own].flatten(0, 1)
            taught = self.teacher.get_submodule("objective")(torch.cat([tokens, patches[*chosen]]))
        of_tokens, of_patches = taught.float().tensor_split([2 * count])
        temperature = self.temperature(batch.step, batch.steps)
        wanted = targets(of_tokens, self.centres[0], temperature)
        wanted_of_patches = targets(of_patches, self.centres[1], temperature)

        tokens, patches = logits.tensor_split([(2 + self.local_crops) * count])
        dino = dino_loss(tokens.unflatten(0, (-1, count)), wanted.unflatten(0, (2, count))).mean()
        ibot = -shares @ (wanted_of_patches * log_probabilities(patches)).sum(-1) / (2 * count)
        terms = {"dino": dino, "ibot": ibot, "teacher_entropy": entropy(wanted).mean()}
        loss = dino + self.ibot_weight * ibot
        if self.koleo_weight:
            terms["koleo"] = koleo_loss(features, self.group_size)[:, own].sum(0).mean()
            loss = loss + self.koleo_weight * terms["koleo"]
        statistics = {
            "tokens": of_tokens.mean(0),
            "patches": of_patches.sum(0) / count,
            "masked": shares.new_full((), len(shares) / count),
        }
        return Outcome(loss, terms, statistics)

    def after_step(self, step: AppliedStep) -> None:
        seen = step.statistics
        means = torch.stack([seen["tokens"], seen["patches"] / seen["masked"].clamp(min=1e-9)])
        self.centres.lerp_(means, 1 - _CENTRE_MOMENTUM)
        pace, teacher = (
            1 - self.momentum(step.number, step.total),
            dict(self.teacher.named_parameters()),
        )
        for name, weight in step.weights():
            teacher[name].lerp_(weight.float(), pace)

    @property
    def _head_weights(self) -> int:
        hidden, bottleneck, prototypes = self._head
        return hidden * (self.config.width + hidden + bottleneck) + bottleneck * prototypes

    @property
    def _masked(self) -> float:
        """The patches of an image that are predicted, on average."""
        return 0.3 * self.config.patches * bool(self.ibot_weight)

    def flops(self, model_flops: float) -> float:
        taught = 2 * model_flops + 6 * self._head_weights * (2 + self._masked)
        local = self.local_config.training_flops + 6 * self._head_weights
        return taught * 4 / 3 + self.local_crops * local  # The teacher has no backward pass.

    def activation_bytes(self, model_bytes: int) -> int:
        passes = 2 + self.local_crops * self.local_config.tokens / self.config.tokens
        logits = (2 + self.local_crops + self._masked) * self._head[2]
        return round(model_bytes * passes + 24 * logits)  # Each is held six times, in fp32.

    def state_bytes(self) -> int:
        return 4 * self.config.parameters + 20 * self._head_weights


def _encoded(network: Any, images: Tensor, masked: Tensor | None) -> tuple[Tensor, Tensor]:
    """The pooled features, and those of each patch."""
    config, patches = network.config, network.patch_embed(images)
    patches = patches if masked is None else network.objective.mask(patches, masked)
    z = network.encode(patches, None, first_only=False)
    patches = z[:, config.prefix_tokens :]
    pooled = z[:, 0] if config.pool == "token" else patches.mean(1)
    if config.last_norm == "after_pool":
        return network.norm(pooled), network.norm(patches)
    return pooled, patches
