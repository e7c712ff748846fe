"""A fork goes on from its parent's whole state, and never writes to it."""

import json
import shlex
import shutil

import pytest
import torch
from mlflow import MlflowClient

from tests.support.runs import (
    NOISY,
    assert_identical,
    column,
    on_ranks,
    plan,
    rewind,
    small,
    stored,
    train,
    tune,
)
from tests.support.shards import checksums
from vitscale.training.loader.batches import loaded_spans

pytestmark = pytest.mark.slow

BASE = ["train.checkpoint_every=2", "train.average=0.9", "augment.mixup=0.5"]


def at(run, step):
    return run / f"checkpoints/step-{step:08d}"


def samples_of(job, first_step):
    phase = job.phases[0]._replace(steps=range(first_step, job.steps))
    return [n for span in loaded_spans(job, phase, 0) for n in job.order(span).tolist()]


@pytest.fixture(scope="module")
def parent(dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    train(small(dataset, run, *BASE))
    before = checksums(run)
    yield run
    assert checksums(run) == before


def test_with_no_change_it_is_its_parents_continuation(dataset, tmp_path):
    train(small(dataset, "parent", *BASE, *NOISY))
    train(small(dataset, "fork", *BASE, *NOISY, f"fork={at(tmp_path / 'parent', 4)}"))
    assert column("fork") == column("parent")[4:]
    assert_identical(at(tmp_path / "fork", 10), at(tmp_path / "parent", 10))


def test_so_it_is_on_another_layout(dataset, parent, tmp_path):
    layouts = {"one": ["train.micro_batch_size=4"], "three": ["train.zero_stage=3"]}
    fork = f"fork={at(parent, 4)}"
    runs = [small(dataset, tmp_path / name, *BASE, fork, *more) for name, more in layouts.items()]
    on_ranks(2, runs, tmp_path)
    for name in layouts:
        assert column(name) == pytest.approx(column(parent)[4:], abs=1e-5)


def test_a_fine_tune_forks_too(dataset, trained, tmp_path):
    train(tune(trained, dataset, "parent", "train.checkpoint_every=4"))
    train(tune(trained, dataset, "fork", f"fork={at(tmp_path / 'parent', 4)}"))
    assert_identical(tmp_path / "fork/final", tmp_path / "parent/final")


def test_it_resumes_when_its_parent_has_gone_on_or_has_gone(cli, dataset, parent, tmp_path):
    live = rewind(parent, tmp_path / "live", 4)
    words = small(dataset, "fork", *BASE, "fork=live", "train.lr=0.005")
    assert "train.lr: 0.01 to 0.005" in cli("pretrain", *words).err
    assert column("fork", "step") == list(range(5, 11))
    assert column("fork")[0] == column(parent)[4] != column("fork")[1] != column(parent)[5]

    train(small(dataset, live, *BASE))
    for name in ("later", "orphan"):
        rewind(tmp_path / "fork", tmp_path / name, 4)
        train([*words, f"run.dir={name}"])
        assert_identical(tmp_path / name / "final", tmp_path / "fork/final")
        shutil.rmtree(live, ignore_errors=True)


def test_with_other_batch_sizes_it_goes_on_through_the_same_samples(dataset, parent, tmp_path):
    whole = samples_of(plan(small(dataset, parent, *BASE)), 0)
    first = train(small(dataset, "a", *BASE, f"fork={at(parent, 4)}", "train.batch_size=10"))
    assert samples_of(first, 4) == whole[96 : 96 + 60]
    assert column("a", "epoch")[-1] == 1.56

    more = f"fork={at(tmp_path / 'a', 6)}", "train.batch_size=32", "train.epochs=2"
    words = [word for word in small(dataset, "b", *BASE, *more) if word != "train.steps=10"]
    second = plan(words)
    assert second.steps == 6 + 3  # The 84 images that two epochs still lack.
    assert samples_of(second, 6) == whole[116 : 116 + 96]


def test_with_another_batch_size_it_keeps_each_images_repeats_together(dataset):
    words = small(dataset, "parent", "data.repeats=3", "train.steps=2")
    train(words)
    job = plan([*words, "run.dir=fork", "fork=parent", "train.batch_size=6", "train.steps=8"])
    samples = samples_of(job, 2)
    assert [len(set(samples[at : at + 6])) for at in range(0, 36, 6)] == [2] * 6
    assert len(set(samples)) == 12


def test_it_may_begin_or_end_an_average(dataset, trained, parent, tmp_path):
    train(small(dataset, "a", f"fork={at(trained, 10)}", "train.steps=11", "train.average=0.9"))
    begun = stored(at(tmp_path / "a", 10))
    assert torch.equal(begun["average", "head.weight"], begun["model", "head.weight"])
    train(small(dataset, "b", *BASE, f"fork={at(parent, 4)}", "train.average=0"))
    assert_identical(tmp_path / "b/final", parent / "final")


def test_a_copied_checkpoint_forks_too(cli, dataset, parent, tmp_path):
    shutil.copytree(at(parent, 4), tmp_path / "saved")
    assert "recipe is unknown" in cli("pretrain", *small(dataset, "a", *BASE, "fork=saved")).err
    assert_identical(tmp_path / "a/final", parent / "final")


def test_a_refused_resume_offers_the_fork(cli, dataset, parent, tmp_path):
    run = rewind(parent, tmp_path / "run", 6)
    changes = "train.betas=[0.8,0.9]", "seed=3", "augment.flip=false", "train.eps=1e-6"
    refusal = cli("pretrain", *small(dataset, run, *BASE, *changes), expect=2).err
    cli(*shlex.split(refusal.splitlines()[-1])[1:])
    record = json.loads((tmp_path / "run-fork/run.json").read_text())
    assert record["parent"]["changes"].keys() == {change.split("=")[0] for change in changes}
    assert (record["parent"]["path"], record["parent"]["step"]) == (str(run), 6)
    assert "fork=" not in cli("pretrain", *small(dataset, run, "model.depth=3"), expect=2).err


def test_mlflow_knows_its_parent(dataset, parent, tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    tracked = "tracking.enabled=true", f"tracking.uri={uri}"
    train(small(dataset, "fork", *BASE, f"fork={at(parent, 8)}", *tracked))
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("vitscale").experiment_id])
    assert run.data.tags["vitscale.parent"] == str(parent)
    assert run.data.tags["vitscale.parent_step"] == "8"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.depth=3", "model.depth: 2 there, 3 now"),
        ("model.qk_norm=true", "model.qk_norm: False there, True now"),
        ("train.optimizer=muon", "train.optimizer: adamw there, muon now"),
        ("train.steps=4", "raise train.steps"),
        ("fork={parent}/final", "holds only weights"),
        ("fork={parent}/checkpoints/step-00000005", "has checkpoints at steps 10, 8"),
        ("fork=nowhere", "does not exist"),
        ("run.dir={parent}", "A fork is a new run"),
        ("run.dir={parent}/../{parent.name}/inside", "never writes to"),
    ],
)
def test_refusals_write_nothing(cli, dataset, parent, tmp_path, setting, message):
    words = small(dataset, "fork", *BASE, f"fork={at(parent, 4)}", setting.format(parent=parent))
    assert message in cli("pretrain", *words, expect=2).err
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_leaves_no_fork(cli, dataset, parent, tmp_path):
    file = at(rewind(parent, tmp_path / "copy", 4), 4) / "exp_avg-000.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    refusal = cli("pretrain", *small(dataset, "fork", *BASE, "fork=copy"), expect=2).err
    assert f"{file} is damaged" in refusal
    assert not (tmp_path / "fork").exists()


def test_it_is_resumed_only_as_the_same_fork(cli, dataset, parent, trained):
    words = small(dataset, "fork", *BASE)
    train([*words, f"fork={at(parent, 8)}"])
    for other in (at(parent, 6), trained, "null"):
        assert "at step 8 there" in cli("pretrain", *words, f"fork={other}", expect=2).err


def test_only_a_fork_that_can_start_is_offered(cli, dataset, tmp_path):
    words = [word for word in small(dataset, "run", *BASE) if word != "train.steps=10"]
    train([*words, "train.epochs=2"])
    refusal = cli("pretrain", *words, "train.epochs=2", "train.batch_size=6", expect=2).err
    cli(*shlex.split(refusal.splitlines()[-1])[1:])
    assert column("run-fork", "step") == [9, 10]


@pytest.mark.parametrize("key", ["fork", "init"])
def test_a_sweep_refuses_trials_from_a_run_that_has_since_grown(cli, dataset, key):
    flat = "train.schedule=constant", "train.warmup_steps=1"
    train(small(dataset, "source", *flat, "train.steps=2"))
    words = (
        small(dataset, "sweep", "fork=source")
        if key == "fork"
        else tune("source", dataset, "sweep")
    )
    train([*words, "run.dir=sweep/lr-0.1", "train.lr=0.1"])
    train(small(dataset, "source", *flat, "train.steps=4"))
    assert "from step 2 of source" in cli("sweep", *words, "train.lr=0.1,0.2", expect=2).err
