"""Open-ended schedules, and the runs that they let grow in place."""

import json
import shlex

import numpy as np
import pytest
import torch
import transformers

from tests.support.runs import NOISY, assert_identical, column, plan, rewind, small, train
from vitscale.config.schema import TrainSettings
from vitscale.errors import UserError
from vitscale.training.optim.schedule import learning_rate

OPEN = ["train.schedule=rsqrt", "train.warmup_steps=2", "train.cooldown_steps=3", *NOISY]


def rates(steps, warmup, **settings):
    train = TrainSettings(lr=0.5, **settings)
    return [learning_rate(step, steps, warmup, train) for step in range(1, steps + 1)]


def rates_of_transformers(schedule, steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    (factor,) = schedule(optimizer, **settings).lr_lambdas
    return [0.5 * factor(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize("timescale", [None, 25])
def test_rsqrt_is_transformers(timescale):
    expected = rates_of_transformers(
        transformers.get_inverse_sqrt_schedule, 100, num_warmup_steps=10, timescale=timescale
    )
    assert rates(100, 10, schedule="rsqrt", timescale=timescale) == pytest.approx(expected)


def test_constant_with_a_cooldown_is_transformers_warmup_stable_decay():
    settings = {"num_warmup_steps": 10, "num_decay_steps": 20, "num_training_steps": 100}
    expected = rates_of_transformers(
        transformers.get_wsd_schedule, 100, **settings, decay_type="linear", min_lr_ratio=0.1
    )
    found = rates(100, 10, schedule="constant", cooldown_steps=20, final_lr=0.05)
    assert found[9:] == pytest.approx(expected[9:])  # Its warm-up starts from the final rate.


def test_a_cooldown_multiplies_rsqrt():
    plain, cooled = (np.array(rates(50, 5, schedule="rsqrt", cooldown_steps=n)) for n in (0, 10))
    assert cooled / plain == pytest.approx([1] * 40 + list(np.arange(9, -1, -1) / 10))


@pytest.fixture(scope="module")
def runs(dataset, tmp_path_factory):
    """Of 8 and of 16 steps."""
    folder = tmp_path_factory.mktemp("open-ended")
    for steps in (8, 16):
        length = f"train.steps={steps}", "train.keep_checkpoints=1", "train.keep_best=false"
        train(small(dataset, folder / str(steps), *OPEN, *length))
    return folder / "8", folder / "16"


@pytest.mark.slow
def test_lengthened_before_its_cooldown_a_run_equals_the_longer_one(dataset, runs, tmp_path):
    run = rewind(runs[0], tmp_path / "run", 5)  # Only the cooldown has kept this checkpoint.
    train(small(dataset, run, *OPEN, "train.steps=16"))
    assert column(run) == column(runs[1])
    assert_identical(run / "final", runs[1] / "final")


def test_after_its_cooldown_it_is_offered_a_fork_that_equals_the_longer_one(
    cli, dataset, runs, tmp_path
):
    run = rewind(runs[0], tmp_path / "a run", 8)
    refusal = cli("pretrain", *small(dataset, run, *OPEN, "train.steps=16"), expect=2).err
    assert "from step 6 on" in refusal
    cli(*shlex.split(refusal.splitlines()[-1])[1:])
    assert column(tmp_path / "a run-fork") == column(runs[1])[5:]
    assert_identical(tmp_path / "a run-fork/final", runs[1] / "final")


@pytest.mark.slow
def test_a_finished_run_with_no_cooldown_grows_and_keeps_its_old_end(dataset, tmp_path):
    flat = ["train.schedule=constant", "train.warmup_steps=1", "train.keep_checkpoints=1"]
    flat += ["train.average=0.5", "train.keep_best=false"]
    for run, steps in (("run", 3), ("run", 6), ("whole", 6)):
        train(small(dataset, tmp_path / run, *flat, f"train.steps={steps}"))
    for weights in ("final", "averaged"):
        assert_identical(tmp_path / "run" / weights, tmp_path / "whole" / weights)
    assert sorted(int(each.name[5:]) for each in tmp_path.glob("run/checkpoints/*")) == [3, 6]


@pytest.mark.parametrize(
    ("begun", "asked", "message"),
    [
        (["train.schedule=cosine"], ["train.steps=9"], "from step 4 on"),
        (["train.patch_drop=0.5", "train.full_from=0.5"], ["train.steps=12"], "from step 4 on"),
        ([], ["train.steps=5"], "train.steps: 6 there, 5 now"),
        (["train.warmup_fraction=0.3"], ["train.steps=12"], "add train.warmup_steps=2"),
    ],
)
@pytest.mark.slow
def test_a_length_that_would_change_the_past_is_refused(dataset, tmp_path, begun, asked, message):
    warmup = [] if "warmup" in str(begun) else ["train.warmup_steps=2"]
    words = small(dataset, tmp_path, "train.schedule=constant", "train.steps=6", *warmup, *begun)
    train(words)
    with pytest.raises(UserError, match=message):
        plan([*words, *asked])


@pytest.mark.parametrize(
    ("setting", "message"),
    [("train.cooldown_steps=11", "longer than the run"), ("train.timescale=5", "is for")],
)
def test_impossible_schedules_are_refused(dataset, setting, message):
    with pytest.raises(UserError, match=message):
        plan(small(dataset, "run", setting))


@pytest.mark.slow
def test_milestones_outlive_the_setting_and_plan_counts_them(cli, dataset, tmp_path):
    words = ["train.keep_checkpoints=1", "train.keep_best=false", "train.checkpoint_every=1"]
    words += ["train.schedule=constant", "train.warmup_steps=0"]
    train(small(dataset, "run", *words, "train.steps=7", "train.keep_every=3"))
    train(small(dataset, "run", *words, "train.steps=10"))
    kept = sorted(tmp_path.glob("run/checkpoints/*"))
    assert [int(each.name[5:]) for each in kept] == [3, 6, 7, 10]

    more = "train.keep_every=3", "train.cooldown_steps=2", "--json"
    facts = json.loads(cli("plan", *small(dataset, "new", *more)).out)
    size = sum(file.stat().st_size for file in kept[0].glob("*.safetensors"))
    assert facts["milestones"] == 4
    assert facts["milestone_bytes"] == pytest.approx(4 * size, rel=0.05)


def test_a_run_that_cannot_go_on_keeps_its_results(cli, dataset, tmp_path):
    words = small(
        dataset, "run", "train.schedule=constant", "train.warmup_steps=1", "train.steps=4"
    )
    train([*words, "train.checkpoint_every=2"])
    (tmp_path / "run/checkpoints/step-00000004/exp_avg-000.safetensors").unlink()
    assert "at step 2 instead" in cli("pretrain", *words, "train.steps=8", expect=2).err
    assert "already finished" in cli("pretrain", *words).err
