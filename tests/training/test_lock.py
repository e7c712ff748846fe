import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from vitscale.errors import UserError
from vitscale.runs import lock
from vitscale.runs.lock import RunLock
from vitscale.storage.locations import Location


@pytest.fixture(params=["disk", "s3"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    return Location.of(request.getfixturevalue("s3") if request.param == "s3" else tmp_path)


def left_by(run, **holder):
    state = {"host": "far", "pid": 1, "processes": "another machine", **holder}
    (run / "locks/4").write(json.dumps(state).encode())


def test_of_jobs_that_start_together_one_gets_the_run(run):
    def attempt(_):
        try:
            return RunLock(run)
        except UserError:
            return None

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(attempt, range(4)))
    winner.close()
    RunLock(run).close()
    assert list((run / "locks").entries()) == ["2"]


def test_a_silent_holder_is_replaced_and_then_may_not_write(run, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 3600)
    frozen = RunLock(run)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    successor = RunLock(run)
    with pytest.raises(UserError, match="taken over"):
        frozen.check()
    frozen.close()
    successor.check()
    successor.close()


def test_a_requeued_job_does_not_wait_for_its_earlier_self(run, monkeypatch, capfd):
    left_by(run, slurm=["77", 0])
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    RunLock(run).close()
    assert "Checking whether" not in capfd.readouterr().err
    assert list((run / "locks").entries()) == ["5"]
