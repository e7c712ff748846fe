"""--include: picks a source's files by patterns of their paths."""

import fnmatch
import glob
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from braceexpand import braceexpand

from vitscale.errors import UserError

EVERYTHING = "*"  # It changes no selection, and states that all files of it are wanted.


class Selection:
    """The files that the patterns of --include pick.

    A pattern fits the end of a file's or a folder's path, or with a leading / all of it. A file is
    picked if it fits a plain pattern, or there is none, and fits none that starts with !.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        self._wanted = _compiled(p for p in patterns if p != EVERYTHING and not p.startswith("!"))
        self._unwanted = _compiled(p[1:] for p in patterns if p.startswith("!"))

    def picks(self, name: str, archive: str = "") -> bool:
        """Whether a file is picked. `archive` is the path of the archive that holds it."""
        paths = [f"/{path}/" for path in (name, archive) if path]
        if self._unwanted and any(map(self._unwanted.match, paths)):
            return False
        return self._wanted is None or any(map(self._wanted.match, paths))


def literal_pattern(path: str) -> str:
    """The pattern that fits only this path from the top of the source."""
    return "/" + re.sub("[{}]", "?", glob.escape(path))


def pattern_apart(path: str, namesake: str) -> str:
    """A pattern for what sets a file apart from its namesake: a folder, an extension or a word."""
    own, other = PurePosixPath(path), PurePosixPath(namesake)
    if folders := [name for name in own.parent.parts if name not in other.parent.parts]:
        return f"{literal_pattern(folders[0])[1:]}/*"
    if own.stem == other.stem:
        return f"*{own.suffix}"
    if own.stem.startswith(other.stem):
        return f"*{own.stem.removeprefix(other.stem).rstrip('0123456789_-')}*"
    if own.stem.endswith(other.stem):
        return f"{own.stem.removesuffix(other.stem)}*"
    word = next((w for w in re.findall(r"[^\W\d_]+", own.stem) if w not in namesake), own.stem)
    return f"{word}*" if own.stem.startswith(word) else f"*{word}*"


def _compiled(patterns: Iterable[str]) -> re.Pattern[str] | None:
    forms = []
    for pattern in patterns:
        try:
            expanded = list(braceexpand(pattern, escape=False))
        except ValueError:
            raise UserError(f"The braces of --include {pattern} do not match.") from None
        for each in expanded:
            path = re.sub(r"^\./", "/", each).replace("**/", "*").rstrip("/")
            forms.append(fnmatch.translate(f"{path}/*" if path.startswith("/") else f"*/{path}/*"))
    return re.compile("|".join(forms), re.IGNORECASE) if forms else None
