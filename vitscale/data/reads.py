"""Groups batches into reads from storage, and runs the reads in threads ahead of the decoding."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from vitscale.data.feed import AnyFeed, Fetched

_PARALLEL_READS = 3


class Task(NamedTuple):
    """One batch: `spans[part]`. All of `spans` are fetched together, as read number `read`."""

    read: int
    spans: list[Any]
    part: int


def tasks(feed: AnyFeed, spans: Iterable[Any]) -> Iterator[Task]:
    """A task for each span, in order.

    Those at the same place in the steps of a window share a read.
    """
    if feed.window is None:
        yield from (Task(read, [span], 0) for read, span in enumerate(spans))
        return
    (steps, batch_size), numbers = feed.window, itertools.count()
    for _, window in itertools.groupby(spans, lambda span: span.start // (steps * batch_size)):
        reads: dict[int, tuple[int, list[range]]] = {}
        found = []
        for span in window:
            if (place := span.start % batch_size) not in reads:
                reads[place] = next(numbers), []
            read, together = reads[place]
            found.append(Task(read, together, len(together)))
            together.append(span)
        yield from found


def look_ahead(feed: AnyFeed) -> int:
    """The batches that one decoder has in hand: a whole read, and the start of the next ones."""
    return (feed.window.steps if feed.window else 1) + 2


class Fetcher:
    """Runs a feed's reads in background threads."""

    def __init__(self, feed: AnyFeed) -> None:
        self._feed, self._threads = feed, ThreadPoolExecutor(_PARALLEL_READS)
        self._reads: dict[int, Future[list[Fetched]]] = {}

    def start(self, task: Task) -> Callable[[], Fetched]:
        """Start a task's read, and return a function that waits for its samples.

        A read's tasks come in order.
        """
        if task.part == 0:
            self._reads[task.read] = self._threads.submit(self._feed.fetch_together, task.spans)
        is_last = task.part == len(task.spans) - 1
        read = self._reads.pop(task.read) if is_last else self._reads[task.read]
        return lambda: read.result()[task.part]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
