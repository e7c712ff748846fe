"""What is checked of release cca2c1e alone: its runs of format 1, and all its Python names."""

import pkgutil

import pytest
from pretrain.job import architecture
from vitscale.recipes import load_recipe
from vitscale.training.memory import Footprint

from tests.releases.interface import parameters
from tests.releases.records import RECORDS, unpack
from tests.support.runs import plan

RELEASE = RECORDS["cca2c1e"]


def test_on_a_gpu_its_runs_are_compiled_only_if_that_changes_no_random_draw(tmp_path):
    unpack("cca2c1e", tmp_path)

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
