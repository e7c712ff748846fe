import io
import json
import shutil
import tarfile

import pytest
import webdataset
from PIL import Image

from tests.support.pictures import colour_files, encode, picture, write_files
from tests.support.shards import checksums, rejects, samples
from vitscale.data.manifest import Dataset


def test_stock_webdataset_reads_every_image_with_its_class(images, dataset):
    classes = Dataset.open(dataset).classes
    assert classes == ["blue", "green", "red"]
    tars = sorted(map(str, dataset.glob("train/*.tar")))
    found = webdataset.WebDataset(tars, shardshuffle=False).decode("pil")
    labelled = {s["json"]["source"]: (classes[s["cls"]], s["jpg"].size) for s in found}
    assert labelled == {
        str(file.relative_to(images)): (file.parent.name, (48, 40))
        for file in images.glob("train/*/*")
    }


def test_good_jpegs_are_stored_byte_for_byte(images, dataset):
    for sample in samples(dataset, "val"):
        assert sample["jpg"] == (images / sample["json"]["source"]).read_bytes()


def test_shards_are_plain_tars(dataset):
    with tarfile.open(dataset / "train/train-000000.tar") as tar:
        assert [name.rpartition(".")[2] for name in tar.getnames()] == ["jpg", "cls", "json"] * 30
        data = (dataset / "train/train-000000.tar").read_bytes()
        for member in tar:
            assert data[member.offset : member.offset_data] == member.tobuf(tarfile.USTAR_FORMAT)


@pytest.mark.slow
def test_the_output_depends_on_the_seed_and_not_on_the_workers(cli, images, tmp_path):
    for name, options in {
        "one": ["--workers=1"],
        "two": ["--workers=2"],
        "seed": ["--seed=1"],
    }.items():
        cli("shard", images, name, "--shard-size=0.1", *options)
    assert (
        checksums(tmp_path / "one") == checksums(tmp_path / "two") != checksums(tmp_path / "seed")
    )
    assert not (tmp_path / "one/_work").exists()


def test_info_and_verify(cli, dataset):
    facts = json.loads(cli("info", dataset, "--json").out)
    assert facts["classes"] == ["blue", "green", "red"]
    assert {name: split["samples"] for name, split in facts["splits"].items()} == {
        "train": 100,
        "val": 37,
    }
    assert facts["splits"]["train"]["class_counts"] == [34, 33, 33]
    assert "100 samples in 4 shards" in cli("info", dataset).out
    assert "137 samples in 6 shards" in cli("verify", dataset).out


def test_verify_names_each_damaged_file(cli, dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    (copy / "val/val-000001.tar").unlink()
    (copy / "train/train-000000.idx").write_bytes(b"short")
    data = bytearray((copy / "train/train-000002.tar").read_bytes())
    data[700] ^= 1
    (copy / "train/train-000002.tar").write_bytes(data)
    report = cli("verify", copy, expect=1).err
    assert "val-000001.tar is missing" in report
    assert "train-000000.idx has 5 bytes" in report
    assert "train-000002.tar has changed" in report
    assert "3 damaged files" in report


def test_broken_images_are_listed_and_the_rest_are_sharded(cli, tmp_path):
    good = encode(picture(0, (200, 200)))
    broken = {
        "red/cut.jpg": (good[: len(good) // 2], "truncated"),
        "red/cut.png": (encode(picture(0), "PNG")[:-200], "truncated"),
        "red/empty.jpg": (b"", "empty"),
        "red/page.jpg": (b"<html>404</html>", "not an image"),
        "red/dot.jpg": (encode(picture(0, (3, 90))), "too small"),
        "red/bomb.png": (encode(Image.new("1", (11_000, 11_000)), "PNG"), "too large"),
        "README.txt": (b"hello", "no class"),
    }
    files = colour_files(9) | {name: data for name, (data, _) in broken.items()}
    source = write_files(tmp_path / "source", files)
    (source / "red/gone.jpg").symlink_to("nowhere")
    assert "8 files rejected" in cli("shard", source, "out").out
    reasons = {name: reason for name, (_, reason) in broken.items()}
    assert rejects(tmp_path / "out") == reasons | {"red/gone.jpg": "unreadable"}
    assert len(samples(tmp_path / "out")) == 9


def test_folders_as_users_have_them(cli, tmp_path):
    kept = ["cafe\u0301/a.b.c.JPG", "St. Bernard [dog]/2020/x y.jpeg", "St. Bernard [dog]/noext"]
    litter = [".DS_Store", "cafe\u0301/._a.jpg", "cafe\u0301/Thumbs.db", "__MACOSX/cat/a.jpg"]
    files = {name: encode(picture(n)) for n, name in enumerate(kept + litter)}
    source = write_files(tmp_path / "source", files)
    (source / "empty").mkdir()
    (source / "linked").symlink_to(write_files(tmp_path / "far", {"z.jpg": encode(picture(9))}))
    (source / "linked/loop").symlink_to(source)
    cli("shard", source, source / "shards")
    assert Dataset.open(source / "shards").classes == ["St. Bernard [dog]", "caf\u00e9", "linked"]
    found = {sample["json"]["source"] for sample in samples(source / "shards")}
    assert found == {*kept, "linked/z.jpg"}
    assert not rejects(source / "shards")


def test_a_class_called_train_is_not_a_split(cli, tmp_path):
    files = {f"{name}/1.jpg": encode(picture(n)) for n, name in enumerate(["test", "train"])}
    cli("shard", write_files(tmp_path / "source", files), "out", "--layout=CLASS")
    assert Dataset.open("out").classes == ["test", "train"]


def test_copies_merge_with_all_their_labels_in_train_only(cli, tmp_path):
    same = encode(picture(99))
    files = colour_files(6, "Train/") | colour_files(3, "Test/", seed=1)
    files |= {f"Train/{name}": same for name in ("red/x.jpg", "red/y.jpg", "blue/z.jpg")}
    files |= {f"Test/{name}": encode(picture(98)) for name in ("red/x.jpg", "red/y.jpg")}
    said = cli("shard", write_files(tmp_path / "source", files), "out")
    assert "2 exact duplicates" in said.out
    (merged,) = [sample["json"] for sample in samples(tmp_path / "out") if sample["jpg"] == same]
    assert merged["labels"] == [0, 2]
    assert merged["duplicates"] == ["Train/red/x.jpg", "Train/red/y.jpg"]
    assert len(samples(tmp_path / "out", "test")) == 5


def test_a_later_split_takes_the_datasets_numbering(cli, images, tmp_path):
    cli("shard", images / "train", "out")
    only_red = write_files(tmp_path / "later", {"red/1.jpg": encode(picture(1)), "red/2": b"?"})
    cli("shard", only_red, "out", "--split", "val")
    assert [sample["cls"] for sample in samples(tmp_path / "out", "val")] == [2]
    write_files(only_red, {"pink/1.jpg": encode(picture(2))})
    assert "pink" in cli("shard", only_red, "out", "--split", "test", expect=2).err
    assert list(Dataset.open("out").manifest.splits) == ["train", "val"]


def test_a_class_list_fixes_the_numbering(cli, images, tmp_path):
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfred\r\n\r\nunseen\r\nblue \r\n")
    cli("shard", images / "val", "out", "--classes", "classes.txt")
    dataset = Dataset.open("out")
    assert dataset.classes == ["red", "unseen", "blue"]
    assert dataset.split("train").class_counts == [12, 0, 13]
    assert set(rejects(tmp_path / "out", "excluded").values()) == {"class not listed"}


def test_short_side_shrinks_only_larger_images(cli, tmp_path):
    files = {"a/big.jpg": encode(picture(0, (600, 300))), "a/small.jpg": encode(picture(1))}
    cli("shard", write_files(tmp_path / "source", files), "out", "--short-side", "64")
    stored = {sample["json"]["source"]: sample["jpg"] for sample in samples(tmp_path / "out")}
    assert Image.open(io.BytesIO(stored["a/big.jpg"])).size == (128, 64)
    assert stored["a/small.jpg"] == files["a/small.jpg"]


def test_nothing_is_overwritten(cli, images, dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    assert "already has a train split" in cli("shard", images, copy, expect=2).err
    assert checksums(copy) == checksums(dataset)
    source = shutil.copytree(images, tmp_path / "source")
    assert "holds other files" in cli("shard", source, source, expect=2).err
    assert checksums(source) == checksums(images)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (None, [], "does not exist"),
        ({".keep": b""}, [], "no class folders"),
        ({"notes.txt": b"text"}, [], "no class folders"),
        ({"1.jpg": encode(picture(0))}, ["--unlabelled", "--labels=a.csv"], "cannot go with"),
        ({"a/1.jpg": b"junk"}, [], "1 not an image"),
        (colour_files(3), ["--split", "../up"], "only letters"),
    ],
)
def test_unusable_sources_leave_nothing_behind(cli, tmp_path, files, options, message):
    write_files(tmp_path / "source", files or {})
    assert message in cli("shard", "source", "out", *options, expect=2).err
    assert not (tmp_path / "out").exists()


def test_an_unlabelled_folder_called_train_among_others(cli, tmp_path):
    files = {"train/a.jpg": encode(picture(0)), "2019/b.jpg": encode(picture(1))}
    words = ["shard", write_files(tmp_path / "source", files), "out", "--unlabelled", "--workers=1"]
    assert "--layout ." in cli(*words, expect=2).err
    cli(*words, "--split=train")
    assert len(samples(tmp_path / "out")) == 2


def test_a_newer_format_is_refused_by_name(cli, dataset, tmp_path):
    manifest = json.loads((dataset / "manifest.json").read_text()) | {"version": 99}
    write_files(tmp_path / "new", {"manifest.json": json.dumps(manifest).encode()})
    assert "vitscale-dataset version 99" in cli("info", "new", expect=2).err
