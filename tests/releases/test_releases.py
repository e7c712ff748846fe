"""What a release stored still opens, its runs resume to its losses, and its interface remains."""

import hashlib
import json
import pkgutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pretrain.job import architecture
from vitscale.recipes import load_recipe
from vitscale.training.memory import Footprint

from tests.releases.interface import interface, parameters
from tests.support.runs import column, plan
from tests.support.shards import checksums
from vitscale.data.order import SampleOrder

HERE = Path(__file__).parent
RELEASE = json.loads((HERE / "cca2c1e.json").read_text())


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(HERE / "cca2c1e.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_its_dataset_is_whole_and_its_weights_score_the_same(cli, stored):
    cli("verify", "dataset")
    scores = json.loads(cli("evaluate", "sweep/lr-0.01", "dataset", "--json").out)
    for key in ("top1", "loss", "count"):
        assert scores[key] == pytest.approx(RELEASE["evaluation"][key], rel=1e-5)


@pytest.mark.parametrize("layout", [[], ["train.zero_stage=2", "data.workers=1"]], ids=str)
@pytest.mark.parametrize("name", RELEASE["runs"])
def test_its_runs_resume_to_its_losses(cli, stored, name, layout):
    run, step = RELEASE["runs"][name], RELEASE["stopped_at"]
    times = column(name, "time")
    assert f"after step {step}" in cli(*run["command"], *layout).err
    assert column(name) == pytest.approx(run["losses"], rel=1e-4)
    assert column(name, "time")[step] > times[step]  # These steps have been trained again.


def test_its_order_of_imagenet_21k_remains():
    order = SampleOrder.for_training(14_197_122, 0, 4096)
    for step, digest in RELEASE["order"].items():
        samples = order(range(4096 * int(step), 4096 * (int(step) + 1)))
        assert hashlib.sha256(samples.tobytes()).hexdigest() == digest


def test_on_a_gpu_its_runs_are_compiled_only_if_that_changes_no_random_draw(stored):
    def compiles(name, *more):
        return plan([*RELEASE["runs"][name]["command"][1:], *more]).compiles(on_gpu=True)

    assert not compiles("adamw")
    assert compiles("adamw", "train.compile=true")
    assert compiles("adamw", "run.dir=new")
    assert compiles("muon")


def test_its_runs_keep_the_micro_batch_that_auto_gave_them():
    """Which their dropout depends on. These are its sizes for L/16 on 256 GPUs of 16 GB."""
    recipe = load_recipe("l16_i21k")
    for precision, sizes in {"bf16": [59, 69, 72], "fp32": [31, 35, 39]}.items():
        needs = Footprint(recipe, architecture(recipe, 21_841), precision, run_version=1)
        assert [needs.largest_micro_batch(16e9, stage, 256) for stage in (1, 2, 3)] == sizes


def test_a_runs_own_config_resumes_it(cli, stored):
    cli("pretrain", "adamw/config.yaml")
    assert column("adamw") == pytest.approx(RELEASE["runs"]["adamw"]["losses"], rel=1e-4)


def test_its_sweep_is_ranked_the_same_and_not_trained_again(cli, stored):
    before = checksums(stored / "sweep/lr-0.01/final"), (stored / "sweep/sweep.json").read_text()
    printed = cli(*RELEASE["sweep"]["command"]).out.replace(f"{stored}/", "")
    for row, released in zip(json.loads(printed)["rows"], RELEASE["sweep"]["rows"], strict=True):
        assert {key: row[key] for key in released} == released
    after = checksums(stored / "sweep/lr-0.01/final"), (stored / "sweep/sweep.json").read_text()
    assert after == before


def test_its_features_are_kept_and_can_be_completed(cli, stored):
    (part,) = (stored / "features").glob("*.npz")
    released = dict(np.load(part))
    part.unlink()
    cli("embed", "sweep/lr-0.01", "dataset", "features")
    again = np.load(part)
    np.testing.assert_allclose(again["features"], released.pop("features"), atol=1e-4)
    assert {key: again[key].tolist() for key in released} == {
        key: values.tolist() for key, values in released.items()
    }


def test_its_commands_flags_recipes_and_keys_remain():
    now = interface()
    assert set(RELEASE["recipes"]) <= set(now["recipes"])
    assert set(RELEASE["keys"]) <= set(now["keys"])
    for command, flags in RELEASE["commands"].items():
        assert set(flags) <= set(now["commands"][command]), command


def accepts_every_call(before, now):
    """The same parameters in the same order, no default lost, and any new ones optional."""
    before, now = before.split(), now.split()
    kept = all(new in (old, f"{old}=") for old, new in zip(before, now, strict=False))
    added = now[len(before) :]
    return kept and len(now) >= len(before) and all("=" in n or "*" in n for n in added)


@pytest.mark.parametrize(
    ("now", "verdict"),
    [("a b= c=", True), ("a= b=", True), ("a b", False), ("a", False), ("a c= b=", False)],
)
def test_what_breaks_a_call(now, verdict):
    assert accepts_every_call("a b=", now) == verdict


def test_its_python_names_remain_and_take_the_same_arguments():
    broken = {}
    for name, before in RELEASE["python"].items():
        now = parameters(pkgutil.resolve_name(name))
        if before is not None and name.split(":")[0] != "vitscale.config":
            if not accepts_every_call(before, now or ""):
                broken[name] = before, now
        elif before is not None:  # Settings are given by keyword, in any order.
            assert set(before.split()) <= set(now.split()), name
    assert not broken
