"""A user's own pretrain.py, and the like, in the working folder."""

import os
import sys

import pytest

from tests.support.runs import BIN, column, execute, free_port, small

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _users_files(tmp_path, monkeypatch):
    (tmp_path / "data_prep").mkdir()
    for name in ("pretrain.py", "finetune.py", "launch.py", "data_prep/__init__.py"):
        (tmp_path / name).write_text(f"raise SystemExit('imported the wrong {name}')")
    # As the deepspeed launcher sets it.
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")


def test_sharding_and_its_workers_ignore_them(images, tmp_path):
    execute([sys.executable, "-m", "vitscale", "shard", images, "out", "--workers=2"])
    assert list(tmp_path.glob("out/**/*.tar"))


def test_a_launched_rank_and_its_loader_workers_ignore_them(dataset):
    launcher = [BIN / "torchrun", "--master-port", free_port()]
    words = small(dataset, "run", "train.steps=2", "data.workers=1")
    execute([*launcher, "-m", "vitscale", "pretrain", *words])
    assert column("run", "step") == [1, 2]
