"""The built wheel, installed on its own and run far from the checkout."""

import os
import re
import shutil
import sys
import zipfile

import pytest

from tests.support.runs import CHECKOUT, execute, metrics
from vitscale.config.recipes import recipe_names

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from just the files that the Dockerfile is given."""
    folder, source = tmp_path_factory.mktemp("wheel"), tmp_path_factory.mktemp("source")
    for name in re.findall(r"^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE):
        copy = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy(CHECKOUT / name, source / name)
    execute([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source])
    return next(folder.glob("*.whl"))


def test_it_carries_the_recipes_and_scripts_and_no_configs_package(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {f"vitscale/configs/{name}.yaml" for name in recipe_names()} <= names
    assert {"launch/pretrain.sh", "launch/finetune.sh"} <= names
    packages = {name.partition("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"vitscale", "data_prep", "pretrain", "finetune", "launch"}


def test_its_demo_improves_by_fine_tuning_and_ends_above_93_percent(wheel, tmp_path):
    site = tmp_path / "site"
    execute([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel])
    environment = {
        **os.environ,
        "PYTHONPATH": str(site),
        "LOCAL_RANK": "0",
    }  # As training leaves it.
    where = [sys.executable, "-c", "import vitscale.config.recipes as r; print(r.RECIPES)"]
    assert execute(where, env=environment).stdout.startswith(str(site))
    out = execute([site / "bin/vitscale", "demo", tmp_path / "demo"], env=environment).stdout
    tuned = float(re.search(r"top-1 ([\d.]+)%.* on 360 images of val at 48x48", out)[1])
    pretrained = metrics(tmp_path / "demo/digits/pretrain")[-1]["val_top1"]
    assert tuned > max(93, 100 * pretrained + 1)
