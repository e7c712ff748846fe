"""What is checked of release cca2c1e alone: its runs of format 1."""

from pretrain.pretraining import architecture
from tests.releases.records import RECORDS, unpack
from tests.support.runs import plan
from vitscale.config.recipes import load_recipe
from vitscale.runs.migration import conventions_of
from vitscale.training.cost.memory import Footprint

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
        needs = Footprint(
            recipe, architecture(recipe, 21_841), precision, conventions_of(1).lean_memory
        )
        assert [needs.largest_micro_batch(16e9, stage, 256) for stage in (1, 2, 3)] == sizes
