"""Copies are found however they were resized, and images that only look alike are not copies."""

import tarfile

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support.pictures import altered, encode, picture
from vitscale.data import copies
from vitscale.data.copies import Signed, copies_among
from vitscale.data.signatures import Thumbnail, sign
from vitscale.data.transforms import decode


def signed(files, with_pixels=True):
    pixels = [decode(data) for data in files]
    signatures = sign([Thumbnail.of(*each) for each in zip(pixels, files, strict=True)])
    batches = [(np.arange(len(files)), signatures)]
    return Signed(lambda: batches, pixels.__getitem__ if with_pixels else None)


def copies_within(files, with_pixels=True):
    """Every pair is on opposite sides for some bit of the files' numbers."""
    ((numbers, signatures),), pixels = (whole := signed(files, with_pixels)).batches(), whole.pixels
    pairs = set()
    for bit in range(len(files).bit_length()):
        sides = [numbers >> bit & 1 == value for value in (0, 1)]
        halves = (
            Signed(lambda side=side: [(numbers[side], signatures[side])], pixels) for side in sides
        )
        pairs |= {tuple(sorted(pair)) for pair in copies_among(*halves).items()}
    return pairs


def noisy(pixels, seed, sigma):
    noise = np.random.default_rng(seed).normal(0, sigma, (*pixels.shape[:2], 1))
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def with_spot(seed):
    """One anatomy, with a small lesion somewhere."""
    image = picture(0, (128, 128)).convert("L")
    x, y = 12 + 20 * (seed % 5), 12 + 20 * (seed // 5)
    ImageDraw.Draw(image).ellipse((x, y, x + 6, y + 6), image.getpixel((x, y)) + 40)
    return image


GRADIENT = np.broadcast_to(np.linspace(20, 200, 64)[:, None], (64, 64, 3))
LOOKALIKES = {
    "flat": lambda n: Image.new("RGB", (32, 32), (n, n, n)),
    "dark noise": lambda n: noisy(np.full((64, 64, 3), 6.0), n, 2),
    "dark": lambda n: picture(n).point(lambda value: value // 12),
    "tiles of one gradient": lambda n: noisy(GRADIENT, n, 4),
    "radiographs": with_spot,
    "recoloured": lambda n: picture(0, colour=(80 + 20 * (n % 5), 128, 80 + 20 * (n // 5))),
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_lookalikes_are_not_copies_but_the_same_file_is(kind):
    files = [encode(LOOKALIKES[kind](n).convert("RGB"), "PNG") for n in range(20)]
    assert copies_within([*files, files[7]]) == {(7, 20)}


def test_each_copy_finds_its_own_original_among_lookalikes():
    originals = [encode(with_spot(n), quality=95) for n in range(20)]
    found = copies_among(signed([altered(data, 0.75, 70) for data in originals]), signed(originals))
    assert found == {n: n for n in range(20)}


def test_batches_and_memory_limits_do_not_change_what_is_found(monkeypatch):
    monkeypatch.setattr(copies, "_ORIGINALS_IN_MEMORY", 70)
    monkeypatch.setattr(copies, "_IMAGES_A_ROUND", 16)
    originals = [encode(picture(n)) for n in range(200)]
    images = [altered(encode(picture(n)), 1.5, 60) for n in range(100, 300)]
    assert copies_among(signed(images), signed(originals)) == {n: 100 + n for n in range(100)}


@pytest.fixture(scope="module")
def real_images(real_data):
    photos = [file.read_bytes() for file in sorted(real_data.glob("imagenet-sample/*/*"))]
    if not (real_data / "wbc.tar.xz").exists():
        return photos
    with tarfile.open(real_data / "wbc.tar.xz") as tar:
        cells = [tar.extractfile(each).read() for each in tar if each.name.endswith(".bmp")]
    return photos + list(dict.fromkeys(cells))


@pytest.mark.slow
@pytest.mark.parametrize("with_pixels", [True, False])
def test_no_photographs_or_cells_are_copies_of_each_other(real_images, with_pixels):
    assert copies_within(real_images, with_pixels) == set()


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "quality"), [(1, 30), (0.5, 75), (0.2, 75)])
def test_altered_photographs_and_cells_are_found(real_images, scale, quality):
    images = signed([altered(data, scale, quality) for data in real_images[::4]])
    expected = {n: 2 * n for n in range(len(real_images[::4]))}
    for with_pixels in (True, False):
        assert copies_among(images, signed(real_images[::2], with_pixels)) == expected
