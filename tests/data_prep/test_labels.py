import numpy as np
import pytest
from scipy.io import savemat

from tests.support.archives import tar_of
from tests.support.pictures import encode, picture, write_files
from tests.support.shards import labelled, rejects
from tests.support.sources import advised
from vitscale.data.class_list import read_class_list

LABELS = ["n00000020", "n00000010", "n00000030", "n00000010", "n00000020"]
FILES = {f"ILSVRC2012_val_{n + 1:08d}.JPEG": encode(picture(n)) for n in range(5)}
EXPECTED = {data: [label] for data, label in zip(FILES.values(), LABELS, strict=True)}


def table(row, top="", end="\n"):
    cells = [{"file": f, "stem": f[:-5], "label": x} for f, x in zip(FILES, LABELS, strict=True)]
    return top + "".join(row.format(**cell) + end for cell in cells)


TABLES = {
    "csv": table("{file},{label}", "file,label\n"),
    "no header": table("{file},{label}"),
    "tsv": table("{file}\t{label}"),
    "spaces": table("{file}  {label}"),
    "excel": table("{file};{label}", "\ufeffFile Name;Class\r\n", "\r\n"),
    "title": table("{file},{label}", "Labels, as exported on Monday\n\nfile,label\n"),
    "title, unknown headings": table("{file};{label}", "Etiketten;\n;\nDatei;Klasse\n"),
    "blank rows": table("{file},{label}", "\n", "\n\n,\n"),
    "quotes and padding": table('"{file}" , "{label}"'),
    "swapped": table("{label},{file}"),
    "more columns": table("7,{label},ok,{file}", "row,LABEL,checked,image\n"),
    "other case": table("{stem}.jpeg,{label}"),
    "windows paths": table("C:\\data\\val\\{file},{label}"),
    "old mac": table("{file},{label}", end="\r"),
    "kaggle": table("{stem},{label} 1 2 3 4 {label} 5 6 7 8 ", "ImageId,PredictionString\n"),
    "one column": table("{label}"),
    "one column with a title": table("{label}", "Validation labels\r\n\r\n", "\r\n"),
}


def shard(cli, tmp_path, text, *options, expect=0):
    write_files(tmp_path / "flat", FILES)
    (tmp_path / "labels.txt").write_bytes(text.encode())
    return cli(
        "shard", "flat", "out", "--labels=labels.txt", "--workers=1", *options, expect=expect
    )


@pytest.mark.parametrize("kind", TABLES)
def test_tables_as_people_save_them(cli, tmp_path, kind):
    assert "Warning" not in shard(cli, tmp_path, TABLES[kind]).err
    assert labelled(tmp_path / "out") == EXPECTED


def test_a_flat_tar_with_the_devkits_own_numbering(cli, tmp_path):
    (tmp_path / "val.tar").write_bytes(tar_of(dict(reversed(FILES.items()))))
    (tmp_path / "truth.txt").write_text("3\n2\n1\n2\n3\n")
    command = ["shard", "val.tar", "out", "--labels=truth.txt", "--workers=1"]
    assert "meta.mat" in cli(*command, expect=2).err
    rows = [[(1, "n00000030")], [(2, "n00000010")], [(3, "n00000020")]]
    synsets = np.array(rows, [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(tmp_path / "meta.mat", {"synsets": synsets})
    cli(*command)
    assert labelled(tmp_path / "out") == EXPECTED


def test_numbers_are_positions_in_the_training_splits_classes(cli, tmp_path):
    train = {f"{name}/1.jpg": encode(picture(10 + n)) for n, name in enumerate(set(LABELS))}
    cli("shard", write_files(tmp_path / "train", train), "out")

    def numbered(first):
        return "".join(
            f"{f} {int(x[-2]) - 1 + first}\n" for f, x in zip(FILES, LABELS, strict=True)
        )

    assert "from 0" in shard(cli, tmp_path, numbered(1), "--split=val", expect=2).err
    shard(cli, tmp_path, numbered(0), "--split=val")
    assert labelled(tmp_path / "out", "val") == EXPECTED


def test_several_labels_no_label_and_no_file(cli, tmp_path):
    first, *_, last = FILES
    text = TABLES["csv"].replace(last, "gone.JPEG") + f"{first},extra\n"
    assert "1 file that the source lacks: gone.JPEG" in shard(cli, tmp_path, text).err
    assert labelled(tmp_path / "out")[FILES[first]] == ["extra", LABELS[0]]
    assert rejects(tmp_path / "out") == {last: "no class"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "no row with both"),
        (table("{file}"), "no labels beside them"),
        (TABLES["csv"].replace("n00000010", "N00000010.", 1), "If they are one class"),
        (TABLES["csv"].replace("n00000030", "n00000030\0"), "control character"),
        ("a.jpg,cat\nb.jpg,dog\n", "No file of the source"),
        (table("{file},{label},{stem}x"), "--label-column 2"),
        (table("{label}") + "n00000010\n", "the source has 5 such files"),
        ("\n".join(LABELS[:4]), "00000005.JPEG does not fit"),
    ],
)
def test_tables_that_cannot_be_trusted(cli, tmp_path, text, message):
    assert message in shard(cli, tmp_path, text, expect=2).err
    assert not (tmp_path / "out").exists()


def test_a_name_that_fits_two_files_is_ambiguous(cli, tmp_path):
    write_files(tmp_path / "flat/again", {name: data + b"more" for name, data in FILES.items()})
    said = shard(cli, tmp_path, TABLES["csv"], expect=2).err
    assert "could mean" in said
    cli(*advised(said, "!again"))
    assert labelled(tmp_path / "out") == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "n00000020\nn00000010\nn00000030",
        "\ufeffwnid\r\nn00000020\r\n\r\nn00000010\r\nn00000030\r\n",
        "ImageNet classes\nn00000020 tench, Tinca tinca\nn00000010 goldfish\nn00000030\tshark\n",
    ],
)
def test_class_lists_as_people_have_them(tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    assert read_class_list("list") == ["n00000020", "n00000010", "n00000030"]


def test_split_folders_stay_apart_and_names_may_repeat_in_them(cli, tmp_path):
    files = {
        f"{split}/{n}.jpg": encode(picture((len(split), n)))
        for split in ("train", "val")
        for n in (0, 1)
    }
    write_files(tmp_path / "source", files)
    (tmp_path / "labels.csv").write_text("train/0.jpg,a\ntrain/1.jpg,b\nval/0.jpg,b\nval/1.jpg,a\n")
    cli("shard", "source", "out", "--labels=labels.csv", "--workers=1")
    assert labelled(tmp_path / "out", "val") == {
        files["val/0.jpg"]: ["b"],
        files["val/1.jpg"]: ["a"],
    }
