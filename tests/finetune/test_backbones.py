"""Fine-tuning from today's backbones, with their recipes."""

import json
from pathlib import Path

import pytest
import timm
import torch
import transformers

from tests.support.backbones import TIMM_SIZE, saved_by_timm, saved_by_transformers
from tests.support.runs import plan, stored, train, tune
from vitscale.runs.loading import load_model


def with_recipe(name, dataset, *more):
    short = ["train.steps=3", "train.warmup_steps=1", "model.resolution=24"]
    return [f"finetune_{name}", *tune("saved", dataset, "run", *short, *more)[1:]]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mae", "token pooling replaced by mean, a new last norm"),
        ("clip", "a new last norm, positions 4x4 to 3x3 (bicubic_centres)"),
        ("dinov2", "positions 4x4 to 3x3 (bicubic_centres)"),
        ("siglip", "positions 4x4 to 3x3 (bicubic_centres)"),
    ],
)
@pytest.mark.slow
def test_a_recipe_trains_its_backbone_which_then_reaches_both_libraries(cli, dataset, name, change):
    saved_by_transformers(name, "saved")
    assert change in cli("finetune", *with_recipe(name, dataset)).err
    (model, info), images = load_model("run"), torch.randn(2, 3, 24, 24)
    assert info.preprocessing.filter == "bicubic"
    assert model.head.weight.any()
    for format in ("hf", "timm"):
        cli("export", "run", format, "--format", format)
    for found in (
        transformers.AutoModelForImageClassification.from_pretrained("hf")(images).logits,
        timm.create_model("local-dir:timm", pretrained=True).eval()(images),
        load_model("hf")[0](images),
    ):
        torch.testing.assert_close(found, model(images), rtol=0, atol=1e-4)
    cli("report", "run", "report", "--data", dataset, "--images=4", "--no-tracking")


def test_distilled_heads_are_kept_and_positions_are_resized_as_in_timm(dataset):
    theirs = saved_by_timm("deit_tiny_distilled_patch16_224", TIMM_SIZE, "saved")
    Path("names").write_text("red\ngreen\nblue\n")
    train(with_recipe("deit3", dataset, "transfer.classes=names", "train.lr=1e-30"))
    weights = stored("run/final")
    table = timm.layers.resample_abs_pos_embed(theirs.pos_embed, [3, 3], num_prefix_tokens=2)
    torch.testing.assert_close(weights["model", "pos_embed"][:, 1:], table[:, 2:])
    heads = torch.cat([theirs.head.weight, theirs.head_dist.weight], dim=1)
    torch.testing.assert_close(weights["model", "head.weight"], heads.flip(0))


def test_dinov2s_table_is_resized_once_from_its_full_size(dataset):
    theirs = saved_by_transformers("dinov2-registers", "saved")
    transformers.BitImageProcessor(size=20, crop_size=16).save_pretrained("saved")
    assert load_model("saved")[0].config.resolution == (16, 16)
    train(with_recipe("dinov2", dataset, "train.lr=1e-30", "transfer.freeze=1"))
    embeddings = theirs.dinov2_with_registers.embeddings
    expected = embeddings.interpolate_pos_encoding(torch.zeros(1, 10, 32), 24, 24)
    torch.testing.assert_close(stored("run/final")["model", "pos_embed"], expected)
    assert json.loads(Path("run/final/model.json").read_text())["version"] == 2


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("siglip", "model.pool=token", "reads the class token, and there is none"),
        ("dinov2", "model.activation=swiglu", "The architecture comes from init"),
        ("dinov2", "model.registers=4", "The architecture comes from init"),
    ],
)
def test_changes_that_the_weights_cannot_take_are_refused(cli, dataset, name, setting, message):
    saved_by_transformers(name, "saved")
    assert message in cli("finetune", *tune("saved", dataset, "run", setting), expect=2).err


def test_a_kept_head_keeps_its_pooling(cli, trained, dataset):
    words = tune(trained, dataset, "run", "model.pool=mean", "transfer.head=keep")
    assert "Set model.pool=null" in cli("finetune", *words, expect=2).err


def test_a_run_of_version_1_goes_on_resizing_bilinearly(dataset):
    saved_by_timm("vit_tiny_patch16_224", TIMM_SIZE, "saved")
    words = tune("saved", dataset, "run", "train.steps=2", "train.checkpoint_every=1")
    assert train(words).model.preprocessing.filter == "bicubic"
    record = json.loads(Path("run/run.json").read_text()) | {"version": 1}
    del record["experiment"]["model.interpolation"]
    record["experiment"]["transfer.interpolation"] = "bilinear"
    Path("run/run.json").write_text(json.dumps(record))
    for more in ([], ["fork=run/checkpoints/step-00000001", "run.dir=fork"]):
        model = plan([*words, *more]).model
        assert (model.preprocessing.filter, model.architecture.interpolation) == ("bilinear",) * 2
