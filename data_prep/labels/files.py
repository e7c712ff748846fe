"""Reads the files that --labels names: delimited text, JSON, JSON Lines and parquet."""

import io
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from data_prep.labels.tables import FILE_HEADINGS, Row, Table, file_key, plain_heading
from data_prep.sources.parquet import class_names_by_column
from data_prep.sources.webdatasets import as_labels
from data_prep.spelling import split_word
from vitscale.errors import UserError, first_few
from vitscale.storage import tables

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*["{[\]])')


class LabelFile:
    """Parsed at once, so that a bad file is refused before the source is listed."""

    def __init__(self, title: str, data: bytes) -> None:
        self.title, self._separator = title, ","
        self._json: Any = None
        self.cells: list[list[str]] = []
        if data.startswith(b"PAR1"):
            self._json = _parquet_records(title, data)
        elif (text := tables.decode(data, title)).strip() and (
            _JSON_START.match(text) or ".json" in title[-6:].lower()
        ):
            self._json = _parsed_json(title, text)
        else:
            self._separator = tables.find_separator(text, title)
            self.cells = tables.cut_rows(text, self._separator, title)
        if not (self._json or self.cells):
            raise UserError(f"{title} is empty.")

    @property
    def column(self) -> list[str] | None:
        """Its lines, if it has only one column."""
        if not self.cells or 2 * sum(sum(map(bool, r)) > 1 for r in self.cells) > len(self.cells):
            return None
        return [next(filter(None, row)) for row in self.cells]

    def rows(self, images: Collection[str], columns: Sequence[str]) -> list[Row]:
        """`images` has the `file_key` of each image of the source."""
        if self._json is not None:
            return self._json_rows(self._json, images, columns)
        if column := self.column:
            return [Row(line, None) for line in column]
        if self._separator == " ":  # Perhaps only the names of the files have spaces in them.
            lines = [" ".join(row) for row in self.cells]
            if 2 * sum(file_key(line) in images for line in lines) > len(lines):
                return [Row(line, None) for line in lines]
        return Table(self.title, self.cells, images, self._separator).rows(columns)

    def _json_rows(
        self, content: Any, images: Collection[str], columns: Sequence[str]
    ) -> list[Row]:
        def names_images(values: Any) -> bool:
            return any(isinstance(v, str) and file_key(v) in images for v in values)

        if isinstance(content, list):
            if all(isinstance(entry, str) for entry in content):
                return [Row(path, None) for path in content]
            return Table(self.title, _as_cells(content), images).rows(columns)
        lists = {key: value for key, value in content.items() if isinstance(value, list)}
        if {"images", "annotations"} <= lists.keys():
            return self._coco_rows(content, columns)
        if records := _records_of_columns(content):
            return self._json_rows(records, images, columns)
        maps = [v for v in content.values() if isinstance(v, dict) and names_images(v)]
        if len(maps) == 1 and not names_images(content):  # It has notes beside it.
            return self._json_rows(maps[0], images, columns)
        if any(map(names_images, lists.values())):
            if all(map(split_word, lists)):  # Each split's files.
                return [Row(str(p), None, split) for split in lists for p in lists[split]]
            return [Row(str(path), (name,)) for name, paths in lists.items() for path in paths]
        if names_images(content):
            records = [
                {"file": path, **(value if isinstance(value, dict) else {"label": value})}
                for path, value in content.items()
            ]
            return self._json_rows(records, images, columns)
        if len(lists) == 1:
            return self._json_rows(next(iter(lists.values())), images, columns)
        if lists and all(map(split_word, lists)):  # Each split's records.
            found = {split: self._json_rows(lists[split], images, columns) for split in lists}
            return [row._replace(split=split) for split in found for row in found[split]]
        raise UserError(
            f"No file of the source is named in {self.title}, whose keys are {first_few(content)}. "
            "JSON is read as COCO's, as a list of records, or as a map between files and labels."
        )

    def _coco_rows(self, content: dict[str, Any], columns: Sequence[str]) -> list[Row]:
        """`columns` may name another field of the categories, such as supercategory."""
        field = columns[0] if columns else "name"
        try:
            files = {image["id"]: image["file_name"] for image in content["images"]}
            names = {each["id"]: each[field] for each in content.get("categories", ())}
            pairs = (
                (files[each["image_id"]], each["category_id"]) for each in content["annotations"]
            )
            labels = [(file, names[n] if names else n) for file, n in dict.fromkeys(pairs)]
        except (KeyError, TypeError) as error:
            raise UserError(
                f"{self.title} is read as COCO's JSON, but lacks {error}. It needs images with id "
                f"and file_name, annotations with image_id and category_id, and categories with id "
                f"and {field}."
            ) from None
        if nameless := [file for file, label in labels if label is None or not str(label).strip()]:
            raise UserError(
                f"{self.title} gives {first_few(nameless, 3)} a category with no {field}. "
                "Fill it in, or name another field with --label-column."
            )
        return [Row(file, (str(label).strip(),)) for file, label in labels]


def _parsed_json(title: str, text: str) -> Any:
    """One document, or a list of the documents on its lines."""
    try:
        content = json.loads(text)
        is_record = isinstance(content, dict) and title.lower().endswith(".jsonl")
        return content if isinstance(content, list | dict) and not is_record else [content]
    except (ValueError, RecursionError) as error:
        if "Extra data" not in str(error):
            raise UserError(f"{title} is not valid JSON: {error}.") from None
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise UserError(f"{title}, line {number}, is not valid JSON: {error}.") from None
    return records


def _records_of_columns(content: dict[str, Any]) -> list[dict[str, Any]]:
    """If each field is a column of a table, as a list or, as pandas writes it, by row."""
    kinds = {type(column) for column in content.values()}
    has_files = any(plain_heading(key) in FILE_HEADINGS for key in content)
    if not has_files or len(content) < 2 or kinds not in ({list}, {dict}):
        return []
    columns = {k: v if isinstance(v, dict) else dict(enumerate(v)) for k, v in content.items()}
    rows = next(iter(columns.values()))
    if any(column.keys() != rows.keys() for column in columns.values()):
        return []
    return [{key: column[row] for key, column in columns.items()} for row in rows]


def _parquet_records(title: str, data: bytes) -> list[dict[str, Any]]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(data)).read()
    except (OSError, ValueError) as error:
        raise UserError(f"{title} is truncated or damaged: {error}") from None
    records = table.to_pylist()
    for column, names in class_names_by_column(table.schema).items():
        for record in records:
            try:
                record[column] = [names[int(n)] for n in as_labels(record.get(column)) or ()]
            except (IndexError, ValueError):
                raise UserError(
                    f"{title} has {record[column]!r} under {column}, where the number of one of "
                    f"its {len(names)} class names belongs."
                ) from None
    return list(records)


def _as_cells(records: list[Any]) -> list[list[str]]:
    """Objects give a row of headings too. The fields of the objects within one are columns."""

    def fields(record: dict[str, Any]) -> dict[str, Any]:
        inner: dict[str, Any] = {}
        own = {}
        for key, value in record.items():
            if isinstance(value, dict):
                inner |= fields(value)
            elif isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
                objects = list(map(fields, value))
                names = dict.fromkeys(name for each in objects for name in each)
                inner |= {name: [each[name] for each in objects if name in each] for name in names}
            elif not isinstance(value, bytes):
                own[key] = value
        return inner | own

    def cell(value: Any) -> str:
        if isinstance(value, list):
            return json.dumps(value, default=str) if value else ""
        return "" if value is None else str(value).strip()

    objects = [fields(record) for record in records if isinstance(record, dict)]
    headings = list(dict.fromkeys(key for each in objects for key in each))
    rows: list[list[Any]] = [headings, *([each.get(key) for key in headings] for each in objects)]
    rows += [record for record in records if isinstance(record, list)]
    return [cells for row in rows if any(cells := list(map(cell, row)))]
