"""Lists a source and settles how it is read, for the scan and for --dry-run."""

from collections.abc import Iterator

from data_prep.labels.labelling import Labelling
from data_prep.labels.numbering import Numbering
from data_prep.layout.pattern import Layout
from data_prep.layout.survey import Survey
from data_prep.shard_job import TRAIN, VAL, ShardJob
from data_prep.sources.selection import Selection
from data_prep.sources.source import Piece, Source
from vitscale.data.class_list import read_class_list
from vitscale.errors import UserError


class Reading:
    """Take all of `pieces`, and then `conclude`."""

    def __init__(self, job: ShardJob) -> None:
        self._job, self.source, self.survey = job, Source.of(job), Survey(job)
        self._listed = read_class_list(job.classes) if job.classes else None
        self.numbering = Numbering.of(job, self._listed)
        self.survey.known_classes = self.numbering.classes
        self._labelling = (
            Labelling(job, self.source, self.numbering.classes) if job.labels else None
        )
        self.labelled: list[Piece] = []  # With --labels, every piece, in order.

    def pieces(self) -> Iterator[tuple[Piece, bytes | None]]:
        include = self._job.include
        selection = Selection(include)
        for piece, copy in self.source.pieces(skip=self._job.root):
            if include and not selection.picks(piece.name, piece.home):
                continue
            self.survey.add(piece)
            if self._labelling:
                self.labelled.append(piece)
            yield piece, copy

    def conclude(self) -> Layout:
        """Raises for a reading that cannot be right, and warns of one that may not be."""
        job, survey = self._job, self.survey
        if survey.has_labelled_shards and not job.unlabelled:
            self.numbering = self.numbering.for_shards(self.source.label_names, self._listed)
        elif self._labelling and not survey.has_labelled_shards:
            self.labelled = self._labelling.attach(self.labelled, survey)
        has_parquet = any(shard.kind == "parquet" for shard in survey.shards.values())
        if job.label_columns and not (job.labels or has_parquet):
            raise UserError("--label-column needs --labels, or a source of parquet files.")
        if job.label_separator and not (job.labels or survey.has_labelled_shards):
            raise UserError("--label-separator needs --labels, or a source that carries labels.")
        layout, found = survey.conclude()
        if self.numbering.is_filter and not (survey.has_labelled_shards or job.existing()):
            self.numbering = self.numbering.for_folders(set().union(*found.values()))
        self.numbering.check(job, found)
        if job.val_per_class and (TRAIN not in layout.split_names or VAL in layout.split_names):
            raise UserError(
                "--val-per-class makes val from train, so it needs a train and no val split."
            )
        return layout
