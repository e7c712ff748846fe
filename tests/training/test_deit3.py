"""The parts of DeiT III's recipes, and the change of patch size."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from timm.layers import resample_patch_embed
from timm.models import VisionTransformer
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import functional as tvf

from pretrain.pretraining import starting_model
from tests.support.backbones import scrambled
from tests.support.pictures import encode, picture
from tests.support.runs import (
    assert_identical,
    column,
    metrics,
    plan,
    rewind,
    small,
    stored,
    train,
    tune,
)
from vitscale.config.data_settings import AugmentSettings
from vitscale.data.order import SampleOrder
from vitscale.data.repeats import RepeatedOrder
from vitscale.data.transforms import TrainTransform
from vitscale.errors import UserError
from vitscale.losses import bce_loss
from vitscale.models.config import ViTConfig
from vitscale.models.layers import DropPath, draw_kept
from vitscale.models.resize import resized_kernels
from vitscale.models.vit import ViT

SMALL = ViTConfig(
    (16, 24), 8, 16, 3, 2, 32, 5, drop_path=0.4, uniform_drop_path=True, layer_scale=1
)


def test_each_class_in_a_mix_has_a_target_of_one():
    logits, labels = torch.randn(3, 6), torch.tensor([[1, 4], [2, 2], [3, 0]])
    weights, targets = torch.tensor([[0.7, 0.3], [0.7, 0.3], [1, 0]]), torch.zeros(3, 6)
    targets[[0, 0, 1, 2], [1, 4, 2, 3]] = 1
    expected = F.binary_cross_entropy_with_logits(logits, targets)
    torch.testing.assert_close(bce_loss(logits, labels, weights).mean(), expected)


def test_simple_crops_are_the_windows_of_torchvisions_resized_and_padded_image():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8))
    padded = np.asarray(tvf.pad(tvf.resize(image, 12), 4, padding_mode="reflect"))
    windows = {padded[y : y + 12, x : x + 12].tobytes() for y in range(9) for x in range(17)}
    transform = TrainTransform((12, 12), AugmentSettings(simple_crop=True, flip=False), 0)
    assert {transform(encode(image, "PNG"), n).tobytes() for n in range(1500)} == windows
    for size in [(1, 1), (3, 90), (500, 41)]:
        assert transform(encode(picture(0, size)), 0).shape == (12, 12, 3)


def test_three_augment_takes_exactly_one_with_equal_odds():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    transform = TrainTransform(
        (8, 8), AugmentSettings(three_augment=True, crop=False, flip=False), 0
    )
    made = [transform(encode(Image.fromarray(pixels), "PNG"), n) for n in range(450)]
    solarised = np.where(pixels < 128, pixels, 255 - pixels)
    kinds = Counter(
        (not np.ptp(each, axis=2).any(), np.array_equal(each, solarised)) for each in made
    )
    assert list(kinds.values()) == pytest.approx([150] * 3, abs=35)


@pytest.mark.parametrize("batch", [12, 16])
def test_repeats_fill_each_batch_and_skip_no_sample(batch):
    plain, distinct = SampleOrder(1000, 0, 1), -(-batch // 3)
    order = RepeatedOrder(plain, batch, 3)
    steps = order(range(20 * batch)).reshape(20, batch)
    assert steps[:, :distinct].ravel().tolist() == plain(range(20 * distinct)).tolist()
    assert all(set(Counter(step.tolist()).values()) <= {2, 3} for step in steps)
    assert order(range(29, 70)).tolist() == steps.ravel()[29:70].tolist()


@pytest.mark.parametrize(
    "options", [{}, {"position": "rope"}, {"position": "relative", "pool": "mean"}], ids=str
)
def test_skipping_dropped_branches_changes_no_output_or_gradient(options):
    plain = scrambled(ViT(replace(SMALL, **options))).train()
    skipping = ViT(replace(plain.config, skip_dropped=True))
    skipping.load_state_dict(plain.state_dict())
    images, keep = torch.randn(5, 3, 16, 24), torch.rand(5, 6).argsort()[:, :4]
    draws = draw_kept(images, [0.4] * 3)
    masks = (torch.zeros(5, 1, 1).index_fill(0, k.rows, 1 / 0.6) for pair in draws for k in pair)
    with (
        mock.patch("vitscale.models.vit.draw_kept", return_value=draws),
        mock.patch.object(DropPath, "forward", side_effect=lambda branch: branch * next(masks)),
    ):
        outputs = [model(images, keep=keep) for model in (plain, skipping)]
    torch.testing.assert_close(*outputs)
    pairs = zip(outputs, (plain, skipping), strict=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), m.parameters()) for y, m in pairs)
    )


def test_every_image_is_as_likely_to_be_kept_and_the_saving_is_the_stated_one():
    torch.manual_seed(0)
    kept = torch.cat([k.rows for pair in draw_kept(torch.empty(5), [0.4] * 500) for k in pair])
    assert kept.bincount().tolist() == pytest.approx([600] * 5, abs=55)
    config = replace(SMALL, pool="mean", skip_dropped=True)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        ViT(config)(torch.empty(5, 3, 16, 24))
    assert 3 * counter.get_total_flops() / 5 == pytest.approx(config.training_flops, rel=1e-4)


@pytest.mark.parametrize("images", [2, 3, 8, 13, 32, 128])
def test_the_blocks_together_keep_the_stated_rate_at_any_micro_batch(images):
    counts = [len(first.rows) for first, _ in draw_kept(torch.empty(images), [0.3] * 24)]
    assert sum(counts) / 24 / images == pytest.approx(0.7, abs=0.011)
    assert max(counts) - min(counts) <= (images < 50)  # Each number is a graph to compile.


def test_a_single_image_drops_branches_too():
    model = scrambled(ViT(replace(SMALL, skip_dropped=True))).train()
    image = torch.randn(1, 3, 16, 24)
    assert len({model(image).sum().item() for _ in range(20)}) > 5


@pytest.mark.parametrize("side", [4, 6, 16])
def test_the_patch_resize_is_timms(side):
    kernels = torch.randn(5, 3, 8, 8)
    expected = resample_patch_embed(kernels, [side, side], "bilinear", antialias=False)
    torch.testing.assert_close(resized_kernels(kernels, side), expected, rtol=0, atol=1e-4)


def test_timms_initialisation(dataset):
    shape = ["model.width=128", "model.resolution=64", "model.pre_logits=false"]
    words = small(dataset, "run", *shape, "train.initialisation=timm")
    torch.manual_seed(0)
    ours = starting_model(plan(words)).state_dict()
    theirs = VisionTransformer(64, 8, num_classes=3, embed_dim=128, depth=2, num_heads=2)
    for name, expected in theirs.state_dict().items():
        for measure in (torch.std, torch.mean):
            noise = 5 * expected.std().item() / expected.numel() ** 0.5 + 1e-5
            assert abs(measure(ours[name]) - measure(expected)) < noise, name
    with pytest.raises(UserError, match="is for a ViT"):
        plan([*words, "model.name=resnet"])


def test_fine_tuning_on_smaller_patches(cli, trained, dataset):
    said = cli(
        "finetune", *tune(trained, dataset, "run", "model.patch=4", "model.resolution=20")
    ).err
    assert "patches of 8 px resized to 4, positions 2x2 to 5x5" in said
    assert metrics("run")[-1]["val_top1"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["l16_deit3_i21k", "l16_deit3_i1k"])
def test_a_recipe_trains_and_resumes_exactly(dataset, tmp_path, recipe):
    def words(run, *more):
        shape = ["model.width=32", "model.depth=2", "model.heads=2", "model.resolution=32"]
        short = ["train.steps=4", "train.batch_size=12", "train.checkpoint_every=2"]
        places = [f"data.root={dataset}", f"run.dir={run}", "tracking.enabled=false"]
        short += [f"data.mix.other.root={dataset}", "data.mix.other.weight=1"]
        return [recipe, *shape, *short, *places, "train.log_every=1", *more]

    train(words("whole"))
    train(words(rewind(tmp_path / "whole", tmp_path / "copy", 2)))
    assert_identical("copy/final", "whole/final")
    assert stored("whole/final")["model", "head.weight"].any()
    train(words("three", "train.zero_stage=3", "train.activation_checkpointing=true"))
    assert column("three", "grad_norm") == pytest.approx(column("whole", "grad_norm"), rel=1e-3)
