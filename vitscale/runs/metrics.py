"""metrics.jsonl: one object for each logged step, each step once."""

import json
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vitscale.console import counted, log
from vitscale.errors import VitscaleError
from vitscale.storage.locations import Location, MissingFileError

Row = dict[str, Any]
_UPLOAD_SECONDS = 30
_TAIL_BYTES = 8192
_ROW_START = b'{"step": '


def read_metrics(file: Location) -> list[Row]:
    return _rows_and_other_lines(file)[0]


def last_row(file: Location) -> Row:
    """The last row, or an empty one. Only the end of the file is read."""
    try:
        size = file.size()
        rows, _ = _parsed(file.read(max(0, size - _TAIL_BYTES), size) if size else b"")
    except MissingFileError:
        return {}
    return rows[-1] if rows else {}


def _rows_and_other_lines(file: Location) -> tuple[list[Row], list[bytes]]:
    return _parsed(file.read() if file.exists() else b"")


def _parsed(text: bytes) -> tuple[list[Row], list[bytes]]:
    rows, others = [], []
    for line in text.splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if _is_row(row):
            rows.append(row)
        elif row is not None or not _ROW_START.startswith(line[: len(_ROW_START)].strip(b"\0")):
            others.append(line)  # It is neither blank, nor a row that a kill has torn.
    return rows, others


def _is_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and isinstance(row.get("step"), int)
        and row.keys() >= {"loss", "time"}
        and all(isinstance(value, int | float | None) for value in row.values())
    )


class MetricsFile:
    """Writes a run's metrics.jsonl.

    A disk gets each row at once. An object store gets the whole file now and then.
    """

    def __init__(self, file: Location, step: int, check_lock: Callable[[], None]) -> None:
        """Continue after `step`. Later rows are dropped, since their steps will run again."""
        rows, others = _rows_and_other_lines(file)
        self.rows = [row for row in rows if step and row["step"] <= step]
        self._others = b"".join(line + b"\n" for line in others)
        if others:
            lines = counted(len(others), "line")
            log.warning("%s has %s that no run wrote: kept at its top, and not used.", file, lines)
        self._file, self._uploaded, self._check_lock = file, -1, check_lock
        self._uploading, self._closed = threading.Lock(), threading.Event()
        self._upload()
        if not file.is_local:
            threading.Thread(target=self._upload_at_times, daemon=True).start()

    def add(self, row: Row) -> None:
        self.rows.append(row := _without_nans(row))
        if self._file.is_local:
            try:
                self._file.append(_lines([row]))
            except MissingFileError:
                self._check_lock()  # Which knows what has become of the folder.
                raise

    def complete(self, values: Row) -> None:
        """Add to the last row. `rows` is then a new list."""
        with self._uploading:
            self.rows = [*self.rows[:-1], self.rows[-1] | _without_nans(values)]
            self._uploaded = -1
        self._upload()

    def flush(self) -> None:
        if self._file.is_local:
            self._file.append(b"", durably=True)
        else:
            self._upload()

    def close(self) -> None:
        self._closed.set()

    def _upload(self) -> None:
        with self._uploading:
            if (count := len(self.rows)) != self._uploaded:
                self._file.write(self._others + _lines(self.rows[:count]))
                self._uploaded = count

    def _upload_at_times(self) -> None:
        while not self._closed.wait(_UPLOAD_SECONDS):
            with suppress(VitscaleError):  # The next checkpoint insists, and reports a failure.
                self._check_lock()
                self._upload()


def _without_nans(row: Row) -> Row:
    return {key: value if math.isfinite(value) else None for key, value in row.items()}


def _lines(rows: list[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
