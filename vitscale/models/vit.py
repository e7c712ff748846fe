"""The Vision Transformer of arXiv 2010.11929. Equation numbers are the paper's.

Parameters have the names and layouts that timm uses.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitscale.models.classifier import Classifier, lecun_normal
from vitscale.models.config import ViTConfig
from vitscale.models.positions import Offsets, Positions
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
        self.proj = PatchProjection(config.patch_inputs, config.width, size, step)
        lecun_normal(self.proj)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(self.backbone(images))


class Attention(nn.Module):
    """Multi-head self-attention, Eqs. 5 to 8."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.width, self.channels = config.width, config.width // config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        norm = nn.LayerNorm if config.qk_norm else nn.Identity  # arXiv 2302.05442
        self.q_norm, self.k_norm = (norm(self.channels, config.norm_eps) for _ in "qk")
        self.proj = nn.Linear(config.width, config.width)
        self.drop = nn.Dropout(config.dropout)
        # Xavier for each square matrix: on the fused one the range would be too narrow.
        for matrix in (*self.qkv.weight.detach().chunk(3), self.proj.weight):
            nn.init.xavier_uniform_(matrix)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.proj.bias)

    def project(self, z: Tensor, first_only: bool = False) -> list[Tensor]:
        """q, k and v of Eq. 5, each (batch, head, token, channel)."""
        if first_only:
            sizes = [self.width, 2 * self.width]
            (u_q, u_kv), (b_q, b_kv) = self.qkv.weight.split(sizes), self.qkv.bias.split(sizes)
            parts = F.linear(z[:, :1], u_q, b_q), *F.linear(z, u_kv, b_kv).chunk(2, dim=-1)
        else:
            parts = self.qkv(z).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.channels)) for part in parts)
        return [part.transpose(1, 2) for part in (self.q_norm(q), self.k_norm(k), v)]

    def forward(self, z: Tensor, offsets: Offsets | None, first_only: bool) -> Tensor:
        q, k, v = self.project(z, first_only)
        # softmax(q k^T / sqrt(D_h)) v, in one fused kernel if there are several queries
        attend = _attend_plainly if first_only else F.scaled_dot_product_attention
        heads = attend(q, k, v, offsets.logits(q) if offsets else None)
        return self.drop(self.proj(heads.transpose(1, 2).flatten(2)))


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, /) -> Tensor:
    """For a single query, cuDNN's fused backward kernel is reported to give NaNs."""
    exact = torch.promote_types(q.dtype, torch.float32)  # As the fused kernels are inside.
    logits = q.to(exact) @ k.to(exact).mT / q.shape[-1] ** 0.5
    return (logits if bias is None else logits + bias).softmax(-1).to(v.dtype) @ v


class MLP(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.width, config.mlp)
        self.act = nn.GELU("tanh" if config.activation == "gelu_tanh" else "none")
        self.fc2 = nn.Linear(config.mlp, config.width)
        self.drop = nn.Dropout(config.dropout)
        for layer in (self.fc1, self.fc2):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, z: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(z)))))


class DropPath(nn.Module):
    """Stochastic depth: in training, each image skips the branch with probability `rate`."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.used = rate > 0
        self.keep = torch.tensor(1 - rate, device="cpu")  # A tensor, so blocks compile only once.

    def forward(self, branch: Tensor) -> Tensor:
        if not (self.training and self.used):
            return branch
        kept = torch.rand(len(branch), 1, 1, device=branch.device) < self.keep
        return branch * kept / self.keep


class Block(nn.Module):
    def __init__(self, config: ViTConfig, index: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.attn = Attention(config)
        self.norm2 = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.mlp = MLP(config)
        self.drop_path = DropPath(config.drop_path * index / max(config.depth - 1, 1))

    def forward(self, z: Tensor, offsets: Offsets | None, first_only: bool) -> Tensor:
        attended = self.attn(self.norm1(z), offsets, first_only)
        z = (z[:, :1] if first_only else z) + self.drop_path(attended)  # Eq. 2
        return z + self.drop_path(self.mlp(self.norm2(z)))  # Eq. 3


class ViT(Classifier):
    config: ViTConfig

    def __init__(self, config: ViTConfig, head_bias: float = 0.0) -> None:
        super().__init__(config)
        width, table = config.width, config.position_shape
        self.patch_embed = PatchEmbedding(config)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if config.pool == "token" else None
        self.pos_embed = nn.Parameter(0.02 * torch.randn(table)) if table else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.depth))
        self.norm = nn.LayerNorm(width, eps=config.norm_eps)
        self.add_head(head_bias)

    def encode(self, patches: Tensor, keep: Tensor | None, first_only: bool) -> Tensor:
        """LN(z_L) for embedded patches: (batch, tokens, width), or the first token's alone."""
        grid, z = (patches.shape[1], patches.shape[2]), patches.flatten(1, 2)
        if keep is not None:
            z = z.gather(1, keep[..., None].expand(-1, -1, z.shape[2]))
        if self.cls_token is not None:
            z = torch.cat([self.cls_token.expand(len(z), -1, -1), z], dim=1)
            keep = None if keep is None else F.pad(keep + 1, (1, 0))
        positions = Positions(self.config, self.pos_embed, grid, z, keep)
        z = self.drop(positions.add(z, layer=0))  # Eq. 1
        for layer, block in enumerate(self.blocks):
            z = positions.add(z, layer) if layer else z
            z = block(z, positions.offsets(layer), first_only and layer == len(self.blocks) - 1)
        return self.norm(z)

    def features(self, images: Tensor, keep: Tensor | None = None) -> Tensor:
        if self.cls_token is None:
            return self.encode(self._embedded(images), keep, first_only=False).mean(dim=1)
        # Eq. 4 reads only the class token, so the last block computes no other token's output.
        return self.encode(self._embedded(images), keep, first_only=True)[:, 0]

    def patch_features(self, images: Tensor) -> Tensor:
        patches = self._embedded(images)
        z = self.encode(patches, None, first_only=False)
        return z[:, self.cls_token is not None :].unflatten(1, patches.shape[1:3])

    def layer_of(self, parameter: str) -> int:
        module, _, inner = parameter.partition(".")
        if module == "blocks":
            return 1 + int(inner.partition(".")[0])
        return 0 if module in ("patch_embed", "cls_token", "pos_embed") else self.config.depth + 1

    def _embedded(self, images: Tensor) -> Tensor:
        """Training may use smaller images for a while; the positions are then interpolated."""
        if tuple(images.shape[-2:]) != self.config.resolution and not self.training:
            raise ValueError(
                f"The model takes {self.config.resolution} images, not {tuple(images.shape[-2:])}."
            )
        return self.patch_embed(images)
