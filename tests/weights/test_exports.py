"""What an export carries besides the weights, and what an interrupted one leaves."""

import errno
import itertools
import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.backbones import TIMM_SIZE, saved_by_timm, scrambled
from tests.support.pictures import picture
from vitscale.api import Preprocess
from vitscale.data.preprocessing import Preprocessing
from vitscale.models.config import ViTConfig
from vitscale.models.vit import ViT
from vitscale.runs.loading import load_model
from vitscale.storage.locations import Location
from vitscale.weights.description import ModelInfo
from vitscale.weights.exporting import export


def exported(format, resolution, **resizing):
    sizes = {"patch": 8, "width": 32, "depth": 1, "heads": 2, "mlp": 64, "classes": 2}
    shape = ViTConfig(resolution, **sizes, interpolation="bicubic")
    pixels = Preprocessing(
        mean=(0.1, 0.2, 0.3),
        std=(0.6, 0.5, 0.4),
        filter="bicubic",
        intensity=(-5, 3071),
        **resizing,
    )
    info = ModelInfo(architecture=shape, preprocessing=pixels, loss="sigmoid", classes=["a", "b"])
    export(scrambled(ViT(shape)), info, "out", format)
    return info


@pytest.mark.parametrize("format", ["hf", "timm"])
@pytest.mark.parametrize("resolution", [(16, 16), (16, 32)])
@pytest.mark.parametrize("resizing", [{}, {"crop": 0.8}, {"crop": 0.8, "squash": True}])
def test_all_that_reading_an_image_takes_comes_back(format, resolution, resizing):
    info = exported(format, resolution, **resizing)
    again = load_model("out")[1]
    assert (again.preprocessing, again.loss) == (info.preprocessing, "sigmoid")
    assert again.architecture.interpolation == "bicubic"
    assert "-5 becomes 0 and 3071 becomes 255" in Path("out/README.md").read_text()
    image = picture(0, (80, 80))
    theirs = transformers.AutoImageProcessor.from_pretrained("out")(image, return_tensors="pt")
    torch.testing.assert_close(theirs.pixel_values[0], Preprocess(info)(image), rtol=0, atol=0.04)


def test_the_intensity_range_outlives_training_in_transformers():
    exported("hf", (16, 16))
    transformers.AutoModelForImageClassification.from_pretrained("out").save_pretrained("again")
    transformers.AutoImageProcessor.from_pretrained("out").save_pretrained("again")
    assert load_model("again")[1].preprocessing.intensity == (-5, 3071)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("command", [["export", "--format=hf"], ["import"]])
@pytest.mark.slow
def test_an_interruption_leaves_nothing_that_loads_or_blocks_the_rerun(cli, monkeypatch, command):
    saved_by_timm("vit_tiny_patch16_224", TIMM_SIZE | {"depth": 1}, "saved")
    cli(*command, "saved", "whole")
    whole, write = (
        {file.name: file.read_bytes() for file in Path("whole").iterdir()},
        Location.write,
    )
    for last in range(len(whole) + 1):
        folder, writes = Path(str(last)), itertools.count()

        def write_until_killed(file, data, last=last, folder=folder, writes=writes):
            if next(writes) == last:
                folder.mkdir(exist_ok=True)
                (folder / ".0123.partial").write_bytes(data[:9])
                raise Killed
            write(file, data)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Location, "write", write_until_killed)
            cli(*command, "saved", folder)
        assert re.search("is unfinished|is not a dataset", cli("info", folder, expect=2).err)
        (folder / "notes.txt").touch()
        assert "not empty" in cli(*command, "saved", folder, expect=2).err
        (folder / "notes.txt").unlink()
        cli(*command, "saved", folder)
        assert {file.name: file.read_bytes() for file in folder.iterdir()} == whole
    assert "not empty" in cli(*command, "saved", "whole", expect=2).err


def test_a_full_temporary_folder_is_named(cli, monkeypatch):
    def fill(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    saved_by_timm("vit_tiny_patch16_224", TIMM_SIZE, "saved")
    monkeypatch.setattr(torch.onnx, "export", fill)
    said = cli("export", "saved", "out", "--format=onnx", expect=1).err
    assert "model.onnx: No space left" in said and "TMPDIR" in said
    assert not Path("out").exists()
