"""--labels: the classes of files that are not in class folders."""

import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import cast

from data_prep.labels.cells import split_cells
from data_prep.labels.files import LabelFile
from data_prep.labels.tables import LABEL_HEADINGS, Row, Table, file_key, plain_heading
from vitscale.console import counted, log
from vitscale.data.class_list import class_name
from vitscale.data.images import IMAGE_NAME
from vitscale.errors import UserError, first_few
from vitscale.storage import tables
from vitscale.storage.locations import Location


def read_labels(where: str, classes: list[str] | None) -> "LabelTable | LabelColumn":
    """One file, read without the source. `classes` is the dataset's numbering, if it is fixed."""
    file = Location.of(where)
    content = LabelFile(str(file), tables.read_bytes(file))
    if content.column and is_column_of_labels(content.column, ()):
        return LabelColumn(file, content.column)
    return LabelTable(file, content.rows((), ()), classes)


def is_column_of_labels(lines: list[str], images: Collection[str]) -> bool:
    """As opposed to a list of files. Labels repeat, even if they are numbers that name images."""
    if IMAGE_NAME.fullmatch(lines[-1]):
        return False
    return 2 * len({line for line in lines if file_key(line) in images}) <= len(lines)


class LabelTable:
    """Rows of a file and a label. A file may be named without its folder or its extension."""

    def __init__(
        self,
        file: Location | str,
        rows: Sequence[Row] | list[list[str]],
        classes: list[str] | None,
        separator: str | None = None,
    ) -> None:
        """`rows` may also be a table's cells. `separator` is between the labels in one cell."""
        self._file, self._classes_are_listed = str(file), bool(classes)
        if rows and not isinstance(rows[0], Row):
            rows = Table(self._file, cast(list[list[str]], rows), ()).rows()
        rows = cast(Sequence[Row], rows)
        cells = {row.labels for row in rows if isinstance(row.labels, str)}
        parts = split_cells(cells, classes or (), separator, self._file)
        labels = [parts[row.labels] if isinstance(row.labels, str) else row.labels for row in rows]
        names = self._named([label for each in labels for label in each or ()], classes)
        self._rows = [
            row._replace(labels=None if each is None else tuple(names[label] for label in each))
            for row, each in zip(rows, labels, strict=True)
        ]
        self._paths = [class_name(row.path).replace("\\", "/").removeprefix("./") for row in rows]
        self._by_ending: dict[int, dict[str, list[int]]] = {}
        self._used: dict[int, str] = {}

    def labels_of(self, name: str) -> tuple[str, ...]:
        return tuple(sorted({label for row in self.rows_of(name) for label in row.labels or ()}))

    def rows_of(self, name: str, splits: Collection[str] | None = None) -> list[Row]:
        """`splits`, if given, rules out the rows of other splits that have no folder in them."""
        path = class_name(name)
        forms = {path, re.sub(r"\.\w+$", "", path)}
        near = {
            number
            for form in forms
            for number in self._rows_like(form)
            if name.startswith((row := self._rows[number]).scope)
            and (splits is None or row.split in (None, *splits) or "/" in self._paths[number])
        }
        # Letter case counts only where it tells rows apart.
        rows = {n for n in near if any(_same_ending(self._paths[n], f) for f in forms)} or near
        for number in rows:
            if self._used.setdefault(number, path) != path:
                raise UserError(
                    f"{self._paths[number]} in {self._file} could mean {self._used[number]} or "
                    f"{path}. Write each file's path within the source, or narrow the source with "
                    "--split or --layout."
                )
        return [self._rows[number] for number in sorted(rows)]

    def finish(self, elsewhere: Collection[str] = ()) -> None:
        """`elsewhere` has the `file_key` of images that exist, perhaps in other splits."""
        if not self._paths:
            raise UserError(f"{self._file} has no row with both a file and a label.")
        if not self._used:
            where = " in the wanted split" if elsewhere else ""
            raise UserError(
                f"No file of the source{where} is named in {self._file}, which has "
                f"{first_few(self._paths)}. It needs a column of file names and a column of labels."
            )
        if not self._classes_are_listed:
            labels = {label for row in self._used for label in self._rows[row].labels or ()}
            _refuse_near_twins(self._file, labels)
        # Rows above the first that names a file may be a title or headings.
        titles = min(*self._used, 2)
        absent = [
            path
            for row, path in enumerate(self._paths)
            if row not in self._used
            and (row >= titles or IMAGE_NAME.fullmatch(path))
            and file_key(path) not in elsewhere
        ]
        if absent:
            files = counted(len(absent), "file")
            log.warning(
                "%s names %s that the source lacks: %s", self._file, files, first_few(absent)
            )

    def _rows_like(self, name: str) -> list[int]:
        """The rows whose path ends in `name`, or is an ending of it, in any letter case."""
        parts = name.casefold().split("/")
        if len(parts) not in self._by_ending:
            index = self._by_ending[len(parts)] = defaultdict(list)
            for row, path in enumerate(self._paths):
                index["/".join(path.casefold().split("/")[-len(parts) :])].append(row)
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return [row for ending in endings for row in self._by_ending[len(parts)].get(ending, ())]

    def _named(self, labels: list[str], classes: list[str] | None) -> dict[str, str]:
        """Numbers that are not the names of classes are positions in the list, as in val.txt."""
        numbers = {int(label) for label in labels if label.isdecimal()}
        numeric = 2 * sum(map(str.isdecimal, labels)) > len(labels)
        if not (classes and numeric) or set(classes) & set(labels):
            return {label: class_name(label) for label in set(labels)}
        if min(numbers) != 0 or max(numbers) >= len(classes):
            raise UserError(
                f"The labels in {self._file} are the numbers {min(numbers)} to {max(numbers)}, and "
                f"the dataset has {len(classes)} classes. Number them from 0, or write their names."
            )
        log.info("Reading the numbers in %s as classes: 0 is %s.", self._file, classes[0])
        return {x: classes[int(x)] if x.isdecimal() else x for x in set(labels)}


class LabelColumn:
    """ImageNet's validation labels: line n is for the file whose name ends in the number n."""

    def __init__(self, file: Location, lines: list[str]) -> None:
        self._file, self._seen = file, set[int]()
        while lines and (" " in lines[0] or plain_heading(lines[0]) in LABEL_HEADINGS):
            lines = lines[1:]
        self._labels = _devkit_synsets(file, lines) if all(map(str.isdecimal, lines)) else lines

    def labels_of(self, name: str) -> tuple[str, ...]:
        match = re.search(r"(\d+)\.\w+$", name)
        if not (match and IMAGE_NAME.fullmatch(name)):
            return ()
        if (number := int(match[1])) in self._seen or not 0 < number <= len(self._labels):
            raise self._mismatch(f"{name} does not fit")
        self._seen.add(number)
        return (class_name(self._labels[number - 1]),)

    def finish(self) -> None:
        if len(self._seen) != len(self._labels):
            raise self._mismatch(f"the source has {len(self._seen):,} such files")

    def _mismatch(self, problem: str) -> UserError:
        return UserError(
            f"{self._file} has one column, so its {len(self._labels):,} labels should be for files "
            f"numbered from 1, but {problem}. Add a column of file names."
        )


def _refuse_near_twins(file: str, labels: set[str]) -> None:
    """`Cat` beside `cat` is nearly always a slip, but `A` beside `a` is not."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        if any(unicodedata.category(letter) == "Cc" for letter in label):
            raise UserError(f"The label {label!r} in {file} has a control character in it.")
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if seen.setdefault(plain, label) != label:
            raise UserError(
                f"{file} has the labels {seen[plain]!r} and {label!r}. Spell them alike, or if "
                "they are two classes, list the classes with --classes."
            )


def _same_ending(a: str, b: str) -> bool:
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")


def _devkit_synsets(file: Location, numbers: list[str]) -> list[str]:
    """The devkit numbers its classes in an order of its own, which only its meta.mat holds."""
    meta = file.parent / "meta.mat"
    if not meta.exists():
        raise UserError(
            f"{file} is one column of numbers, like ImageNet's devkit file, whose numbers are not "
            "the usual class order. Keep it beside the devkit's meta.mat, or give file names and "
            "class names."
        )
    from scipy.io import loadmat

    try:
        synsets = loadmat(io.BytesIO(meta.read()), simplify_cells=True)["synsets"]
        names = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
        return [names[int(number)] for number in numbers]
    except Exception as error:  # scipy raises many types.
        raise UserError(f"{meta} does not explain the numbers in {file}: {error!r}") from None
