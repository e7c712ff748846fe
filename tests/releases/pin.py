"""Records a release for test_releases.py: what it stores, what it computes, and its interface.

    git archive COMMIT | tar -x -C CHECKOUT
    PYTHONPATH=CHECKOUT python tests/releases/pin.py COMMIT

writes COMMIT.tar.xz and COMMIT.json beside this file. All images are generated.
"""

import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

from interface import interface

from launch.cli import main
from tests.support.pictures import colour_files, write_files
from tests.support.runs import column, rewind
from vitscale.data.order import SampleOrder

STOPPED_AT = 3
COMMON = [
    *("data.root=dataset", "train.steps=8", "train.batch_size=24", "train.micro_batch_size=12"),
    *("train.log_every=1", "train.checkpoint_every=3", "eval.every=1000", "tracking.enabled=false"),
]
MODEL = ["model.width=16", "model.depth=2", "model.heads=2", "model.resolution=16", "train.lr=0.01"]
NOISE = [
    *("model.dropout=0.1", "model.drop_path=0.1", "augment.crop=true"),
    *("augment.randaugment_ops=2", "augment.mixup=0.5"),
]
RUNS = {
    "adamw": ["pretrain", "tiny", *MODEL, *NOISE, "model.pre_logits=true", "train.average=0.9"],
    "muon": ["pretrain", "tiny", *MODEL, "train.optimizer=muon", "train.patch_drop=0.25"],
    "masked": ["pretrain", "tiny", *MODEL, "train.objective=masked_patch"],
    "finetune": [
        *("finetune", "tiny_finetune", "init=sweep/lr-0.01", "model.resolution=24"),
        *("augment.cutmix=1", "data.holdout=0.05"),
    ],
}
SWEEP = ["sweep", "tiny", *MODEL, *COMMON, "train.checkpoint_every=null", "run.dir=sweep"]
SWEEP += ["train.lr=0.001,0.01", "--json"]


def vitscale(*words):
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main(words)
        except SystemExit as end:
            assert not end.code, words
    return printed.getvalue()


def write_everything():
    # Enough images for the sample order to have blocks.
    write_files(Path("images"), colour_files(520, "train/") | colour_files(18, "val/", seed=1))
    vitscale("shard", "images", "dataset", "--shard-size=0.6")
    shutil.rmtree("images")
    facts = {"sweep": {"command": SWEEP, "rows": json.loads(vitscale(*SWEEP))["rows"]}, "runs": {}}
    for name, words in RUNS.items():
        command = [*words, *COMMON, f"run.dir={name}"]
        vitscale(*command)
        facts["runs"][name] = {"command": command, "losses": column(name)}
        rewind(Path(name).rename("whole"), Path(name), STOPPED_AT)
        shutil.rmtree("whole")
    vitscale("embed", "sweep/lr-0.01", "dataset", "features")
    facts["evaluation"] = json.loads(vitscale("evaluate", "sweep/lr-0.01", "dataset", "--json"))
    for locks in list(Path().rglob("locks")):  # They name the machine.
        shutil.rmtree(locks)
    return facts


def full_scale_order():
    """ImageNet-21k is too large to store, so its order is kept as hashes of some steps' samples."""
    order = SampleOrder.for_training(14_197_122, 0, 4096)
    return {
        step: hashlib.sha256(order(range(4096 * step, 4096 * (step + 1))).tobytes()).hexdigest()
        for step in (0, 7, 3466, 250_000)
    }


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    stem = Path(__file__).resolve().with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        facts = {**write_everything(), "stopped_at": STOPPED_AT, "order": full_scale_order()}
        with tarfile.open(f"{stem}.tar.xz", "w:xz") as archive:
            archive.add(".", filter=anonymous)
    text = json.dumps(facts | interface(), indent=1).replace(f"{folder}/", "")
    Path(f"{stem}.json").write_text(f"{text}\n")
