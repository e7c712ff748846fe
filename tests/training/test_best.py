"""RUN/best has the weights that earned the best score, which is never a test split's unasked."""

import json
import shutil
import signal

import pytest
import torch

from tests.support.runs import assert_identical, metrics, plan, rewind, small, train, tune
from vitscale.errors import Stopped, UserError
from vitscale.runs.loading import load_model
from vitscale.storage.locations import Location
from vitscale.training.callbacks.console_logger import ConsoleLogger
from vitscale.training.callbacks.evaluation import Evaluation
from vitscale.weights.description import Description

pytestmark = pytest.mark.slow


def progress(folder):
    return Description.read(Location.of(folder)).progress


def scores(run):
    return {row["step"]: row["val_loss"] for row in metrics(run) if "val_loss" in row}


def test_the_best_average_is_what_loads_with_the_frozen_weights(cli, dataset, trained):
    words = "train.average=0.9", "train.best_metric=val_average_loss", "transfer.freeze=1"
    train(tune(trained, dataset, "run", *words, "eval.every=2"))
    row = min(
        filter(lambda row: "val_loss" in row, metrics("run")),
        key=lambda row: row["val_average_loss"],
    )
    loss = json.loads(cli("evaluate", "run/best", dataset, "--json").out)["loss"]
    assert loss == pytest.approx(row["val_average_loss"], rel=1e-5)
    assert loss != pytest.approx(row["val_loss"], rel=1e-3)


def test_a_best_that_a_rollback_undoes_gives_way_to_the_one_before(dataset, tmp_path, monkeypatch):
    validated = []

    def scores(self, evaluators, may_stop):
        validated.append(step := self.trainer.progress.step)
        return {"val_loss": {5: 2, 30: 1 if validated.count(30) == 1 else 3}.get(step, 3)}

    monkeypatch.setattr(Evaluation, "scores", scores)
    words = ["train.objective=tests.support.spiky:Spiky", f"objective.positions=[{24 * 32}]"]
    words += ["train.steps=36", "train.lr=0.002", "spikes.action=rollback", "eval.every=5"]
    words += ["train.best_metric=val_loss", "train.checkpoint_every=10", "train.keep_checkpoints=1"]
    train(small(dataset, "run", *words))
    assert validated.count(30) == 2
    assert progress("run/final").best_step == progress("run/best").step == 5
    best, checkpoint = (
        load_model(f"run/{name}")[0] for name in ("best", "checkpoints/step-00000005")
    )
    torch.testing.assert_close(best.state_dict(), checkpoint.state_dict(), rtol=0, atol=0)


def test_a_validation_that_a_stop_cut_short_is_made_on_resuming(dataset, tmp_path, monkeypatch):
    words = "eval.every=4", "train.best_metric=val_top5"  # All are equal, so the first is the best.
    train(small(dataset, "whole", *words))
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="saved at step 4"):
        patch.setattr(
            ConsoleLogger,
            "post_step",
            lambda self, step: step.number == 4 and signal.raise_signal(signal.SIGTERM),
        )
        train(small(dataset, "run", *words))
    assert not scores("run")
    train(small(dataset, "run", *words))
    assert scores("run") == scores("whole")
    assert progress("run/final").best_step == 4
    assert_identical("run/best", "whole/best")

    train(small(dataset, "fork", *words, "fork=run/best"))
    assert metrics("fork")[0]["step"] == 5
    assert_identical("fork/final", "whole/final")


def test_a_lost_best_is_written_again_but_not_over_the_users_folder(
    cli, dataset, trained, tmp_path
):
    as_trained = "train.steps=20", "train.checkpoint_every=10"
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("best"))
    assert "has no best weights" in cli("evaluate", run / "best", dataset, expect=2).err
    train(small(dataset, run, *as_trained))
    next(run.glob("best/*.safetensors")).write_bytes(b"cut")
    train(small(dataset, run, *as_trained))
    assert_identical(run / "best", run / "final")

    shutil.copytree(
        rewind(trained, tmp_path / "mine", 10) / "checkpoints/step-00000010",
        tmp_path / "mine/best",
        dirs_exist_ok=True,
    )
    assert "another name" in cli("pretrain", *small(dataset, "mine", *as_trained), expect=2).err


@pytest.fixture
def with_only_test(dataset, tmp_path):
    manifest = shutil.copytree(dataset, tmp_path / "data") / "manifest.json"
    content = json.loads(manifest.read_text())
    content["splits"]["test"] = content["splits"].pop("val")
    manifest.write_text(json.dumps(content))
    return manifest.parent


def test_the_test_split_chooses_only_if_it_is_named(cli, with_only_test, tmp_path):
    words = small(with_only_test, "run", "train.steps=2", "eval.every=1")
    assert "no best checkpoint is chosen" in cli("pretrain", *words).err
    assert len(scores("run")) == 2
    assert progress("run/final").best_step is None
    assert not (tmp_path / "run/best").exists()
    train([*words, "run.dir=named", "data.val_split=test"])
    assert progress("named/best").step == progress("named/final").best_step


@pytest.mark.parametrize(
    ("metric", "probe", "key"),
    [
        ("val_loss", "knn", "data.val_split"),
        ("knn_top1", "knn", "knn.split"),
        ("fewshot_5", "fewshot", "fewshot.split"),
    ],
)
def test_a_stated_metric_on_an_unnamed_test_split_is_refused(with_only_test, metric, probe, key):
    settings = f"train.best_metric={metric}", f"{probe}.data={with_only_test}"
    with pytest.raises(UserError, match=f"add {key}=test"):
        plan(small(with_only_test, "run", *settings))
    plan(small(with_only_test, "run", *settings, f"{key}=test"))


def test_the_training_split_is_not_validated_on_unasked(dataset):
    assert plan(small(dataset, "run", "data.train_split=val")).sampling.val_split is None
