import io
import json
import shutil
from contextlib import closing

import numpy as np
import psutil
import pytest
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from tests.support.runs import NOISY, plan, small
from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError, VitscaleError
from vitscale.training.loader.batches import training_batches

CPU = torch.device("cpu")


def dense(batch):
    return torch.zeros(len(batch.labels), 3).scatter_add(1, batch.labels, batch.weights)


def stream(dataset, *overrides, ranks=1, workers=0, steps_done=0):
    """The images and targets of all ranks, in the order of their positions."""
    job = plan(small(dataset, "run", "train.steps=6", *overrides), ranks=ranks)
    batches = [b for r in range(ranks) for b in training_batches(job, steps_done, r, workers, CPU)]
    batches.sort(key=lambda batch: batch.positions.start)
    return torch.cat([b.images for b in batches]), torch.cat([dense(b) for b in batches])


@pytest.fixture(scope="module")
def by_shard_count(images, tmp_path_factory):
    roots = {count: tmp_path_factory.mktemp("sharded") for count in (1, 3, 15)}
    for count, root in roots.items():
        shard(ShardJob(source=str(images), dataset=str(root), shard_samples=-(-100 // count)))
        assert len(Dataset.open(root).split("train").shards) == count
    return roots


@settings(max_examples=15)
@given(
    shards=st.sampled_from([1, 3, 15]),
    ranks=st.sampled_from([1, 2, 3, 4, 8, 24]),
    micro=st.integers(1, 24),
    workers=st.integers(0, 3),
    steps_done=st.integers(0, 5),
)
@pytest.mark.slow
def test_batches_are_the_same_for_any_ranks_workers_and_shards(
    dataset, by_shard_count, shards, ranks, micro, workers, steps_done
):
    expected = [part[24 * steps_done :] for part in stream(dataset, *NOISY, "augment.cutmix=1")]
    found = stream(
        by_shard_count[shards],
        *NOISY,
        "augment.cutmix=1",
        f"train.micro_batch_size={micro}",
        ranks=ranks,
        workers=min(workers, 4 // ranks),
        steps_done=steps_done,
    )
    torch.testing.assert_close(list(found), expected, rtol=0, atol=0)


def test_an_epoch_yields_each_image_once_normalised_and_with_its_label(images, dataset):
    plain = ["augment.crop=false", "augment.flip=false", "model.resolution=40x48"]
    pixels, targets = (part[:100] for part in stream(dataset, *plain, workers=2))
    files = sorted(images.glob("train/*/*"))
    originals = torch.tensor(np.stack([np.asarray(Image.open(file)) for file in files]))
    originals = originals.permute(0, 3, 1, 2) / 127.5 - 1
    nearest = torch.cdist(pixels.flatten(1), originals.flatten(1)).argmin(1)
    assert sorted(nearest.tolist()) == list(range(100))
    torch.testing.assert_close(pixels, originals[nearest], rtol=0, atol=2.1 / 127.5)
    classes = Dataset.open(dataset).classes
    assert [classes[n] for n in targets.argmax(1)] == [files[n].parent.name for n in nearest]


def test_mixup_blends_images_and_targets_by_one_weight_a_step(dataset):
    (images, targets), mixed = stream(dataset), stream(dataset, "augment.mixup=2")
    partner, weights = torch.arange(24) ^ 1, set()
    for step in range(6):
        rows = slice(24 * step, 24 * step + 24)
        own = mixed[1][rows].amax(1).min()
        for plain, blend in zip((images, targets), mixed, strict=True):
            expected = own * plain[rows] + (1 - own) * plain[rows][partner]
            torch.testing.assert_close(blend[rows], expected)
        weights.add(own.item())
    assert len(weights) == 6
    assert min(weights) >= 0.5


def test_cutmix_pastes_a_box_and_weights_the_labels_by_its_area(dataset):
    (images, targets), mixed = stream(dataset), stream(dataset, "augment.cutmix=1")
    partner, areas = torch.arange(24) ^ 1, set()
    for rows in (slice(24 * step, 24 * step + 24) for step in range(6)):
        box = (mixed[0][rows] != images[rows]).any(0).any(0)
        assert box.sum() == box.any(0).sum() * box.any(1).sum()
        assert torch.equal(mixed[0][rows], images[rows][partner].where(box, images[rows]))
        area = box.float().mean().item()
        torch.testing.assert_close(mixed[1][rows], targets[rows].lerp(targets[rows][partner], area))
        areas.add(area)
    assert len(areas) > 3


@pytest.mark.parametrize("shuffled", [True, False])
def test_subsets_are_nested_and_never_hold_a_held_out_image(dataset, shuffled):
    def images_of(part, *overrides):
        job = plan(small(dataset, "run", "data.holdout=0.15", *overrides))
        job.dataset.split("train").shuffled = shuffled
        reader = getattr(job.sampling, f"{part}_reader")()
        return {sample.image for sample in reader.read(np.arange(len(reader)))}

    held_out = images_of("held_out")
    small_set, half, whole = (images_of("training", f"data.subset={s}") for s in (0.2, 0.6, 1))
    assert list(map(len, (held_out, small_set, half, whole))) == [15, 17, 51, 85]
    assert small_set < half < whole
    assert not whole & held_out
    assert images_of("held_out", "seed=3", "data.subset=0.2") == held_out


def test_a_share_of_sorted_shards_is_spread_over_them(dataset):
    opened = Dataset.open(dataset)
    opened.split("train").shuffled = False
    reader = SplitReader(opened, "train", only=range(88, 100))
    assert len({reader.locate(n)[0].path for n in range(12)}) >= 3


def test_the_reader_returns_what_webdataset_finds_in_the_tars(dataset):
    tars = sorted(map(str, dataset.glob("train/*.tar")))
    expected = list(webdataset.WebDataset(tars, shardshuffle=False))
    numbers = np.array([99, 0, 29, 30, 31, 5, 5, 60])
    for number, sample in zip(
        numbers, SplitReader(Dataset.open(dataset), "train").read(numbers), strict=True
    ):
        assert sample.image == expected[number]["jpg"]
        assert sample.labels == json.load(io.BytesIO(expected[number]["json"]))["labels"]


@pytest.mark.parametrize("harm", ["scramble", "truncate"])
def test_damage_is_replaced_alike_on_every_layout(dataset, tmp_path, harm):
    copy, victim = shutil.copytree(dataset, tmp_path / "copy"), "train-000001.tar"
    data = bytearray((copy / "train" / victim).read_bytes())
    start, end = 9 * len(data) // 10, len(data)
    data[start:end] = np.random.default_rng(0).bytes(end - start) if harm == "scramble" else b""
    (copy / "train" / victim).write_bytes(data)
    one, whole = stream(copy), stream(dataset)
    torch.testing.assert_close(stream(copy, "train.micro_batch_size=5", ranks=3), one)
    assert 3 <= (one[0] != whole[0]).flatten(1).any(1).sum() <= 8


def test_a_workers_error_reaches_the_caller(dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    (copy / "train/train-000002.tar").unlink()
    with pytest.raises(UserError, match=r"train-000002\.tar"):
        stream(copy, workers=1)


def test_a_killed_worker_is_reported_and_none_is_left_behind(dataset):
    before = set(psutil.Process().children())
    job = plan(small(dataset, "run", "train.steps=1000"))
    with closing(training_batches(job, 0, 0, 2, CPU)) as batches:
        next(batches)
        victim, _ = set(psutil.Process().children()) - before
        victim.kill()
        with pytest.raises(VitscaleError, match="worker died with exit status -9"):
            list(batches)
    assert set(psutil.Process().children()) == before
