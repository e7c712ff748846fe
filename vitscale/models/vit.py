"""The Vision Transformer of arXiv 2010.11929. Equation numbers are the paper's.

Parameters have the names and layouts that timm uses. An option from later work is the identity, or
None, unless the config asks for it.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitscale.models.classifier import Classifier, lecun_normal
from vitscale.models.config import ViTConfig
from vitscale.models.layers import (
    AttentionPool,
    DropPath,
    LayerScale,
    SkipPath,
    activation,
    attend_plainly,
    initialise_squares,
)
from vitscale.models.positions import Positions, Relative, with_prefix
from vitscale.models.resnet import HybridStem


class PatchProjection(nn.Conv2d):
    """x_p E of Eq. 1. E has a convolution's layout, but is applied as one matrix product."""

    def forward(self, x: Tensor) -> Tensor:
        size, step = self.kernel_size[0], self.stride[0]
        patches = x.unfold(2, size, step).unfold(3, size, step).permute(0, 2, 3, 1, 4, 5)
        return F.linear(patches.flatten(3), self.weight.flatten(1), self.bias)


class PatchEmbedding(nn.Module):
    """Images to (batch, rows, columns, width). A hybrid's patches are cut from a feature map."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.backbone = HybridStem(config) if config.stages else nn.Identity()
        size, step = config.patch // config.reduction, config.step // config.reduction
        self.proj = PatchProjection(
            config.patch_inputs, config.width, size, step, bias=config.patch_bias
        )
        lecun_normal(self.proj)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(self.backbone(images))


class Attention(nn.Module):
    """Multi-head self-attention, Eqs. 5 to 8."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.width, self.channels = config.width, config.width // config.heads
        self.qkv = nn.Linear(self.width, 3 * self.width, config.qkv_bias and config.key_bias)
        unfused = config.qkv_bias and not config.key_bias
        self.q_bias, self.v_bias = (_zeros(self.width) if unfused else None for _ in "qv")
        self.q_norm, self.k_norm = (_norm(config, config.qk_norm, self.channels) for _ in "qk")
        self.proj = nn.Linear(self.width, self.width, config.proj_bias)
        self.drop = nn.Dropout(config.dropout)
        initialise_squares(self.qkv)
        initialise_squares(self.proj)

    def project(
        self, z: Tensor, first_only: bool = False, offsets: Relative | None = None
    ) -> list[Tensor]:
        """q, k and v of Eq. 5, each (batch, head, token, channel)."""
        if first_only:
            sizes, bias = [self.width, 2 * self.width], self.qkv.bias
            u_q, u_kv = self.qkv.weight.split(sizes)
            b_q, b_kv = (None, None) if bias is None else bias.split(sizes)
            q, k, v = F.linear(z[:, :1], u_q, b_q), *F.linear(z, u_kv, b_kv).chunk(2, dim=-1)
        else:
            q, k, v = self.qkv(z).chunk(3, dim=-1)
        if self.q_bias is not None and self.v_bias is not None:
            q, v = q + self.q_bias, v + self.v_bias
        q, k, v = (part.unflatten(-1, (-1, self.channels)) for part in (q, k, v))
        q, k = self.q_norm(q), self.k_norm(k)
        q, k = (offsets.rotate(q), offsets.rotate(k)) if offsets else (q, k)
        return [part.transpose(1, 2) for part in (q, k, v)]

    def forward(self, z: Tensor, offsets: Relative | None, first_only: bool) -> Tensor:
        q, k, v = self.project(z, first_only, offsets)
        # softmax(q k^T / sqrt(D_h)) v, in one fused kernel if there are several queries
        attend = attend_plainly if first_only else F.scaled_dot_product_attention
        heads = attend(q, k, v, offsets.logits(q) if offsets else None)
        return self.drop(self.proj(heads.transpose(1, 2).flatten(2)))


class MLP(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.width, config.mlp_outputs, config.mlp_bias)
        self.act = activation(config.activation)
        self.fc2 = nn.Linear(config.mlp, config.width, config.mlp_bias)
        self.drop = nn.Dropout(config.dropout)
        for layer in (self.fc1, self.fc2):
            nn.init.xavier_uniform_(layer.weight)
            if config.mlp_bias:
                nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, z: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(z)))))


class Block(nn.Module):
    def __init__(self, config: ViTConfig, index: int) -> None:
        super().__init__()
        self.norm1, self.attn = _norm(config), Attention(config)
        self.norm2, self.mlp = _norm(config), MLP(config)
        scale = LayerScale if config.layer_scale else nn.Identity
        self.ls1, self.ls2 = scale(config), scale(config)
        rate = config.drop_path_of(index)
        self.drop_path = DropPath(rate)
        self.skip_path = SkipPath(rate) if config.skip_dropped and rate else None

    def forward(self, z: Tensor, offsets: Relative | None, first_only: bool) -> Tensor:
        if self.training and self.skip_path is not None:
            return self._skipping(self.skip_path, z, offsets, first_only)
        attended = self.attn(self.norm1(z), offsets, first_only)
        z = (z[:, :1] if first_only else z) + self.drop_path(self.ls1(attended))  # Eq. 2
        return z + self.drop_path(self.ls2(self.mlp(self.norm2(z))))  # Eq. 3

    def _skipping(
        self, skip: SkipPath, z: Tensor, offsets: Relative | None, first_only: bool
    ) -> Tensor:
        """The same, with each branch computed only for the images that keep it."""
        kept = skip.draw(z)
        attended = self.attn(
            self.norm1(z.index_select(0, kept)), offsets and offsets.of(kept), first_only
        )
        z = skip(z[:, :1] if first_only else z, kept, self.ls1(attended))
        kept = skip.draw(z)
        return skip(z, kept, self.ls2(self.mlp(self.norm2(z.index_select(0, kept)))))


class ViT(Classifier):
    config: ViTConfig

    def __init__(self, config: ViTConfig, head_bias: float = 0.0) -> None:
        super().__init__(config)
        width, table, registers = config.width, config.position_shape, config.registers
        self.patch_embed = PatchEmbedding(config)
        self.cls_token = _zeros(1, 1, width) if config.has_class_token else None
        self.pos_embed = _normal(0.02, *table) if table else None
        self.reg_token = _normal(1e-6, 1, registers, width) if registers else None
        self.drop = nn.Dropout(config.dropout)
        self.norm_pre = _norm(config, config.pre_norm)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.depth))
        self.norm = _norm(config, config.last_norm != "none")
        self.attn_pool = attention_pool(config) if config.pool == "attention" else None
        self.add_head(head_bias)

    def encode(self, patches: Tensor, keep: Tensor | None, first_only: bool) -> Tensor:
        """LN(z_L) for embedded patches: (batch, tokens, width), or the first token's alone."""
        grid, z = (patches.shape[1], patches.shape[2]), patches.flatten(1, 2)
        if keep is not None:
            z = z.gather(1, keep[..., None].expand(-1, -1, z.shape[2]))
            keep = with_prefix(keep, self.config.prefix_tokens)
        if prefix := [token for token in (self.cls_token, self.reg_token) if token is not None]:
            z = torch.cat([*(token.expand(z.shape[0], -1, -1) for token in prefix), z], dim=1)
        positions = Positions(self.config, self.pos_embed, grid, z, keep)
        z = self.norm_pre(self.drop(positions.add(z, layer=0)))  # Eq. 1
        for layer, block in enumerate(self.blocks):
            z = positions.add(z, layer) if layer else z
            z = block(z, positions.offsets(layer), first_only and layer == len(self.blocks) - 1)
        return self.norm(z) if self.config.last_norm == "before_pool" else z

    def pooled(self, images: Tensor, keep: Tensor | None) -> Tensor:
        """y of Eq. 4 as (batch, 1, width), or (batch, 2, width) if the head reads two vectors."""
        pool = self.config.pool
        # Eq. 4 reads only the class token, so the last block computes no other token's output.
        z = self.encode(self._embedded(images), keep, first_only=pool == "token")
        patches = z[:, self.config.prefix_tokens :]
        if self.attn_pool is not None:
            y = self.attn_pool(patches)[:, None]
        elif pool == "mean":
            y = patches.mean(dim=1, keepdim=True)
        elif pool == "token_mean":
            y = torch.stack([z[:, 0], patches.mean(dim=1)], dim=1)
        else:
            y = z[:, :2] if pool == "distilled" else z
        return self.norm(y) if self.config.last_norm == "after_pool" else y

    def features(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        return self.readout_and_features(images, keep)[1]

    def readout_and_features(self, images: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        y = self.pooled(images, keep)
        if self.config.pool == "distilled":  # The mean of a head on each token.
            return y.flatten(1) / 2, y.mean(dim=1)
        return y.flatten(1), y[:, 0]

    def patch_features(self, images: Tensor) -> Tensor:
        patches = self._embedded(images)
        z = self.encode(patches, None, first_only=False)
        return z[:, self.config.prefix_tokens :].unflatten(1, patches.shape[1:3])

    def layer_of(self, parameter: str) -> int:
        module, _, inner = parameter.partition(".")
        if module == "blocks":
            return 1 + int(inner.partition(".")[0])
        stem = ("patch_embed", "cls_token", "reg_token", "pos_embed", "norm_pre")
        return 0 if module in stem else self.config.depth + 1

    def _embedded(self, images: Tensor) -> Tensor:
        """Training may use smaller images for a while; the positions are then interpolated."""
        config, size = self.config, tuple(images.shape[-2:])
        if size != config.resolution and not (self.training or config.takes_any_size):
            raise ValueError(f"The model takes {config.resolution} images, not {size}.")
        return self.patch_embed(images)


def attention_pool(config: ViTConfig) -> AttentionPool:
    return AttentionPool(config, MLP(replace(config, dropout=0)))


def _norm(config: ViTConfig, wanted: bool = True, width: int | None = None) -> nn.Module:
    return nn.LayerNorm(width or config.width, config.norm_eps) if wanted else nn.Identity()


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def _normal(std: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(std * torch.randn(shape))
