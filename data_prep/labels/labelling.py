"""Finds the files that --labels names, and gives each image of the wanted splits its rows."""

import hashlib
from collections import defaultdict
from pathlib import PurePosixPath

from braceexpand import braceexpand

from data_prep.labels.files import LabelFile
from data_prep.labels.matching import LabelColumn, LabelTable, is_column_of_labels
from data_prep.labels.tables import Row, file_key
from data_prep.layout.pattern import Folder, Layout, chosen_splits, folder_of, named_splits
from data_prep.layout.survey import Survey
from data_prep.shard_job import TRAIN, ShardJob
from data_prep.sources.source import Piece, Source
from data_prep.spelling import VALIDATION, split_word
from vitscale.console import log
from vitscale.errors import UserError, first_few
from vitscale.storage import tables
from vitscale.storage.locations import Location


def label_files(job: ShardJob) -> dict[Location, bytes]:
    """Those that --labels names by their paths. Otherwise it names files inside the source."""
    if not job.labels or job.labels.startswith("*/"):
        return {}
    try:
        found = Source(job.labels)
        files = [found.folder / name for name, _ in found.files(job.root)]
    except UserError:
        if job.labels.startswith(("/", "~")) or "://" in job.labels:
            raise
        return {}
    if found.given.is_folder():
        raise UserError(f"{found.given} is a folder. --labels takes a file, or a pattern.")
    if found.archive:
        files = [found.archive]
    return {file: tables.read_bytes(file) for file in files}


def labels_key(job: ShardJob) -> list[tuple[str, str]]:
    return [(file.url, hashlib.sha256(data).hexdigest()) for file, data in label_files(job).items()]


class Labelling:
    def __init__(self, job: ShardJob, source: Source, classes: list[str] | None) -> None:
        """`classes` is the dataset's numbering, if it is already fixed."""
        assert job.labels
        self._job, self._source, self._classes = job, source, classes
        self._files = {file: LabelFile(str(file), data) for file, data in label_files(job).items()}
        if not self._files:
            log.info("Looking for %s inside the source.", job.labels)
            source.table_names = list(braceexpand(job.labels.removeprefix("./")))

    def attach(self, pieces: list[Piece], survey: Survey) -> list[Piece]:
        """For each piece, its namesake with labels. This also settles the survey's layout."""
        job, images = self._job, [piece for piece in pieces if piece.kind == "image"]
        if not images:
            survey.find_layout(job.split, by_class=False)  # Says what the source holds instead.
        for name, data in self._source.tables.items():
            self._files[self._source.given / name] = LabelFile(
                f"{name} in {self._source.given}", data
            )
        if not self._files:
            raise UserError(f"--labels {job.labels} does not exist, here or inside the source.")
        keys = {file_key(piece.name) for piece in images}
        (place, first), *others = self._files.items()
        if not others and first.column and is_column_of_labels(first.column, keys):
            column = LabelColumn(place, first.column)
            layout = survey.layout = survey.find_layout(job.split, by_class=False)
            found = {
                piece.name: piece._replace(labels=column.labels_of(piece.name))
                for piece in images
                if _is_candidate(layout, piece)
            }
            column.finish()
        else:
            found = self._matched(images, keys, survey)
        for piece in found.values():
            survey.add_labels(piece)
        return [found.get(piece.name, piece) for piece in pieces]

    def _matched(self, images: list[Piece], keys: set[str], survey: Survey) -> dict[str, Piece]:
        job, whole = self._job, survey.find_layout(None, by_class=False)
        rows = self._rows([f for f in survey.images if whole.locate(f).fit != "omitted"], keys)
        spellings = named_splits(sorted({row.split for row in rows if row.split}))
        # Rows of several splits say which image is in which, whatever the folders say.
        assigns = len(set(spellings.values())) > 1
        if unusual := sorted(word for word in spellings if not split_word(word)):
            log.warning(
                "%s names the unusual split %s, which is kept apart.",
                job.labels,
                first_few(unusual),
            )
        is_list = any(row.labels is None for row in rows)
        only = None if assigns else job.split
        layout = survey.find_layout(only, by_class=False)
        classes = self._class_folders(survey, rows) if is_list else layout
        title = next(iter(self._files.values())).title if len(self._files) == 1 else job.labels
        table = LabelTable(str(title), rows, self._classes, job.label_separator)

        if only and len(spellings) == 1:
            (meant,) = spellings.values()
            present = named_splits(layout.splits or ()).values()
            if not _is_same_split(meant, only) and any(_is_same_split(meant, s) for s in present):
                log.warning("%s seems to be for %s, but is used for %s.", title, meant, only)

        elif not (job.split or layout.splits or assigns) and set(spellings.values()) - {TRAIN}:
            (meant,) = set(spellings.values())
            log.warning(
                "%s seems to be for %s, but its images go into train. Add --split %s, or --split "
                "train if that is right.",
                *(title, meant, meant),
            )

        candidates = [piece for piece in images if _is_candidate(layout, piece)]
        homes = defaultdict(set)
        for piece in candidates if layout.splits and spellings else ():
            homes[file_key(piece.name)].add(layout.place(folder_of(piece))[0])
        found = {}
        for piece in candidates:
            folder = folder_of(piece)
            # Where names repeat between the splits' folders, a row is for its own split's.
            own = layout.place(folder)[0] if len(homes.get(file_key(piece.name), ())) > 1 else None
            fitting = [word for word, split in spellings.items() if _is_same_split(split, own)]
            matched = table.rows_of(piece.name, fitting if own else None)
            name = classes.place(folder)[1]
            labels = {n for row in matched for n in ([name] if row.labels is None else row.labels)}
            splits = {spellings[row.split] for row in matched if row.split and assigns}
            if len(splits) > 1:
                raise UserError(f"{title} puts {piece.name} into {' and '.join(sorted(splits))}.")
            found[piece.name] = piece._replace(
                labels=tuple(sorted(filter(None, labels))), split=min(splits, default=None)
            )
        table.finish(elsewhere=keys if len(candidates) < len(images) else ())
        if is_list:
            layout.levels = classes.levels if classes.splits == layout.splits else layout.levels
        survey.layout = layout
        return self._in_listed_splits(found, layout) if assigns else self._checked(found, layout)

    def _rows(self, folders: list[Folder], keys: set[str]) -> list[Row]:
        """A table in a folder of the source is for that folder, and train.csv for that split."""
        above = {"/".join(folder[:depth]) for folder in folders for depth in range(len(folder) + 1)}
        source = self._source.given if self._source.tables else self._source.folder
        rows = []
        for place, file in self._files.items():
            home = place.parent.url.removeprefix(f"{source.url}/")
            scope = f"{home}/" if home in above and home else ""
            split = split_word(PurePosixPath(place.name).stem)
            rows += [
                row._replace(scope=scope, split=row.split or split)
                for row in file.rows(keys, self._job.label_columns)
            ]
        return rows

    def _class_folders(self, survey: Survey, rows: list[Row]) -> Layout:
        layout = survey.find_layout(None, by_class=True)
        names = {layout.place(folder)[1] for folder in survey.images} - {None}
        if len(names) < 2 and not names.intersection(self._classes or ()):
            raise UserError(
                f"{self._job.labels} has file names, such as {rows[-1].path}, but no labels beside "
                "them, and the files are in no class folders."
            )
        return layout

    def _in_listed_splits(self, found: dict[str, Piece], layout: Layout) -> dict[str, Piece]:
        for name, piece in found.items():
            if piece.labels and piece.split is None:
                found[name] = piece._replace(split=layout.place(folder_of(piece))[0])
        listed = {piece.split: piece.split for piece in found.values() if piece.split}
        only = self._job.split
        chosen = (
            dict.fromkeys(listed, only)
            if only and len(listed) == 1
            else chosen_splits(listed, only)
        )
        layout.listed_splits = sorted(set(filter(None, chosen.values())))
        # An image that no row names is accounted for in the first split.
        return {
            name: piece._replace(
                split=chosen[piece.split] or "" if piece.split else layout.split_names[0]
            )
            for name, piece in found.items()
        }

    def _checked(self, found: dict[str, Piece], layout: Layout) -> dict[str, Piece]:
        labelled = {layout.place(folder_of(piece))[0] for piece in found.values() if piece.labels}
        if labelled and layout.split_names[0] not in labelled:
            raise UserError(
                f"{self._job.labels} names no image of {layout.split_names[0]}. Shard that split "
                f"without this file, and then add --split {min(map(str, labelled))}."
            )
        layout.classless = [split for split in layout.split_names if split not in labelled]
        return found


def _is_candidate(layout: Layout, piece: Piece) -> bool:
    split, _, _, fit = layout.locate(folder_of(piece))
    return bool(split) and (
        fit == "fits" or (fit == "stray" and not (layout.only and layout.splits))
    )


def _is_same_split(one: str, other: str | None) -> bool:
    return one == other or (one in VALIDATION and other in VALIDATION)
