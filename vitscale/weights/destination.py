"""A new folder of weights, written so that an interruption neither passes for it nor blocks it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from vitscale.errors import UserError
from vitscale.storage.locations import Location, is_partial_file

_UNFINISHED = "UNFINISHED.json"  # Lists the files that are being written.


def check_free(folder: Location) -> list[str]:
    """Refuses a folder with anything but what an interrupted write left, and returns its names."""
    names, left = list(folder.entries()), _unfinished_files(folder)
    others = [name for name in names if name not in left and not is_partial_file(name)]
    if others or (folder.exists() and not folder.is_folder()):
        raise UserError(f"{folder} is not empty. Choose a new folder.")
    return names


def check_finished(folder: Location) -> None:
    if not all((folder / name).exists() for name in _unfinished_files(folder)):
        raise UserError(f"{folder} is unfinished. Repeat the export or import that was writing it.")


@contextmanager
def new_folder(folder: Location, names: list[str]) -> Iterator[None]:
    """A context for writing the files `names`. The last one written must be needed for loading."""
    for name in check_free(folder):
        if name != _UNFINISHED:
            (folder / name).remove()
    (folder / _UNFINISHED).write(json.dumps(names).encode())
    yield
    (folder / _UNFINISHED).remove()


def _unfinished_files(folder: Location) -> list[str]:
    marker = folder / _UNFINISHED
    return [_UNFINISHED, *json.loads(marker.read())] if marker.exists() else []
