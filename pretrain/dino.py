"""DINOv2 (arXiv 2304.07193): a student matches its own moving average on other crops.

Every term is a mean over images. The centres are of the global batch, and KoLeo compares images in
groups of fixed positions, so nothing depends on ranks or micro-batches.
"""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from pretrain.dino_parts import Head, block_masks, koleo_loss, masked_tokens
from pretrain.prototype_loss import Targets, prototype_loss
from vitscale.config.setting import Count, NonNegative, Positive, Rate, Share, Whole
from vitscale.data.loader import Batch, to_device
from vitscale.data.views import View
from vitscale.errors import UserError
from vitscale.models.classifier import Classifier
from vitscale.models.compiling import compiled
from vitscale.models.config import ViTConfig
from vitscale.models.layers import take_rows
from vitscale.training.auxiliary import attach
from vitscale.training.objective import (
    AppliedStep,
    Model,
    Objective,
    Outcome,
    Setup,
    label_settings,
)
from vitscale.training.optim.schedule import cosine
from vitscale.training.teachers import computing_in

_CENTRE_MOMENTUM = 0.9
_PATCH_EMBEDDING_RATE = 0.2
Probability = Annotated[float, Field(ge=0, le=1)]


class DINO(Objective):
    uses_labels, gathers = False, True
    saved, result = ("teacher", "centres"), "teacher"
    inherited = ("hidden", "bottleneck", "prototypes")
    decayed = ("cls_token", "reg_token", "pos_embed", "objective.mask.", "objective.prototypes.")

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
        self._trained = {name for name, each in model.named_parameters() if each.requires_grad}
        self.teacher: Any = copy.deepcopy(model).requires_grad_(False).eval()
        self.centres = torch.zeros(2, self._head[2])  # Of class tokens' logits, and of patches'.
        return model

    def rate_factors(self, step: int, steps: int) -> dict[str, float]:
        """A frozen backbone then takes as long again to reach its learning rate.

        The mask token is stored with the head, and learns as the backbone's lowest layer does.
        """
        (prototypes, backbone), done = self._frozen, (step - 1) / steps
        rate = self._backbone_rate * (min(1, max(0, done / backbone - 1)) if backbone else 1)
        lowest_layer = self.setup.recipe.train.layer_decay ** (self.config.depth + 1)
        return {
            "": rate,
            "patch_embed.": rate * _PATCH_EMBEDDING_RATE,
            "objective.": 1,
            "objective.mask.": rate * lowest_layer,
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
        own, device, views = batch.own, batch.images.device, 2 + self.local_crops
        crops = torch.stack([batch.images, batch.views[0]])
        masks = block_masks(self.setup.recipe.seed, batch.positions, self.config.grid)
        masks &= bool(self.ibot_weight)
        images = len(batch.positions[own])
        chosen = masked_tokens(masks[:, own], self.config.prefix_tokens)
        masked, rows, places, weights = (to_device(array, device) for array in (masks, *chosen))

        def student(network: Any, pixels: Tensor) -> tuple[Tensor, ...]:
            patches = network.objective.mask(network.patch_embed(pixels), masked)
            exact = bool(self.koleo_weight) and self.config.pool == "token"
            z, token = network.residual_stream(patches, None, False, exact)
            pooled, patches = _read_out(network, z, token, own, rows, places)
            features = [_own_crops(pooled, own)]
            if self.local_crops:
                small = torch.cat([view[own] for view in batch.views[1:]])
                features.append(network.features(small.to(pixels.dtype)))
            return pooled, *network.objective(*features, patches)

        pooled, embeddings, prototypes = model(crops.flatten(0, 1), through=student)
        with computing_in(prototypes.dtype, device):
            patches = self.teacher.patch_embed(crops[:, own].flatten(0, 1))
            z, token = self.teacher.residual_stream(patches, None, False)
            features = _read_out(self.teacher, z, token, slice(None), rows, places)
            teacher_embeddings, teacher_prototypes = self.teacher.objective(*features)
        del patches, z, token, features

        tokens, patches = embeddings.tensor_split([views * images])
        teacher_tokens, teacher_patches = teacher_embeddings.tensor_split([2 * images])
        temperature = weights.new_full((), self.temperature(batch.step, batch.steps))

        # The mean over all pairs of a teacher's crop and another of the student's.
        pairs = (1 - torch.eye(views, 2, device=device)) / (2 * views - 2)
        targets = Targets(
            _by_image(teacher_tokens, images), teacher_prototypes, self.centres[0], temperature
        )
        evenly = weights.new_full((images,), 1 / images)
        dino, entropy = prototype_loss(
            _by_image(tokens, images), prototypes, targets, pairs, evenly, images
        )
        terms = {"dino": dino, "ibot": torch.zeros_like(dino), "teacher_entropy": entropy}
        if self.ibot_weight:
            targets = targets._replace(embeddings=teacher_patches[:, None], centre=self.centres[1])
            terms["ibot"], _ = prototype_loss(
                patches[:, None], prototypes, targets, pairs.new_ones(1, 1), weights, images
            )
        loss = dino + self.ibot_weight * terms["ibot"]
        if self.koleo_weight:
            groups, counted = batch.gather(_by_image(pooled, len(batch.positions)))
            losses = koleo_loss(groups.transpose(0, 1), self.group_size)
            terms["koleo"] = losses[:, counted].sum(0).mean()
            loss = loss + self.koleo_weight * terms["koleo"]

        # The logits are linear in the embeddings, so their means need no logits.
        is_masked = (weights > 0).float() / images
        means = torch.stack([teacher_tokens.mean(0), is_masked @ teacher_patches])
        statistics = {"logits": means @ teacher_prototypes.mT, "masked": is_masked.sum()}
        return Outcome(loss, terms, statistics)

    def after_step(self, step: AppliedStep) -> None:
        (tokens, patches), masked = step.statistics["logits"], step.statistics["masked"]
        means = torch.stack([tokens, patches / masked.clamp(min=1e-9)])
        self.centres.lerp_(means, 1 - _CENTRE_MOMENTUM)
        teacher = dict(self.teacher.named_parameters())
        momentum = self.momentum(step.number, step.total)
        pairs = ((teacher[name], each) for name, each in step.weights() if name in self._trained)
        while some := list(islice(pairs, 32)):  # ZeRO-3 gathers each as it is asked for.
            averages, weights = zip(*some, strict=True)
            torch._foreach_lerp_(averages, weights, 1 - momentum)


def _own_crops(crops: Tensor, own: slice) -> Tensor:
    """Of all images' first crops followed by their second ones, those of the images that count."""
    return crops.unflatten(0, (2, -1))[:, own].flatten(0, 1)


def _by_image(crops: Tensor, images: int) -> Tensor:
    """From (views * images, width) to (images, views, width)."""
    return crops.unflatten(0, (-1, images)).transpose(0, 1).contiguous()


@compiled
def _read_out(
    network: Any, z: Tensor, token: Tensor | None, own: slice, rows: Tensor, places: Tensor
) -> tuple[Tensor, Tensor]:
    """Each crop's pooled features in fp32, and the features of the `own` images' masked patches."""
    config, norm = network.config, network.norm
    if config.pool == "token":
        pooled = norm((z if token is None else token)[:, 0].float())
    elif config.last_norm == "after_pool":
        pooled = norm(z[:, config.prefix_tokens :].float().mean(1))
    else:
        pooled = norm(z[:, config.prefix_tokens :]).float().mean(1)
    return pooled, norm(take_rows(_own_crops(z, own).flatten(0, 1), rows, places))
