"""Asks whether the classes that were read are plausible, and says how to state another reading."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from data_prep import spelling
from data_prep.layout.pattern import ANY, CLASS, SPLIT, Folder, Layout, layout_option
from data_prep.shard_job import TRAIN
from data_prep.spelling import split_spellings
from vitscale.console import log
from vitscale.data.class_list import WORDNET_ID
from vitscale.errors import UserError, first_few

_COPY = re.compile(r"[\W_]+(copy|backup|bak|old)([\W_]*\d+\)?)?$| \(\d+\)$", re.IGNORECASE)
_MISSING = re.compile(r"NaN|nan|NA|#?N/A|n/a|<NA>|null|NULL|\?")
_LABEL_FILE = re.compile(
    r".*(label|metadata|annotation)s?\.(csv|tsv|jsonl?|parquet)", re.IGNORECASE
)
_FEWEST_SINGLES = 5


class ClassFolders:
    """The class folders of the first split. `folders` has the paths to the images in each."""

    def __init__(self, layout: Layout, folders: Mapping[str, set[Folder]], remedy: str) -> None:
        """`remedy` says how to go on if the folders are not classes."""
        self._folders, self._names, self._remedy = folders, sorted(folders), remedy
        self._above = layout.pattern[: layout.pattern.index(CLASS)]
        self._has_splits = SPLIT in layout.pattern
        self._confirm = f"add {layout_option(*layout.pattern)}"
        self._within = {name: {f[0] for f in folders[name] if f} for name in self._names}

    def check_tars(self, have_side_files: bool) -> None:
        """For classes that are all tars."""
        names = self._names
        ends = [m for name in names if (m := re.fullmatch(r"(.*?)(\d{4,})", name))]
        stems, numbers = {m[1] for m in ends}, sorted(int(m[2]) for m in ends)
        is_series = len(ends) == len(names) > len(stems) == 1 and not re.fullmatch(
            r"n|.*(class|label).*", min(stems), re.IGNORECASE
        )
        count_up = is_series and numbers[0] < 2 and numbers[-1] - numbers[0] < len(names)
        are_numbered = all(re.search(r"\d$", n) and not WORDNET_ID.match(n) for n in names)
        if count_up or spelling.are_numbered_parts(names) or (have_side_files and are_numbered):
            raise self._refusal(
                f"The archives {first_few(names)} look like numbered shards, not classes"
            )
        if is_series and all(end[2].startswith("00") for end in ends):
            self._warn(f"The archives {first_few(names)} may be some of many numbered shards")

    def check(self, files_beside: Collection[str]) -> None:
        """Raises where the reading is almost surely wrong, and warns where it may be."""
        self._check_for_splits()
        self._check_for_copies()
        names = self._names
        if len(names) == 1 and (spelling.is_filler(names[0]) or spelling.split_word(names[0])):
            raise self._refusal(f"All images are in {names[0]}, which would be the only class")
        if len(names) == 1:
            self._warn(f"All images are in {names[0]}, which is the only class")
        elif self._warn_of_groups():
            return
        elif self._are_numbered_batches(files_beside):
            self._warn(f"The classes {first_few(names)} look like the numbers of shards or batches")
        elif spelling.are_images_and_annotations(names) or (
            len(names) == 2 and any(name.lower() in ("images", "imgs") for name in names)
        ):
            self._warn(f"The classes {first_few(names)} look like images beside other material")
        elif spelling.are_versions(names):
            self._warn(f"The classes {first_few(names)} look like versions of the same images")

    def _check_for_splits(self) -> None:
        names, splits = self._names, split_spellings(self._names)
        held = [name for name, split in splits.items() if split != TRAIN]
        mentioned = set(map(spelling.split_word, names))
        if len(splits) > 1 and 2 * len(splits) > len(names):
            problem = f"The folders {first_few(names)} look like splits, but hold no class folders"
            # Only these two are also the names of things.
            if sorted(names) != ["test", "train"] or "--labels FILE" not in self._remedy:
                raise self._refusal(problem)
            self._warn(f"{problem}, so they are read as classes")
        elif splits and len(mentioned) > 1 and None not in mentioned:
            self._warn(f"The classes {first_few(names)} are all named like splits")
        elif len(names) > 1 and held and "invalid" not in map(str.lower, names):
            log.warning(
                "The class %s is named like a split. If it is one, move it out of the source; "
                "if not, %s.",
                *(first_few(held), self._confirm),
            )
        holders = [n for n in names if len(set(split_spellings(self._within[n]).values())) > 1]
        if holders and len(names) > 1:
            inner = (CLASS,) if self._has_splits else (SPLIT, CLASS)
            raise UserError(
                f"{first_few(holders)} would be read as classes, but hold splits of their own.\n"
                f"To take one of them, add {layout_option(*self._above, holders[0], *inner)}; to "
                f"merge them, {layout_option(*self._above, ANY, *inner)}. If they are classes, add "
                f"{layout_option(*self._above, CLASS, *inner[:-1])}."
            )

    def _check_for_copies(self) -> None:
        for name, within in self._within.items():
            others = len(self._names) - 1
            repeated = self._classes_within(name) if within else set()
            if len(repeated) > 1 and 2 * len(repeated) > others:
                raise UserError(
                    f"{name} would become a class, but looks like a copy of the dataset or an "
                    f"archive of many classes: it holds {first_few(sorted(repeated))}.\n"
                    f"Move it away, or take it with {layout_option(*self._above, name, CLASS)}. "
                    f"If it is a class, {self._confirm}."
                )
        if copies := [
            n for n in self._names if _COPY.search(n) and _COPY.sub("", n) in self._folders
        ]:
            log.warning(
                "The class %s looks like a copy of another's folder. If it is, move it out of the "
                "source; if not, %s.",
                *(first_few(copies), self._confirm),
            )

    def _classes_within(self, name: str) -> set[str]:
        found = {part for folder in self._folders[name] for part in folder}
        return {part for part in found if part != name and part in self._folders}

    def _are_numbered_batches(self, files_beside: Collection[str]) -> bool:
        """Numbers alone are often classes, as in GTSRB. img2dataset puts records beside its own."""
        if spelling.are_batches(self._names):
            return True
        are_padded = len(set(map(len, self._names))) == 1 and re.match(r"0\d", self._names[0])
        if are_padded and any(map(_LABEL_FILE.fullmatch, files_beside)):
            return all(map(str.isdigit, self._names))
        if not all(re.fullmatch(r"\d{4,}", name) for name in self._names):
            return False
        has_records = any(f"{name}.parquet" in files_beside for name in self._names)
        return has_records or all(int(name) % 1000 == 0 for name in self._names)

    def _warn_of_groups(self) -> bool:
        """Of classes that hold only folders, unless each has just one, such as cat/images."""
        groups = [name for name in self._names if () not in self._folders[name]]
        # Folders that wrap all of a class, as in amazon/images/mug, are looked through.
        wrappers = {name: _wrappers(self._folders[name]) for name in groups}
        holders: dict[str, list[str]] = defaultdict(list)
        for name, around in wrappers.items():
            depth = len(around)
            for inner in {f[depth] for f in self._folders[name] if f[depth:]} - {name}:
                holders[inner].append(name)
        if 2 * len(groups) <= len(self._names) or len(holders) < 2:
            return False
        around = wrappers[groups[0]]
        if spelling.are_images_and_annotations(holders):
            images = min(name for name in holders if not spelling.is_annotation_folder(name))
            log.warning(
                "The classes hold %s, which look like images beside their annotations. To take "
                "only the images, add %s. To take all, %s.",
                first_few(sorted(holders)),
                layout_option(*self._above, CLASS, *around, images),
                self._confirm,
            )
            return True
        shared = sum(len(each) > 1 for each in holders.values())
        copies = " They may be copies of one dataset." if 2 * shared > len(holders) else ""
        if copies and not self._has_splits:
            as_splits = layout_option(*self._above, SPLIT, *[ANY] * len(around), CLASS)
            copies += f" If they are splits, add {as_splits}."
        log.warning(
            "The classes %s hold no images themselves, only folders such as %s.%s\n"
            "If the inner folders are the classes, add %s, or %s to take only that folder. "
            "If the classes are right, %s.",
            *(first_few(groups), first_few(sorted(holders), 3), copies),
            layout_option(*self._above, ANY, *[ANY] * len(around), CLASS),
            layout_option(*self._above, groups[0], *around, CLASS),
            self._confirm,
        )
        return True

    def _advice(self, problem: str) -> str:
        return f"{problem}.\n{self._remedy} If the classes are right, {self._confirm}."

    def _refusal(self, problem: str) -> UserError:
        return UserError(self._advice(problem))

    def _warn(self, problem: str) -> None:
        log.warning("%s", self._advice(problem))


def _wrappers(folders: set[Folder]) -> Folder:
    """What all of the paths start with, short of the whole of any."""
    depth, first, last = 0, min(folders), max(folders)
    while depth < min(map(len, folders)) - 1 and first[depth] == last[depth]:
        depth += 1
    return first[:depth]


def warn_of_odd_labels(labels: Collection[str], title: str) -> None:
    """Of a table's labels that are probably no classes."""
    missing = [x for x in labels if _MISSING.fullmatch(x) or (x == "-1" and "0" in labels)]
    fractions = [label for label in labels if re.fullmatch(r"-?\d*\.\d*[1-9]\d*", label)]
    if missing:
        log.warning(
            "%s has the label %s, which is read as a class. If it means that there is none, empty "
            "those cells. Or list the classes with --classes.",
            *(title, first_few(sorted(missing))),
        )
    elif 2 * len(fractions) > len(labels) or len(split_spellings(labels)) == len(labels) > 1:
        log.warning(
            "The labels %s of %s look like %s, but each is read as a class. Name another column "
            "with --label-column, or list the classes with --classes.",
            *(first_few(sorted(labels)), title, "measurements" if fractions else "splits"),
        )


def warn_of_class_sizes(counts: Counter[str], remedy: str) -> None:
    """`counts` has the training images of each class."""
    singles = [name for name, count in counts.items() if count == 1]
    if len(counts) == 1:
        log.warning("Every image has the same class, %s. %s", first_few(counts), remedy)
    elif len(singles) >= max(_FEWEST_SINGLES, 0.9 * len(counts)) and not all(
        map(WORDNET_ID.match, singles)
    ):
        log.warning(
            "Nearly every image has a class of its own, such as %s. %s",
            first_few(singles, 3),
            remedy,
        )
