"""Labels in every shape that people have them in, and the well-known datasets of the manual."""

import io
import json
import re
import shlex

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.archives import tar_of, zip_of
from tests.support.pictures import write_files
from tests.support.runs import CHECKOUT
from tests.support.sources import classes_by_file, images_at, summary, trees_under

FILES = images_at("a1.jpg", "a2.jpg", "a3.jpg")
SINGLE = {"a1.jpg": "oak", "a2.jpg": "elm", "a3.jpg": "oak"}
SEVERAL = {"a1.jpg": "oak", "a2.jpg": "elm", "a3.jpg": "elm+oak"}
RECORDS = [{"file_name": file, "label": label} for file, label in SINGLE.items()]
COCO = {
    "images": [{"id": 7 + n, "file_name": file} for n, file in enumerate(FILES)],
    "categories": [{"id": 5, "name": "oak"}, {"id": 1, "name": "elm"}],
    "annotations": [
        {"image_id": i, "category_id": c} for i, c in ((7, 5), (7, 5), (8, 1), (9, 1), (9, 5))
    ],
}


def parquet(columns, features=None):
    about = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=about), file := io.BytesIO())
    return file.getvalue()


SHAPES = {
    "boxes after the label": ("a1.jpg\toak\t0\t1\na2.jpg\telm\t0\t2\na3.jpg\toak\t3\t4", SINGLE),
    "unknown headings": ("Bild,Baum\na1,oak\na2,elm\na3,oak", SINGLE),
    "pandas's index": (",photo,breed\n0,a1,oak\n1,a2,elm\n2,a3,oak", SINGLE),
    "an id that is no file": ("id,scan,label\n1,a1,oak\n2,a2,elm\n3,a3,oak", SINGLE),
    "comments": ("# file, then the kind\n#x\n#y z\n#w\na1 oak\na2 elm\na3 oak", SINGLE),
    "labels of several words": (
        "a1 red oak\na2 elm\na3 red oak",
        SINGLE | dict.fromkeys(("a1.jpg", "a3.jpg"), "red oak"),
    ),
    "one-hot": ("filename, oak, elm\na1.jpg, 1, 0\na2.jpg, 0, 1\na3.jpg, 1, 1", SEVERAL),
    "one-hot floats": ("image;oak;elm\na1;1.00e+00;0.0\na2;0.0;1.0\na3;1.0;1.0", SEVERAL),
    "one-hot with decimal commas": ("image;oak;elm\na1;1,0;0,0\na2;0,0;1,0\na3;1,0;1,0", SEVERAL),
    "one-hot signs": ("Bild,oak,elm\na1,1,-1\na2,-1,1\na3,1,1", SEVERAL),
    "one-hot ticks": ("Trees\nfile,oak,elm\na1,x,\na2,,x\na3,TRUE,TRUE", SEVERAL),
    "no heading for the files": ("3\noak elm\na1.jpg 1 -1\na2.jpg -1 1\na3.jpg 1 1", SEVERAL),
    "R's table": ('"label" "age"\n"a1" "oak" 1\n"a2" "elm" 2\n"a3" "oak" 2', SINGLE),
    "bars": ("file,label\na1,oak\na2,elm\na3,oak|elm", SEVERAL),
    "Python lists": ("file,labels\na1,['oak']\na2,['elm']\na3,\"['oak', 'elm']\"", SEVERAL),
    "NumPy's lists": ("file,labels\na1,['oak']\na2,['elm']\na3,['oak' 'elm']", SEVERAL),
    "as many cells as labels": ("a1.jpg,oak\na2.jpg,elm\na3.jpg,oak,elm", SEVERAL),
    "listed numbers": (
        "Id,Target\na1,3\na2,7\na3,3 7",
        {"a1.jpg": "3", "a2.jpg": "7", "a3.jpg": "3+7"},
    ),
    "JSON Lines": ("\n".join(map(json.dumps, RECORDS)), SINGLE),
    "JSON records": (json.dumps(RECORDS, indent=1), SINGLE),
    "JSON by file": (json.dumps({f: x.split("+") for f, x in SEVERAL.items()}), SEVERAL),
    "JSON by class": (json.dumps({"oak": ["a1", "a3"], "elm": ["a2"]}), SINGLE),
    "JSON pairs": (json.dumps({"labels": list(SINGLE.items())}), SINGLE),
    "JSON by column": (json.dumps({"file": list(SINGLE), "label": list(SINGLE.values())}), SINGLE),
    "JSON by file, beside notes": (json.dumps({"tags": ["x", "y"], "labels": SINGLE}), SINGLE),
    "JSON with listed objects": (
        json.dumps(
            [
                {"image": file, "boxes": [{"label": x, "at": {"x": 1}} for x in labels.split("+")]}
                for file, labels in SEVERAL.items()
            ]
        ),
        SEVERAL,
    ),
    "COCO": (json.dumps(COCO), SEVERAL),
    "parquet of paths": (
        parquet(
            {"image": [{"bytes": None, "path": f"/old/{f}"} for f in FILES], "label": [1, 0, 1]},
            {"label": {"names": ["elm", "oak"]}},
        ),
        SINGLE,
    ),
}


def shard(cli, tmp_path, table, *options, files=FILES, expect=0):
    write_files(tmp_path / "source", files)
    (tmp_path / "labels").write_bytes(table if isinstance(table, bytes) else table.encode())
    return cli("shard", "source", "out", "--labels=labels", "--workers=1", *options, expect=expect)


@pytest.mark.parametrize("kind", SHAPES)
def test_shapes_of_label_files(cli, tmp_path, kind):
    table, expected = SHAPES[kind]
    assert "Warning" not in shard(cli, tmp_path, table).err
    assert classes_by_file(tmp_path / "out") == {"train": expected}


@pytest.mark.parametrize(
    ("table", "code", "words", "option", "expected"),
    [
        ("a1,oak\na2,elm\na3,oak elm", 0, "read as several", "--label-separator ' '", SEVERAL),
        ("a1,oak\na2,elm\na3,oak;elm", 0, "read as several", "--label-separator ';'", SEVERAL),
        (
            "a1,oak tall\na2,elm tall old\na3,oak old",
            0,
            "read as one",
            "--label-separator none",
            {"a1.jpg": "oak tall", "a2.jpg": "elm tall old", "a3.jpg": "oak old"},
        ),
        (
            "image,dx,sex\na1,oak,m\na2,elm,f\na3,oak,f",
            2,
            "which column",
            "--label-column dx",
            SINGLE,
        ),
        ("a1 oak 7\na2 elm 7\na3 oak 8", 0, "column 2 is taken", "--label-column 2", SINGLE),
        (
            "a1 5 1\na2 6 1\na3 5 2",
            0,
            "column 2 is taken",
            "--label-column 2",
            {"a1.jpg": "5", "a2.jpg": "6", "a3.jpg": "5"},
        ),
        (
            "file,oak,elm,age,site\na1,1,0,9,x\na2,0,1,8,b\na3,1,1,7,c",
            *(2, "which column", "--label-column oak --label-column elm", SEVERAL),
        ),
    ],
)
def test_a_doubtful_table_is_settled_by_an_option(
    cli, tmp_path, table, code, words, option, expected
):
    assert words in shard(cli, tmp_path, table, "--dry-run", expect=code).err
    assert "Warning" not in shard(cli, tmp_path, table, *shlex.split(option)).err
    assert classes_by_file(tmp_path / "out") == {"train": expected}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("file,oak,elm\na1,1,0\na2,0,1\na3,0,0", "no class for 1 file"),
        ("a1,oak\na2,elm\na3,NaN", "has the label NaN"),
        ("a1,0\na2,1\na3,-1", "has the label -1"),
        ("a1,0.25\na2,0.5\na3,0.25", "look like measurements"),
        ("file,label\na1,train\na2,train\na3,test", "look like splits"),
    ],
)
def test_labels_that_may_be_no_classes_are_warned_of(cli, tmp_path, table, words):
    assert re.search(f"Warning: .*{words}", shard(cli, tmp_path, table, "--dry-run").err)


def test_a_held_out_list_does_not_become_train_in_silence(cli, tmp_path):
    write_files(tmp_path / "source", trees_under("images") | {"test.txt": b"elm/0\noak/0"})
    command = ("shard", "source", "out", "--labels=test.txt", "--dry-run")
    assert "Add --split test" in cli(*command).err
    assert "Warning" not in cli(*command, "--split=test").err


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (parquet({"file": ["a1"], "label": [5]}, {"label": {"names": ["oak"]}}), "5 under label"),
        ('{"file": "a1.jpg", "label": "oak"}\n{"file": ', "line 2, is not valid JSON"),
        (
            json.dumps(COCO | {"annotations": [{"image_id": 7, "caption": "x"}]}),
            "lacks 'category_id'",
        ),
        (
            json.dumps(COCO | {"categories": [{"id": 5, "name": "oak"}, {"id": 1, "name": None}]}),
            "a category with no name",
        ),
        ("file,oak,elm\na1,1,0\na2,0,1\na3,n/a,1\na1,1,0\na2,0,1", "'n/a' for a3 under oak"),
        ("file,label,split\na1,oak,train\na1,oak,test\na2,elm,train", "into test and train"),
    ],
)
def test_tables_that_are_refused(cli, tmp_path, table, words):
    assert words in shard(cli, tmp_path, table, expect=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "table",
    [
        "file,label,split\na1,oak,Train\na2,elm,train\na3,oak,valid",
        "file,label,is_valid\na1,oak,False\na2,elm,False\na3,oak,True",
        "file,label,group\na1,oak,train\na2,elm,train\na3,oak,val",
        "TRAIN,a1,oak\nTRAIN,a2,elm\nVALIDATION,a3,oak",
    ],
)
def test_a_column_of_splits_keeps_held_out_images_out_of_train(cli, tmp_path, table):
    shard(cli, tmp_path, table, "--split=train")
    assert summary(tmp_path / "out") == {"train": "elm oak"}
    shard(cli, tmp_path, table, "--split=val")
    assert summary(tmp_path / "out")["val"] == "oak"


def test_a_row_is_matched_only_against_images_of_its_split(cli, tmp_path):
    files = images_at("train/", "test/") | {
        "train/0.xml": b"<annotation/>",
        "train.csv": b"id,label\n0,oak\n1,elm",
        "answers.csv": b"id,label\n0,elm\n1,elm",
    }
    (tmp_path / "set.zip").write_bytes(zip_of(files))
    assert (
        "images of test have no classes" in cli("shard", "set.zip", "out", "--labels=train.csv").err
    )
    cli("shard", "set.zip", "out", "--labels=answers.csv", "--split=test", "--workers=1")
    assert classes_by_file(tmp_path / "out") == {
        "train": {"train/0.jpg": "oak", "train/1.jpg": "elm"},
        "test": {"test/0.jpg": "elm", "test/1.jpg": "elm"},
    }


def test_labels_reach_the_images_in_a_folder_of_tars(cli, tmp_path):
    tars = {
        f"images_{n}.tar.gz": tar_of({name: data}, "gz")
        for n, (name, data) in enumerate(FILES.items())
    }
    shard(cli, tmp_path, json.dumps(SINGLE), files=tars)
    assert summary(tmp_path / "out") == {"train": "elm oak oak"}


CELLS = [{"bytes": data, "path": name} for name, data in FILES.items()]
LISTED = {"labels": {"feature": {"names": ["oak", "elm"]}}}


@pytest.mark.parametrize(
    ("columns", "features", "options", "expected"),
    [
        ({"labels": [[1, 0, 0], [0, 0, 1], [0, 1, 1]]}, None, [], "0 1+2 2"),
        ({"labels": [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]}, LISTED, [], "elm elm+oak oak"),
        ({"labels": [[0], [1], [0, 1]]}, LISTED, [], "elm elm+oak oak"),
        ({"label": [True, False, True]}, None, [], "False True True"),
        ({"label": [0.0, 1.0, 1.0], "mask": CELLS}, None, [], "0 1 1"),
        ({"kind": ["oak", "elm", "oak"]}, None, ["--label-column=kind"], "elm oak oak"),
        (
            {"a": [1, 0, 1], "b": [0, 1, 1]},
            None,
            ["--label-column=a", "--label-column=b"],
            "a a+b b",
        ),
        ({"label": ["a", "b", "a|b"]}, None, ["--label-separator=|"], "a a+b b"),
        ({"text": ["x", "y", "z"]}, None, ["--unlabelled"], "unlabelled unlabelled unlabelled"),
    ],
)
def test_labels_in_parquet(cli, tmp_path, columns, features, options, expected):
    write_files(tmp_path, {"hub/train.parquet": parquet({"image": CELLS, **columns}, features)})
    assert "Warning" not in cli("shard", "hub", "out", "--workers=1", *options).err
    assert summary(tmp_path / "out") == {"train": expected}


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"image": CELLS, "text": ["x", "y", "z"]}, "or add --unlabelled"),
        ({"image": CELLS, "label": [0.5, 0.1, 0.9]}, "0.5, which are no classes"),
        ({"path": list(FILES), "label": [0, 1, 0]}, "at most their paths"),
        ({"image": [{"bytes": None, "path": "a1.jpg"}], "label": [0]}, "at most their paths"),
    ],
)
def test_parquet_that_is_refused(cli, tmp_path, columns, words):
    write_files(tmp_path, {"hub/train.parquet": parquet(columns)})
    assert words in cli("shard", "hub", "out", expect=2).err


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def downloaded(number):
    members = {}
    for label, (name, data) in enumerate(images_at(f"{number}0.jpg", f"{number}1.jpg").items()):
        about = json.dumps({"label": ["elm", "oak"][label]}).encode()
        members |= {name: data, name.replace("jpg", "json"): about}
    return {
        f"0000{number}.tar": tar_of(members),
        f"0000{number}.parquet": parquet({"key": ["0", "1"]}),
        f"0000{number}_stats.json": b"{}",
    }


TREES = "elm elm oak oak"
KNOWN = {
    "tiny-imagenet-200": (
        images_at("train/elm/images/", "train/oak/images/", "val/images/", "test/images/")
        | {
            "train/oak/oak_boxes.txt": b"0.jpg\t0\t0\t9\t9",
            "val/val_annotations.txt": b"0.jpg\toak\t0\t32\t44\t62\n1.jpg\telm\t5\t5\t9\t9\n",
        },
        {"train": TREES, "val": "elm oak"},
    ),
    "oxford-iiit-pet": (
        images_at(
            *(
                f"{f}/{b}_{n}.{e}"
                for f, e in (("images", "jpg"), ("annotations/trimaps", "png"))
                for b in ("Bengal", "pug")
                for n in (1, 2)
            )
        )
        | {
            "images/Bengal_1.mat": b"MATLAB",
            "annotations/trainval.txt": b"Bengal_1 6 1 2\npug_1 26 2 16\n",
            "annotations/test.txt": b"Bengal_2 6 1 2\npug_2 26 2 16\n",
        },
        {"train": "26 6", "test": "26 6"},
    ),
    "food-101": (
        trees_under("images")
        | {"meta/train.txt": b"elm/0\noak/0\n", "meta/test.txt": b"elm/1\noak/1\n"},
        {"train": "elm oak", "test": "elm oak"},
    ),
    "imagenet-object-localization-challenge": (
        under(
            "ILSVRC/Data/CLS-LOC",
            images_at("train/n00000001/", "train/n00000002/", "val/v_1.JPEG", "test/t_1.JPEG"),
        )
        | {
            "ILSVRC/Annotations/CLS-LOC/val/v_1.xml": b"<annotation/>",
            "LOC_val_solution.csv": b"ImageId,PredictionString\nv_1,n00000002 1 2 3 4 \n",
        },
        {"train": "n00000001 n00000001 n00000002 n00000002", "val": "n00000002"},
    ),
    "img2dataset-output": (downloaded(0) | downloaded(1), {"train": TREES}),
    "img2dataset-files": (
        images_at("00000/00.jpg", "00000/01.jpg", "00001/10.jpg", "00001/11.jpg")
        | {
            f"0000{n}.parquet": parquet(
                {"label": ["elm", "oak"], "url": ["x", "y"], "key": [f"{n}0", f"{n}1"]}
            )
            for n in range(2)
        },
        {"train": TREES},
    ),
    "roboflow-export": (
        images_at("train/", "valid/")
        | {
            f"{s}/_classes.csv": b"filename, elm, oak\n0.jpg, 1, 0\n1.jpg, 1, 1"
            for s in ("train", "valid")
        },
        {"train": "elm elm+oak", "valid": "elm elm+oak"},
    ),
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_manuals_commands_for_well_known_datasets(cli, tmp_path, name):
    files, expected = KNOWN[name]
    write_files(tmp_path / name, files)
    manual = (CHECKOUT / "docs/data.md").read_text().replace("\\\n", "")
    for command in re.findall(rf"^vitscale (shard {name}\b.*)", manual, re.MULTILINE):
        words = shlex.split(command, comments=True)
        assert "Warning" not in cli(*words[:2], "out", *words[3:], "--workers=1").err
    assert summary(tmp_path / "out") == expected
