import itertools
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.ndimage import zoom
from torch.nn import functional as F

from vitscale.models.config import ViTConfig
from vitscale.models.positions import (
    Positions,
    added_positions,
    interpolate_positions,
    sincos_positions,
)
from vitscale.models.resize import with_resolution
from vitscale.models.vit import ViT

SMALL = ViTConfig((24, 32), patch=8, width=16, depth=2, heads=2, mlp=16, classes=3)
grids = st.tuples(st.integers(1, 20), st.integers(1, 20))


@given(old=grids, new=grids, token=st.booleans())
@example(old=(14, 14), new=(24, 24), token=True)
@example(old=(16, 16), new=(37, 37), token=True)
@example(old=(14, 14), new=(24, 32), token=True)
def test_interpolation_is_scipys_zoom(old, new, token):
    table = torch.randn(1, token + math.prod(old), 5, generator=torch.Generator().manual_seed(0))
    grid = table[0, int(token) :].reshape(*old, 5).numpy()
    # "nearest" only keeps scipy from zeroing a last row that rounds to just outside the grid.
    expected = zoom(grid, (new[0] / old[0], new[1] / old[1], 1), order=1, mode="nearest")
    resized = interpolate_positions(table, old, new)
    np.testing.assert_allclose(resized[0, int(token) :].reshape(*new, 5), expected, atol=1e-5)
    assert torch.equal(resized[0, : int(token)], table[0, : int(token)])


def test_bicubic_keeps_the_old_points_and_differs_between_them():
    table = torch.randn(1, 16, 3)
    cubic = interpolate_positions(table, (4, 4), (7, 7), "bicubic")
    torch.testing.assert_close(cubic.view(7, 7, 3)[::2, ::2], table.view(4, 4, 3))
    assert not torch.allclose(cubic, interpolate_positions(table, (4, 4), (7, 7)), atol=1e-2)


def test_sincos_by_hand():
    row, column = 1, 2
    waves = [
        wave(place * omega)
        for place in (column, row)
        for wave in (math.sin, math.cos)
        for omega in (1, 1e-4)
    ]
    assert sincos_positions((2, 3), (2, 3), 8)[5].tolist() == pytest.approx(waves, abs=1e-6)


def added(model):
    config = model.config
    table = added_positions(config, model.pos_embed, config.grid, torch.device("cpu"))
    return table[:, 1:].unflatten(1, config.grid)


@pytest.mark.parametrize("position", ["learned", "learned_2d", "sincos"])
@pytest.mark.parametrize("place", ["stem", "every"])
def test_a_finer_grid_keeps_the_positions_that_it_shares_with_the_old(position, place):
    model = ViT(replace(SMALL, position=position, position_at=place)).eval()
    resized = with_resolution(model, (40, 56))
    torch.testing.assert_close(added(resized)[:, ::2, ::2], added(model))
    assert resized(torch.zeros(1, 3, 40, 56)).shape == (1, 3)


def test_2d_positions_are_a_columns_half_and_a_rows_half():
    model = ViT(replace(SMALL, position="learned_2d"))
    rows, columns = model.pos_embed[0, :3], model.pos_embed[0, 3:]
    assert torch.equal(added(model)[0, 2, 1], torch.cat([columns[1], rows[2]]))


def test_relative_positions_add_the_querys_product_with_its_offset():
    config = replace(SMALL, position="relative")
    table, q = torch.randn(config.position_shape), torch.randn(1, 2, 13, 8)
    found = Positions(config, table, (3, 4), q, None).offsets(1).logits(q)[0]
    expected, places = torch.zeros(2, 13, 13), list(itertools.product(range(3), range(4)))
    for (i, (y, x)), (j, (v, u)) in itertools.product(enumerate(places, 1), repeat=2):
        expected[:, i, j] = q[0, :, i] @ table[1].view(5, 7, 8)[y - v + 2, x - u + 3] / 8**0.5
    torch.testing.assert_close(found, expected)


def test_relative_offsets_stretch_with_the_picture():
    model = ViT(replace(SMALL, position="relative"))
    resized = with_resolution(model, (40, 56)).pos_embed.view(2, 9, 13, 8)
    torch.testing.assert_close(resized[:, ::2, ::2], model.pos_embed.view(2, 5, 7, 8))


KINDS = [
    *itertools.product(("learned", "learned_2d", "sincos"), ("stem", "every", "shared")),
    *(("relative", "stem"), ("none", "stem")),
]


def lively(**changes):
    torch.manual_seed(0)
    model = ViT(replace(SMALL, **changes)).double().eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(("position", "place"), KINDS)
@pytest.mark.parametrize("pool", ["token", "mean"])
def test_only_a_model_with_no_positions_ignores_the_order_of_patches(position, place, pool):
    model = lively(position=position, position_at=place, pool=pool)
    images = torch.randn(2, 3, 24, 32, dtype=torch.float64)
    shuffled = F.fold(F.unfold(images, 8, stride=8)[..., torch.randperm(12)], (24, 32), 8, stride=8)
    change = (model(images) - model(shuffled)).abs().max()
    assert change < 1e-12 if position == "none" else change > 1e-3


@pytest.mark.parametrize(
    ("place", "tables"), [("stem", [0]), ("every", [0, 1]), ("shared", [0, 0])]
)
def test_where_the_tables_are_added(place, tables):
    model, images = lively(position_at=place, pool="mean"), torch.randn(2, 3, 24, 32).double()
    z = model.patch_embed(images).flatten(1, 2)
    for block, table in itertools.zip_longest(model.blocks, tables):
        z = block(z if table is None else z + model.pos_embed[table], None, False)
    torch.testing.assert_close(model.features(images), model.norm(z).mean(1))


@pytest.mark.parametrize(("position", "place"), KINDS)
def test_kept_patches_keep_their_places(position, place):
    """Dropping a patch equals hiding it from every layer's attention."""
    model, images = lively(position=position, position_at=place), torch.randn(2, 3, 24, 32).double()
    keep = torch.tensor([[0, 3, 4, 11], [1, 2, 7, 9]])
    found = model(images, keep=keep)
    hidden = torch.full((2, 13), -torch.inf).double().scatter(1, F.pad(keep + 1, (1, 0)), 0)
    attend = F.scaled_dot_product_attention

    def masked(q, k, v, bias):
        return attend(q, k, v, hidden[:, None, None] + (0 if bias is None else bias))

    with (
        mock.patch.object(F, "scaled_dot_product_attention", masked),
        mock.patch("vitscale.models.block.attend_plainly", masked),
    ):
        torch.testing.assert_close(found, model(images))


@pytest.mark.parametrize(("position", "place"), KINDS)
def test_training_on_smaller_images_is_the_resized_model(position, place):
    model, images = lively(position=position, position_at=place), torch.randn(2, 3, 16, 24).double()
    torch.testing.assert_close(with_resolution(model, (16, 24))(images), model.train()(images))


@pytest.mark.parametrize("position", ["none", "relative"])
def test_a_placement_needs_something_to_place(position):
    with pytest.raises(ValueError, match="adds none"):
        replace(SMALL, position=position, position_at="every")
