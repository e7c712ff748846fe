"""Matches the rows of label files to a source's images."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Collection

from data_prep.ambiguity import AmbiguousError
from data_prep.labels.names import ImageNames
from data_prep.labels.tables import LABEL_HEADINGS, Row, plain_heading
from data_prep.shard_job import ShardJob
from data_prep.sources.selection import Selection, pattern_apart
from vitscale.console import counted, log
from vitscale.data.class_list import class_name
from vitscale.data.images import IMAGE_NAME
from vitscale.errors import UserError, first_few
from vitscale.storage.locations import Location


def is_column_of_labels(lines: list[str], names: ImageNames) -> bool:
    """Whether the lines are labels, as opposed to a list of files.

    Labels repeat, even if they are numbers that name images.
    """
    if IMAGE_NAME.fullmatch(lines[-1]):
        return False
    return 2 * len({line for line in lines if line in names}) <= len(lines)


class RowMatcher:
    """Finds an image's rows. They may name it without its folder or its extension."""

    def __init__(
        self,
        job: ShardJob,
        title: str,
        rows: list[Row],
        names: ImageNames,
        are_copies: Callable[[str, str], bool],
    ) -> None:
        """Prepare the rows' paths. A row may name several files only if they `are_copies`."""
        self._job, self._title, self._rows = job, title, rows
        self._names, self._are_copies = names, are_copies
        paths = (class_name(names.resolve(row.path)) for row in rows)
        self._paths = [path.replace("\\", "/").removeprefix("./") for path in paths]
        self._by_ending: dict[int, dict[str, list[int]]] = {}
        self._used: dict[int, str] = {}

    def rows_of(self, name: str, splits: Collection[str] | None = None) -> list[Row]:
        """The rows that name an image.

        `splits`, if given, rules out the rows of other splits that have no folder in them.
        """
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
            other = self._used.setdefault(number, name)
            if other != name and not self._are_copies(other, name):
                raise self._two_files(self._paths[number], other, name)
        return [self._rows[number] for number in sorted(rows)]

    def finish(self, is_partial: bool) -> None:
        """Report the rows that matched no image.

        `is_partial` says that only some of the source's images have been asked for.
        """
        if not self._paths:
            raise UserError(f"{self._title} has no row with both a file and a label.")
        if not self._used:
            where = " in the wanted split" if is_partial else ""
            raise UserError(
                f"No file of the source{where} is named in {self._title}, which has "
                f"{first_few(self._paths)}. It needs a column of file names and a column of labels."
            )
        absent = [
            path
            for row, path in enumerate(self._paths)
            if row not in self._used and not (is_partial and path in self._names)
        ]
        if absent and not self._job.include:
            files = counted(len(absent), "file")
            log.warning(
                "%s names %s that the source lacks: %s", self._title, files, first_few(absent)
            )

    def _two_files(self, cell: str, one: str, other: str) -> AmbiguousError:
        readings = {}
        for wanted, unwanted in ((one, other), (other, one)):
            pattern = f"!{pattern_apart(unwanted, wanted)}"
            if not Selection([pattern]).picks(wanted):
                pattern = pattern_apart(wanted, unwanted)
            readings[f"To read files like {wanted}"] = {"include": (*self._job.include, pattern)}
        return AmbiguousError(
            self._job,
            f"{cell} in {self._title} could mean {one} or {other}. If both are wanted, write each "
            "file's path within the source.",
            readings,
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


class LabelColumn:
    """ImageNet's validation labels: line n is for the file whose name ends in the number n."""

    def __init__(self, file: Location, lines: list[str]) -> None:
        self._file, self._seen = file, set[int]()
        while lines and (" " in lines[0] or plain_heading(lines[0]) in LABEL_HEADINGS):
            lines = lines[1:]
        self._labels = _devkit_synsets(file, lines) if all(map(str.isdecimal, lines)) else lines

    def labels_of(self, name: str) -> tuple[str, ...] | None:
        match = re.search(r"(\d+)\.\w+$", name)
        if not (match and IMAGE_NAME.fullmatch(name)):
            return None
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


def _same_ending(a: str, b: str) -> bool:
    return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")


def _devkit_synsets(file: Location, numbers: list[str]) -> list[str]:
    """The WordNet ids for the class numbers of ImageNet's devkit.

    The devkit numbers its classes in an order of its own, which only its meta.mat holds.
    """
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
