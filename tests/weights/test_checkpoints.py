"""Training checkpoints, and weights that do not say all that is needed to use them."""

import argparse
import collections
import functools
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from omegaconf import OmegaConf

from tests.support.backbones import (
    TIMM_SIZE,
    saved_by_timm,
    saved_by_transformers,
    scrambled,
    transformers_output,
)
from tests.support.pictures import picture
from vitscale import api
from vitscale.runs.loading import load_model, objective_tensors

PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def commands(cli, weights):
    """The arguments of each command that the refusal of `weights` prints."""
    said = cli("info", weights, expect=2).err
    return [shlex.split(line) for line in re.findall(r"^  vitscale (.*)", said, re.MULTILINE)]


def configured(architecture="vit_small_patch14_dinov2"):
    """A model of timm's, of which only the config.json is saved."""
    model = saved_by_timm(architecture, TIMM_SIZE, ".")
    Path("model.safetensors").unlink()
    return model


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def halved(tensors):
    return {name: tensor / 2 for name, tensor in tensors.items()}


class HyperParameters(dict):
    """As Lightning's AttributeDict."""


def training_state(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    model(PIXELS).sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, output=Path("out")),
        "best": np.float64(0.7),
        "rng": np.random.RandomState(0).get_state(),
        "hyper_parameters": HyperParameters(
            config=OmegaConf.create({"a": [1]}), optimizer=functools.partial(torch.optim.SGD, lr=1)
        ),
        "counts": collections.defaultdict(list, a=[1]),
    }


def chunked(tensors):
    return {re.sub(r"^blocks\.(\d+)", r"blocks.\1.\1", name): t for name, t in tensors.items()}


_HEAD = {"mlp.0.weight": torch.ones(8, 32)}
CHECKPOINTS = {
    "dinov2.pth": lambda t: {
        "teacher": under("backbone.", chunked(t) | {"mask_token": torch.ones(1, 32)})
        | under("dino_head.", _HEAD)
    },
    "mae.pth": lambda t: {"model": t | {"decoder_embed.weight": torch.ones(4, 32)}},
    "lightning.ckpt": lambda t: {"state_dict": under("net._orig_mod.", t) | under("loss.", _HEAD)},
    "it's $best.pth.tar": lambda t: {"state_dict": under("module.", t)},
    "moco.pt": lambda t: {"encoders": [t | under("head.", _HEAD)]},
    "copies.pt": lambda t: {"model": t, "also": dict(t)},
}


@pytest.mark.parametrize("file", CHECKPOINTS)
@pytest.mark.slow
def test_a_checkpoint_with_one_model_loads(file):
    model = configured()
    torch.save(CHECKPOINTS[file](model.state_dict()) | training_state(model), file)
    close(api.load(file).model(PIXELS), model(PIXELS))
    close(api.load(".").model(PIXELS), model(PIXELS))


def test_a_file_from_before_torch_wrote_archives():
    model = configured()
    torch.save(model.half().state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    close(api.load("old.pth").model(PIXELS), model.float()(PIXELS))


@pytest.mark.parametrize("name", ["vit-no-bias", "deit-distilled", "clip", "dinov3"])
def test_a_model_of_transformers_in_a_checkpoint(name):
    model = saved_by_transformers(name, "saved")
    torch.save({"state_dict": under("vit.", model.state_dict())}, "saved/last.ckpt")
    close(api.load("saved/last.ckpt").model(PIXELS), transformers_output(model, PIXELS))


@pytest.mark.parametrize(
    "checkpoint",
    [
        lambda t: {"student": under("module.backbone.", halved(t)), "teacher": under("net.", t)},
        lambda t: {"state_dict": halved(t), "state_dict_ema": t},
        lambda t: halved(t) | under("target_encoder.", t),
    ],
)
def test_each_of_several_models_gets_a_command(cli, checkpoint):
    model = configured()
    torch.save(checkpoint(model.state_dict()), "a $b.pth")
    first, second = commands(cli, "a $b.pth")
    cli(*first)
    close(api.load(first[2]).model(PIXELS), model(PIXELS))
    cli(*second)
    model.load_state_dict(halved(model.state_dict()))
    close(api.load(second[2]).model(PIXELS), model(PIXELS))
    assert not Path(commands(cli, "a $b.pth")[0][2]).exists()
    assert "no part x" in cli("import", "a $b.pth", "out", "--part=x", expect=2).err


class Intruder:
    def __reduce__(self):
        return open, ("touched", "w")


def test_nothing_that_a_checkpoint_names_is_called(cli):
    model = configured()
    torch.save({"model": model.state_dict(), "extra": Intruder()}, "a.pth")
    close(api.load("a.pth").model(PIXELS), model(PIXELS))
    torch.save(Intruder(), "old.pth", _use_new_zipfile_serialization=False)
    torch.save(model, "whole.pth")
    Path("cut.pth").write_bytes(Path("a.pth").read_bytes()[:-99])
    Path("empty.pth").touch()
    for file in ("old.pth", "whole.pth", "cut.pth", "empty.pth"):
        said = cli("info", file, expect=2).err
        assert "torch.save(model.state_dict()" in said and "False" not in said
    assert not Path("touched").exists()


def test_heads_and_pixels_are_stated_and_not_guessed(cli):
    size = TIMM_SIZE | {"embed_dim": 192, "num_heads": 12}
    model = scrambled(timm.create_model("vit_small_patch14_dinov2", **size, num_classes=2))
    tensors = model.state_dict() | {"mask_token": torch.ones(1, 192)}
    torch.save({"student": halved(tensors), "teacher": tensors}, "a.pth")
    printed = commands(cli, "a.pth")
    assert len(printed) == 4 and "--heads=3" in printed[0]
    with pytest.raises(api.UserError, match="several models"):
        api.load("a.pth")
    assert "number of heads" in cli("import", "a.pth", "out", "--part=teacher", expect=2).err
    assert not Path("out").exists()
    Path("names").write_text("a\nb\n")
    cli(*printed[0], "--heads=12", "--crop=0.9", "--loss=sigmoid", "--classes=names")
    found, info = load_model(printed[0][2])
    close(found(PIXELS), model(PIXELS))
    assert (info.preprocessing.std, info.preprocessing.crop) == ((0.229, 0.224, 0.225), 0.9)
    assert (info.loss, info.classes) == ("sigmoid", ["a", "b"])
    assert objective_tensors(printed[0][2])[0]["mask.token"].equal(torch.ones(192))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mean=0.5"], "together"),
        (["--mean=124,116,104", "--std=58,57,57"], "Divide"),
        (["--mean=0,0", "--std=1"], "one number or three"),
        (["--mean=0", "--std=0"], "--std takes"),
        (["--heads=5"], "do not divide"),
        (["--resolution=64"], "pos_embed"),
    ],
)
def test_settings_that_cannot_be_right(cli, options, message):
    saved_by_timm("vit_tiny_patch16_224", TIMM_SIZE, "saved")
    assert message in cli("import", "saved", "out", *options, expect=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "name", ["deit-distilled", "dinov2-swiglu", "mae", "siglip", "clip", "dinov3"]
)
@pytest.mark.slow
def test_a_folder_of_transformers_with_no_config(cli, name):
    model = saved_by_transformers(name, "saved")
    for file in Path("saved").glob("*.json"):
        file.unlink()
    command = commands(cli, "saved")[0]
    cli(*command, "--heads=2")
    close(api.load(command[2]).model(PIXELS), transformers_output(model, PIXELS))


def test_a_bare_clip_gets_a_command_for_each_activation(cli):
    model = scrambled(timm.create_model("vit_base_patch16_clip_224", **TIMM_SIZE))
    safetensors.torch.save_file(under("visual.trunk.", model.state_dict()), "a.safetensors")
    command = next(each for each in commands(cli, "a.safetensors") if "--activation=gelu" in each)
    cli(*command, "--heads=2")
    found, info = load_model(command[2])
    close(found(PIXELS), model(PIXELS))
    assert (info.architecture.norm_eps, info.preprocessing.mean[0]) == (1e-5, 0.48145466)


def test_pixels_are_not_guessed_without_an_image_processor(cli):
    model = saved_by_transformers("vit-no-bias", "saved")
    Path("saved/preprocessor_config.json").unlink()
    loaded = api.load("saved")
    close(loaded.model(PIXELS), model(PIXELS).logits)
    with pytest.raises(api.UserError, match="vitscale import saved"):
        loaded.at(16).preprocess(picture(0))
    imagenet, google = commands(cli, "saved")
    cli(*imagenet)
    assert load_model(imagenet[2])[1].preprocessing.mean == (0.485, 0.456, 0.406)
    assert "--mean=0.5" in google


def test_a_config_of_another_width_does_not_tell_the_heads(cli):
    """UNI2-h's names a ViT-g, and its model card gives the real sizes."""
    sizes = TIMM_SIZE | {"reg_tokens": 8, "no_embed_class": True, "init_values": 1e-5}
    gates = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": "silu"}
    model = scrambled(timm.create_model("vit_giant_patch14_224", **sizes, **gates, mlp_ratio=4))
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    Path("saved").mkdir()
    config = {"architecture": "vit_giant_patch14_224", "pretrained_cfg": model.pretrained_cfg}
    Path("saved/config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), "saved/pytorch_model.bin")
    (command,) = commands(cli, "saved")
    cli(*command, "--heads=2")
    close(api.load(command[2]).model(PIXELS), model(PIXELS))


def test_a_checkpoint_of_dinov3s_authors(cli):
    model = timm.create_model(
        "vit_small_plus_patch16_dinov3_qkvb", **TIMM_SIZE, global_pool="token"
    )
    tensors = dict(scrambled(model).state_dict())
    for block in ("blocks.0.attn.", "blocks.1.attn."):
        q, v = tensors.pop(block + "q_bias"), tensors.pop(block + "v_bias")
        tensors[block + "qkv.bias"] = torch.cat([q, q, v])
        tensors[block + "qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(32)
    names = {"reg_token": "storage_tokens", "fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    for ours, theirs in (names | {"gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}).items():
        tensors = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
    torch.save(tensors | {"rope_embed.periods": model.rope.periods.bfloat16()}, "sat.pth")
    cli(*(command := commands(cli, "sat.pth")[0]))
    close(api.load(command[2]).model(PIXELS), model(PIXELS))


def test_a_greyscale_vit_of_transformers_sees_an_images_grey():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, num_channels=1)
    model = scrambled(transformers.ViTForImageClassification(config))
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.3], image_std=[0.2])
    model.save_pretrained("saved")
    processor.save_pretrained("saved")
    loaded, colours = api.load("saved"), picture(0, (32, 32))
    grey = processor(colours.convert("L"), return_tensors="pt").pixel_values
    close(loaded.model(grey), model(grey).logits)
    close(loaded.model(loaded.preprocess(colours.convert("L"))[None]), model(grey).logits)
    found = loaded.model(loaded.preprocess(colours)[None])  # Pillow rounds its grey to 8 bits.
    torch.testing.assert_close(found, model(grey).logits, rtol=0, atol=0.01)


def test_a_greyscale_vit_of_timm_needs_one_mean(cli):
    model = saved_by_timm("vit_tiny_patch16_224", TIMM_SIZE | {"in_chans": 1}, "saved")
    close(api.load("saved").model(PIXELS[:, :1]), model(PIXELS[:, :1]))
    config = json.loads(Path("saved/config.json").read_text())
    config["pretrained_cfg"]["mean"] = [0.485, 0.456, 0.406]
    Path("saved/config.json").write_text(json.dumps(config))
    cli(*(command := commands(cli, "saved")[0]))
    assert load_model(command[2])[1].preprocessing.mean == (0.449, 0.449, 0.449)
