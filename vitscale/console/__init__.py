"""What a person sees: a live bar in a terminal, plain lines in a log file, and no secrets."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from vitscale.console.redaction import redact
from vitscale.errors import escaped

log = logging.getLogger("vitscale")

_PLAIN_LINE_SECONDS = 15
_COLOUR_OR_CURSOR_UP = re.compile(r"\x1b\[[\d;]*[mA]")  # As libraries print them.


def printable(text: str) -> str:
    """The text without the secrets in URLs, or the control characters that names may hold."""
    return escaped(redact(_COLOUR_OR_CURSOR_UP.sub("", text)), keep="\n\t")


class _Filtered:
    """A standard stream through which only printable text passes."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        rest = text.lstrip("\r")  # Libraries' progress bars return to the start of the line.
        self.unfiltered.write(text[: len(text) - len(rest)] + printable(rest))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clock = "" if sys.stderr.isatty() else time.strftime("%Y-%m-%d %H:%M:%S ")
        level = "Warning: " if record.levelno >= logging.WARNING else ""
        # Looked up for each line: a live bar swaps sys.stderr to print above itself.
        with suppress(OSError):  # A closed terminal or pipe must not end the work.
            sys.stderr.write(f"{clock}{level}{printable(record.getMessage())}\n")


def show_log(leader: bool = True) -> None:
    """Print vitscale's log, and from now on make all that the process prints `printable`.

    Ranks other than the leader log only warnings.
    """
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and not isinstance(stream, _Filtered):
            setattr(sys, name, _Filtered(stream))
    log.handlers = [_Stderr()]
    log.setLevel(logging.INFO if leader else logging.WARNING)
    log.propagate = False


@contextmanager
def progress(
    title: str,
    total: int | None,
    done: int = 0,
    plain_lines: bool = True,
    in_bytes: bool = False,
    shown: bool = True,
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the count. Without a terminal it logs a line at times."""
    if shown and sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich import progress as bars
        from rich.console import Console

        columns: list[bars.ProgressColumn | str] = [
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn() if in_bytes else bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(),
            "left",
        ]
        console = Console(file=getattr(sys.stderr, "unfiltered", sys.stderr))
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    first, started = done, time.monotonic()
    printed, show = started, byte_size if in_bytes else "{:,}".format

    def advance(amount: int) -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        if shown and plain_lines and done > first and now - printed >= _PLAIN_LINE_SECONDS:
            printed = now
            text = show(done)
            if total and done <= total:
                left = (total - done) * (now - started) / (done - first)
                text += f" of {show(total)}, {duration(left)} left"
            log.info("%s: %s", title, text)

    yield advance


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def byte_size(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
