"""Attention weights, and two summaries of them: mean distance, and rollout (arXiv 2005.00928)."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscale.models.block import Attention
from vitscale.models.positions import Grid
from vitscale.models.vit import ViT


class Summary(NamedTuple):
    """Each image's mean attention distances and its attention rollout."""

    distance: Tensor  # (images, layers, heads), in pixels
    rollout: Tensor  # (images, rows, columns)


def attention_weights(layer: Attention, z: Tensor, offsets: Any) -> Tensor:
    """The attention matrix A of Eq. 6, (batch, head, query, key).

    The fused kernel never writes it out.
    """
    q, k, _ = layer.project(z, offsets=offsets)
    return _softmax(q, k, offsets.logits(q) if offsets else None)


def _softmax(q: Tensor, k: Tensor, bias: Tensor | None = None) -> Tensor:
    logits = q @ k.mT / q.shape[-1] ** 0.5
    return (logits if bias is None else logits + bias).softmax(-1)


def mean_distance(weights: Tensor, grid: Grid, step: int) -> Tensor:
    """How far each head looks from a patch, averaged over the patches: (batch, head).

    The class and register tokens have no place, so they are left out and each row is rescaled.
    """
    count = grid[0] * grid[1]
    places = step * torch.cartesian_prod(*(torch.arange(side) for side in grid)).to(weights)
    among_patches = weights[..., -count:, -count:]
    distances = (places[:, None] - places).norm(dim=-1)
    return ((among_patches * distances).sum(-1) / among_patches.sum(-1)).mean(-1)


def roll(flow: Tensor | None, weights: Tensor) -> Tensor:
    """Carry each token's dependence on the input tokens through one more layer.

    The heads are averaged, and the residual connection counts as much as they do.
    """
    mixing = (weights.mean(1) + torch.eye(weights.shape[-1]).to(weights)) / 2
    return mixing if flow is None else mixing @ flow


@torch.no_grad()
def summarise(model: ViT, images: Tensor) -> Summary:
    config, distances, flow = model.config, list[Tensor](), None

    def hook(layer: Attention, inputs: tuple[Any, ...]) -> None:
        nonlocal flow
        weights = attention_weights(layer, *inputs[:2])
        distances.append(mean_distance(weights, config.grid, config.step))
        flow = roll(flow, weights)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Attention):
                hooks.enter_context(layer.register_forward_pre_hook(hook))
        patches = model.patch_features(images).flatten(1, 2)
    assert flow is not None
    to_output = (_read_by_head(model, patches) @ flow)[:, 0, config.prefix_tokens :]
    return Summary(torch.stack(distances, 1), to_output.unflatten(1, config.grid))


def _read_by_head(model: ViT, patches: Tensor) -> Tensor:
    """Each token's share of what the pooling reads: (batch, 1, token)."""
    config, prefix = model.config, model.config.prefix_tokens
    shares = patches.new_zeros(len(patches), 1, config.tokens)
    if model.attn_pool is not None:
        q, k, _ = model.attn_pool.project(patches)
        shares[..., prefix:] = _softmax(q, k).mean(1)
    elif config.pool in ("mean", "token_mean"):
        shares[..., prefix:] = 1 / config.patches
    if config.pool == "distilled":
        shares[..., :2] = 1
    elif config.reads_class_token:
        shares[..., :1] = 1
    return shares / shares.sum(-1, keepdim=True)
