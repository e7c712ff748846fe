"""A job in a container is requeued after the folder that its run started from has gone."""

import shutil
from pathlib import Path

from tests.support.runs import execute
from tests.support.slurm import StandInSlurm


def test_a_parent_is_mounted_only_while_it_exists(cli, tmp_path, monkeypatch):
    StandInSlurm(tmp_path, monkeypatch).install(srun='echo "$@" >arguments')
    (parent := tmp_path / "a parent's").mkdir()
    (parent / "config.yaml").write_text("base: tiny")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    words = [parent / "config.yaml", f"fork={parent}/checkpoints/step-00000010", "run.dir=fork"]
    script = cli("submit", "pretrain", *words, "--container=a.sif", "--after=1", "--dry-run").out
    execute(["bash", "-c", script])
    assert f",{parent}:{parent} " in Path("arguments").read_text()
    shutil.rmtree(parent)
    execute(["bash", "-c", script])
    assert f"--bind {Path.cwd()}:{Path.cwd()} " in Path("arguments").read_text()
