"""Errors that the command line reports in a few lines and an exit code, with no traceback."""

import difflib
import re
from collections.abc import Iterable
from typing import Self

# Control characters, line separators, and the marks that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class VitscaleError(Exception):
    """A failure whose message names the cause. Trying again may help."""

    exit_code = 1
    on_all_ranks = False  # Whether the leader is known to raise it too, and so to report it.

    def everywhere(self) -> Self:
        """Marks it as an error that every rank raises."""
        self.on_all_ranks = True
        return self


class UserError(VitscaleError):
    """Input that cannot work. The message names the cause and the remedy."""

    exit_code = 2


class DamagedFileError(UserError):
    """A stored file that is not what was written."""


class UnhealthyRunError(VitscaleError):
    """Raised when a guard ended the run, and would end it at the same place again."""

    exit_code = 3
    on_all_ranks = True


class Stopped(VitscaleError):
    """Raised when the run was asked to stop, and saved first."""

    exit_code = 75  # EX_TEMPFAIL
    on_all_ranks = True


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def escaped(text: str, keep: str = "") -> str:
    """The text with control characters spelled out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def first_few(names: Iterable[str], limit: int = 5) -> str:
    """The first few of a list that may be long."""
    listed = list(names)
    rest = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return escaped(", ".join(listed[:limit])) + rest
