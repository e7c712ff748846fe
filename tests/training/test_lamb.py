"""LAMB under ZeRO, against timm's in a plain loop."""

import functools

import pytest
import torch
from timm.optim import Lamb

from tests.support.gradients import assert_learns_alike
from tests.support.plain_loop import backward_passes
from tests.support.runs import assert_identical, on_ranks, plan, rewind, small, stored, train
from vitscale.models.vit import ViT

pytestmark = pytest.mark.slow

LAMB = ["train.optimizer=lamb", "train.steps=6", "train.checkpoint_every=3", "train.eps=1e-5"]
LAMB += ["model.mlp=61"]  # Two ranks do not divide these tensors.


@functools.cache
def with_timm(dataset):
    job = plan(small(dataset, dataset / "unused", *LAMB))
    torch.manual_seed(0)
    model = ViT(job.model.architecture)
    groups = [
        {"params": [p], "weight_decay": 0.05 * (p.ndim in (2, 4))} for p in model.parameters()
    ]
    lamb = Lamb(groups, betas=(0.9, 0.95), eps=1e-5, max_grad_norm=1)
    for lr in backward_passes(job, model):
        for group in lamb.param_groups:
            group["lr"] = lr
        lamb.step()
    return {("model", name): p.detach() for name, p in model.named_parameters()}


def check(dataset, run):
    torch.testing.assert_close(stored(f"{run}/final"), with_timm(dataset), atol=1e-5, rtol=0)


def test_two_ranks_at_each_stage_and_a_resume_on_one(dataset, tmp_path):
    layouts = {str(stage): [f"train.zero_stage={stage}"] for stage in (1, 2, 3)}
    layouts["deepspeeds"] = [
        "train.zero_stage=2",
        "deepspeed.zero_optimization.reduce_scatter=true",
    ]
    on_ranks(
        2,
        [small(dataset, tmp_path / name, *LAMB, *more) for name, more in layouts.items()],
        tmp_path,
    )
    for name in layouts:
        check(dataset, name)
    train(small(dataset, rewind(tmp_path / "3", tmp_path / "resumed", 3), *LAMB))
    check(dataset, "resumed")


def test_bf16_follows_fp32_and_resumes_exactly(dataset, tmp_path):
    half = [*LAMB, "train.precision=bf16"]
    train(small(dataset, "fp32", *LAMB))
    train(small(dataset, "whole", *half))
    # Over these balanced batches, the gradient of the head's bias cancels to 1e-4.
    assert_learns_alike("whole", "fp32", ignore=["head.bias"])
    train(small(dataset, rewind(tmp_path / "whole", tmp_path / "copy", 3), *half))
    assert_identical("copy/final", "whole/final")
