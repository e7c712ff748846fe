import gzip
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.data.readers.reader_wds import ReaderWds

from data_prep.adopt import is_sorted
from tests.support.archives import class_tars, write_webdataset
from tests.support.pictures import COLOURS, colour_files, odd_images, write_files
from tests.support.runs import metrics, plan, small
from tests.support.shards import checksums, rejects, samples
from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.data.transforms import decode
from vitscale.training.loader.batches import training_batches


def pairs(count, seed=0):
    files = colour_files(count, seed=seed)
    found = [(data, list(COLOURS).index(name.partition("/")[0])) for name, data in files.items()]
    return random.Random(0).sample(found, count)


@pytest.mark.slow
def test_shardwriters_shards_train_where_they_are(cli, tmp_path):
    write_webdataset(tmp_path / "theirs/imagenet22k-train-%04d.tar", pairs(95), 20)
    write_webdataset(tmp_path / "theirs/imagenet22k-validation-%04d.tar", pairs(21, seed=1))
    before = checksums(tmp_path / "theirs")
    assert "sorted" not in cli("index", "theirs", "ours", "--workers=2").err
    assert checksums(tmp_path / "theirs") == before
    assert not list(tmp_path.glob("ours/**/*.tar"))
    assert "116 samples in 8 shards" in cli("verify", "ours").out
    read = SplitReader(Dataset.open("ours"), "train").read(np.arange(95))
    assert [(sample.image, *sample.labels) for sample in read] == pairs(95)
    cli("pretrain", *small("ours", "run", "train.steps=20"))
    assert (metrics("run")[-1]["val_top1"], metrics("run")[-1]["val_count"]) == (1, 21)


def test_indexing_in_place_leaves_timms_files_alone_and_can_be_moved(cli, tmp_path):
    write_webdataset(tmp_path / "set/train/%d.tar", pairs(20))
    (tmp_path / "set/_info.json").write_text('{"name": "theirs"}')
    (tmp_path / "names.txt").write_text("blue\ngreen\nred\n")
    cli("index", "set", "set", "--classes=names.txt", "--workers=1")
    (tmp_path / "set").rename(tmp_path / "moved")
    cli("verify", "moved")
    assert Dataset.open("moved").classes == ["blue", "green", "red"]
    assert (tmp_path / "moved/_info.json").read_text() == '{"name": "theirs"}'


@pytest.mark.slow
def test_class_sorted_shards_are_noticed_and_still_train_on_mixed_batches(cli, tmp_path):
    write_webdataset(tmp_path / "theirs/%d.tar", sorted(pairs(2100), key=lambda p: p[1]), 500)
    assert "sorted by class" in cli("index", "theirs", "ours", "--workers=1").err
    assert not json.loads(cli("info", "ours", "--json").out)["splits"]["train"]["shuffled"]
    job = plan(small("ours", "run", "train.batch_size=64"))
    labels = torch.cat([b.labels for b in training_batches(job, 0, 0, 0, torch.device("cpu"))])
    assert (labels[2:] == labels[:-2]).float().mean() < 0.4


@given(classes=st.integers(2, 500), size=st.integers(40, 200), seed=st.integers(0, 2**32))
def test_sortedness_is_told_from_chance(classes, size, seed):
    labels = np.random.default_rng(seed).integers(classes, size=classes * size)
    for order, expected in ((labels, False), (np.sort(labels), True)):
        alike = int((order[1:] == order[:-1]).sum())
        assert is_sorted(len(order) - 1, alike, np.bincount(order).tolist()) == expected


def test_odd_images_are_converted_when_read_and_broken_ones_left_out(cli, tmp_path):
    odd = list(odd_images().values())
    stored = [(data, 0) for data, _ in odd]
    write_webdataset(tmp_path / "theirs/%d.tar", [*stored[:3], (b"broken", 0), *stored[3:]], 99)
    cli("index", "theirs/0.tar", "ours")
    assert rejects(tmp_path / "ours") == {"0.tar/000003.jpg": "not an image"}
    read = SplitReader(Dataset.open("ours"), "train").read(np.arange(len(odd)))
    for sample, (_, shown) in zip(read, odd, strict=True):
        assert (
            np.abs(decode(sample.image).astype(int) - np.asarray(shown.convert("RGB"))).mean() < 5
        )


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: data[:30_000], "truncated"),
        (gzip.compress, "is compressed"),
        (lambda data: class_tars(colour_files(9))["red.tar"], "vitscale shard"),
    ],
)
def test_shards_that_cannot_be_adopted(cli, tmp_path, harm, message):
    write_webdataset(tmp_path / "good/%d.tar", pairs(10))
    write_files(tmp_path / "theirs", {"0.tar": harm((tmp_path / "good/0.tar").read_bytes())})
    assert message in cli("index", "theirs", "ours", expect=2).err


@pytest.mark.parametrize("split", ["train", "val"])
def test_timm_reads_our_datasets(dataset, split):
    reader, expected = ReaderWds(str(dataset), split=split), samples(dataset, split)
    assert len(reader) == len(expected)
    for (image, label), sample in zip(reader, expected, strict=True):
        assert label == sample["cls"]
        assert np.abs(np.asarray(image).astype(int) - decode(sample["jpg"])).max() <= 2
