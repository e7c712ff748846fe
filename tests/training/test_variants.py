"""Every architecture goes through the same loop, checkpoints, fine-tuning and probe."""

import json

import pytest

from tests.support.gradients import assert_learns_alike
from tests.support.runs import (
    assert_identical,
    column,
    metrics,
    on_ranks,
    rewind,
    small,
    stored,
    train,
    tune,
)

pytestmark = pytest.mark.slow

RESNET = ["model.name=resnet", "model.stages=[1,2]", "model.channels=32", "model.pre_logits=false"]
RESNET += ["model.width=null", "model.depth=null", "model.heads=null"]
VARIANTS = {
    "none": ["model.position=none"],
    "every": ["model.position_at=every"],
    "shared": ["model.position_at=shared"],
    "2d": ["model.position=learned_2d"],
    "2d-every": ["model.position=learned_2d", "model.position_at=every"],
    "2d-shared": ["model.position=learned_2d", "model.position_at=shared"],
    "relative": ["model.position=relative"],
    "qk-norm": ["model.qk_norm=true"],
    "sincos-mean": ["model.position=sincos", "model.position_at=every", "model.pool=mean"],
    "dinov2": [
        *("model.layer_scale=0.5", "model.registers=2", "model.activation=swiglu"),
        *("model.pool=token_mean", "train.patch_drop=0.25", "train.full_from=0.5"),
    ],
    "dinov3": [
        "model.position=rope",
        "model.key_bias=false",
        "model.registers=1",
        "model.pool=distilled",
    ],
    "siglip": ["model.pool=attention", "model.proj_bias=false", "model.mlp_bias=false"],
    "clip": [
        *("model.pre_norm=true", "model.patch_bias=false", "model.qkv_bias=false"),
        *("model.activation=quick_gelu", "model.pool=mean", "model.class_token=true"),
        "model.last_norm=after_pool",
    ],
    "overlapping": ["model.stride=4"],
    "hybrid": ["model.stages=[1,1]", "model.channels=32"],
    "resnet": RESNET,
    "masked": ["train.objective=masked_patch", "model.pre_logits=false"],
}
SHORT = ["train.steps=4", "train.checkpoint_every=2", "train.optimizer=sgd", "train.lr=0.03"]
# By default ZeRO-3 would never free weights as small as these.
FREEING = ["param_persistence_threshold=0", "max_reuse_distance=0"]
FREEING = [f"deepspeed.zero_optimization.stage3_{setting}" for setting in FREEING]


def words(dataset, run, name, *more):
    return small(dataset, run, *VARIANTS[name], *SHORT, "train.zero_stage=3", *more)


@pytest.fixture(scope="module")
def on_two_ranks(dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("variants")
    runs = [words(dataset, root / name, name, *FREEING) for name in VARIANTS]
    for name in ("hybrid", "resnet"):
        more = [*FREEING, "train.activation_checkpointing=selective"]
        runs.append(words(dataset, root / f"{name}-selective", name, *more))
        more += ["train.zero_stage=3", "transfer.freeze=1"]
        runs.append(tune(root / name, dataset, root / f"{name}-frozen", *more))
    on_ranks(2, runs, root)
    return root


@pytest.mark.parametrize("name", VARIANTS)
def test_it_trains_under_zero_3_resumes_and_transfers(cli, dataset, on_two_ranks, tmp_path, name):
    two = on_two_ranks / name
    train(words(dataset, "one", name, "train.zero_stage=1"))
    assert column(two) == pytest.approx(column("one"), abs=1e-5)
    assert column(two, "grad_norm") == pytest.approx(column("one", "grad_norm"), rel=1e-3)
    assert column(two)[-1] < column(two)[0]
    before, after = (stored(two / f"checkpoints/step-{step:08d}") for step in (2, 4))
    assert [key for key in before if key[0] != "model" and before[key].equal(after[key])] == []

    probe = [f"fewshot.data={dataset}", "fewshot.seeds=1"]
    train(words(dataset, rewind(two, tmp_path / "resumed", 2), name, *probe))
    assert column("resumed") == pytest.approx(column(two), abs=1e-5)
    assert metrics("resumed")[-1]["fewshot_5"] > 0.6

    tuning = ["train.zero_stage=3", "model.resolution=24x32", "train.layer_decay=0.9"]
    train(tune(two, dataset, "tuned", *tuning))
    assert json.loads(cli("evaluate", "tuned", dataset, "--json").out)["top1"] > 0.6


@pytest.mark.parametrize("name", ["hybrid", "resnet"])
def test_units_are_recomputed_and_frozen_under_zero_3(dataset, on_two_ranks, name):
    two = on_two_ranks / name
    assert column(f"{two}-selective") == pytest.approx(column(two), abs=1e-5)
    train(tune(two, dataset, "one", "transfer.freeze=1"))
    assert column(f"{two}-frozen") == pytest.approx(column("one"), abs=1e-5)


@pytest.mark.parametrize("name", ["hybrid", "resnet", "relative", "masked", "dinov3"])
def test_bf16_follows_fp32_and_resumes_exactly(dataset, tmp_path, name):
    train(words(dataset, "fp32", name, "train.zero_stage=1"))
    half = ["train.precision=bf16", "train.zero_stage=1"]
    train(words(dataset, "bf16", name, *half))
    train(words(dataset, rewind(tmp_path / "bf16", tmp_path / "resumed", 2), name, *half))
    assert column("bf16") == pytest.approx(column("fp32"), rel=0.03)
    # The gradients of these narrow convolutions and their norms are far more sensitive to rounding.
    tolerance = {"hybrid": 0.3, "resnet": 0.6}.get(name, 0.07)
    assert_learns_alike("bf16", "fp32", gradients=tolerance, updates=tolerance)
    assert_identical("bf16/final", "resumed/final")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.position=none", "model.position_at=every"], "adds none"),
        (["model.class_token=false"], "reads the class token"),
        (["model.pool=distilled"], "Set registers=1"),
        (["model.position=rope", "model.heads=16"], "divisible by 4"),
        (["model.rope_base=10"], "is for position=rope"),
        ([*VARIANTS["masked"], "model.pool=attention"], "Set model.pool=mean"),
        (["model.stride=9"], "skip pixels"),
        (["model.stride=3"], "Use a resolution of 14 or 17"),
        (["model.stages=[1,1,1]"], "multiples of 16"),
        (["model.channels=32"], "no stages"),
        ([*RESNET, "model.pool=mean"], "A ResNet has no model.pool"),
        ([*RESNET, "train.patch_drop=0.5"], "a ResNet has none"),
        ([*RESNET, "train.fp8=true"], "not a ResNet"),
        ([*RESNET, "train.attention=flash"], "not a ResNet"),
        ([*RESNET, "model.stages=[1,1,1]", "model.channels=4"], "groups of one value"),
        (["train.fp8=true", "model.width=24"], "divisible by 16"),
        (["train.start_resolution=8", "train.full_from=1"], "never reach"),
        ([*VARIANTS["masked"], "data.val_split=val"], "data.val_split cannot apply"),
        ([*VARIANTS["masked"], "model.stride=4"], "meant to be hidden"),
        ([*VARIANTS["masked"], "augment.mixup=1"], "augment.mixup cannot apply"),
    ],
)
def test_a_combination_with_no_meaning_is_refused(cli, dataset, tmp_path, overrides, message):
    assert message in cli("pretrain", *small(dataset, "run", *overrides), expect=2).err
    assert not list(tmp_path.iterdir())
