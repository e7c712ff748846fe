"""Sharding, training and evaluating from Python."""

import json
import signal
import sys
from functools import partial

import numpy as np
import pytest

from tests.support.runs import SMALL, column, execute, logged_step, started, wait_until
from tests.support.shards import checksums
from vitscale import api

pytestmark = pytest.mark.slow

SCRIPT = """
import json, sys
from vitscale import api

data = api.shard(sys.argv[1], "-data", shard_size=0.05, workers=2)
run = api.pretrain("tiny", *sys.argv[2:], {"train": {"steps": 20}}, data=data, run="007", devices=2)
settings = {"train.steps": 2, "train.batch_size": 12, "tracking.enabled": False}
tuned = api.finetune("tiny_finetune", settings, init=run, data=data, quiet=True)
scores = api.evaluate(run, data, resolution=(16, 16), devices=2)
api.load(tuned)
assert scores.intervals["map"][0] <= scores.map <= 1 and scores.by_class["red"].count == 12
print(json.dumps([data.samples, run.steps, run.top1, tuned.steps, scores.top1, scores.count]))
"""


def test_a_script_called_pretrain_with_no_main_guard(images, tmp_path):
    (tmp_path / "pretrain.py").write_text(SCRIPT)
    done = execute([sys.executable, "pretrain.py", images, *SMALL])
    samples, steps, top1, tuned_steps, evaluated, count = json.loads(done.stdout)
    assert (samples, steps, tuned_steps, count) == ({"train": 100, "val": 37}, 20, 2, 37)
    assert top1 == pytest.approx(evaluated)
    assert "2 ranks" in done.stderr and "step 20/20" in done.stderr
    assert "Transferring" not in done.stderr
    assert (tmp_path / "007/final").exists()


def test_it_gives_what_the_command_gives(cli, images, tmp_path):
    made = api.shard(images, tmp_path / "call", short_side=np.int64(8), check_space=False, seed=0)
    cli("shard", images, "command", "--short-side=8")
    assert checksums(tmp_path / "call") == checksums(tmp_path / "command")
    assert made.classes == ["blue", "green", "red"]
    assert api.shard(images, made, short_side=8, exist_ok=True) == made
    with pytest.raises(api.UserError, match="already has"):
        api.shard(images, made)


def test_mistakes_raise_the_commands_message(images, capfd):
    with pytest.raises(api.UserError, match=r"Did you mean train\.lr\?"):
        api.pretrain("tiny", {"train.lrr": 1})
    with pytest.raises(api.UserError, match=r"^There is no dataset at .*\nMake one"):
        api.pretrain("tiny", {"train.lr": np.float32(0.5)}, data="absent", quiet=True)
    with pytest.raises(api.UserError, match="No such option"):
        api.shard(images, "out", short_sid=8, quiet=True)
    with pytest.raises(api.UserError, match="not a list"):
        api.pretrain("tiny", ["seed=1"])
    with pytest.raises(api.UserError, match="module:name"):
        api.pretrain("tiny", {"train.loss": partial(print)})
    assert not capfd.readouterr().err


def test_an_interrupt_saves_before_it_is_raised(dataset, tmp_path):
    call = f"api.pretrain('tiny', *{SMALL}, 'train.steps=9999', data='{dataset}', run='run')"
    script = "import signal; signal.signal(2, signal.default_int_handler); from vitscale import api"
    with started([sys.executable, "-c", f"{script}; {call}"], log := tmp_path / "log") as process:
        wait_until(lambda: logged_step(log) >= 2 or process.poll())
        process.send_signal(signal.SIGINT)
        process.wait(120)
    assert log.read_text().endswith("KeyboardInterrupt\n")
    assert (tmp_path / f"run/checkpoints/step-{len(column('run')):08d}/model.json").exists()
