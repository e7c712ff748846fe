import pytest

from tests.support.runs import (
    NOISY,
    assert_identical,
    column,
    on_ranks,
    rewind,
    small,
    train,
)
from vitscale.training.checkpoint import saving as checkpoints
from vitscale.training.engine.importing import import_deepspeed

EVERY_3 = "train.checkpoint_every=3"


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.slow
def test_a_resumed_run_is_bit_identical(dataset, tmp_path, monkeypatch, stage, precision):
    monkeypatch.setattr(import_deepspeed().get_accelerator(), "is_fp16_supported", lambda: True)
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 30_000)  # Several files of each kind.
    monkeypatch.setattr(checkpoints, "FILES_IN_MEMORY", 4 if stage == 2 else 50)
    settings = [*NOISY, EVERY_3, f"train.zero_stage={stage}", f"train.precision={precision}"]
    if precision == "fp16":  # The scale both falls and grows within these steps.
        settings += ["deepspeed.fp16={initial_scale_power: 18, loss_scale_window: 2}"]
    whole = tmp_path / "whole"
    train(small(dataset, whole, *settings))
    step = min(int(folder.name[5:]) for folder in (whole / "checkpoints").iterdir())
    assert step < 10
    resumed = rewind(whole, tmp_path / "resumed", step)
    train(small(dataset, resumed, *settings, "data.workers=1"))
    assert_identical(resumed / "checkpoints/step-00000010", whole / "checkpoints/step-00000010")
    assert column(resumed) == column(whole)
    assert column(resumed, "step") == list(range(1, 11))
    assert column(resumed, "time")[:step] == column(whole, "time")[:step]  # Not trained again.


@pytest.mark.slow
def test_a_run_moves_between_world_sizes_and_zero_stages(dataset, tmp_path):
    """2 ranks at ZeRO-2, then 1 at ZeRO-3, 4 at ZeRO-1 and 2 at ZeRO-3."""
    recipes = {
        "adamw": ["train.lr=0.003"],
        "sgd": ["train.optimizer=sgd", "train.lr=0.05"],
    }
    augmented = ["augment.randaugment_ops=2", "augment.mixup=0.5", "train.steps=12", EVERY_3]

    def words(name, leg, *more):
        return small(dataset, tmp_path / f"{name}-{leg}", *recipes[name], *augmented, *more)

    for leg, (ranks, stage) in enumerate([(2, 2), (1, 3), (4, 1), (2, 3)]):
        for name in recipes if leg else []:
            rewind(tmp_path / f"{name}-{leg - 1}", tmp_path / f"{name}-{leg}", 3 * leg)
        runs = [words(name, leg, f"train.zero_stage={stage}") for name in recipes]
        if ranks == 1:
            list(map(train, runs))
        else:
            on_ranks(ranks, runs, tmp_path)
    for name in recipes:
        train(words(name, "whole"))
        moved = tmp_path / f"{name}-3"
        assert column(moved) == pytest.approx(column(tmp_path / f"{name}-whole"), abs=1e-5, rel=0)
        assert column(moved, "time")[:9] == column(tmp_path / f"{name}-2", "time")[:9]


def test_a_finished_run_is_left_alone(cli, dataset, tmp_path):
    cli("pretrain", *small(dataset, "run", "train.steps=2"))
    files = [f for f in (tmp_path / "run").rglob("*") if f.is_file() and "locks" not in f.parts]
    before = [file.read_bytes() for file in files]
    again = cli("pretrain", *small(dataset, "run", "train.steps=2", "train.log_every=7"))
    assert "already finished" in again.err
    assert [file.read_bytes() for file in files] == before


def test_a_run_killed_between_its_last_checkpoint_and_final_finishes(trained, dataset, tmp_path):
    copy = rewind(trained, tmp_path / "copy", 20)
    train(small(dataset, copy, "train.steps=20"))
    assert_identical(copy / "final", trained / "final")
    assert column(copy) == column(trained)


def test_a_runs_config_is_a_recipe_for_it(cli, trained, tmp_path):
    cli("pretrain", trained / "config.yaml", "run.dir=again")
    assert_identical(tmp_path / "again/final", trained / "final")


@pytest.mark.slow
def test_validation_leaves_dropout_on(dataset):
    train(small(dataset, "validated", *NOISY, "eval.every=2"))
    train(small(dataset, "not", *NOISY, "eval.every=1000"))
    assert column("validated") == column("not")
