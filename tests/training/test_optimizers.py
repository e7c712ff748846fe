"""Whole runs under ZeRO, against torch's and timm's optimizers in a plain loop."""

import pytest
import torch
from timm.optim import Lamb

from tests.support.plain_loop import backward_passes
from tests.support.runs import plan, small, stored, train
from vitscale.config.schema import TrainSettings
from vitscale.models.vit import ViT
from vitscale.training.optim.schedule import learning_rate

SETTINGS = ["train.steps=6", "train.eps=1e-5", "train.betas=[0.8,0.9]", "train.momentum=0.7"]
SETTINGS += ["train.weight_decay=0.3", "train.clip=0.5", "train.layer_decay=0.5"]
ORACLES = {
    "adamw": lambda groups: torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-5),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.7),
    "lamb": lambda groups: Lamb(groups, betas=(0.8, 0.9), eps=1e-5, max_grad_norm=None),
}


def group_of(name, parameter):
    """For two blocks: the rate halves with each layer below the head, and only kernels decay."""
    scales = {"blocks.0.": 1 / 4, "blocks.1.": 1 / 2, "norm.": 1, "pre_logits.": 1, "head.": 1}
    scale = next((scale for start, scale in scales.items() if name.startswith(start)), 1 / 8)
    return {"params": [parameter], "weight_decay": 0.3 * (parameter.ndim in (2, 4)), "scale": scale}


@pytest.mark.parametrize("name", ORACLES)
@pytest.mark.slow
def test_updates_with_decay_clipping_and_layer_decay(dataset, name):
    words = small(dataset, "run", *SETTINGS, f"train.optimizer={name}")
    job = plan(words)
    torch.manual_seed(0)
    model = ViT(job.model.architecture)
    optimizer = ORACLES[name]([group_of(*named) for named in model.named_parameters()])
    for rate in backward_passes(job, model, clip=0.5):
        for group in optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        optimizer.step()

    train(words)
    expected = {("model", key): value.detach() for key, value in model.named_parameters()}
    torch.testing.assert_close(stored("run/final"), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.882843, 0.6, 0.317157]),
    ],
)
def test_warm_up_then_decay(schedule, expected):
    train = TrainSettings(lr=1, final_lr=0.2, schedule=schedule)
    rates = [learning_rate(step, 6, 2, train) for step in range(1, 7)]
    assert rates == pytest.approx(expected, abs=1e-6)


def test_a_run_shorter_than_its_warm_up_only_warms_up():
    assert learning_rate(2, 2, 10_000, TrainSettings(lr=1)) == 2e-4
