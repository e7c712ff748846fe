"""The cross-entropy between a teacher's and a student's prototype scores, a chunk at a time.

A chunk's gradient is computed with its loss, so no logits are kept or computed twice.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscale.api import compiled

STUDENT_TEMPERATURE = 0.1
# A chunk has this many rows of logits for each image, but is never too small to keep a GPU busy.
_ROWS_PER_IMAGE, _LEAST_LOGITS = 8, 2**24


class Targets(NamedTuple):
    """The teacher's distributions, softmax((embeddings @ prototypes.T - centre) / temperature).

    All are in fp32: a temperature of 0.04 would turn bf16's rounding into an error of 5%.
    """

    embeddings: Tensor  # (samples, teacher's views, width)
    prototypes: Tensor
    centre: Tensor
    temperature: Tensor


def prototype_loss(
    embeddings: Tensor,
    prototypes: Tensor,
    targets: Targets,
    pairs: Tensor,
    weights: Tensor,
    images: int,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the samples' losses, and the same of their targets' mean entropy.

    The student's `embeddings` are (samples, views, width). A sample's loss is the sum over s and t
    of `pairs[s, t]` times the cross-entropy from the teacher's view t to the student's view s.
    """
    samples, views, _ = embeddings.shape
    rows = max(_ROWS_PER_IMAGE * images, _LEAST_LOGITS // len(prototypes))
    size = math.ceil(samples / math.ceil(samples * views / rows))
    if prototypes.dtype == torch.float16:  # Its gradients would underflow before they are scaled.
        prototypes = prototypes.float()
    return _ChunkedLoss.apply(embeddings, prototypes, targets, pairs, weights, size)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        prototypes: Tensor,
        targets: Targets,
        pairs: Tensor,
        weights: Tensor,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        weighted = embeddings * weights[:, None, None] / STUDENT_TEMPERATURE
        prototypes, prototypes_gradient = prototypes.detach(), torch.zeros_like(prototypes)
        students, factors = (each.to(prototypes.dtype) for each in (embeddings.detach(), weighted))
        results = []
        for student, factor, teacher in zip(
            *(each.split(size) for each in (students, factors, targets.embeddings)), strict=True
        ):
            chunk = targets._replace(embeddings=teacher)
            logits_gradient, *result = _chunk(student, prototypes, chunk, pairs)
            prototypes_gradient.addmm_(logits_gradient.flatten(0, 1).mT, factor.flatten(0, 1))
            results.append(result)
            del logits_gradient
        gradient, losses, entropies = map(torch.cat, zip(*results, strict=True))
        gradient = gradient * (weights[:, None, None] / STUDENT_TEMPERATURE)
        ctx.save_for_backward(gradient, prototypes_gradient)
        ctx.mark_non_differentiable(entropy := weights @ entropies)
        return weights @ losses, entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(scale * gradient for gradient in ctx.saved_tensors), None, None, None, None


@compiled
def _chunk(
    embeddings: Tensor, prototypes: Tensor, targets: Targets, pairs: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the softmax's input and of the embeddings, each loss, and each entropy."""
    teacher_probs, entropies = _teacher_probs(targets)
    target_probs = (pairs[..., None] * teacher_probs[:, None]).sum(2)
    del teacher_probs
    log_probs = ((embeddings @ prototypes.mT).float() / STUDENT_TEMPERATURE).log_softmax(-1)
    losses = -(target_probs * log_probs).sum(-1).sum(-1)
    gradient = (pairs.sum(1, keepdim=True) * log_probs.exp() - target_probs).to(prototypes.dtype)
    return gradient, gradient @ prototypes, losses, entropies


def _teacher_probs(targets: Targets) -> tuple[Tensor, Tensor]:
    embeddings, prototypes, centre, temperature = targets
    log_probs = ((embeddings @ prototypes.mT - centre) / temperature).log_softmax(-1)
    probs = log_probs.exp()
    return probs, -(probs * log_probs).sum(-1).mean(-1)
