"""The layers that later work added to the paper's Transformer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vitscale.models.config import Activation, ViTConfig


class QuickGELU(nn.Module):
    """CLIP's approximation of GELU."""

    def forward(self, z: Tensor) -> Tensor:
        return z * torch.sigmoid(1.702 * z)


class SwiGLU(nn.Module):
    """A gated activation: the first half of the channels gates the second (arXiv 2002.05202)."""

    def forward(self, z: Tensor) -> Tensor:
        gates, values = z.chunk(2, dim=-1)
        return F.silu(gates) * values


def activation(name: Activation) -> nn.Module:
    if name in ("gelu", "gelu_tanh"):
        return nn.GELU("tanh" if name == "gelu_tanh" else "none")
    return SwiGLU() if name == "swiglu" else QuickGELU()


class LayerScale(nn.Module):
    """A learned factor for each channel of a branch (arXiv 2103.17239)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((config.width,), float(config.layer_scale or 1)))

    def forward(self, branch: Tensor) -> Tensor:
        return branch * self.gamma


class DropPath(nn.Module):
    """Stochastic depth: in training, each image skips the branch with probability `rate`."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.used = rate > 0
        self.keep = torch.tensor(1 - rate, device="cpu")  # A tensor, so blocks compile only once.

    def forward(self, branch: Tensor) -> Tensor:
        if not (self.training and self.used):
            return branch
        kept = torch.rand(branch.shape[0], 1, 1, device=branch.device) < self.keep
        return branch * kept / self.keep


class Kept(NamedTuple):
    """The images that keep a branch, for stochastic depth that computes it only for them."""

    rows: Tensor
    places: Tensor  # Where each image is in `rows`, or past their end.

    def select(self, z: Tensor) -> Tensor:
        return take_rows(z, self.rows, self.places)

    def spread(self, branch: Tensor) -> Tensor:
        """The rescaled branch of all the images, which is zero for those that skipped it."""
        return take_rows(branch * (len(self.places) / len(self.rows)), self.places, self.rows)


def draw_kept(z: Tensor, rates: list[float]) -> list[tuple[Kept, Kept] | None]:
    """Draws the images of each block's two branches, at its rate. With None, `DropPath` applies.

    Their number is fixed, so that shapes are static. Where rounding it would change the rate by
    more than 0.01, the next block makes up for that.
    """
    images, carry = len(z), 0.0
    orders = torch.rand(len(rates), 2, images, device=z.device).argsort(descending=True)
    draws: list[tuple[Kept, Kept] | None] = []
    for rate, rows, places in zip(rates, orders, orders.argsort(), strict=True):
        mean = images * (1 - rate)
        if not rate or mean < 1:
            draws.append(None)
            continue
        if abs((count := round(mean)) - mean) > 0.01 * images:
            count = round(mean + carry)
            carry += mean - count
        draws.append((Kept(rows[0, :count], places[0]), Kept(rows[1, :count], places[1])))
    return draws


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _padded_rows(x, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _padded_rows(gradient, *ctx.saved_tensors), None, None


def take_rows(x: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    """`x[rows]` for distinct rows, with zeros for any past its end. Row i goes to `places[i]`.

    With `places`, the backward pass is a gather too. A compiler fuses that with the operations
    around it, whereas indexing's own would scatter into a tensor of zeros.
    """
    return _TakeRows.apply(x, rows, places)


def _padded_rows(x: Tensor, rows: Tensor) -> Tensor:
    if (missing := rows.shape[0] - x.shape[0]) > 0:
        x = F.pad(x, (0, 0) * (x.ndim - 1) + (0, missing))
    return x.index_select(0, rows)


class FinalNorm(nn.LayerNorm):
    """A layer norm that keeps an fp32 input in fp32, even if its weights have 16 bits."""

    def forward(self, z: Tensor) -> Tensor:
        exact = torch.promote_types(z.dtype, self.weight.dtype)
        weight, bias = self.weight.to(exact), self.bias.to(exact)
        return F.layer_norm(z, self.normalized_shape, weight, bias, self.eps)


class AttentionPool(nn.Module):
    """Pooling by one learned query that attends to the patches, then an MLP (arXiv 2106.04560)."""

    def __init__(self, config: ViTConfig, mlp: nn.Module) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.latent = nn.Parameter(torch.empty(1, 1, width))
        self.q, self.kv, self.proj = (nn.Linear(width, n * width) for n in (1, 2, 1))
        self.norm, self.mlp = nn.LayerNorm(width, eps=config.norm_eps), mlp
        nn.init.xavier_uniform_(self.latent[0].detach())
        for layer in (self.q, self.kv, self.proj):
            initialise_squares(layer)

    def project(self, z: Tensor) -> list[Tensor]:
        """q, k and v, each (batch, head, token, channel)."""
        parts = self.q(self.latent.expand(z.shape[0], -1, -1)), *self.kv(z).chunk(2, dim=-1)
        return [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]

    def forward(self, z: Tensor) -> Tensor:
        q, k, v = self.project(z)
        y = self.proj(attend_plainly(q, k, v, None).flatten(1))
        return y + self.mlp(self.norm(y))


def initialise_squares(layer: nn.Linear) -> None:
    """Applies Xavier to each square matrix: on a fused one the range would be too narrow."""
    for matrix in layer.weight.detach().split(layer.in_features):
        nn.init.xavier_uniform_(matrix)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def attend_plainly(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, /) -> Tensor:
    """Attention without a fused kernel.

    For a single query, cuDNN's fused backward kernel is reported to give NaNs.
    """
    exact = torch.promote_types(q.dtype, torch.float32)  # As the fused kernels are inside.
    logits = q.to(exact) @ k.to(exact).mT / q.shape[-1] ** 0.5
    return (logits if bias is None else logits + bias).softmax(-1).to(v.dtype) @ v
