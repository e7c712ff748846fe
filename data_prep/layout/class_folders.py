"""Stops where the folders that would become the classes could as well be something else."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from data_prep import spelling
from data_prep.ambiguity import AmbiguousError, Readings
from data_prep.layout.pattern import ANY, CLASS, SPLIT, Folder, Layout
from data_prep.shard_job import ShardJob
from data_prep.sources.selection import literal_pattern
from vitscale.console import counted, log
from vitscale.data.class_list import WORDNET_ID
from vitscale.errors import UserError, first_few

_COPY = re.compile(r"[\W_]+(copy|backup|bak|old)([\W_]*\d+\)?)?$| \(\d+\)$", re.IGNORECASE)
_FEWEST_SINGLES = 5


class ClassFolders:
    """The class folders of the first split."""

    def __init__(self, job: ShardJob, layout: Layout, folders: Collection[Folder]) -> None:
        """Find the classes among `folders`: all those of the source that directly hold images."""
        self._job, self._layout, self._folders = job, layout, folders
        self._below: dict[str, set[Folder]] = defaultdict(set)  # The paths to each class's images.
        for folder in folders:
            split, name, below, _ = layout.locate(folder)
            if name and split == layout.split_names[0]:
                self._below[name].add(below)
        self._names = sorted(self._below)
        self._above = layout.pattern[: layout.pattern.index(CLASS)]
        self._confirmed = {"If they are the classes": {"layout": "/".join(layout.pattern)}}

    def check_contents(self) -> None:
        """Stop if a class folder holds a dataset and not images, as it may be something else."""
        names = self._names
        inner = {name: _inner_names(self._below[name]) - {name} for name in names}
        bare = [name for name in names if () not in self._below[name]]
        suspects = [name for name in names if self._holds_a_dataset(name, inner[name])]
        if 2 * len(bare) > len(names) and len(set().union(*map(inner.__getitem__, bare))) > 1:
            suspects = suspects or bare
        if not suspects:
            return
        name, within = suspects[0], sorted(inner[suspects[0]])
        around = _wrappers(self._below[name])
        any_around = (ANY,) * len(around)
        has_splits = len(spelling.split_spellings(within)) > 1
        classes = (SPLIT, CLASS) if has_splits and SPLIT not in self._above else (CLASS,)
        patterns = [(ANY, *any_around, *classes), (name, *around, *classes)]
        if SPLIT not in (*self._above, *classes):
            patterns.append((SPLIT, *any_around, CLASS))
        if has_splits:
            patterns.append((CLASS, *any_around, SPLIT))
        elif all(inner[each] == inner[name] for each in names):
            patterns.append((CLASS, *around, max(within, key=spelling.is_image_folder)))
        readings = self._described([(*self._above, *pattern) for pattern in patterns])
        if 2 * len(suspects) < len(names):
            readings |= self._without(suspects)
        raise AmbiguousError(
            self._job,
            f"The classes would be {first_few(names)}, but {name} holds the folders "
            f"{first_few(within)}.",
            readings | self._confirmed,
        )

    def check_names(self, counts: Counter[str], look_like_shards: bool, others: Readings) -> None:
        """Stop if the classes' names do not say what their images show.

        `others` are the readings without classes.
        """
        names = self._names
        generic = list(filter(spelling.is_generic, names))
        if look_like_shards or 2 * len(generic) > len(names) or _are_storage_keys(names):
            problem = "name splits, batches or kinds of files rather than what the images show"
        elif are_nearly_all_single(counts):
            problem = "nearly all hold just one image"
        else:
            odd = [name for name in names if self._is_no_class(name)]
            if odd:
                evidence = f"The folder {first_few(odd)} would become a class, and may be none."
                raise AmbiguousError(self._job, evidence, self._without(odd) | self._confirmed)
            return
        evidence = f"The folders {first_few(names)} would become the classes, but {problem}."
        raise AmbiguousError(self._job, evidence, {**others, **self._confirmed})

    def _is_no_class(self, name: str) -> bool:
        is_copy = _COPY.search(name) and _COPY.sub("", name) in self._below
        return bool(is_copy) or spelling.means_no_label(name) or name.lower() in ("images", "imgs")

    def _holds_a_dataset(self, name: str, within: set[str]) -> bool:
        """Whether a class folder holds splits, or most of the other classes."""
        parts = {part for folder in self._below[name] for part in folder}
        repeated = (parts & self._below.keys()) - {name}
        has_splits = len(set(spelling.split_spellings(within).values())) > 1
        return has_splits or (len(repeated) > 1 and 2 * len(repeated) > len(self._names) - 1)

    def _described(self, patterns: list[Folder]) -> dict[str, Mapping[str, Any]]:
        """The readings of the patterns that give any classes, each under what it gives."""
        readings: dict[str, Mapping[str, Any]] = {}
        for pattern in map("/".join, patterns):
            with suppress(UserError):
                layout = Layout.of_pattern(pattern, self._folders, self._job.split)
                placed = {folder: layout.place(folder)[1] for folder in self._folders}
                if names := sorted(set(filter(None, placed.values()))):
                    used = counted(sum(map(bool, placed.values())), "folder")
                    splits = first_few(layout.split_names, 3)
                    result = f"For the classes {first_few(names, 3)} in {splits}, from {used}"
                    readings.setdefault(result, {"layout": pattern})
        return readings

    def _without(self, names: list[str]) -> dict[str, Mapping[str, Any]]:
        above = "".join("/*" if x in (SPLIT, ANY) else literal_pattern(x) for x in self._above)
        patterns = (f"!{above}{literal_pattern(name)}" for name in names)
        return {f"To leave out {first_few(names)}": {"include": (*self._job.include, *patterns)}}


def are_nearly_all_single(counts: Counter[str]) -> bool:
    """Whether nearly every image has a class of its own, as with ids and captions."""
    singles = [name for name, count in counts.items() if count == 1]
    is_most = len(singles) >= max(_FEWEST_SINGLES, 0.9 * len(counts))
    return is_most and not all(map(WORDNET_ID.match, singles))


def warn_of_one_class(counts: Counter[str]) -> None:
    if len(counts) == 1:
        log.warning("Every training image has the same class, %s.", first_few(counts))


def are_numbered_shards(names: Collection[str], have_side_files: bool) -> bool:
    """Whether archives are named like shards: 00000 and 00001, or sa_000020 and sa_000097."""
    if any(map(WORDNET_ID.match, names)) or not all(re.search(r"\d$", name) for name in names):
        return False
    stems = {name.rstrip("0123456789") for name in names}
    is_series = len(stems) == 1 and not re.search("class|label", min(stems), re.IGNORECASE)
    is_padded = all(re.search(r"(?<!\d)00\d{2,}$", name) for name in names)
    return have_side_files or (is_series and is_padded)


def _are_storage_keys(names: Collection[str]) -> bool:
    """Whether names are storage keys, such as the first digits of hashes, or thousands.

    Other numbers are often classes.
    """
    if len(names) > 1 and all(re.fullmatch(r"\d+000", name) for name in names):
        return True
    is_hex = all(re.fullmatch(r"[0-9a-f]{2,3}", name) for name in names)
    forms = (r"\d+[a-f]", r"[a-f]+\d")
    are_mixed = all(any(re.match(form, name) for name in names) for form in forms)
    return is_hex and are_mixed and len(set(map(len, names))) == 1


def _inner_names(folders: set[Folder]) -> set[str]:
    """The folders in a class. Those that wrap all of it, as in amazon/images/mug, do not count."""
    depth = len(_wrappers(folders))
    return {folder[depth] for folder in folders if folder[depth:]}


def _wrappers(folders: set[Folder]) -> Folder:
    """What all of the paths start with, short of the whole of any."""
    depth, first, last = 0, min(folders), max(folders)
    while depth < min(map(len, folders)) - 1 and first[depth] == last[depth]:
        depth += 1
    return first[:depth]
