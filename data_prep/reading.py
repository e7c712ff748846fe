"""Lists a source and settles how it is read, for the scan and for --dry-run."""

from collections.abc import Iterator

from data_prep.groups import check_group_columns, find_group_pattern
from data_prep.labels.labelling import Labelling
from data_prep.labels.numbering import Numbering
from data_prep.layout.pattern import Layout, folder_of
from data_prep.layout.survey import Survey
from data_prep.record import makes_val
from data_prep.shard_job import NONE, TRAIN, VAL, ShardJob
from data_prep.sources.selection import Selection
from data_prep.sources.source import Piece, Source
from data_prep.spelling import split_spellings
from vitscale.data.class_list import read_class_list
from vitscale.errors import UserError, first_few

_SAMPLED_IMAGES = 100_000  # The first so many are searched for groups.


class Reading:
    """One pass over a source. Take all of `pieces`, and then `conclude`."""

    def __init__(self, job: ShardJob) -> None:
        self._job, self.source = job, Source.of(job)
        self._listed = read_class_list(job.classes) if job.classes else None
        self.numbering = Numbering.of(job, self._listed)
        classes = self.numbering.classes
        self.survey = Survey(job, self.source, classes)
        self._labelling = Labelling(job, self.source, classes) if job.tables else None
        self.labelled: list[Piece] = []  # With --labels or --split-list, every piece, in order.
        self._sample: list[Piece] = []

    def pieces(self) -> Iterator[tuple[Piece, bytes | None]]:
        job, selection = self._job, Selection(self._job.include)
        room = _SAMPLED_IMAGES if makes_val(job, [TRAIN]) or job.group_pattern else 0
        for piece, copy in self.source.pieces(skip=job.root):
            inner_archive = "" if self.source.archive else piece.home
            if job.include and not selection.picks(piece.name, inner_archive):
                continue
            self.survey.add(piece)
            if self._labelling:
                self._labelling.add(piece, copy)
                self.labelled.append(piece)
            if len(self._sample) < room and piece.kind == "image":
                self._sample.append(piece)
            yield piece, copy

    def conclude(self) -> Layout:
        """Settle the layout.

        Raises for a reading that cannot be right, or that is one of several.
        """
        job, survey = self._job, self.survey
        self._check_options()
        layout, found = self._read_shards() if survey.has_labelled_shards else self._read_images()
        if self.numbering.is_filter and not (survey.has_labelled_shards or job.existing()):
            self.numbering = self.numbering.for_folders(set().union(*found.values()))
        self.numbering.check(job, found)
        if job.val_per_class and (TRAIN not in layout.split_names or VAL in layout.split_names):
            raise UserError(
                "--val-per-class makes val from train, so it needs a train and no val split."
            )
        return layout

    def _check_options(self) -> None:
        job, survey = self._job, self.survey
        has_parquet = any(shard.kind == "parquet" for shard in survey.shards.values())
        if job.label_columns and not (job.labels or has_parquet):
            raise UserError("--label-column needs --labels, or a source of parquet files.")
        if not (job.labels or survey.has_labelled_shards):
            if job.label_separator:
                raise UserError(
                    "--label-separator needs --labels, or a source that carries labels."
                )
            if job.group_column not in (None, NONE):
                raise UserError(
                    f"The column of groups, {job.group_column}, needs a table in --labels. For "
                    "paths use --group-pattern, and for no groups --group-column none."
                )
        if (job.value_maps or job.present_column) and not job.tables:
            raise UserError("--map-value and --present-column need --labels.")

    def _read_shards(self) -> tuple[Layout, dict[str, set[str]]]:
        """The layout of labelled shards. Their classes are known only once they have been read."""
        job, layout = self._job, self.survey.layout_of_shards()
        if not job.unlabelled:
            self.numbering = self.numbering.for_shards(self.source.label_names, self._listed)
        for shard in self.survey.shards.values():
            if shard.kind == "parquet" and layout.place(folder_of(shard))[0] == TRAIN:
                self._check_other_columns(shard)
                break
        return layout, {}

    def _check_other_columns(self, shard: Piece) -> None:
        columns = self.source.parquet_table(shard).other_columns()
        for name, cells in columns.items() if NONE not in self._job.split_lists else ():
            if 1 < len(values := set(cells)) == len(split_spellings(values)):
                raise UserError(
                    f"The column {name} of {shard.name} says {first_few(sorted(values))}, but all "
                    "its images would go into train. Save each split as a file of its name, or to "
                    "train on them all, add --split-list none."
                )
        check_group_columns(self._job, shard.name, columns)

    def _read_images(self) -> tuple[Layout, dict[str, set[str]]]:
        job, survey, labelling = self._job, self.survey, self._labelling
        sample = self._sample
        if labelling:
            layout, revised = labelling.attach(survey)
            self.labelled = [revised.get(piece.name, piece) for piece in self.labelled]
            sample = [revised.get(piece.name, piece) for piece in sample]
            survey.add_labelled(revised.values())
        else:
            layout = survey.read_folders(job.split)
        found = survey.conclude(layout)
        if NONE not in job.split_lists and not (labelling and labelling.lists_the_images):
            survey.check_split_lists(layout, labelling.file_names if labelling else ())
        places = {folder: layout.place(folder) for folder in set(map(folder_of, sample))}
        classes = {}
        for piece in sample:
            split, name = places[folder_of(piece)]
            labels = piece.labels if job.tables else name
            if labels is not None and (split if piece.split is None else piece.split) == TRAIN:
                classes[piece.name] = labels
        layout.group_pattern = find_group_pattern(job, classes, makes_val(job, layout.split_names))
        return layout, found
