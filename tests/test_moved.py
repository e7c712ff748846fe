"""The old names of moved modules. tests/releases checks each released name."""

import subprocess
import sys

import pytest

from tests.support.runs import CHECKOUT, execute
from vitscale.moved import MOVED


@pytest.mark.parametrize(
    "program",
    [
        "from data_prep.job import ShardJob; from data_prep.plan import Plan",
        "import pretrain.job; assert pretrain.job.plan is pretrain.pretraining.resolve_job",
        "from launch.commands import options; options.JsonOption",
        "import vitscale.fewshot.task as old, vitscale.evaluation.fewshot.task as new\n"
        "assert old is new",
        "from vitscale.config import *; Recipe, flatten, Rate",
        "from vitscale import storage; storage.Location; assert not hasattr(storage, 'absent')",
    ],
)
@pytest.mark.slow
def test_an_old_import_works_as_a_programs_first(program):
    execute([sys.executable, "-c", program])


def test_a_name_that_never_existed_is_an_import_error():
    with pytest.raises(ImportError, match="absent"):
        from vitscale.config import absent  # noqa: F401


def test_the_project_itself_uses_no_old_name():
    gone = [name for name in MOVED if not any(CHECKOUT.glob(f"{name.replace('.', '/')}.py"))]
    patterns = [f"--regexp=from {name} import [A-Z]" for name in gone]
    folders = ["vitscale", "data_prep", "pretrain", "finetune", "launch", "benchmarks", "examples"]
    search = ["grep", "--recursive", "--include=*.py", *patterns, *folders]
    found = subprocess.run(search, cwd=CHECKOUT, capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (1, "")
