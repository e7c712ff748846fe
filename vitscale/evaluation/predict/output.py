"""The table that `predict --out` writes, and beside it the hidden folder that lets it resume."""

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

from pydantic import Field

from vitscale.errors import UserError, escaped
from vitscale.evaluation.parts import PartWriter
from vitscale.evaluation.predict.parts import Part, PartStore
from vitscale.evaluation.predict.predictor import Prediction
from vitscale.evaluation.predict.tables import Columns, as_utf8, write_unreadable, writer_for
from vitscale.evaluation.reuse import check_unchanged
from vitscale.storage.documents import Document
from vitscale.storage.locations import Location, StorageError
from vitscale.weights.description import ModelInfo

_SHOWN_ERRORS = 20
_REMEDY = "Choose another --out, or add --overwrite."


class Record(Document):
    """predictions.json: a table's settings, and a summary of the last one that was finished."""

    FILE: ClassVar = "predictions.json"
    FORMAT: ClassVar = "vitscale-predictions"
    VERSION: ClassVar = 1

    settings: dict[str, Any]
    # The rest describes the last table that was finished.
    images: str | None = None  # A hash of the parts' names.
    checksums: dict[str, str] = Field(default={})  # The SHA-256 of each file written, by name.
    labelled: int = 0
    unreadable: int = 0
    first_errors: list[str] = Field(default=[])

    @property
    def dependencies(self) -> dict[str, Any]:
        """The settings, in which a field that a later release added to models has its default."""
        model = {key: self.settings.get(key) for key in ("architecture", "preprocessing")}
        info = ModelInfo.model_validate({**model, "loss": "softmax", "classes": []})
        return self.settings | info.model_dump(mode="json", include=set(model))


@dataclass(frozen=True)
class Output:
    """The files of `predict --out`: the table, the list of unreadable files, and the parts."""

    table: Location

    @property
    def unreadable(self) -> Location:
        """The list of unreadable files.

        The extension stays in the name, so that a.csv and a.jsonl each have their own.
        """
        return self.table.parent / f"{self.table.name}.unreadable.csv"

    @property
    def work(self) -> Location:
        return self.table.parent / f".{self.table.name}.vitscale"

    @property
    def parts(self) -> PartStore:
        return PartStore(self.work / "parts")

    def check(self, settings: dict[str, Any], overwrite: bool) -> Record:
        """Refuses to replace anything but this command's own results, unless told to."""
        if self.table.is_folder():
            raise UserError(f"{self.table} is a folder. Give --out the name of a file.")
        record = Record(settings=settings)
        if overwrite:
            return record
        if Record.is_in(self.work) and (self.table.exists() or self.parts.folder.exists()):
            record = Record.read(self.work)
            state = "holds" if self.table.exists() else "has unfinished"
            subject = f"{self.table} {state} predictions"
            check_unchanged(subject, record.dependencies, settings, _REMEDY)
        for file in (self.table, self.unreadable):
            if file.exists() and _checksum(file.open()) != record.checksums.get(file.name):
                raise UserError(f"{file} exists, and is not as this command wrote it. {_REMEDY}")
        return record

    def is_current(self, record: Record, parts: Sequence[Part]) -> bool:
        """Whether the table has a lasting result for each of these images."""
        is_same = record.images == _identity(parts) and all(part.is_stamped for part in parts)
        return is_same and not record.unreadable and self.table.exists()

    def publish(
        self, settings: dict[str, Any], parts: Sequence[Part], columns: Columns, writer: PartWriter
    ) -> Record:
        """Joins the parts. Wherever it is cut off, what it has written is known to be its own."""
        record = Record(settings=settings, images=_identity(parts))

        def predictions() -> Iterator[Prediction]:
            return (each for part in parts for each in self.parts.predictions(part))

        def rows() -> Iterator[list[Any]]:
            for each in predictions():
                if not each.error:
                    record.labelled += 1
                    yield columns.row(each)
                    continue
                record.unreadable += 1
                if record.unreadable <= _SHOWN_ERRORS:
                    record.first_errors.append(_describe_error(each))

        place = self.parts.folder.url if self.table.is_local else tempfile.gettempdir()
        writer.check()
        try:
            with tempfile.TemporaryDirectory(dir=place) as scratch:
                drafts = {self.table: Path(scratch, "table")}
                writer_for(self.table.name)(drafts[self.table], columns.names, rows())
                if record.unreadable:
                    drafts = {self.unreadable: Path(scratch, "unreadable"), **drafts}
                    write_unreadable(drafts[self.unreadable], predictions())
                for file, draft in drafts.items():
                    with draft.open("rb") as content:
                        os.fsync(content.fileno())
                        record.checksums[file.name] = _checksum(content)
                writer.check()
                self.table.remove()
                self.unreadable.remove()
                record.write(self.work)
                for file, draft in drafts.items():
                    file.take(draft)
        except OSError as error:
            writer.check()
            raise StorageError(
                f"Cannot put {self.table} together in {place}: {error.strerror}. The predictions "
                "are kept: run the command again."
            ) from None
        return record


def _describe_error(found: Prediction) -> str:
    return escaped(as_utf8(f"  {found.name}: {found.error}"))


def _identity(parts: Sequence[Part]) -> str:
    return hashlib.sha256("".join(part.name for part in parts).encode()).hexdigest()[:24]


def _checksum(file: IO[bytes]) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
