import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats
from timm.data import auto_augment

from tests.support.pictures import picture
from vitscale.data.randaugment import (
    VIT_OPERATIONS,
    cutout,
    timm_operations,
    timm_randaugment,
    vit_randaugment,
)

MEAN = (0.485, 0.456, 0.406)


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("autocontrast", ImageOps.autocontrast),
        ("equalize", ImageOps.equalize),
        ("invert", ImageOps.invert),
        ("posterize", lambda image: ImageOps.posterize(image, 3)),
        ("solarize", lambda image: ImageOps.solarize(image, 192)),
        ("solarize_add", lambda image: image.point(lambda v: v + 82 if v < 128 else v)),
        ("color", lambda image: ImageEnhance.Color(image).enhance(1.45)),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(1.45)),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(1.45)),
        ("sharpness", lambda image: ImageEnhance.Sharpness(image).enhance(1.45)),
    ],
)
def test_colour_operations_match_pillow(name, oracle):
    pixels = np.random.default_rng(0).normal((150, 110, 130), 25, (60, 70, 3)).astype(np.uint8)
    found = VIT_OPERATIONS[name](pixels, 0.75, random.Random(0)).astype(int)
    assert np.abs(found - np.asarray(oracle(Image.fromarray(pixels)))).max() <= 1


@pytest.mark.parametrize(
    ("name", "matrix"),
    [
        ("shear_x", lambda sign: (1, sign * 0.3, 0, 0, 1, 0)),
        ("shear_y", lambda sign: (1, 0, 0, sign * 0.3, 1, 0)),
        ("translate_x", lambda sign: (1, 0, sign * 100, 0, 1, 0)),
        ("translate_y", lambda sign: (1, 0, 0, 0, 1, sign * 100)),
        ("rotate", None),
    ],
)
def test_geometric_operations_match_pillow_in_both_directions(name, matrix):
    image, grey = picture(0, (224, 224)), (128, 128, 128)
    expected = [
        image.transform(image.size, Image.Transform.AFFINE, matrix(sign), fillcolor=grey)
        if matrix
        else image.rotate(30 * sign, fillcolor=grey)
        for sign in (1, -1)
    ]
    results = [VIT_OPERATIONS[name](np.asarray(image), 1, random.Random(seed)) for seed in range(8)]
    distances = np.array([[distance(result, e) for e in expected] for result in results])
    assert distances.min(1).max() < 0.3
    assert set(distances.argmin(1)) == {0, 1}


def test_cutout_greys_a_square_of_up_to_80_pixels():
    black = np.zeros((224, 224, 3), np.uint8)
    areas = [(cutout(black, 1, random.Random(n))[..., 0] == 128).sum() for n in range(20)]
    assert max(areas) == 80 * 80
    assert min(areas) >= 40 * 40
    assert not black.any()


@given(magnitude=st.floats(0, 30), seed=st.integers(), level=st.integers(0, 255))
def test_randaugment_keeps_shape_and_type_even_on_a_flat_image(magnitude, seed, level):
    flat = np.full((16, 24, 3), level, np.uint8)
    for result in (
        vit_randaugment(flat, 4, magnitude, random.Random(seed)),
        timm_randaugment(flat, 4, magnitude, random.Random(seed), "bicubic", MEAN),
    ):
        assert (result.shape, result.dtype) == (flat.shape, flat.dtype)


def timms(text):
    options = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BICUBIC}
    return auto_augment.rand_augment_transform(text, options)


@pytest.mark.parametrize("magnitude", [3, 9])
def test_each_of_timms_operations_gives_timms_pixels_in_both_directions(magnitude):
    image, ours = picture(0, (120, 96)), timm_operations("bicubic", MEAN)
    theirs = timms(f"rand-m{magnitude}-inc1-p1").ops
    assert len(ours) == len(theirs) == 15
    for operation in theirs:
        name = operation.name.lower().removesuffix("increasing").removesuffix("rel")
        (own,) = (each for key, each in ours.items() if key.replace("_", "") == name)
        expected = []
        for draw in (0, 1):
            with mock.patch.object(auto_augment.random, "random", return_value=draw):
                expected.append(operation(image))
        found = [own(np.asarray(image), magnitude / 10, random.Random(seed)) for seed in (0, 1)]
        distances = np.array([[distance(a, b) for b in expected] for a in found])
        assert max(distances.min(0).max(), distances.min(1).max()) < 1, name


def test_images_change_as_often_and_as_much_as_under_timms_policy():
    image, theirs, rng = picture(0, (48, 48)), timms("rand-m9-mstd0.5-inc1"), random.Random(0)
    random.seed(0)
    np.random.seed(0)
    expected = [distance(theirs(image), image) for _ in range(1000)]

    def agreement(augment, *more):
        found = [distance(augment(np.asarray(image), 2, 9, rng, *more), image) for _ in expected]
        return stats.ks_2samp(found, expected).pvalue

    assert agreement(timm_randaugment, "bicubic", MEAN) > 0.01
    assert agreement(vit_randaugment) < 1e-6


def test_each_operation_draws_its_magnitude_as_timm_does():
    strengths, rng = [], random.Random(0)
    operations = {"spy": lambda pixels, strength, rng: strengths.append(10 * strength)}
    with mock.patch("vitscale.data.randaugment.timm_operations", return_value=operations):
        timm_randaugment(None, 4000, 9, rng, "bicubic", MEAN)
    assert len(strengths) == pytest.approx(2000, abs=100)
    assert (np.mean(strengths), np.std(strengths)) == pytest.approx((9, 0.5), abs=0.03)
    assert max(strengths) == 10
