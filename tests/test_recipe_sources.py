"""The built-in recipes against the code of their papers, or against timm where it has the same."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from timm.optim import param_groups_layer_decay, param_groups_weight_decay
from timm.scheduler import CosineLRScheduler
from torch.nn import functional as F

from finetune.transfer import transfer
from launch.stages import STAGES
from tests.support.backbones import scrambled
from tests.support.pictures import encode
from tests.support.runs import plan, train
from vitscale.config.recipes import load_recipe
from vitscale.errors import UserError
from vitscale.models.resize import with_resolution
from vitscale.models.vit import ViT
from vitscale.training.loader.batches import training_feed
from vitscale.training.optim.optimizers import build_optimizer
from vitscale.training.optim.schedule import learning_rate
from vitscale.training.startup import objective_and_model

SHAPE = ["model.width=64", "model.depth=2", "model.heads=2", "model.resolution=32"]


def brief(recipe, dataset, *more, run="run"):
    places = [f"data.root={dataset}", f"run.dir={run}", "tracking.enabled=false"]
    return [recipe, *places, "train.steps=2", "train.batch_size=4", *more]


def built(words):
    """The job, and the model that it would begin with."""
    job = plan(words)
    return job, objective_and_model(job, STAGES[job.stage].starting_model)[1]


def rates_and_decays(job, model, step):
    """Each parameter's factor of the learning rate, and the names of those that decay."""
    factors = job.objective.rate_factors(step, job.steps)
    optimizer = build_optimizer(model, job.recipe.train, None, None, factors, job.objective.decayed)
    groups = {name: group for group in optimizer.param_groups for name in group["names"]}
    rates = {
        name: each["lr_scale"] * factors.get(each["name_prefix"], 1)
        for name, each in groups.items()
    }
    return rates, {name for name, group in groups.items() if group["weight_decay"]}


def decayed_in(groups, model):
    decayed = {id(each) for group in groups if group["weight_decay"] for each in group["params"]}
    return {name for name, each in model.named_parameters() if id(each) in decayed}


@pytest.fixture(scope="module")
def mae(dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("mae")
    decoder = ["objective.decoder_width=16", "objective.decoder_depth=1"]
    train(brief("b16_mae", dataset, *SHAPE, *decoder, run=run))
    return run


def test_dinos_groups_are_its_sources(dataset):
    head = ["objective.hidden=16", "objective.prototypes=32", "model.registers=2"]
    job, model = built(brief("l16_dino", dataset, *SHAPE, *head))
    rates, decayed = rates_and_decays(job, model, step=2)
    exempt = {n for n in rates if n.endswith(".bias") or "norm" in n or n.endswith("gamma")}
    assert decayed == rates.keys() - exempt
    assert {"objective.prototypes.gain", "objective.mask.token", "pos_embed"} <= decayed
    expected = {
        **dict.fromkeys(("objective.mask.token", "cls_token", "reg_token", "pos_embed"), 0.9**3),
        **dict.fromkeys(("patch_embed.proj.weight", "patch_embed.proj.bias"), 0.2 * 0.9**3),
        "blocks.1.attn.qkv.weight": 0.9,
        **dict.fromkeys(("norm.weight", "objective.mlp.0.weight", "objective.prototypes.gain"), 1),
    }
    assert {name: rates[name] for name in expected} == pytest.approx(expected)


def test_mae_decays_what_timms_groups_do(dataset):
    job, model = built(brief("b16_mae", dataset, *SHAPE, "objective.decoder_depth=1"))
    _, decayed = rates_and_decays(job, model, step=1)
    assert decayed == decayed_in(param_groups_weight_decay(model, 0.05), model)
    assert {"cls_token", "objective.mask_token"} <= decayed


def test_mae_starts_with_xavier_on_each_whole_matrix(dataset):
    _, model = built(brief("b16_mae", dataset, *SHAPE, "objective.decoder_depth=1"))
    for name, weight in model.named_parameters():
        if name.endswith(".weight") and weight.ndim > 1:
            bound = math.sqrt(6 / sum(weight.flatten(1).shape))
            assert 0.99 * bound < weight.abs().max() <= bound, name
        elif name.endswith(".bias"):
            assert weight.any() == (name == "patch_embed.proj.bias"), name
        elif name.endswith("_token"):
            assert weight.std().item() == pytest.approx(0.02, rel=0.35), name


def test_fine_tuning_an_mae_learns_its_positions_in_timms_groups(dataset, mae):
    job, model = built(brief("finetune_mae", dataset, f"init={mae}", "small_data=false"))
    theirs = VisionTransformer(32, 16, num_classes=3, embed_dim=64, depth=2, num_heads=2)
    groups = param_groups_layer_decay(theirs, 0.05, theirs.no_weight_decay(), layer_decay=0.65)
    scales = {id(each): group["lr_scale"] for group in groups for each in group["params"]}
    expected = {name: scales[id(each)] for name, each in theirs.named_parameters()}
    rates, decayed = rates_and_decays(job, model, step=1)
    assert decayed == decayed_in(groups, theirs)
    # MAE's code counts the last norm with the head, as timm does once it follows the pooling.
    assert rates == pytest.approx(expected | {"norm.weight": 1, "norm.bias": 1})
    assert job.model.preprocessing.filter == "bicubic"


@pytest.mark.parametrize("resolution", [(32, 32), (48, 64)])
@pytest.mark.parametrize("options", [{}, {"position_at": "every", "registers": 2}], ids=str)
def test_positions_that_become_learned_start_as_they_were(dataset, mae, options, resolution):
    shape = plan(brief("finetune_mae", dataset, f"init={mae}")).model.architecture
    learned = replace(shape, **options).at(resolution)
    fixed = scrambled(ViT(replace(shape, **options, position="sincos"))).eval()
    images = torch.randn(2, 3, *resolution)
    expected = with_resolution(fixed, resolution).features(images)
    torch.testing.assert_close(transfer(fixed, learned).eval().features(images), expected)


@pytest.mark.parametrize("name", ["finetune_deit3", "finetune_dinov2"])
def test_after_its_warm_up_deit3s_fine_tuning_has_timms_rates(name):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-5)
    theirs = CosineLRScheduler(optimizer, 20, lr_min=1e-5, warmup_t=5, warmup_lr_init=1e-6)
    settings = load_recipe(name).train
    assert (settings.epochs, settings.warmup_fraction) == (20, 5 / 20)
    for epoch in range(5, 20):
        theirs.step(epoch)
        rate = learning_rate(epoch + 1, 20, 5, settings)
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize("name", ["deit3", "dinov2", "mae", "clip"])
def test_randaugment_is_timms_m9(name):
    augment = load_recipe(f"finetune_{name}").augment
    found = augment.randaugment_variant, augment.randaugment_ops, augment.randaugment_magnitude
    assert found == ("timm", 2, 9)


def test_timms_randaugment_fills_with_the_weights_mean_colour(dataset, trained):
    job = plan(brief("finetune_dinov2", dataset, f"init={trained}", "augment.randaugment_ops=4"))
    pixels = job.model.preprocessing.model_copy(update={"mean": (1.0, 0.0, 1.0)})
    job = replace(job, model=job.model.model_copy(update={"preprocessing": pixels}))
    transform = training_feed(job, job.phases[0]).transform
    grey = encode(Image.new("RGB", (16, 16), (90, 90, 90)), "PNG")
    assert any((transform(grey, n) == (255, 0, 255)).all(2).any() for n in range(20))


@pytest.mark.parametrize("name", ["l16_dino", "b16_deit3_i21k", "s16_deit3_i1k"])
def test_weights_pretrained_here_resize_their_positions_bicubically(dataset, name):
    model = ViT(plan(brief(name, dataset, *SHAPE)).model.architecture)
    table = model.pos_embed[:, 1:].mT.unflatten(2, (2, 2))
    expected = F.interpolate(table, (5, 5), mode="bicubic", align_corners=False).flatten(2).mT
    found = transfer(model, model.config.at((80, 80))).pos_embed[:, 1:]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "bias"),
    [("b16_deit3_i1k", 0), ("b16_i21k", -math.log(3)), ("b16_i1k", -math.log(3))],
)
def test_the_heads_bias_under_a_sigmoid_loss(dataset, name, bias):
    _, model = built(brief(name, dataset, *SHAPE))
    assert model.head.bias.tolist() == pytest.approx([bias] * 3)


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("finetune_dinov2", ["train.schedule=cosine"]),
        ("finetune_mae", ["augment.filter=null", "model.position=null"]),
    ],
)
def test_a_run_from_before_the_corrections_resumes_with_them(dataset, mae, name, released):
    words = brief(name, dataset, f"init={mae}", "model.resolution=32")
    job = train([*words, *released, "small_data=false", "augment.randaugment_variant=vit"])
    with pytest.raises(UserError, match="different experiment"):
        plan(words)
    record = json.loads(Path("run/run.json").read_text())
    del record["experiment"]["augment.randaugment_variant"]
    Path("run/run.json").write_text(json.dumps(record))
    resumed, recipe = plan(words), load_recipe(name, words[1:])
    assert (resumed.recipe.train, resumed.recipe.augment) == (recipe.train, recipe.augment)
    assert resumed.model.architecture == job.model.architecture
    with pytest.raises(UserError, match="schedule: cosine there, linear now"):
        plan([*words, "train.schedule=linear"])
