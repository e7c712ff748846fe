"""Each shortcut gives the outputs and gradients of the plain computation."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from vitscale.config.schema import TrainSettings
from vitscale.models.classifier import Head
from vitscale.models.config import ResNetConfig, ViTConfig
from vitscale.models.kinds import model_type
from vitscale.models.vit import PatchProjection
from vitscale.training.blocks import attention_backend, speed_up_blocks

CPU = torch.device("cpu")
SMALL = ViTConfig(resolution=(32, 48), patch=8, width=48, depth=3, heads=4, mlp=80, classes=7)


def lively(config):
    torch.manual_seed(0)
    model = model_type(config)(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def with_gradients(output, module):
    loss = (output * torch.arange(output.numel()).view(output.shape).cos()).sum()
    return output, torch.autograd.grad(loss, list(module.parameters()), allow_unused=True)


@pytest.mark.parametrize("position", ["learned", "relative"])
def test_a_last_block_that_computes_only_the_class_token(position):
    model, images = (
        lively(replace(SMALL, position=position)).double(),
        torch.randn(2, 3, 32, 48).double(),
    )
    plain = model.head(model.encode(model.patch_embed(images), None, first_only=False)[:, 0])
    torch.testing.assert_close(with_gradients(model(images), model), with_gradients(plain, model))


@pytest.mark.parametrize("stride", [8, 4])
def test_the_patch_projection_as_a_matrix_product(stride):
    layer, images = PatchProjection(3, 5, 8, stride).double(), torch.randn(2, 3, 16, 24).double()
    plain = nn.Conv2d.forward(layer, images).permute(0, 2, 3, 1)
    torch.testing.assert_close(with_gradients(layer(images), layer), with_gradients(plain, layer))


def test_a_head_padded_to_a_multiple_of_64():
    head, y = Head(8, 21_841).double(), torch.randn(3, 8).double()
    nn.Linear.reset_parameters(head)
    assert head(y).stride() == (21_888, 1)
    plain = nn.Linear.forward(head, y)
    torch.testing.assert_close(with_gradients(head(y), head), with_gradients(plain, head))


@pytest.mark.parametrize("mode", [True, "selective"])
@pytest.mark.parametrize(
    "config", [replace(SMALL, dropout=0.2, drop_path=0.3), ResNetConfig((32, 48), (1, 1), 7, 32)]
)
def test_activation_checkpointing_even_with_dropout(config, mode):
    results = []
    for recompute in (False, mode):
        model = lively(config)
        speed_up_blocks(model, TrainSettings(activation_checkpointing=recompute), CPU)
        results.append(with_gradients(model(torch.randn(4, 3, 32, 48)), model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_selective_checkpointing_repeats_the_gelu_but_no_matrix_product():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, options=None):
            names.append(function.__name__)
            return function(*arguments, **(options or {}))

    for mode, repeats_products in ((True, True), ("selective", False)):
        model, names = lively(SMALL), []
        speed_up_blocks(model, TrainSettings(activation_checkpointing=mode), CPU)
        loss = model(torch.randn(2, 3, 32, 48)).sum()
        with Record():
            loss.backward()
        assert "gelu.default" in names
        assert ("addmm.default" in names) == repeats_products


@pytest.mark.parametrize("backend", ["flash", "math"])
def test_an_attention_back_end(backend):
    model, images = lively(SMALL), torch.randn(2, 3, 32, 48)
    with attention_backend(backend, CPU)(), torch.profiler.profile() as trace:
        found = with_gradients(model(images), model)
    assert any("flash" in event.name for event in trace.events()) == (backend == "flash")
    torch.testing.assert_close(found, with_gradients(model(images), model), rtol=1e-4, atol=1e-4)
