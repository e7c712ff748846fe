"""Checkpoints hold all that users' code keeps from one step to the next."""

from dataclasses import replace

import pytest
import torch

from launch.stages import PRETRAIN
from tests.support.runs import (
    assert_identical,
    column,
    on_ranks,
    plan,
    rewind,
    small,
    stored,
    train,
)
from vitscale.config.code import code_digest
from vitscale.config.recipes import load_recipe
from vitscale.models.vit import ViT
from vitscale.training.startup import objective_and_model
from vitscale.training.startup import train as train_function

LAST = "checkpoints/step-00000010"
KEEPER = """
    class Keeper(api.Supervised):
        saved = ("count", "precise", "least")

        def build_model(self, starting_model):
            self.count = torch.tensor(2**40 + 1)
            self.precise = torch.zeros(3, dtype=torch.float64)
            self.least = torch.tensor([torch.inf])
            model = starting_model()
            model.objective = torch.nn.Module()
            model.objective.register_buffer("seen", torch.zeros(()))
            model.objective.by_hand = torch.nn.Parameter(torch.full((2,), 0.1), False)
            self.model = lambda: model.objective
            return model

        def after_step(self, step):
            self.count = self.count + 1
            self.precise += 0.1
            self.model().seen += 1
            self.model().by_hand[0] += 0.25
"""


@pytest.mark.parametrize(("precision", "stage"), [("fp32", 1), ("bf16", 1), ("bf16", 3)])
@pytest.mark.slow
def test_buffers_and_parameters_changed_by_hand_are_saved(
    module, dataset, tmp_path, precision, stage
):
    module(KEEPER)
    words = (
        "train.objective=mine:Keeper",
        "train.checkpoint_every=5",
        f"train.precision={precision}",
        f"train.zero_stage={stage}",
    )
    train(small(dataset, run := tmp_path / "run", *words))
    saved = stored(run / LAST)
    assert saved["objective", "state.count"].item() == 2**40 + 11
    assert saved["objective", "state.precise"][0].item() == sum([0.1] * 10)
    assert saved["buffers", "objective.seen"].item() == 10
    changed, untouched = saved["model", "objective.by_hand"]
    assert changed.item() == pytest.approx(2.6, abs=0.02)
    assert untouched == torch.tensor(0.1)  # Not rounded to bf16.
    train(small(dataset, resumed := rewind(run, tmp_path / "resumed", 5), *words))
    assert_identical(resumed / LAST, run / LAST)


UNSAVED = """
    class Queue:
        def __init__(self): self.rows = torch.zeros(2)

    class O(api.Supervised):
        saved, constant = ("kept",), ("fixed",)

        def build_model(self, starting_model):
            self.kept, self.fixed, self.table = torch.zeros(2), torch.ones(1), torch.ones(2)
            self.views, self.queue, self.history = [self.kept[:1]], Queue(), []
            self.rng = np.random.default_rng(0)
            return starting_model()

        def after_step(self, step):
            self.kept += 1
            {}
"""


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("self.table += 1", "table"),
        ("if step.number == 2: self.fixed.data += 1", "fixed"),
        ("self.queue.rows[0] = step.number", "queue"),
        (
            "self.history.append(step.number); self.ramp = 1; self.rng.random()",
            "history, ramp, rng",
        ),
    ],
)
@pytest.mark.slow
def test_a_change_that_is_not_saved_is_refused(cli, module, dataset, tmp_path, change, name):
    module(UNSAVED.format(change))
    words = small(dataset, "run", "train.objective=mine:O", "train.steps=2")
    assert f"O changes {name}, which" in cli("pretrain", *words, expect=2).err
    assert not (tmp_path / "run/checkpoints/step-00000002").exists()


def test_mended_code_simply_starts_again_if_no_step_was_saved(cli, module, dataset):
    words = small(dataset, "run", "train.objective=mine:O", "train.steps=2")
    module(code := UNSAVED.format("self.table += 1"))
    cli("pretrain", *words, expect=2)
    module(code.replace('("kept",)', '("kept", "table")').replace("ones(2)", "ones(3)"))
    cli("pretrain", *words)
    assert stored("run/checkpoints/step-00000002")["objective", "state.table"].tolist() == [3] * 3


TWICE = """
    class Twice(api.Supervised):
        constant = ("noise",)

        def __init__(self, setup):
            super().__init__(setup)
            self.noise = torch.randn(3) + np.random.rand()

        def build_model(self, starting_model):
            model = starting_model()
            model.objective = torch.nn.Linear(32, 3, bias=False).requires_grad_(False)
            return model

        def extra_views(self):
            return [api.View(8)]

        def loss(self, model, batch):
            model(batch.images)  # A call that the loss does not depend on.
            logits = model(batch.images) + self.noise * model(batch.views[0])
            ramp = torch.tensor(batch.step / batch.steps)
            return api.Outcome(self.label_loss(logits, batch), {"ramp": ramp})

        def after_step(self, step):
            weights = dict(step.weights())
            weights["objective.weight"].lerp_(weights["head.weight"], 0.5)
"""


@pytest.mark.slow
def test_an_objective_gives_one_result_in_every_layout(module, dataset, tmp_path):
    """It draws in __init__, calls the model thrice, and keeps an average as a frozen parameter."""
    module(TWICE)
    words = "train.objective=mine:Twice", "train.checkpoint_every=5", "train.lr=0.002"
    train(small(dataset, whole := tmp_path / "whole", *words))
    assert column(whole, "train_ramp") == pytest.approx([step / 10 for step in range(1, 11)])
    layouts = {
        "2": ["train.zero_stage=2"],
        "3": [
            "train.zero_stage=3",
            "deepspeed.zero_optimization.stage3_param_persistence_threshold=0",
        ],
        "recomputed": ["train.zero_stage=3", "train.activation_checkpointing=true"],
    }
    jobs = [
        small(dataset, rewind(whole, tmp_path / name, 5), *words, *more, "train.micro_batch_size=6")
        for name, more in layouts.items()
    ]
    assert "Warning" not in on_ranks(2, jobs, tmp_path)
    expected = stored(whole / LAST)["model", "objective.weight"]
    for name in layouts:
        assert column(tmp_path / name) == pytest.approx(column(whole), rel=1e-4)
        found = stored(tmp_path / name / LAST)["model", "objective.weight"]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_what_an_objective_draws_when_it_is_created_depends_only_on_the_seed(module, dataset):
    module(TWICE)
    job = replace(plan(small(dataset, "run", "train.objective=mine:Twice")))  # With nothing cached.
    first, second = (objective_and_model(job, PRETRAIN.starting_model)[0] for _ in range(2))
    assert torch.equal(first.noise, second.noise)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_a_frozen_average_follows_in_bf16_too(module, dataset, stage):
    module(TWICE)
    words = "train.objective=mine:Twice", "train.lr=0.002", f"train.zero_stage={stage}"
    for precision in ("fp32", "bf16"):
        train(small(dataset, precision, *words, f"train.precision={precision}"))
    exact, rounded = (
        stored(f"{run}/{LAST}")["model", "objective.weight"] for run in ("fp32", "bf16")
    )
    assert (rounded - exact).norm() < 0.1 * exact.norm()


@pytest.mark.slow
def test_what_one_rank_alone_does_holds_up_no_other(module, dataset, tmp_path, monkeypatch):
    module("""
        class O(api.Supervised):
            def loss(self, model, batch):
                if torch.distributed.get_rank() == 0:
                    batch.images.sum().item()  # So it is not traced here.
                return super().loss(model, batch)

            def after_step(self, step):
                if torch.distributed.get_rank() == 0 and step.number == 2:
                    print("read", dict(step.weights())["head.weight"].dtype, flush=True)
    """)
    monkeypatch.syspath_prepend(tmp_path)
    words = ["train.objective=mine:O", "train.precision=bf16", "train.steps=3"]
    layouts = ["train.micro_batch_size=auto", "deepspeed.zero_optimization.reduce_scatter=true"]
    jobs = [small(dataset, tmp_path / str(n), *words, each) for n, each in enumerate(layouts)]
    assert on_ranks(2, jobs, tmp_path).count("read torch.float32") == 2


@pytest.mark.slow
def test_other_state_does_not_discard_the_checkpoints(cli, module, dataset, tmp_path):
    words = small(dataset, "run", "train.objective=mine:O", "train.steps=2")
    module("class O(api.Supervised): saved, a = ('a',), torch.zeros(2)")
    cli("pretrain", *words)
    (tmp_path / "run/final/model.json").unlink()
    for state in ("('a',), torch.zeros(3)", "(), None"):
        module(f"class O(api.Supervised): saved, a = {state}")
        accepted = f"run.accept_code={code_digest(load_recipe(words[0], words[1:]))}"
        assert "state.a" in cli("pretrain", *words, accepted, expect=2).err
    assert (tmp_path / "run/checkpoints/step-00000002/model.json").exists()


def test_a_checkpoint_from_before_buffers_were_saved_resumes(dataset, tmp_path, capfd):
    def with_buffer(job):
        model = ViT(job.model.architecture)
        model.register_buffer("seen", torch.zeros(1))
        return model

    train(small(dataset, run := tmp_path / "run", "train.checkpoint_every=5"))
    job = plan(small(dataset, resumed := rewind(run, tmp_path / "resumed", 5)))
    train_function(job, with_buffer)
    assert "lacks seen, which start" in capfd.readouterr().err
    assert column(resumed) == column(run)


@pytest.mark.slow
def test_a_users_optimizer_equals_the_built_in_one(dataset):
    train(small(dataset, "own", "train.optimizer=torch.optim:AdamW", "optimizer.betas=[0.8,0.9]"))
    train(small(dataset, "built-in", "train.betas=[0.8,0.9]"))
    assert column("own") == pytest.approx(column("built-in"), rel=1e-4)


@pytest.mark.slow
def test_on_two_ranks(dataset, tmp_path):
    """An optimizer resumes in other layouts."""
    rmsprop = "train.optimizer=torch.optim:RMSprop", "optimizer.momentum=0.5", "optimizer.eps=0.01"
    words = *rmsprop, "train.lr=0.001", "train.checkpoint_every=5"
    train(small(dataset, whole := tmp_path / "whole", *words))
    runs = {stage: rewind(whole, tmp_path / str(stage), 5) for stage in (1, 2, 3)}
    jobs = [small(dataset, run, *words, f"train.zero_stage={stage}") for stage, run in runs.items()]
    on_ranks(2, jobs, tmp_path)
    for run in runs.values():
        assert column(run) == pytest.approx(column(whole), rel=1e-4)
