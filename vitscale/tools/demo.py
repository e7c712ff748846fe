"""The whole pipeline on a small dataset, as the commands that a user would type."""

import hashlib
import io
import shlex
import subprocess
import sys
from pathlib import Path

from vitscale.data.manifest import HELD_OUT_SPLITS, Dataset, Manifest
from vitscale.errors import UserError, VitscaleError
from vitscale.storage.locations import Location

_PRETRAIN = ["train.steps=150", "train.lr=1e-3"]
# The classes stay the same, so the head is kept. The resolution rises from 32 px.
_FINETUNE = ["model.resolution=48", "transfer.head=keep", "train.steps=200"]
_FINETUNE += ["train.optimizer=adamw", "train.lr=5e-4"]


def run_demo(folder: str, images: str | None) -> None:
    """Runs the demo's commands. Running it again continues where it stopped."""
    if "://" in folder:
        raise UserError("The demo needs a folder on this machine.")
    home = Path(folder)
    # Each source has a dataset and runs of its own, so that one folder can serve several.
    name = "digits"
    if images:
        source = Location.of(images)
        name = f"{source.name}-{hashlib.sha256(source.url.encode()).hexdigest()[:6]}"
    dataset, pretrained, tuned = (home / name / part for part in ("shards", "pretrain", "finetune"))
    tracking = f"sqlite:///{home.absolute() / 'mlflow.db'}"

    if not Manifest.is_in(Location.of(dataset)):
        if not images:
            images = str(home / name / "images")
            write_digits(Location.of(images))
        folders = {folder.lower() for folder in Location.of(images).entries()}
        hold_out = [] if folders & set(HELD_OUT_SPLITS) else ["--val-per-class", "5"]
        _vitscale("shard", images, dataset, "--short-side", "96", *hold_out)
    common = ["train.batch_size=64", "eval.every=50"]
    common += [f"data.root={dataset}", f"tracking.uri={tracking}"]
    if name == "digits":
        common.append("augment.flip=false")  # A mirrored digit is not that digit.
    one = ["--devices", "1"]
    _vitscale("pretrain", "tiny", *_PRETRAIN, *common, f"run.dir={pretrained}", *one)
    init = f"init={pretrained}"
    _vitscale("finetune", "tiny_finetune", init, *_FINETUNE, *common, f"run.dir={tuned}", *one)
    _vitscale(
        "evaluate",
        tuned,
        dataset,
        "--split",
        Dataset.open(str(dataset)).held_out_split() or "train",
        *one,
    )
    print(f"\nSee the runs with: mlflow ui --backend-store-uri {shlex.quote(tracking)}")


def write_digits(folder: Location) -> None:
    """scikit-learn's copy of the UCI handwritten digits as 8x8 PNGs, every fifth held out."""
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        file = io.BytesIO()
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(file, "PNG")
        split = "val" if number % 5 == 0 else "train"
        (folder / split / str(label) / f"{number:04d}.png").write(file.getvalue())


def _vitscale(*arguments: str | Path) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ vitscale {shlex.join(words)}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "vitscale", *words]).returncode:
        failure = VitscaleError(f"The demo ended at `vitscale {words[0]}`.")
        failure.exit_code = code if code > 0 else 128 - code
        raise failure
