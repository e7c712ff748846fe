"""Labels in every shape that people have them in, and the well-known datasets of the manual."""

import io
import json
import re
import shlex

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.archives import tar_of, zip_of
from tests.support.pictures import write_files
from tests.support.runs import CHECKOUT
from tests.support.sources import advised, classes_by_file, images_at, summary, trees_under
from vitscale import api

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


def workbook(rows):
    """The least that Excel opens: one sheet, with its text in its cells."""
    cells = ("".join(f'<c t="inlineStr"><is><t>{c}</t></is></c>' for c in row) for row in rows)
    sheet = "".join(f"<row>{row}</row>" for row in cells)
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="r" Type="{}/{}" Target="{}"/></Relationships>'
    parts = {
        "_rels/.rels": link.format(links, "officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": link.format(links, "worksheet", "worksheets/1.xml"),
        "xl/workbook.xml": f'<workbook xmlns:r="{links}"><sheets><sheet name="a" r:id="r"/>'
        "</sheets></workbook>",
        "xl/worksheets/1.xml": f"<worksheet><sheetData>{sheet}</sheetData></worksheet>",
    }
    return zip_of({name: text.encode() for name, text in parts.items()})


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
    "semicolons in a cell": ("file,label\na1,oak\na2,elm\na3,oak;elm", SEVERAL),
    "an unquoted list": ("file,label\na1,oak\na2,elm\na3,oak,elm", SEVERAL),
    "an object in a cell": (
        'file\tlabel\na1\toak\na2\telm\na3\t{"choices": ["oak", "elm"]}',
        SEVERAL,
    ),
    "a space after the last heading": (
        "3\n5_oak elm \na1.jpg 1 -1\na2.jpg -1  1\na3.jpg 1 -1",
        SINGLE | dict.fromkeys(("a1.jpg", "a3.jpg"), "5_oak"),
    ),
    "two spellings of a number": (
        "file,label\na1,1\na2,0.0\na3,1.0",
        dict(zip(FILES, "101", strict=True)),
    ),
    "NaN": ("file,label\na1,oak\na2,elm\na3,NaN", {"a1.jpg": "oak", "a2.jpg": "elm"}),
    "no finding": ("file,oak,elm\na1,1,0\na2,0,0\na3,1,1", SEVERAL | {"a2.jpg": ""}),
    "an empty list": (
        "file;labels\na1;['oak']\na2;[]\na3;['oak', 'elm']",
        SEVERAL | {"a2.jpg": ""},
    ),
    "URLs": (
        "image,label\n/files/?d=a%31.jpg,oak\nhttp://x/a2.jpg?sig=1,elm\n/up/0badf00d-a3.jpg,oak",
        SINGLE,
    ),
    "UTF-16": ("file\tlabel\r\na1\toak\r\na2\telm\r\na3\toak".encode("utf-16"), SINGLE),
    "a workbook": (workbook([["file", "label"], *SINGLE.items()]), SINGLE),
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


FIRST_TWO = {"a1.jpg": "oak", "a2.jpg": "elm"}
VERIFIED = "id,LabelName,Confidence\na1,oak,1\na1,elm,0\na2,oak,0\na2,elm,1\na3,oak,1\na3,elm,1"
UNCERTAIN = "file,oak,elm\na1,1.0,0.0\na2,,1.0\na3,1.0,-1.0"
# The table, what is said, the advised command's mark, and what that gives.
AMBIGUOUS = {
    "spaces": ("a1,oak\na2,elm\na3,oak elm", "a3 is 'oak elm'", "' '", SEVERAL),
    "reused words": (
        *("a1,oak tall\na2,elm tall old\na3,oak old", "several labels", "separator none"),
        {"a1.jpg": "oak tall", "a2.jpg": "elm tall old", "a3.jpg": "oak old"},
    ),
    "two columns": ("image,dx,sex\na1,oak,m\na2,elm,f\na3,oak,f", "| a1     oak  m", "dx", SINGLE),
    "a rival column": ("file,label,kind\na1,u,oak\na2,v,elm\na3,w,oak", "kind", "kind", SINGLE),
    "a number after a word": ("a1 oak 7\na2 elm 7\na3 oak 8", "which col", "column 2", SINGLE),
    "classes beside notes": (
        *("file,oak,elm,age,site\na1,1,0,9,u\na2,0,1,8,b\na3,1,1,7,c", "which col"),
        *("--label-column oak --label-column elm", SEVERAL),
    ),
    "weights after the classes": (
        *("file,oak,elm,score_weight\na1,1,0,1\na2,0,1,1\na3,1,0,0", "score_weight"),
        *("--label-column oak --label-column elm", SINGLE),
    ),
    "a flag after a whole set": (
        *("file,ash,elm,oak,sharp\na1,0,0,1,1\na2,0,1,0,1\na3,1,0,0,0", "ash, elm, oak:"),
        *("--label-column oak", SINGLE | {"a3.jpg": "ash"}),
    ),
    "uncertain as yes": (UNCERTAIN, "has -1.0, blank", "-1=yes", SEVERAL),
    "uncertain as no": (UNCERTAIN, "for a3 under elm", "-1=no", SINGLE),
    "uncertain left out": (UNCERTAIN, "-1.0", "-1=skip", FIRST_TWO),
    "no answer": ("file,oak,elm\na1,1,0\na2,0,1\na3,n/a,1", "n/a", "=skip", FIRST_TWO),
    "verified absent": (VERIFIED, "Confidence", "--present-column Confidence", SEVERAL),
    "-1 beside 0": ("a1,0\na2,1\na3,-1", "no label", "=skip", {"a1.jpg": "0", "a2.jpg": "1"}),
    "NA": ("a1,oak\na2,elm\na3,NA", "no label", "NA=NA", SINGLE | {"a3.jpg": "NA"}),
    "n.a.": ("a1,oak\na2,elm\na3,n.a.", "no label", "=skip", FIRST_TWO),
    "plus signs": ("a1,oak\na2,elm\na3,oak + elm", "several labels", "separator +", SEVERAL),
    "two spellings of a split's word": (
        *("a1,train\na2,bus\na3,Train", "'Train' and 'train'", "Train=train"),
        {"a1.jpg": "train", "a2.jpg": "bus", "a3.jpg": "train"},
    ),
    "numbers under a heading about splits": (
        *("file,label,data_split\na1,oak,1\na2,elm,1\na3,oak,2", "data_split", "1=train"),
        FIRST_TWO,
    ),
    "two spellings": ("a1,oak\na2,elm\na3,Oak", "'Oak' and 'oak'", "Oak=oak", SINGLE),
    "an empty cell among lists": (
        *("file,label\na1,oak\na2,\na3,oak|elm", "empty cell", "blank=[]"),
        SEVERAL | {"a2.jpg": ""},
    ),
    "an unknown split": (
        *("file,label,split\na1,oak,train\na2,elm,train\na3,oak,tset", "'tset'", "tset=test"),
        FIRST_TWO,
    ),
    "numbered splits": (
        "file,label,split\na1,oak,0\na2,elm,0\na3,oak,1",
        "split",
        "0=train",
        FIRST_TWO,
    ),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_an_ambiguous_table_stops_with_a_command_that_settles_it(cli, tmp_path, kind):
    table, words, mark, expected = AMBIGUOUS[kind]
    said = shard(cli, tmp_path, table, expect=2).err
    assert words in said
    assert not (tmp_path / "out").exists()
    assert "Warning" not in cli(*advised(said, mark)).err
    assert classes_by_file(tmp_path / "out")["train"] == expected


def test_naming_the_labels_does_not_make_absent_ones_present(cli, tmp_path):
    said = shard(cli, tmp_path, VERIFIED, "--label-column=LabelName", expect=2).err
    assert "differ in Confidence" in said
    table = "file,label,present\na1,oak,1\na2,elm,1\na3,oak,0"
    said = shard(cli, tmp_path, table, "--label-column=label", expect=2).err
    cli(*advised(said, "--present-column present"))
    assert classes_by_file(tmp_path / "out") == {"train": SINGLE | {"a3.jpg": ""}}


def test_another_word_does_not_hide_a_column_of_splits(cli, tmp_path):
    table = "file,label,stage\na1,oak,train\na2,oak,test\na3,oak,spare"
    said = shard(cli, tmp_path, table, "--label-column=label", expect=2).err
    cli(*advised(said, "spare=skip"))
    assert summary(tmp_path / "out") == {"train": "oak", "test": "oak"}


@pytest.mark.parametrize("headings", ["is_val,is_test", "val,in_test_set", "train,val,test"])
def test_several_columns_of_splits_are_read_together(cli, tmp_path, headings):
    flags = [",".join(row[-1 - headings.count(",") :]) for row in ("100", "010", "001")]
    rows = (f"{file},oak,{each}" for file, each in zip(FILES, flags, strict=True))
    shard(cli, tmp_path, "\n".join([f"file,label,{headings}", *rows]), "--label-column=label")
    splits = {split: list(files) for split, files in classes_by_file(tmp_path / "out").items()}
    assert splits == {"train": ["a1.jpg"], "val": ["a2.jpg"], "test": ["a3.jpg"]}


@pytest.mark.parametrize(
    ("heading", "values", "expect"),
    [
        ("fine_label", range(12), 0),
        ("y", range(12), 0),
        ("digit", (3, 5, 8, 9), 0),
        ("age", (30, 37, 44, 51), 2),
        ("size", ("0.5 mm", "1.5 mm"), 2),
    ],
)
def test_numbered_classes_are_told_from_quantities(cli, tmp_path, heading, values, expect):
    files = images_at(*(f"x{n}.jpg" for n in range(24)))
    table = f"file,{heading}\n" + "".join(f"x{n},{values[n % len(values)]}\n" for n in range(24))
    shard(cli, tmp_path, table, "--dry-run", files=files, expect=expect)


@pytest.mark.parametrize("heading", ["patient_hash", "Tier"])
def test_a_column_of_subjects_stops_the_job_and_is_not_shown(cli, tmp_path, heading):
    files = images_at(*(f"x{n}.jpg" for n in range(24)))
    rows = (f"x{n},{n // 12},{765430 + n // 3}\n" for n in range(24))
    table = f"file,label,{heading}\n{''.join(rows)}"
    said = shard(cli, tmp_path, table, "--val-per-class=3", files=files, expect=2).err
    assert f"--group-column {heading}" in said
    assert "76543" not in said


def test_a_tables_own_words_for_yes_and_no(cli, tmp_path):
    table = VERIFIED.replace(",1", ",confirmed").replace(",0", ",rejected")
    said = shard(cli, tmp_path, table, expect=2).err
    said = cli(*advised(said, "--present-column Confidence"), expect=2).err
    cli(*advised(said, "confirmed=yes"))
    assert classes_by_file(tmp_path / "out") == {"train": SEVERAL}


def test_a_models_guesses_do_not_replace_the_annotations(cli, tmp_path):
    def result(labels):
        return [{"result": [{"value": {"choices": labels.split("+")}}]}]

    tasks = [
        {"data": {"image": file}, "annotations": result(labels), "predictions": result("ash")}
        for file, labels in SEVERAL.items()
    ]
    said = shard(cli, tmp_path, json.dumps(tasks), "--label-column=choices", expect=2).err
    column = "annotations/result/value/choices"
    assert f"{column}, predictions/" in said
    shard(cli, tmp_path, json.dumps(tasks), f"--label-column={column}")
    assert classes_by_file(tmp_path / "out") == {"train": SEVERAL}


def test_ids_without_their_zeros_name_each_of_some_identical_copies(cli, tmp_path):
    files = images_at("001.jpg", "002.jpg")
    copies = under("Part", files) | under("part", files)
    shard(cli, tmp_path, "id,label\n1,oak\n2.0,elm", files=copies)
    assert summary(tmp_path / "out") == {"train": "elm oak"}


def test_a_count_of_the_rows_is_not_the_id_of_an_image(cli, tmp_path):
    files = images_at("001.jpg", "002.jpg")
    shard(cli, tmp_path, "2\noak elm \n001.jpg 1 -1\n002.jpg -1 1", files=files)
    assert classes_by_file(tmp_path / "out") == {"train": {"001.jpg": "oak", "002.jpg": "elm"}}


def test_healthy_images_may_have_no_row_in_a_table_of_findings(cli, tmp_path):
    said = shard(
        cli,
        tmp_path,
        "file,label\na1,oak\na1,elm\na2,elm",
        files=FILES | images_at("b.jpg"),
        expect=2,
    ).err
    cli(*advised(said, "blank=[]"))
    assert summary(tmp_path / "out") == {"train": "  elm elm+oak"}


def test_quantities_and_shared_lesions_stop_the_job(cli, tmp_path):
    files = images_at(*(f"x{n}.jpg" for n in range(24)))
    ages = "file,age\n" + "".join(f"x{n},{20 + n // 2}\n" for n in range(24))
    assert "may be quantities" in shard(cli, tmp_path, ages, files=files, expect=2).err
    lesions = "file,lesion_id,label\n" + "".join(f"x{n},L{n // 3},{n // 12}\n" for n in range(24))
    said = shard(cli, tmp_path, lesions, "--val-per-class=3", files=files, expect=2).err
    cli(*advised(said, "--group-column lesion_id"))
    splits = classes_by_file(tmp_path / "out")
    train, val = ({int(name[1:-4]) // 3 for name in splits[s]} for s in ("train", "val"))
    assert val
    assert not train & val


def test_a_held_out_list_does_not_become_train(cli, tmp_path):
    write_files(tmp_path / "source", trees_under("images") | {"test.txt": b"elm/0\noak/0"})
    said = cli("shard", "source", "out", "--labels=test.txt", expect=2).err
    cli(*advised(said, "--split test"))
    assert summary(tmp_path / "out") == {"test": "elm oak"}


def test_lists_of_the_splits_beside_a_table_of_the_labels(cli, tmp_path):
    files = FILES | {"train_val_list.txt": b"a1.jpg\na2.jpg", "test_list.txt": b"a3.jpg"}
    said = shard(cli, tmp_path, json.dumps(SINGLE), files=files, expect=2).err
    cli(*advised(said, "test_list.txt"))
    assert classes_by_file(tmp_path / "out") == {"train": FIRST_TWO, "test": {"a3.jpg": "oak"}}


def test_python_takes_a_dataframe(tmp_path):
    frame = pandas.DataFrame({"labels": [["oak"], None, ["oak", "elm"]]}, index=list(FILES))
    api.shard(write_files(tmp_path / "source", FILES), "out", labels=frame, workers=1, quiet=True)
    assert classes_by_file(tmp_path / "out") == {"train": {"a1.jpg": "oak", "a3.jpg": "elm+oak"}}


def test_a_stop_for_a_dataframe_names_no_temporary_file(tmp_path):
    frame = pandas.DataFrame({"file": list(FILES), "a": [1, -1, 0], "b": [0, 1, 1]})
    with pytest.raises(api.UserError, match=r"(?s)--labels DATAFRAME .*-1=yes.*as a keyword"):
        api.shard(write_files(tmp_path / "source", FILES), "out", labels=frame, quiet=True)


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
        ("a1,0.25\na2,0.5\na3,0.25", "are measurements"),
        ("file,label\na1,train\na2,train\na3,test", "look like splits"),
        ("file,label,age\na1,oak,3\na2,elm,4\na3,oak,elm,5", "more cells than"),
        ('<?xml version="1.0"?>\n<image name="a1.jpg"/>', "is XML"),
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
        "file,label,holdout\na1,oak,0\na2,elm,0\na3,oak,1",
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
            images_at(
                "train/n00000001/",
                "train/n00000002/",
                "val/v_1.JPEG",
                "val/v_2.JPEG",
                "test/t_1.JPEG",
            ),
        )
        | {
            "ILSVRC/Annotations/CLS-LOC/val/v_1.xml": b"<annotation/>",
            "LOC_val_solution.csv": b"ImageId,PredictionString\nv_1,n00000002 1 2 3 4 \n"
            b"v_2,n00000001 1 2 3 4",
        },
        {"train": "n00000001 n00000001 n00000002 n00000002", "val": "n00000001 n00000002"},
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
