"""Muon under ZeRO, against whole matrices in a plain loop."""

import functools

import pytest
import torch

from tests.support.gradients import assert_learns_alike
from tests.support.plain_loop import backward_passes
from tests.support.runs import assert_identical, on_ranks, plan, rewind, small, stored, train
from vitscale.models.vit import ViT
from vitscale.training.optim.muon import orthogonalised

pytestmark = pytest.mark.slow

MUON = ["train.optimizer=muon", "train.lr=0.003", "train.steps=6", "train.checkpoint_every=3"]
MUON += ["train.eps=1e-5"]


def newton_schulz(matrix):
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    return 0.2 * max(x.shape) ** 0.5 * x


@functools.cache
def plain_pytorch(dataset):
    job = plan(small(dataset, dataset / "unused", *MUON))
    torch.manual_seed(0)
    model = ViT(job.model.architecture)
    named = dict(model.named_parameters())
    matrices = {n: p for n, p in named.items() if n.startswith(("blocks", "patch")) and p.ndim > 1}
    momenta = {name: torch.zeros_like(p) for name, p in matrices.items()}
    rest = [
        {"params": [p], "weight_decay": 0.05 * (p.ndim in (2, 4))}
        for name, p in named.items()
        if name not in matrices
    ]
    adamw = torch.optim.AdamW(rest, betas=(0.9, 0.95), eps=job.recipe.train.eps)
    for lr in backward_passes(job, model, clip=1):
        for group in adamw.param_groups:
            group["lr"] = lr
        adamw.step()
        for name, p in matrices.items():
            momenta[name] = 0.9 * momenta[name] + 0.1 * p.grad
            parts = (0.9 * momenta[name] + 0.1 * p.grad).flatten(1).chunk(3 if "qkv" in name else 1)
            update = torch.cat([newton_schulz(part) for part in parts]).view_as(p)
            p.data = (1 - 0.05 * lr) * p.data - lr * update
    return {("model", name): p.detach() for name, p in matrices.items()}


def check(dataset, run):
    found, expected = stored(f"{run}/final"), plain_pytorch(dataset)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_the_update_is_torchs_own_muons(shape):
    torch.manual_seed(0)
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape)
    expected = orthogonalised(weight.grad)
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    assert (weight + expected).norm() < 0.04 * expected.norm()  # It works in bf16.


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_rank(dataset, stage):
    train(small(dataset, "run", *MUON, f"train.zero_stage={stage}", "train.micro_batch_size=8"))
    check(dataset, "run")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_bf16_follows_and_resumes_exactly(dataset, tmp_path, stage):
    settings = [*MUON, f"train.zero_stage={stage}", "train.precision=bf16"]
    train(small(dataset, "run", *settings))
    train(small(dataset, rewind(tmp_path / "run", tmp_path / "resumed", 3), *settings))
    assert_identical("run/final", "resumed/final")
    train(small(dataset, "fp32", *MUON))
    # Orthogonalising raises the gradient's weakest directions, which rounding changes the most.
    assert_learns_alike("run", "fp32", updates=0.25)


def test_three_ranks_from_the_start_and_from_one_ranks_checkpoint(dataset, tmp_path):
    """Matrices then lie across the ranks' shares."""
    train(small(dataset, tmp_path / "one", *MUON))
    rewind(tmp_path / "one", tmp_path / "2", 3)
    runs = [small(dataset, tmp_path / stage, *MUON, f"train.zero_stage={stage}") for stage in "123"]
    on_ranks(3, runs, tmp_path)
    for stage in "123":
        check(dataset, stage)
