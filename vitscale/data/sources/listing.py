"""Walks a source's folders. Each file has a stamp that changes when its content may have."""

import itertools
import os
import re
import sqlite3
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from vitscale.data.manifest import ATTEMPTS, LOCK, WORK_FOLDER, Manifest
from vitscale.errors import UserError, VitscaleError
from vitscale.storage.locations import Location, MissingFileError

_OS_JUNK = re.compile(r"/(\.(?!\./)|(__macosx|thumbs\.db|desktop\.ini|@eadir|lost\+found)/)", re.I)
_SCRATCH = re.compile(r"vitscale-[0-9a-f]{20}")
# What the various stores call a file's version or time.
_STAMP_FIELDS = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "last_modified", "mtime")
_SORTED_IN_MEMORY = 2000  # A folder with more entries is sorted in a temporary file.


class File(NamedTuple):
    """An entry of a folder's listing."""

    name: str
    size: int = 0
    stamp: str = ""
    kind: Literal["file", "folder", "linked folder", "unreadable", "skipped folder"] = "file"
    note: str = ""  # Why it is unreadable or skipped.


def is_litter(name: str) -> bool:
    """Whether a path is of the kind that operating systems leave among a user's files."""
    return bool(_OS_JUNK.search(f"/{name}/"))


def describe_file(file: Location) -> File:
    if file.is_local:
        return _local_file(file.name, Path(file.url))
    return _Remote(file.url).described()


def has_changed(file: Location, stamp: str) -> bool:
    """Whether a file no longer has this stamp.

    Some stores describe a file differently by itself and in its folder's listing.
    """
    if describe_file(file).stamp == stamp:
        return False
    listed = () if file.is_local else _entries(file.parent)
    return not any((entry.name, entry.stamp) == (file.name, stamp) for entry in listed)


def own_manifest(folder: Location) -> Manifest | None:
    try:
        return Manifest.read(folder)
    except UserError:
        return None  # Someone else's manifest.json.


def walk(root: Location, skip: Location | None, depth: int | None) -> Iterator[File]:
    """Every file in the order of names, and each folder that is not entered, but for `skip`."""
    unlisted = {_real_path(skip), _real_path(skip / WORK_FOLDER)} if skip else set()
    entered = {_real_path(root)}
    # For each folder on the way down: its name, its real path, and its remaining entries.
    stack = [("", _real_path(root), iter(_entries(root)))]
    links: list[int] = []  # The places in the stack that were reached through a link.
    while stack:
        prefix, above, remaining = stack[-1]
        if (entry := next(remaining, None)) is None:
            stack.pop()
            links = [place for place in links if place < len(stack)]
            continue
        name = prefix + entry.name
        if entry.kind in ("file", "unreadable"):
            yield entry._replace(name=name)
            continue
        folder, is_link = root / name, entry.kind == "linked folder"
        real = _real_path(folder) if is_link else f"{above}/{entry.name}"
        too_deep = depth is not None and len(stack) > depth
        if too_deep or real in unlisted or _SCRATCH.fullmatch(entry.name):
            continue
        if is_link and any(f"{path}/".startswith(f"{real.rstrip('/')}/") for _, path, _ in stack):
            yield File(name, kind="skipped folder", note="it links to a folder above it")
        elif is_link and links and real in entered:  # Folders that link to each other.
            yield File(name, kind="skipped folder", note="it links to a folder already read")
        elif _is_dataset(folder, inside := _entries(folder)):
            yield File(name, kind="skipped folder", note="it was written by vitscale")
        else:
            entered.add(real)
            if is_link:
                links.append(len(stack))
            stack.append((f"{name}/", real, iter(inside)))


def _is_dataset(folder: Location, inside: Iterable[File]) -> bool:
    """Whether a folder is a finished dataset, an unfinished one, or one's work in progress."""
    telling = (ATTEMPTS, LOCK, WORK_FOLDER, Manifest.FILE)
    names = {entry.name for entry in inside if entry.name in telling}
    if folder.name == WORK_FOLDER:
        return bool(names & {ATTEMPTS, LOCK})
    if WORK_FOLDER in names and _is_dataset(folder / WORK_FOLDER, _entries(folder / WORK_FOLDER)):
        return True
    return Manifest.FILE in names and own_manifest(folder) is not None


def _real_path(folder: Location) -> str:
    return os.path.realpath(folder.url) if folder.is_local else folder.url


def _entries(folder: Location) -> Iterable[File]:
    if not folder.is_local:
        return _sorted(file for file in _Remote(folder.url).listed() if not is_litter(file.name))
    try:
        with os.scandir(folder.url) as found:
            return _sorted(_local_file(e.name, e) for e in found if not is_litter(e.name))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}") from None


def _sorted(files: Iterator[File]) -> Iterable[File]:
    first = list(itertools.islice(files, _SORTED_IN_MEMORY))
    if len(first) < _SORTED_IN_MEMORY:
        return sorted(first)
    try:
        return _SortedOnDisk(itertools.chain(first, files))
    except sqlite3.OperationalError as error:
        raise VitscaleError(
            f"Cannot sort a large folder's names: {error}. Set TMPDIR to a folder that has room."
        ) from None


class _SortedOnDisk:
    """Files sorted in an unnamed database, which cannot outlive the process and caches 256 kB."""

    def __init__(self, files: Iterator[File]) -> None:
        self._database = database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        database.execute("PRAGMA cache_size = -256")
        database.execute(
            "CREATE TABLE files (name, size, stamp, kind, note, PRIMARY KEY (name, kind)) "
            "WITHOUT ROWID"
        )
        # These bytes sort as the names do, also for a name that is not UTF-8.
        rows = ((file.name.encode(errors="surrogatepass"), *file[1:]) for file in files)
        database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def __iter__(self) -> Iterator[File]:
        for name, *rest in self._database.execute("SELECT * FROM files ORDER BY name"):
            yield File(name.decode(errors="surrogatepass"), *rest)


def _local_file(name: str, path: os.DirEntry[str] | Path) -> File:
    try:
        about = path.stat()
    except OSError as error:  # A link to nothing, or to itself.
        return File(name, kind="unreadable", note=str(error.strerror))
    if stat.S_ISDIR(about.st_mode):
        return File(name, kind="linked folder" if path.is_symlink() else "folder")
    if not stat.S_ISREG(about.st_mode):
        return File(name, kind="unreadable", note="a pipe, a socket or a device")
    # Copying and unpacking can preserve the time of modification, but not that of the change.
    return File(name, about.st_size, f"{about.st_mtime_ns:x}-{about.st_ctime_ns:x}")


class _Remote(Location):
    """A store's listings with all their details, retried as its other requests are."""

    def listed(self) -> Iterator[File]:
        def listing(fs: Any, path: str) -> list[File]:
            found = fs.ls(path, detail=True)
            return [self._file(entry) for entry in found if entry["name"].rstrip("/") != path]

        with suppress(MissingFileError):
            is_s3 = self.url.startswith(("s3://", "s3a://"))
            yield from self._page_by_page() if is_s3 else self._try("list", listing)

    def _page_by_page(self) -> Iterator[File]:
        """List an S3 folder a page at a time.

        s3fs would hold all of a folder's listing, at about 1 kB for each file.
        """
        following: dict[str, str] = {}

        def ask(fs: Any, path: str) -> dict[str, Any]:
            bucket, key, _ = fs.split_path(path)
            folder = {"Bucket": bucket, "Prefix": key and f"{key}/", "Delimiter": "/"}
            return fs.call_s3("list_objects_v2", **folder, **following, **fs.req_kw) | folder

        while True:
            page = self._try("list", ask)
            start = len(page["Prefix"])
            for each in page.get("CommonPrefixes", ()):
                if name := each["Prefix"][start:-1]:
                    yield File(name, kind="folder")
            for each in page.get("Contents", ()):
                if name := each["Key"][start:]:  # A console marks a folder with an empty name.
                    yield File(name, each["Size"], each["ETag"])
            if not page["IsTruncated"]:
                return
            following["ContinuationToken"] = page["NextContinuationToken"]

    def described(self) -> File:
        return self._file(self._try("find", lambda fs, path: fs.info(path)))

    @staticmethod
    def _file(entry: dict[str, Any]) -> File:
        name = entry["name"].rstrip("/").rpartition("/")[2]
        if entry["type"] == "directory":
            return File(name, kind="folder")
        stamp = next((entry[field] for field in _STAMP_FIELDS if entry.get(field)), "")
        return File(name, entry["size"], str(stamp))
