"""Sources laid out as datasets are really distributed are read rightly, or are in doubt."""

import bz2
import os
import re
import shlex
import tracemalloc

import pytest

from data_prep import dry_run
from data_prep.sources import source
from tests.support.archives import class_tars, parquet_of, tar_of, zip_of
from tests.support.pictures import write_files
from tests.support.shards import checksums, rejects
from tests.support.sources import images_at, summary, trees_under

TREES = "elm elm oak oak"


def flat_trees(seed):
    return {name.partition("/")[2]: data for name, data in trees_under(seed).items()}


def shard(cli, tmp_path, files, *options, expect=0):
    if files:
        write_files(tmp_path / "source", files)
    return cli("shard", "source", "out", "--workers=1", *options, expect=expect)


def tar_with_captions(prefix):
    return tar_of(images_at(f"{prefix}.jpg") | {f"{prefix}.txt": b"a caption"})


EVIDENT = {
    "Training and Testing": (trees_under("Training", "Testing"), "train test"),
    "with years": (trees_under("train2017", "val2017"), "train val"),
    "with filler": (
        trees_under("training_set", "Validation Data", "testset"),
        "train validation test",
    ),
    "with a shared word": (trees_under("cars_train", "cars_test"), "train test"),
    "doubled": (trees_under("seg_train/seg_train", "seg_test/seg_test"), "train test"),
    "dev": (trees_under("train", "dev"), "train val"),
    "eval beside test": (trees_under("train", "eval", "test"), "train val test"),
    "only held out": (trees_under("val", "test"), "val test"),
    "images within splits": (trees_under("train/images", "val/images"), "train val"),
    "splits within classes": (
        images_at("elm/train/", "elm/test/", "oak/train/", "oak/test/"),
        "train test",
    ),
    "one subfolder each": (images_at("elm/images/", "oak/images/"), "train"),
    "numbered parts": (images_at("part_1/elm/", "part_2/oak/"), "train"),
    "beside XML": (trees_under("Images") | {"Annotation/oak/0": b"<annotation/>"}, "train"),
    "tars of splits": (
        {"train.tar": tar_of(flat_trees("a")), "val.tar.gz": tar_of(trees_under("val"), "gz")},
        "train val",
    ),
    "zips of splits": (
        {"train.zip": zip_of(trees_under("train")), "test.zip": zip_of(flat_trees("b"))},
        "train test",
    ),
    "zips of classes": (
        {f"{name}.zip": zip_of(images_at(f"{name}/")) for name in ("elm", "oak")},
        "train",
    ),
    "zip in a zip": ({"a.zip": zip_of({"b.zip": zip_of(trees_under("set"))})}, "train"),
    "tar of class tars in a folder": (
        {"ILSVRC2012_img_train.tar": tar_of(class_tars(flat_trees("a")))},
        "train",
    ),
    "bzip2 at a low level": ({"a.tbz2": bz2.compress(tar_of(flat_trees("a")), 1)}, "train"),
}


@pytest.mark.parametrize("kind", EVIDENT)
def test_the_evident_reading_is_taken_without_a_warning(cli, tmp_path, kind):
    files, splits = EVIDENT[kind]
    assert "Warning" not in shard(cli, tmp_path, files).err
    assert summary(tmp_path / "out") == dict.fromkeys(splits.split(), TREES)


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        (["a/arch/", "a/attic/", "b/bay/north/"], "arch attic bay/north"),
        (["bullet_train/", "test_tube/"], "bullet_train test_tube"),
        (["bus/", "car/", "train/"], "bus car train"),
        (["bus/images/", "train/images/"], "bus train"),
        (["mask/", "no_mask/"], "mask no_mask"),
        (["00000/", "00001/", "00002/"], "00000 00001 00002"),
        (["a/", "b/"], "a b"),
        (["bee/", "cab/"], "bee cab"),
        (["1a/", "1b/", "2a/"], "1a 1b 2a"),
        (["forms/", "labels/", "letters/", "photos/"], "forms labels letters photos"),
        (["face/1.jpg", "face/2.jpg", "mask/1_mask.jpg", "mask/2_mask.jpg"], "face mask"),
        (["valid/", "invalid/"], "valid invalid"),
        (["real_images/", "fake_images/"], "real_images fake_images"),
    ],
)
def test_classes_that_only_resemble_something_else(cli, tmp_path, paths, classes):
    assert "Warning" not in shard(cli, tmp_path, images_at(*paths)).err
    assert set(summary(tmp_path / "out")["train"].split()) == set(classes.split())


# The source, the exit code, what is said, which of the suggested options is right, and the result.
DOUBTFUL = {
    "flat splits": (
        images_at("train/", "valid/", "test/")
        | {
            f"{s}/metadata.csv": b"file_name,label\n0.jpg,oak\n1.jpg,elm"
            for s in ("train", "valid", "test")
        },
        (2, "look like splits", "--labels '*/metadata.csv'"),
        dict.fromkeys(("train", "valid", "test"), "elm oak"),
    ),
    "flat splits, spelled otherwise": (
        images_at("train_images/", "test_images/"),
        (2, "look like splits", "--unlabelled"),
        dict.fromkeys(("train", "test"), "unlabelled unlabelled"),
    ),
    "train and eval": (
        trees_under("train", "eval"),
        (2, "splits or classes", "--layout SPLIT/CLASS"),
        {"train": TREES, "val": TREES},
    ),
    "one folder": (
        images_at("jpg/"),
        (2, "the only class", "--unlabelled"),
        {"train": "unlabelled unlabelled"},
    ),
    "one class": (images_at("oak/"), (0, "the only class", "--layout CLASS"), {"train": "oak oak"}),
    "numbered tars": (
        {f"0000{n}.tar": tar_with_captions(n) for n in range(2)},
        (2, "numbered shards", "--unlabelled"),
        {"train": "unlabelled unlabelled"},
    ),
    "numbered folders beside a table": (
        images_at("000/a.jpg", "000/b.jpg", "001/c.jpg", "001/d.jpg")
        | {"labels.csv": b"file,label\na.jpg,oak\nb.jpg,elm\nc.jpg,oak\nd.jpg,elm"},
        (0, "numbers of shards", "--labels labels.csv"),
        {"train": TREES},
    ),
    "numbered folders": (
        images_at("00000/0.jpg", "01000/1.jpg"),
        (0, "numbers of shards", "--unlabelled"),
        {"train": "unlabelled unlabelled"},
    ),
    "versions": (
        trees_under("color", "grayscale"),
        (0, "copies of one dataset", "--layout color/CLASS"),
        {"train": TREES},
    ),
    "versions that are wrapped": (
        trees_under("amazon/images", "webcam/images"),
        (0, "copies of one dataset", "--layout amazon/images/CLASS"),
        {"train": TREES},
    ),
    "sizes, which are no parts": (
        trees_under("images_256", "images_512"),
        (0, "copies of one dataset", "--layout images_256/CLASS"),
        {"train": TREES},
    ),
    "splits in another language": (
        trees_under("lernen", "pruefen"),
        (0, "If they are splits", "--layout SPLIT/CLASS"),
        {"lernen": TREES, "pruefen": TREES},
    ),
    "masks within each class": (
        images_at("elm/images/", "elm/masks/", "oak/images/", "oak/masks/"),
        (0, "beside their annotations", "--layout CLASS/images"),
        {"train": TREES},
    ),
    "groups of classes": (
        images_at("broad/elm/", "tall/oak/"),
        (0, "only folders", "--layout '*/CLASS'"),
        {"train": TREES},
    ),
    "versions with splits": (
        trees_under("fold1/train", "fold1/val", "fold2/train", "fold2/val"),
        (2, "splits of their own", "--layout fold1/SPLIT/CLASS"),
        {"train": TREES, "val": TREES},
    ),
    "a copy inside": (
        flat_trees("a") | trees_under("trees"),
        (2, "a copy of the dataset", "--layout trees/CLASS"),
        {"train": TREES},
    ),
    "masks": (
        trees_under("images", "masks"),
        (0, "4 images in masks/elm, masks/oak are left out", "--layout images/CLASS"),
        {"train": TREES},
    ),
    "flat masks": (
        images_at("images/", "masks/"),
        (2, "no class folders", "--unlabelled"),
        {"train": "unlabelled unlabelled"},
    ),
    "a class for each image": (
        images_at(*(f"scan{n}/0.jpg" for n in range(6))),
        (0, "a class of its own", "--unlabelled"),
        {"train": " ".join(["unlabelled"] * 6)},
    ),
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_a_doubt_names_the_option_that_settles_it(cli, tmp_path, kind):
    files, (code, words, option), expected = DOUBTFUL[kind]
    said = shard(cli, tmp_path, files, "--dry-run", expect=code).err
    assert words in said
    assert option in said
    assert not (tmp_path / "out").exists()
    said = shard(cli, tmp_path, None, *shlex.split(option)).err
    assert "Warning" not in said or kind == "flat masks"
    assert summary(tmp_path / "out") == expected


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (images_at("elm/", "oak/", "test/"), "The class test is named like a split"),
        (images_at("elm/", "oak/", "oak - Copy/"), "oak - Copy looks like a copy"),
        (
            trees_under("train", "val") | {"val.tar": tar_of(trees_under("val"))},
            "Both the folder val",
        ),
        (images_at("original/", "resized/"), "versions of the same images"),
        (images_at("Training/", "PublicTest/", "PrivateTest/"), "all named like splits"),
        (images_at("fold_a/", "fold_b/"), "shards or batches"),
        (images_at("0a/", "3f/", "f7/"), "shards or batches"),
        (images_at("frames/", "labels/"), "images beside other material"),
        (
            images_at("elm/1.jpg", "elm/1_mask.png", "oak/2.jpg", "oak/2_mask.png"),
            "named like the masks of other images",
        ),
        (
            {f"sa_0000{n}.tar": tar_of(images_at(f"{n}.jpg")) for n in (20, 97)},
            "some of many numbered shards",
        ),
        (trees_under("images") | {"meta/test.txt": b"oak/0"}, "meta/test.txt may list held-out"),
        (trees_under("train", "val", "again/train"), "4 images in again/train/elm"),
        (flat_trees("a") | {"more.zip": zip_of(flat_trees("b"))}, "more.zip lies beside"),
        (
            {
                f"{v}/train-00000.parquet": parquet_of([(d, 0)], ["oak"])
                for v, d in images_at("big", "small").items()
            },
            "big, small are merged",
        ),
    ],
)
def test_other_doubts(cli, tmp_path, files, words):
    assert re.search(f"Warning: .*{words}", shard(cli, tmp_path, files).err)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("train-00000-of-01024", "TFRecord"),
        ("a/flowers-train.tfrecord-00000-of-00002", "TFRecord"),
        ("cifar-10-batches-py/data_batch_1", "CIFAR's pickles"),
        ("train-images-idx3-ubyte.gz", "MNIST"),
        ("scans/1.dcm", "DICOM"),
        ("all.7z", "7z"),
    ],
)
def test_formats_that_are_not_read_are_refused_by_name(cli, tmp_path, name, format):
    assert format in shard(cli, tmp_path, {name: b"\x80\x02}q" * 300}, expect=2).err
    assert format in cli("shard", f"source/{name}", "out", expect=2).err
    assert not (tmp_path / "out").exists()


def test_a_dry_run_shows_the_reading_and_writes_nothing(cli, tmp_path, monkeypatch):
    (tmp_path / "set.zip").write_bytes(
        zip_of(trees_under("set/Train", "set/Test") | {"a.md": b"x"})
    )
    before = checksums(tmp_path)
    assert cli("shard", "set.zip", "out", "--dry-run").out.splitlines()[1:] == [
        "  read as --layout set/SPLIT/CLASS",
        "  2 classes: elm, oak",
        "  train: 4 images in 2 classes; set/Train/elm/0.jpg is elm",
        "  test: 4 images in 2 classes; set/Test/elm/0.jpg is elm",
        "  left out: 0 images and 1 other file",
        "  Nothing was written.",
    ]
    assert [file.name for file in tmp_path.iterdir()] == list(before)
    monkeypatch.setattr(dry_run, "SECONDS", 0)
    assert "Only the first 1 file" in cli("shard", "set.zip", "out", "--dry-run").err
    assert "shard-stage commit" in cli("shard", "set.zip", "out", "--dry-run", "--slurm").out


def test_what_cannot_be_read_or_is_skipped_is_listed(cli, tmp_path):
    deep = "oak/" + "d/" * 120 + "deep.jpg"
    source = write_files(tmp_path / "source", images_at("elm/", "oak/_work/", "oak/", deep))
    os.mkfifo(source / "oak/pipe.jpg")
    (source / "oak/self.jpg").symlink_to("self.jpg")
    (source / "oak/up").symlink_to("../..")
    cli("shard", source, source / "earlier", "--workers=1")
    shard(cli, tmp_path, None)
    assert summary(tmp_path / "out") == {"train": "elm elm oak oak oak oak oak"}
    assert rejects(tmp_path / "out") == {"oak/pipe.jpg": "unreadable", "oak/self.jpg": "unreadable"}
    assert rejects(tmp_path / "out", "excluded") == dict.fromkeys(
        ("earlier", "oak/up"), "skipped folder"
    )


def test_folders_that_all_link_to_each_other_are_listed_quickly(tmp_path):
    names = [f"c{n}" for n in range(12)]
    root = write_files(tmp_path / "source", images_at(*(f"{name}/0.jpg" for name in names)))
    for name in names:
        for other in names:
            (root / name / f"to-{other}").symlink_to(f"../{other}")
    assert len(list(source.Source(str(root)).files())) < len(names) ** 3


@pytest.mark.parametrize("pack", [zip_of, lambda files: tar_of(files, "gz")], ids=["zip", "gz"])
def test_a_huge_inner_tar_is_not_held_in_memory(cli, tmp_path, monkeypatch, pack):
    oak = images_at("0.jpg") | {"film.raw": bytes(40_000_000)}
    (tmp_path / "source").write_bytes(
        pack({"oak.tar": tar_of(oak), "elm.tar": tar_of(images_at("1.jpg"))})
    )
    monkeypatch.setattr(source, "_HELD_BYTES", 1_000_000)
    monkeypatch.setattr(source, "MAX_BYTES", 1_000_000)
    monkeypatch.setattr("vitscale.data.images.MAX_BYTES", 1_000_000)
    monkeypatch.setattr("data_prep.sources.webdatasets.MAX_BYTES", 1_000_000)
    cli("shard", "source", "warm", "--dry-run")  # Imports take memory too.
    tracemalloc.start()
    cli("shard", "source", "out", "--workers=1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25_000_000
    assert summary(tmp_path / "out") == {"train": "elm oak"}
    assert rejects(tmp_path / "out") == {"oak/film.raw": "too large"}


def test_archives_nested_without_end_are_refused(cli, tmp_path):
    files = flat_trees("a")
    for _ in range(7):
        files = {"a.zip": zip_of(files)}
    assert "more than 4 archives" in shard(cli, tmp_path, files, expect=2).err


def test_a_class_list_may_have_the_folders_whole_names(cli, tmp_path):
    names = ["n00000002-elm", "n00000001-oak"]
    (tmp_path / "classes.txt").write_text("\n".join(names))
    shard(cli, tmp_path, images_at(*(f"{name}/" for name in names)), "--classes=classes.txt")
    said = shard(cli, tmp_path, None, "--classes=classes.txt", "--split=val").out
    assert f"2 classes: {', '.join(names)}" in said
