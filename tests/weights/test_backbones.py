"""Today's backbones in and out, judged by the libraries that they come from and go to."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from timm.layers import resample_abs_pos_embed

from finetune.transfer import transfer
from tests.support.backbones import (
    TIMM,
    TIMM_SIZE,
    TRANSFORMERS,
    saved_by_timm,
    saved_by_transformers,
    scrambled,
    transformers_output,
)
from vitscale import api
from vitscale.data.preprocessing import Preprocessing
from vitscale.errors import UserError
from vitscale.models.config import ResNetConfig, ViTConfig
from vitscale.models.kinds import model_type
from vitscale.runs.loading import load_model
from vitscale.weights.description import ModelInfo
from vitscale.weights.exporting import export
from vitscale.weights.families.hf.exchange import of_transformers
from vitscale.weights.families.reading import UnsupportedError
from vitscale.weights.families.timm import vit as timm_vit
from vitscale.weights.families.timm.exchange import of_timm

SMALL = ViTConfig(resolution=(32, 32), patch=8, width=32, depth=2, heads=2, mlp=64, classes=3)


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def pixels_of(*size):
    return torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(1))


def assert_same_gradients(ours, theirs, their_output, read):
    """`read` gives the library's tensors our names."""
    theirs.requires_grad_()
    images = [pixels_of(32, 32).requires_grad_() for _ in range(2)]
    for output in ours(images[0]), their_output(images[1]):
        output.sin().sum().backward()
    close(images[0].grad, images[1].grad)
    gradients = {n: 0 * p if p.grad is None else p.grad for n, p in theirs.named_parameters()}
    expected = read(gradients).tensors
    # Reading adds two tensors into each of these, and so would add their gradients.
    for name, parameter in ours.named_parameters():
        if name not in ("reg_token", "pos_embed", "head.bias"):
            close(parameter.grad, expected[name])
    if ours.pos_embed is not None:
        close(ours.pos_embed.grad[:, -16:], expected["pos_embed"][:, -16:])


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_outputs_and_gradients_are_transformers(name):
    theirs = saved_by_transformers(name, "saved")
    loaded, config = api.load("saved"), json.loads(Path("saved/config.json").read_text())
    close(loaded.model(pixels_of(32, 32)), transformers_output(theirs, pixels_of(32, 32)))
    if name != "clip-classifier":  # Which transformers does not resize.
        wide = pixels_of(24, 56)
        method = "bicubic_centres" if name.startswith("vit") else None  # It has the paper's own.
        close(loaded.at((24, 56), method).model(wide), transformers_output(theirs, wide))
    assert_same_gradients(
        loaded.model,
        theirs,
        lambda images: transformers_output(theirs, images),
        lambda tensors: of_transformers(
            {n.removeprefix("model."): t for n, t in tensors.items()}, config, {}
        ),
    )


@pytest.mark.parametrize("name", TIMM)
def test_outputs_and_gradients_are_timms(name):
    architecture, arguments = TIMM[name]
    theirs = saved_by_timm(architecture, TIMM_SIZE | arguments, "saved")
    loaded, config = api.load("saved"), json.loads(Path("saved/config.json").read_text())
    images = pixels_of(32, 32)
    close(loaded.model(images), theirs(images))
    pooled = theirs.forward_head(theirs.forward_features(images), pre_logits=True)
    close(loaded.model.features(images), pooled)
    assert_same_gradients(loaded.model, theirs, theirs, lambda tensors: of_timm(tensors, config))
    if name == "deit-distilled":  # Its set_input_size forgets the distillation token.
        table = resample_abs_pos_embed(theirs.pos_embed, [3, 7], num_prefix_tokens=2)
        close(loaded.at((24, 56)).model.pos_embed[:, 1:], table[:, 2:])
    else:
        theirs.set_input_size((24, 56))
        close(loaded.at((24, 56)).model(pixels_of(24, 56)), theirs(pixels_of(24, 56)))


def test_the_heads_of_each_of_timms_architectures_are_known(monkeypatch):
    """Unless it is refused. timm's builders are stopped where they would make the model."""
    for module in ("vision_transformer", "vision_transformer_hybrid", "deit", "eva"):
        monkeypatch.setattr(f"timm.models.{module}.build_model_with_cfg", lambda *a, **sizes: sizes)
    monkeypatch.setattr("timm.models.vision_transformer_hybrid._resnetv2", lambda *a, **k: None)
    known = 0
    for name in timm.list_models(["vit_*", "deit*", "flexivit_*"]):
        try:
            timm_vit.stated(name, {})
        except UnsupportedError:
            continue
        sizes = timm.models.model_entrypoint(name)()
        assert timm_vit._heads({"architecture": name}, sizes["embed_dim"]) == sizes["num_heads"], (
            name
        )
        known += 1
    assert known > 140


def test_a_gated_vit_that_pools_nothing_gives_its_class_token():
    """As Virchow2, whose config.json leaves the gates to its model card."""
    arguments = TIMM_SIZE | {
        "reg_tokens": 4,
        "init_values": 1e-5,
        "global_pool": "",
        "mlp_ratio": 5,
    }
    gates = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": "silu"}
    theirs = scrambled(timm.create_model("vit_huge_patch14_224", **arguments, **gates))
    torch.save(theirs.state_dict(), "pytorch_model.bin")
    for more in {}, {"act_layer": "silu"}:
        config = {"architecture": "vit_huge_patch14_224", "model_args": arguments | more}
        Path("config.json").write_text(
            json.dumps(config | {"pretrained_cfg": theirs.pretrained_cfg})
        )
        tokens = theirs(pixels_of(32, 32))
        close(api.load(".").model.features(pixels_of(32, 32)), tokens[:, 0])


@pytest.mark.parametrize("library", ["hf", "timm"])
def test_a_resolution_that_the_patch_does_not_divide(library):
    """As SigLIP So400m/14 at 384 px, whose patches leave out the last rows and columns."""
    images = pixels_of(38, 38)
    if library == "timm":
        size = TIMM_SIZE | {"img_size": 38}
        expected = saved_by_timm("vit_so400m_patch14_siglip_384", size, "saved")(images)
    else:
        config = transformers.SiglipVisionConfig(
            **TRANSFORMERS["siglip-tower"][1] | {"image_size": 38}
        )
        theirs = scrambled(transformers.SiglipVisionModel(config))
        theirs.save_pretrained("saved")
        expected = theirs(images).pooler_output
    loaded = api.load("saved")
    close(loaded.model(images), expected)
    close(loaded.at(32).model(images[..., :32, :32]), expected)
    with pytest.raises(UserError, match="does not divide"):
        loaded.at(44)
    assert_round_trip(trained(loaded.model), library, head=library == "timm")


def described(model):
    classes = [f"class {n}" for n in range(model.config.classes)]
    pixels = Preprocessing()
    return ModelInfo(
        architecture=model.config, preprocessing=pixels, loss="softmax", classes=classes
    )


def trained(model):
    """With a new head, as fine-tuning gives it, and then with every weight changed."""
    target = replace(model.config.with_own_positions(), classes=3, pre_logits=False)
    return scrambled(transfer(model, target))


def in_library(folder, format, head=True):
    if format == "timm":
        return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    kind = transformers.AutoModelForImageClassification if head else transformers.AutoModel
    model, notes = kind.from_pretrained(folder, output_loading_info=True)
    assert not [name for note in notes.values() for name in note if "pooler" not in name]
    if not head and model.config.model_type in ("vit", "deit"):
        model.pooler = None
    return lambda images: transformers_output(model, images)


def assert_round_trip(model, format, head=True):
    export(model, described(model), "out", format, head)
    images = pixels_of(*model.config.resolution)
    expected = model(images) if head else model.features(images)
    close(in_library("out", format, head)(images), expected)
    again, info = load_model("out")
    close(again(images), expected)
    assert info.classes == (described(model).classes if head else [])
    return json.loads(Path("out/config.json").read_text())


@pytest.mark.parametrize(
    ("name", "as_classifier", "as_backbone"),
    [
        ("vit-no-bias", "vit", "vit"),
        ("mae", "vit", "vit"),
        ("deit", "deit", "deit"),
        ("deit-distilled", "deit", None),
        ("dinov2", "dinov2", "dinov2"),
        ("dinov2-swiglu", "dinov2", "dinov2"),
        ("dinov2-registers", "dinov2_with_registers", "dinov2_with_registers"),
        ("dinov3", "timm_wrapper", "dinov3_vit"),
        ("dinov3-gated", "timm_wrapper", "dinov3_vit"),
        ("siglip", "timm_wrapper", "siglip_vision_model"),
        ("siglip-classifier", "siglip", None),
        ("clip", "timm_wrapper", "clip_vision_model"),
        ("clip-classifier", "clip", None),
    ],
)
@pytest.mark.slow
def test_each_family_goes_back_to_transformers(name, as_classifier, as_backbone):
    saved_by_transformers(name, "saved")
    model = trained(load_model("saved")[0])
    assert assert_round_trip(model, "hf")["model_type"] == as_classifier
    if as_backbone:
        Path("out").rename("classifier")
        assert assert_round_trip(model, "hf", head=False)["model_type"] == as_backbone


@pytest.mark.parametrize(
    "name", sorted(TRANSFORMERS.keys() - {"dinov2-classifier", "dinov2-registers"})
)
def test_each_family_of_transformers_goes_to_timm(name):
    saved_by_transformers(name, "saved")
    assert_round_trip(trained(load_model("saved")[0]), "timm")


@pytest.mark.parametrize("format", ["hf", "timm"])
@pytest.mark.parametrize("name", TIMM)
def test_each_family_of_timm_goes_to_both(name, format):
    saved_by_timm(TIMM[name][0], TIMM_SIZE | TIMM[name][1], "saved")
    assert_round_trip(trained(load_model("saved")[0]), format)


def random_config(rng):
    def pick(*values):
        return values[rng.integers(len(values))]

    pool = pick("token", "token", "mean", "attention", "token_mean", "distilled")
    biases = ("patch_bias", "qkv_bias", "key_bias", "proj_bias", "mlp_bias")
    return replace(
        SMALL,
        resolution=pick((32, 32), (32, 32), (16, 40)),
        mlp=pick(64, 88, 50),
        pool=pool,
        class_token=pick(None, True),
        registers=pick(1, 3) if pool == "distilled" else pick(0, 0, 1, 3),
        position=pick("learned", "learned", "rope", "sincos", "learned_2d", "none"),
        activation=pick("gelu", "gelu_tanh", "quick_gelu", "swiglu"),
        layer_scale=pick(None, 0.5),
        last_norm=pick("before_pool", "before_pool", "after_pool", "none"),
        norm_eps=pick(1e-6, 1e-6, 1e-5, 1e-12, 1e-2),
        pre_norm=pick(False, False, True),
        qk_norm=pick(False, False, True),
        **{bias: pick(True, True, False) for bias in biases},
    )


@pytest.mark.parametrize("format", ["hf", "timm"])
@pytest.mark.slow
def test_any_mix_of_options_is_exported_rightly_or_refused(format, tmp_path):
    rng, refused = np.random.default_rng(0), 0
    for number in range(60):
        config = random_config(rng)
        torch.manual_seed(number)
        model = scrambled(model_type(config)(config))
        assert config.parameters == sum(map(torch.numel, model.parameters())), config
        try:
            assert_round_trip(model, format)
            Path("out").rename(str(number))
        except UserError as error:
            assert "express" in str(error), config
            assert not Path("out").exists()
            refused += 1
    assert 0 < refused < 40


@pytest.mark.parametrize("epsilons", ["google", "timm"])
@pytest.mark.parametrize(
    "config",
    [
        replace(SMALL, resolution=(64, 64), patch=16, stages=(3, 4, 9), depth=1),
        ResNetConfig(resolution=(32, 48), stages=(3, 4), classes=3, channels=32),
    ],
    ids=["hybrid", "resnet"],
)
@pytest.mark.slow
def test_hybrids_and_resnets_go_to_timm(config, epsilons):
    torch.manual_seed(0)
    model = scrambled(model_type(config)(replace(config, epsilons=epsilons)))
    for name, parameter in model.named_parameters():
        parameter.data *= 0.02 if "conv" in name else 1  # As small as weight decay leaves them.
    assert_round_trip(model, "timm")


def test_timms_epsilon_is_met_with_no_more_scaling_than_it_takes():
    model = scrambled(model_type(SMALL)(replace(SMALL, norm_eps=1e-12)))
    for name, parameter in model.named_parameters():
        parameter.data *= 0.1 if name.startswith(("patch_embed", "cls", "pos")) else 1
    assert_round_trip(model, "timm")
    scale = (load_model("out")[0].cls_token / model.cls_token).mean().item()
    assert 1 < scale < 1000
    assert math.log2(scale).is_integer()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "deit-distilled",
        "dinov2-registers",
        "dinov3-gated",
        "mae",
        "siglip",
        "clip",
        "hybrid",
        "resnet",
    ],
)
def test_onnx_takes_any_batch(cli, name):
    shapes = {
        "hybrid": replace(SMALL, stages=(1,), channels=32, position="relative", pre_logits=True),
        "resnet": ResNetConfig(resolution=(32, 32), stages=(1, 1), classes=3, channels=32),
    }
    if config := shapes.get(name):
        model = scrambled(model_type(config)(config))
        export(model, described(model), "out", "onnx")
    else:
        saved_by_transformers(name, "saved")
        model = load_model("saved", "24x40")[0]
        assert (
            "onnxruntime"
            in cli("export", "saved", "out", "--format=onnx", "--resolution=24x40").err
        )
    session = onnxruntime.InferenceSession("out/model.onnx")
    about = json.loads(Path("out/preprocessing.json").read_text())
    for batch in (1, 7):
        images = torch.randn(batch, 3, about["height"], about["width"])
        close(torch.tensor(session.run(None, {"images": images.numpy()})[0]), model(images))
    if model.config.classes:
        assert (
            len(json.loads(Path("out/labels.json").read_text())["labels"]) == model.config.classes
        )


@pytest.mark.slow
def test_a_graph_that_computes_something_else_is_not_kept(monkeypatch):
    model = scrambled(model_type(SMALL)(replace(SMALL, depth=1)))
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [run(*a)[0] + 0.01])
    with pytest.raises(UserError, match=r"differ from the model's by 1\.0e-02"):
        export(model, described(model), "out", "onnx")
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["dinov2-registers", "dinov3", "siglip"])
@pytest.mark.slow
def test_torch_export_keeps_the_batch_dynamic_and_the_model_usable(name):
    saved_by_transformers(name, "saved")
    model, batch = api.load("saved", (40, 16)).model, ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (pixels_of(40, 16),), dynamic_shapes=batch)
    images = torch.randn(7, 3, 40, 16)
    close(program.module()(images), model(images))
