"""Hybrids and BiT, judged by timm."""

import json

import pytest
import safetensors.torch
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from pretrain.pretraining import architecture
from vitscale.config.recipes import load_recipe
from vitscale.models.kinds import model_type
from vitscale.models.resnet import StdConv, Style
from vitscale.runs.loading import load_model


def named(name, *settings):
    overrides = [f"model.name={name}", "model.resolution=224", *settings]
    return architecture(load_recipe("tiny", overrides), classes=1000)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("R26+S/32", 36_431_912), ("R50+B/16", 98_659_112), ("r50+ViT-L/32", 328_994_856)],
)
def test_hybrids_have_the_published_parameter_counts(name, parameters):
    config = named(name)
    assert count(model_type(config).shell(config)) == config.parameters == parameters


@pytest.mark.parametrize("size", ["50x1", "101x3", "152x2"])
@pytest.mark.slow
def test_resnets_have_timms_parameter_counts(size):
    config = named(f"R{size}")
    with torch.device("meta"):
        expected = count(timm.create_model(f"resnetv2_{size}_bit", num_classes=1000))
    assert count(model_type(config).shell(config)) == config.parameters == expected


@pytest.mark.parametrize(
    "words",
    [
        ["R50x1"],
        ["resnet", "model.resolution=50x70"],
        ["R50+B/16", "model.pool=mean"],
        ["S/16", "model.stride=8", "model.pool=mean"],
    ],
)
@pytest.mark.slow
def test_the_flop_formula_agrees_with_torchs_counter(words):
    config = named(*words)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model_type(config)(config)(torch.empty(1, 3, *config.resolution))
    assert 3 * counter.get_total_flops() == config.training_flops


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_small_r26_s32_224", {"depth": 2, "img_size": (64, 96)}),
        ("vit_base_r50_s16_224", {"depth": 1, "img_size": (64, 96)}),
        ("resnetv2_50x1_bit", {}),
    ],
)
@pytest.mark.slow
def test_timms_weights_give_timms_logits(tmp_path, name, options):
    torch.manual_seed(0)
    oracle = timm.create_model(name, num_classes=7, **options).eval()
    for parameter in oracle.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)  # Some start at zero.
    safetensors.torch.save_file(oracle.state_dict(), "model.safetensors")
    config = {
        "architecture": name,
        "pretrained_cfg": oracle.pretrained_cfg | {"input_size": [3, 64, 96]},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    images = torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        torch.testing.assert_close(
            load_model(tmp_path)[0](images), oracle(images), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize(("name", "divisor"), [("R50+B/16", 2e-5), ("R50x1", 2e-10**0.5)])
def test_each_resnet_standardises_with_its_authors_epsilon(name, divisor):
    conv = StdConv(Style.of(named(name)), inputs=2, outputs=1, size=1)
    conv.weight.data = torch.tensor([3e-5, 1e-5]).view(1, 2, 1, 1)  # A deviation of 1e-5.
    assert conv(torch.tensor([1.0, 0]).view(1, 2, 1, 1)).item() == pytest.approx(1e-5 / divisor)
