from dataclasses import replace

import pytest
import timm
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from vitscale.models.config import ViTConfig, named_size
from vitscale.models.layers import DropPath
from vitscale.models.vit import ViT

SMALL = ViTConfig(resolution=(32, 48), patch=8, width=48, depth=3, heads=4, mlp=80, classes=7)


def named(name, **changes):
    size = named_size(name)
    return ViTConfig(resolution=(224, 224), mlp=4 * size["width"], classes=1000, **size, **changes)


def count(config):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in ViT(config).parameters())


def scrambled(config):
    """A model with no zero or constant parameter, so that every one matters to the output."""
    torch.manual_seed(0)
    model = ViT(config)
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Ti/16", 5_717_416),
        ("S/16", 22_050_664),
        ("B/32", 88_224_232),
        ("B/16", 86_567_656),
        ("L/32", 306_535_400),
        ("L/16", 304_326_632),
        ("H/14", 632_045_800),
    ],
)
def test_parameter_counts_are_the_papers(name, parameters):
    assert count(named(name)) == named(name).parameters == parameters


@pytest.mark.parametrize("pool", ["token", "mean"])
@pytest.mark.parametrize("position", ["learned", "learned_2d", "relative", "sincos", "none"])
def test_the_parameter_formula_holds_for_variants(pool, position):
    config = replace(SMALL, pool=pool, position=position, pre_logits=True)
    assert config.parameters == count(config)


@pytest.mark.parametrize(
    ("name", "gflops"), [("S/16", 27.6), ("B/16", 105.4), ("L/16", 369.3), ("H/14", 1004)]
)
def test_training_flops_are_the_published_ones(name, gflops):
    assert named(name).training_flops / 1e9 == pytest.approx(gflops, rel=1e-3)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize(
    "pool", ["mean", "attention", "token_mean"]
)  # These spare no token's work.
def test_the_flop_formula_agrees_with_torchs_counter(pool, activation):
    config = replace(SMALL, pre_logits=True, pool=pool, registers=2, activation=activation)
    assert config.parameters == count(config)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        ViT(config)(torch.empty(1, 3, 32, 48))
    assert 3 * counter.get_total_flops() == config.training_flops


@pytest.mark.parametrize(
    "config",
    [
        SMALL,
        replace(SMALL, pool="mean"),
        replace(SMALL, activation="gelu"),
        named("Ti/16"),
        replace(SMALL, qk_norm=True),
    ],
    ids=["token", "mean", "exact-gelu", "Ti/16", "qk-norm"],
)
def test_logits_and_gradients_match_timm(config):
    ours = scrambled(config)
    theirs = timm.models.VisionTransformer(
        img_size=config.resolution,
        patch_size=config.patch,
        embed_dim=config.width,
        depth=config.depth,
        num_heads=config.heads,
        mlp_ratio=config.mlp / config.width,
        num_classes=config.classes,
        act_layer=config.activation,
        class_token=config.pool == "token",
        global_pool="token" if config.pool == "token" else "avg",
        fc_norm=False,
        qk_norm=config.qk_norm,
    )
    theirs.load_state_dict(ours.state_dict())
    assert config.parameters == count(config)
    images, labels = torch.randn(2, 3, *config.resolution), torch.tensor([1, 4])
    results = []
    for model in (ours, theirs):
        logits = model(images)
        nn.functional.cross_entropy(logits, labels).backward()
        results.append({"logits": logits, **{n: p.grad for n, p in model.named_parameters()}})
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_pre_logits_is_a_tanh_layer_before_the_head():
    model = scrambled(replace(SMALL, pre_logits=True))
    images, layer = torch.randn(2, 3, 32, 48), model.pre_logits.fc
    hidden = torch.tanh(model.features(images) @ layer.weight.T + layer.bias)
    torch.testing.assert_close(model(images), model.head(hidden))


def test_initialisation_is_the_papers():
    torch.manual_seed(0)
    model = ViT(replace(named("S/16", pre_logits=True), depth=1), head_bias=-10)
    block, width = model.blocks[0], 384
    for matrix in (*block.attn.qkv.weight.chunk(3), block.attn.proj.weight):
        assert matrix.abs().max().item() == pytest.approx((6 / (2 * width)) ** 0.5, rel=1e-3)
    for layer in (block.mlp.fc1, block.mlp.fc2):
        assert layer.weight.abs().max().item() == pytest.approx((6 / (5 * width)) ** 0.5, rel=1e-3)
        assert layer.bias.std().item() == pytest.approx(1e-6, rel=0.15)
    for layer, fan_in in ((model.patch_embed.proj, 768), (model.pre_logits.fc, width)):
        assert layer.weight.std().item() == pytest.approx(fan_in**-0.5, rel=0.01)
        assert layer.weight.abs().max() < 2.28 * fan_in**-0.5
        assert not layer.bias.any()
    assert model.pos_embed.std().item() == pytest.approx(0.02, rel=0.02)
    assert not model.cls_token.any()
    assert not model.head.weight.any()
    assert (model.head.bias == -10).all()


def test_stochastic_depth_drops_whole_images_and_grows_with_depth():
    torch.manual_seed(0)
    kept = DropPath(0.25)(torch.ones(4000, 3, 2)).flatten(1)
    assert (kept == kept[:, :1]).all()
    assert (kept[:, 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert kept.mean().item() == pytest.approx(1, abs=0.04)
    model = ViT(replace(SMALL, drop_path=0.2))
    assert [block.drop_path.keep for block in model.blocks] == pytest.approx([1, 0.9, 0.8])


def test_evaluation_mode_turns_the_noise_off():
    noisy, plain = scrambled(replace(SMALL, dropout=0.5, drop_path=0.5)), scrambled(SMALL)
    images = torch.randn(2, 3, 32, 48)
    assert not torch.equal(noisy(images), plain(images))
    assert torch.equal(noisy.eval()(images), plain(images))


def test_an_image_with_its_sides_swapped_is_refused():
    with pytest.raises(ValueError, match=r"takes \(32, 48\) images"):
        ViT(SMALL).eval()(torch.zeros(1, 3, 48, 32))


@pytest.mark.parametrize("name", ["L/16", "l/16", "ViT-L/16", "vit_l16", "L16", "L_16"])
def test_model_names_as_people_write_them(name):
    assert named_size(name) == {"depth": 24, "width": 1024, "heads": 16, "patch": 16}


@pytest.mark.parametrize("position", ["learned", "relative", "sincos", "rope"])
@pytest.mark.parametrize("pool", ["token", "mean", "attention"])
def test_kept_patches_keep_their_places_behind_registers(position, pool):
    model = scrambled(replace(SMALL, position=position, pool=pool, registers=3))
    images, shuffled = torch.randn(2, 3, 32, 48), torch.stack([torch.randperm(24) for _ in "ab"])
    torch.testing.assert_close(model(images, keep=shuffled), model(images))
    assert not torch.allclose(model(images, keep=shuffled[:, :12]), model(images), atol=1e-4)


def test_each_options_parameters_belong_to_the_layer_that_they_act_in():
    options = {"registers": 1, "pre_norm": True, "layer_scale": 0.1, "key_bias": False}
    model = ViT(replace(SMALL, pool="attention", **options))
    names = ["reg_token", "norm_pre.bias", "blocks.1.ls2.gamma", "blocks.2.attn.q_bias"]
    names += ["attn_pool.latent"]
    assert set(names) <= model.state_dict().keys()
    assert [model.layer_of(name) for name in names] == [0, 0, 2, 3, 4]
    assert (model.blocks[0].ls1.gamma == 0.1).all()
    assert model.reg_token.std().item() == pytest.approx(1e-6, rel=0.3)
