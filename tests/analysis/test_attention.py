import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from vitscale.models.config import ViTConfig
from vitscale.models.positions import Positions
from vitscale.models.vit import ViT
from vitscale.tools.report.attention import attention_weights, mean_distance, roll, summarise
from vitscale.tools.report.embeddings import position_similarity, principal_filters


def vit(**changes):
    torch.manual_seed(0)
    size = {"patch": 8, "width": 32, "depth": 2, "heads": 2, "mlp": 16, "classes": 3}
    return ViT(ViTConfig((16, 24), **size, **changes)).eval()


def test_distance_by_hand():
    itself, anywhere = torch.eye(4), torch.full((4, 4), 1 / 4)
    opposite, beside = torch.eye(4).flip(1), torch.eye(4)[[1, 0, 3, 2]]
    weights = torch.stack([itself, anywhere, opposite, beside])[None]
    expected = [0, (16 + 16 + 16 * 2**0.5) / 4, 16 * 2**0.5, 16]
    assert mean_distance(weights, (2, 2), 16)[0].tolist() == pytest.approx(expected)


def test_distance_leaves_the_class_token_out():
    # Of what is left, the first patch gives 3/4 to its neighbour, and the second gives none.
    weights = torch.tensor([[0.2, 0.4, 0.4], [0.6, 0.1, 0.3], [0.5, 0, 0.5]])[None, None]
    assert mean_distance(weights, (1, 2), 8).item() == pytest.approx((0.75 * 8 + 0) / 2)


def test_rollout_by_hand():
    """Token 1 first reads token 2. Then one of token 0's two heads reads token 1."""
    first = torch.eye(3)[[0, 2, 2]].expand(1, 2, 3, 3)
    second = torch.stack([torch.eye(3)[[1, 1, 2]], torch.eye(3)])[None]
    assert roll(roll(None, first), second)[0, 0].tolist() == [3 / 4, 1 / 8, 1 / 8]
    assert roll(roll(None, second), first)[0, 0].tolist() == [3 / 4, 1 / 4, 0]


@pytest.mark.parametrize(("pool", "share"), [("token", 3 / 4 / 7), ("mean", 1 / 6)])
def test_a_model_that_attends_evenly(pool, share):
    model = vit(pool=pool)
    for block in model.blocks:
        block.attn.qkv.weight.data[:32] = 0
    distance, rollout = summarise(model, torch.randn(1, 3, 16, 24))
    # The 36 pairs of a 2x3 grid: 14 at 1, 4 at 2, 8 at the root of 2, and 4 at the root of 5.
    mean = 8 * (14 + 4 * 2 + 8 * 2**0.5 + 4 * 5**0.5) / 36
    torch.testing.assert_close(distance, torch.full((1, 2, 2), mean))
    torch.testing.assert_close(rollout, torch.full((1, 2, 3), share))


@pytest.mark.parametrize(
    ("pool", "own_share"), [("token", 0), ("distilled", 0), ("attention", 1), ("token_mean", 1 / 2)]
)
def test_rollout_starts_from_what_the_head_reads_and_leaves_the_registers_out(pool, own_share):
    model = vit(pool=pool, registers=2, class_token=True)
    for name, parameter in model.named_parameters():
        parameter.data *= not name.endswith(("qkv.weight", "kv.weight"))
    # Two even layers leave a token a quarter of itself, and spread the rest over all nine.
    expected = torch.full((1, 2, 3), 3 / 4 / 9 + own_share / 6 / 4)
    torch.testing.assert_close(summarise(model, torch.randn(1, 3, 16, 24)).rollout, expected)


@pytest.mark.parametrize("position", ["relative", "rope"])
def test_the_weights_are_those_that_the_fused_kernel_applies(position):
    model, z = vit(position=position), torch.randn(2, 7, 32)
    table = None if model.pos_embed is None else 50 * model.pos_embed
    offsets = Positions(model.config, table, (2, 3), z, None).offsets(0)
    layer = model.blocks[0].attn
    heads = attention_weights(layer, z, offsets) @ layer.project(z)[2]
    torch.testing.assert_close(
        layer.proj(heads.transpose(1, 2).flatten(2)), layer(z, offsets, False)
    )


def test_the_filters_components_are_scikit_learns():
    model = vit()
    filters = model.patch_embed.proj.weight.detach().permute(0, 2, 3, 1).flatten(1)
    expected = PCA(28, svd_solver="full").fit(filters.double()).components_
    cosines = (principal_filters(model).flatten(1).numpy() * expected).sum(1)
    np.testing.assert_allclose(np.abs(cosines), 1, atol=1e-3)


def test_similarity_is_laid_out_by_row_and_column():
    model = vit()
    table = model.pos_embed[0, 1:]
    expected = torch.cosine_similarity(table[1 * 3 + 2], table[0 * 3 + 1], dim=0)
    torch.testing.assert_close(position_similarity(model)[1, 2, 0, 1], expected)
