"""Once a run has begun, it needs nothing of the weights or the run that it began from."""

import shutil

import pytest

from tests.support.runs import assert_identical, rewind, small, train, tune

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_foreign", [False, True])
def test_it_resumes_and_forks_without_its_init(cli, dataset, trained, tmp_path, is_foreign):
    if is_foreign:
        cli("export", trained, "init", "--format=hf", "--no-head")
    else:
        shutil.copytree(trained / "checkpoints/step-00000010", "init")
    words = tune("init", dataset, "whole", "train.checkpoint_every=4")
    train(words)
    shutil.rmtree("init")
    train([*words, f"run.dir={rewind(tmp_path / 'whole', tmp_path / 'resumed', 4)}"])
    train([*words, "run.dir=fork", "fork=whole/checkpoints/step-00000004"])
    assert_identical("resumed/final", "whole/final")
    assert_identical("fork/final", "whole/final")
    assert "already finished" in cli("finetune", *words).err

    shutil.rmtree(rewind(tmp_path / "whole", tmp_path / "released", 4) / "init")
    train([*words, "run.dir=released"])  # A release kept no copy.
    assert_identical("released/final", "whole/final")

    shutil.copytree(trained / "checkpoints/step-00000020", "init")
    assert "init: " in cli("finetune", *words, expect=2).err
    train([*words, f"run.dir={rewind(tmp_path / 'whole', tmp_path / 'replaced', 4)}"])
    assert_identical("replaced/final", "whole/final")


def test_a_fork_resumes_without_its_parents_recipe(cli, trained, tmp_path):
    shutil.copytree(trained, "parent")
    words = "parent/config.yaml", "fork=parent/checkpoints/step-00000010", "train.steps=12"
    cli("pretrain", *words, "run.dir=whole")
    shutil.rmtree("parent")
    cli("pretrain", *words, f"run.dir={rewind(tmp_path / 'whole', tmp_path / 'resumed', 10)}")
    assert_identical("resumed/final", "whole/final")
    assert "no recipe or file" in cli("pretrain", *words, "run.dir=new", expect=2).err


def test_a_run_that_has_learned_nothing_is_no_model(cli, dataset, tmp_path):
    wild = "train.optimizer=sgd", "train.lr=1e300", "train.checkpoint_every=1"
    cli("pretrain", *small(dataset, "run", *wild), expect=3)
    assert (tmp_path / "run/checkpoints/step-00000000/model.json").exists()
    assert "no weights" in cli("evaluate", "run", dataset, expect=2).err
