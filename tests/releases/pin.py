"""Records a release for test_releases.py: what it stores, what it computes, and its interface.

    git archive COMMIT | tar -x -C CHECKOUT
    PYTHONPATH=CHECKOUT python tests/releases/pin.py COMMIT

writes COMMIT.tar.xz and COMMIT.json beside this file. All images are generated. An earlier release
was recorded by this file as it was in the commit that added that release's record.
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
from unittest import mock

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")

import numpy as np
from interface import documented_interface
from PIL import Image

from tests.support.pictures import COLOURS, encode, picture, write_files
from tests.support.runs import CHECKOUT, column, rewind
from vitscale.cli import main
from vitscale.data.order import SampleOrder
from vitscale.evaluation.parts import PartWriter

STOPPED_AT = 3
COMMON = [
    *("data.root=dataset", "train.steps=8", "train.batch_size=24", "train.micro_batch_size=12"),
    *("train.log_every=1", "train.checkpoint_every=3", "eval.every=1000", "tracking.enabled=false"),
]
MODEL = ["model.width=8", "model.depth=2", "model.heads=2", "model.patch=4", "model.resolution=16"]
SKIPPING = ["model.drop_path=0.25", "model.uniform_drop_path=true", "model.skip_dropped=true"]
DINO = [
    *("tiny_dino", "train.optimizer=adamw", "train.lr=0.003", "objective.backbone_rate=2"),
    *("objective.hidden=16", "objective.bottleneck=8", "objective.prototypes=32"),
    *("objective.local_crops=2", "objective.koleo_weight=0.1", "objective.temperature=0.07"),
]
RUNS = {
    "lamb": [
        *("tiny", "train.optimizer=lamb", "train.lr=0.03", "model.layer_scale=0.1", *SKIPPING),
        *("augment.simple_crop=true", "augment.three_augment=true", "augment.cutmix=1"),
        *("augment.crop=true", "train.label_smoothing=0.1"),
    ],
    "mix": ["tiny", "train.lr=0.01", "data.mix.extra.root=extra", "data.mix.extra.weight=0.5"],
    "mae": ["tiny_mae", "objective.decoder_width=8", "train.optimizer=adamw"],
    "dino": [*DINO, "objective.koleo_group=6", "train.layer_decay=0.8", *SKIPPING],
    "dino_small_micro_batch": [*DINO, "objective.koleo_group=12", "train.micro_batch_size=4"],
    "dino_partial_group": [*DINO, "objective.koleo_group=10"],
    "distill": ["tiny_distill", "objective.teacher=sweep/lr-0.01", "objective.temperature=2"],
    # The release's examples, as a user would have copied them.
    "plugins": [
        *("tiny", "train.lr=0.01", "augment.crop=true", "augment.transform=copied.cutout:cutout"),
        *("train.objective=copied.mean_teacher:MeanTeacher", "objective.decay=0.9"),
        *("train.loss=copied.focal_loss:focal", "eval.evaluator=copied.confidence:confidence"),
    ],
}
SWEEP = ["sweep", "tiny", *MODEL, *COMMON, "train.checkpoint_every=null", "run.dir=sweep"]
SWEEP += ["train.lr=0.001,0.01", "--json"]
# Weights with an intensity range, on images that have one.
SCANS = ["pretrain", "tiny", *MODEL, *COMMON, "data.root=scans", "train.checkpoint_every=null"]
SCANS += ["train.lr=0.01", "model.layer_scale=0.1", "run.dir=on_scans"]
PREDICT = ["predict", "sweep/lr-0.01", "dataset", "--split=train", "--top=2", "--out=labels.jsonl"]


def vitscale(*words):
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main(words)
        except SystemExit as end:
            assert not end.code, words
    return printed.getvalue()


def photos(count, prefix, seed, colours=COLOURS):
    names = list(colours)
    return {
        f"{prefix}{name}/{seed}-{n:03d}.jpg": encode(picture((seed, n), (16, 16), colours[name]))
        for n in range(count)
        for name in [names[n % len(names)]]
    }


def scans(count, prefix, seed):
    """16-bit images that use 12 bits."""
    return {
        f"{prefix}{name}/{n:03d}.png": encode(Image.fromarray(grey.astype(np.uint16) * 16), "PNG")
        for n in range(count)
        for name, level in [[("dark", 80), ("light", 170)][n % 2]]
        for grey in [np.asarray(picture((seed, n), (8, 8), (level,) * 3).convert("L"))]
    }


def shard(files, dataset, *options):
    vitscale("shard", str(write_files(Path("images"), files)), dataset, *options)
    shutil.rmtree("images")


def write_datasets():
    # Enough images for the sample order to have blocks, and for `predict` to have two parts.
    shard(photos(540, "train/", 0) | photos(18, "val/", 1), "dataset", "--shard-size=0.6")
    shard(photos(60, "train/", 12), "dataset", "--append")  # One of these names ends a part.
    shard(photos(20, "train/", 3, {"red": COLOURS["red"], "yellow": (220, 210, 40)}), "extra")
    shard(scans(30, "train/", 4) | scans(10, "val/", 5), "scans", "--intensity=0,4095")


def write_runs():
    runs = {}
    for name, (recipe, *settings) in RUNS.items():
        command = ["pretrain", recipe, *MODEL, *COMMON, *settings, f"run.dir={name}"]
        vitscale(*command)
        runs[name] = {"command": command, "losses": column(name)}
        rewind(Path(name).rename("whole"), Path(name), STOPPED_AT)
        shutil.rmtree("whole")
    return runs


def write_predictions():
    """The whole table under another name, and the same job cut off after its first part."""
    vitscale(*PREDICT[:-1], "--out=whole.jsonl")
    shutil.rmtree(".whole.jsonl.vitscale")
    write = PartWriter.write

    def write_and_stop(writer, file, data):
        write(writer, file, data)
        if file.name.endswith(".labels"):
            raise SystemExit(0)

    with mock.patch.object(PartWriter, "write", write_and_stop):
        vitscale(*PREDICT)
    assert len(list(Path(".labels.jsonl.vitscale/parts").glob("*.files"))) > 1
    return {"command": PREDICT, "table": "labels.jsonl", "whole": "whole.jsonl"}


def write_everything():
    write_datasets()
    shutil.copytree(CHECKOUT / "examples", "copied", ignore=shutil.ignore_patterns("*.yaml"))
    facts = {"sweep": {"command": SWEEP, "rows": json.loads(vitscale(*SWEEP))["rows"]}}
    facts["runs"] = write_runs()
    facts["evaluation"] = json.loads(vitscale("evaluate", "sweep/lr-0.01", "dataset", "--json"))
    vitscale(*SCANS)
    facts["scans"] = json.loads(vitscale("evaluate", "on_scans", "scans", "--json"))
    vitscale("embed", "sweep/lr-0.01", "dataset", "features")
    vitscale("embed", f"dino/checkpoints/step-{STOPPED_AT:08d}", "dataset", "teacher_features")
    facts["prediction"] = write_predictions()
    for litter in [*Path().rglob("locks"), *Path().rglob("__pycache__")]:  # They name the machine.
        shutil.rmtree(litter)
    for preview in list(Path().rglob("preview.jpg")):  # It is larger than the dataset.
        preview.unlink()
    return facts


def full_scale_order():
    """ImageNet-21k is too large to store, so its order is kept as hashes of some steps' samples."""
    order = SampleOrder.for_training(14_197_122, 0, 4096, lanes=True)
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
        facts |= documented_interface(CHECKOUT)
        with tarfile.open(f"{stem}.tar.xz", "w:xz") as archive:
            archive.add(".", filter=anonymous)
    text = json.dumps(facts, indent=1).replace(f"{folder}/", "")
    Path(f"{stem}.json").write_text(f"{text}\n")
