"""Finds the image that a table's cell names, however the table spells it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote

from data_prep.spelling import file_key
from vitscale.data.images import IMAGE_NAME

_UPLOAD_PREFIX = re.compile(r".*/[0-9a-f]{8}(-[0-9a-f]{4,12})*[-_](?=[^/]+$)")
_WHOLE_NUMBER = re.compile(r"(\d{1,18})(\.0+)?")


class ImageNames:
    """The names of a source's images."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._keys = set(map(file_key, paths))
        self._by_number = defaultdict(list)
        for key in self._keys:
            if key.isdecimal() and _WHOLE_NUMBER.fullmatch(key):
                self._by_number[int(key)].append(key)

    def __contains__(self, cell: str) -> bool:
        return self.has_exactly(cell) or self.has_exactly(self.resolve(cell))

    def has_exactly(self, cell: str) -> bool:
        return file_key(cell) in self._keys

    def resolve(self, cell: str) -> str:
        """The cell as the source spells it.

        Servers quote a path, wrap it in a URL, or put a random id before an upload's name.
        Spreadsheets drop a number's leading zeros.
        """
        if "?" not in cell and self.has_exactly(cell):
            return cell
        if number := _WHOLE_NUMBER.fullmatch(cell):
            fitting = self._by_number.get(int(number[1]), ())
            return fitting[0] if len(fitting) == 1 else cell
        path, _, query = cell.partition("?")
        forms = [*(value for _, value in parse_qsl(query) if IMAGE_NAME.fullmatch(value))]
        forms += [unquote(path), _UPLOAD_PREFIX.sub("", f"/{unquote(path)}")]
        return next(filter(self.has_exactly, forms), cell)
