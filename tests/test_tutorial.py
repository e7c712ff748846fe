"""Follows docs/tutorial.md, block by block, on generated photos."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.pictures import COLOURS, colour_files, encode, picture, write_files
from tests.support.runs import CHECKOUT

pytestmark = pytest.mark.slow


def follow(page, cli):
    """Returns what each command printed, in order, and the variables that the Python code left."""
    printed, variables = [], {}
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page, re.S | re.M):
        assert language in ("sh", "python", "text"), f"This block would go untested:\n{block}"
        if language == "python":
            exec(block, variables)
        elif language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "vitscale", line
                printed.append(cli(*arguments))
    return printed, variables


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_the_tutorial_leads_from_photos_to_a_model_in_transformers(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    unseen = encode(picture(1, (320, 240), COLOURS["green"]))
    write_files(tmp_path, colour_files(3 * 36, "photos/") | {"photo.jpg": unseen})

    printed, variables = follow((CHECKOUT / "docs/tutorial.md").read_text(), cli)
    dry_run, sharded, _, _, evaluated, predicted, _ = printed

    assert "3 classes: blue, green, red" in dry_run.out
    assert "train: 78 samples" in sharded.out
    assert "val: 30 samples" in sharded.out
    assert Path("dataset/preview.jpg").exists()

    pretraining, finetuning = metrics("runs/pretrained"), metrics("runs/finetuned")
    assert pretraining[-1]["loss"] < pretraining[0]["loss"] / 2
    assert pretraining[-1]["val_top1"] >= 0.9
    assert finetuning[0]["loss"] == pytest.approx(1.10, abs=0.005)

    accuracy = re.match(r"top-1 ([\d.]+)% .* on 30 images of val at 64x64 px", evaluated.out)
    assert float(accuracy[1]) >= 90

    label, percent = re.match(r"photo\.jpg: (\w+) ([\d.]+)%", predicted.out).groups()
    assert variables["best"]["label"] == label == "green"
    assert variables["best"]["score"] == pytest.approx(float(percent) / 100, abs=0.01)
