"""Finds the images in what `predict` is given: files, folders, archives and datasets."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Literal, NamedTuple

from vitscale.console import counted, log
from vitscale.console.redaction import redact
from vitscale.data.files import ImageFile, Stored
from vitscale.data.images import (
    FORMATS,
    IMAGE_NAME,
    IMAGE_START,
    MAX_BYTES,
    BadImageError,
    check_file_size,
)
from vitscale.data.index import unpack_index
from vitscale.data.index_store import read_index
from vitscale.data.manifest import Dataset, Manifest
from vitscale.data.names import sample_names
from vitscale.data.sources.archives import ARCHIVE_SUFFIX, Member, is_zip, tar_members, zip_members
from vitscale.data.sources.listing import File, describe_file, is_litter, own_manifest, walk
from vitscale.data.sources.parquet import NoImagesError, ParquetImages
from vitscale.errors import UserError, escaped, first_few
from vitscale.storage.locations import Location, MissingFileError

_SNIFFED = 20  # After this many verdicts, the files with one extension are taken to be alike.
_MAX_NESTING = 4


class Entry(NamedTuple):
    """An image, and how to find it again. Entries are written down, so they hold no credentials."""

    name: str
    input: int  # Which of the inputs it is from.
    path: str = ""  # Of its file within that input, or empty for the input itself.
    stamp: str = ""  # It changes when the image may have.
    size: int = 0
    # A member can only be reached by going through its archive, in which it has the number `place`.
    # A range begins at the byte `place` of its file.
    kind: Literal["file", "range", "member"] = "file"
    place: int = 0
    crc: int | None = None
    error: str | None = None


class Inputs:
    """Lists and reads the images of the files, folders, archives and datasets that are named."""

    def __init__(
        self, names: Sequence[str], split: str | None = None, ignored: Sequence[Location] = ()
    ) -> None:
        """Leaves out the `ignored` files: the command's own output, which may lie among images."""
        self.names, self.split = list(names), split
        self._ignored = {file.name: file.resolved() for file in ignored}
        self.places = [Location.of(name) for name in names]
        self._sniffed: Counter[tuple[str, bool]] = Counter()
        self._skipped, self._first_skipped = 0, ""
        self._open: tuple[Location, int, Iterator[Member]] | None = None  # And its next number.
        self._last_container: tuple[int, str, Location] | None = None

    def entries(self) -> Iterator[Entry]:
        """Lists the images input by input: a folder's in name order, and all others as stored."""
        entries = self._entries()
        first = next(entries, None)
        if first:
            yield first
            yield from entries
        if self._skipped:
            others = counted(self._skipped, "file that is no image", "files that are no images")
            log.info("Skipped %s, such as %s.", others, escaped(self._first_skipped))
        if not first:
            raise UserError(
                f"There are no images in {first_few(map(redact, self.names))}. predict reads "
                f"{', '.join(FORMATS)} and HEIC files, also within tar, zip and parquet files."
            )

    def _entries(self) -> Iterator[Entry]:
        if self.split and not any(is_folder(p) and is_dataset(p) for p in self.places):
            raise UserError("--split is for a sharded dataset. Name the split's own folder.")
        for number, (name, place) in enumerate(zip(self.names, self.places, strict=True)):
            given = Entry(redact(name), number)
            if not is_folder(place):
                yield from self._of_named_file(given, place)
            elif is_dataset(place):
                yield from self._of_dataset(given, Dataset.open(place))
            else:
                yield from self._of_folder(given, place)

    def image(self, entry: Entry) -> ImageFile:
        """An entry's image file. Archive members are read here, and most quickly in their order."""
        if entry.error:
            return ImageFile(entry.name, entry.error)
        container = self._container(entry)
        if entry.kind == "member":
            return ImageFile(entry.name, self._member(container, entry))
        start = entry.place if entry.kind == "range" else None
        return ImageFile(entry.name, Stored(container, start, entry.size, entry.crc))

    def _of_named_file(self, given: Entry, place: Location) -> Iterator[Entry]:
        """A named file's entries. Whatever its name, it is an image unless it is an archive."""
        try:
            file = describe_file(place)
        except UserError:  # Reading it gives the cause, or works if a signed URL allows only that.
            yield given
            return
        entry = _described(given, file)
        if _holds_images(file.name) and not entry.error:
            yield from self._of_archive(entry, place)
        else:
            yield _within_limits(entry) if place.is_local or entry.size else entry

    def _of_folder(self, given: Entry, folder: Location) -> Iterator[Entry]:
        prefix = given.name.rstrip("/")
        for file in walk(folder, None, None):
            own = self._ignored.get(file.name.rpartition("/")[2])
            if own and own == (folder / file.name).resolved():
                continue
            entry = _described(Entry(f"{prefix}/{file.name}", given.input, file.name), file)
            if file.kind == "skipped folder":
                log.info("Skipped the folder %s: %s.", escaped(entry.name), file.note)
            elif IMAGE_NAME.fullmatch(file.name) or entry.error:
                yield _within_limits(entry)
            elif _holds_images(file.name):
                yield from self._of_archive(entry, folder / file.name)
            elif self._is_image(entry, (folder / file.name).read, 0, 16):
                yield entry

    def _of_archive(self, archive: Entry, place: Location) -> Iterator[Entry]:
        """An archive's entries.

        One that is damaged counts as an unreadable file, after the images before the damage.
        """
        try:
            for number, member in enumerate(_members(place)):
                entry = archive._replace(name=f"{archive.name}/{member.name}", size=member.size)
                if member.offset is None:
                    entry = entry._replace(kind="member", place=number)
                else:
                    entry = entry._replace(kind="range", place=member.offset)
                if member.read is None:
                    yield entry._replace(error="unreadable (a link to nothing, or a pipe)")
                elif ARCHIVE_SUFFIX.search(member.name):
                    yield entry._replace(error="an archive within another (unpack the outer one)")
                elif IMAGE_NAME.fullmatch(member.name) or _is_parquet(place.name):
                    yield _within_limits(entry)
                elif self._is_image(entry, member.read):
                    yield entry
        except NoImagesError:
            self._note_skipped(archive)
        except UserError as error:
            yield archive._replace(error=str(error))

    def _of_dataset(self, given: Entry, dataset: Dataset) -> Iterator[Entry]:
        """A dataset's entries, each with the name of the file that its sample was made from."""
        split, root = self.split or dataset.held_out_split() or "train", dataset.root
        shards = dataset.split(split).shards
        if not self.split and len(dataset.manifest.splits) > 1:
            log.info("Reading the split %s of %s. --split chooses another.", split, root)
        for shard in shards:
            records = unpack_index(read_index(root, shard), shard.max_labels)
            for name, record in zip(sample_names(root, shard), records, strict=True):
                where = given.input, shard.path, shard.sha256[:16]
                yield Entry(name.source, *where, record.size, "range", record.offset, record.crc)

    def _is_image(self, entry: Entry, read: Callable[..., bytes], *span: int) -> bool:
        """Whether a file whose name does not say so is an image, by its first bytes."""
        extension = entry.name.rpartition(".")[2].lower()
        extension = extension if extension.isalnum() and extension[0].isalpha() else ""
        seen, verdict = self._sniffed, False
        if seen[extension, True] >= _SNIFFED:
            verdict = 0 < entry.size <= MAX_BYTES
        elif 0 < entry.size <= MAX_BYTES and (
            not extension or seen[extension, True] or seen[extension, False] < _SNIFFED
        ):
            try:
                verdict = bool(IMAGE_START.match(read(*span)))
            except UserError:
                return True  # It is then listed as unreadable, and not passed over.
            seen[extension, verdict] += 1
        if not verdict:
            self._note_skipped(entry)
        return verdict

    def _note_skipped(self, entry: Entry) -> None:
        self._skipped, self._first_skipped = self._skipped + 1, self._first_skipped or entry.name

    def _container(self, entry: Entry) -> Location:
        """The file that holds an entry. Neighbours share one, and so its connection."""
        if self._last_container is None or self._last_container[:2] != (entry.input, entry.path):
            root, path = self.places[entry.input], entry.path
            is_absolute = path.startswith("/") or "://" in path  # As an adopted shard's is.
            container = Location(path) if is_absolute else root / path if path else root
            self._last_container = entry.input, path, container
        return self._last_container[2]

    def _member(self, archive: Location, entry: Entry) -> bytes | str:
        if self._open is None or self._open[0] != archive or self._open[1] > entry.place:
            self._open = archive, 0, _members(archive)
        _, following, members = self._open
        self._open = archive, entry.place + 1, members
        try:
            member = next(itertools.islice(members, entry.place - following, None), None)
            if member and member.read and entry.name.endswith(f"/{member.name}"):
                return member.read()
        except MissingFileError:
            pass
        except UserError as error:
            archive.size()  # If the credentials have expired, this ends the job.
            return str(error)
        raise UserError(f"{archive} changed while it was read. Run the command again.")


def is_folder(place: Location) -> bool:
    """Whether a place is a folder that can be searched.

    A web server cannot be, and a store that refuses says so when the file is read.
    """
    with suppress(UserError):
        return not place.url.startswith(("http://", "https://")) and place.is_folder()
    return False


def is_dataset(folder: Location) -> bool:
    return Manifest.is_in(folder) and own_manifest(folder) is not None


def is_single_image(place: Location) -> bool:
    return not (_holds_images(place.name) or is_folder(place))


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _holds_images(name: str) -> bool:
    return bool(ARCHIVE_SUFFIX.search(name)) or _is_parquet(name)


def _described(entry: Entry, file: File) -> Entry:
    error = f"unreadable ({file.note})" if file.kind == "unreadable" else None
    return Entry(*entry[:3], file.stamp, file.size or 0, error=error)


def _within_limits(entry: Entry) -> Entry:
    try:
        check_file_size(entry.size)
    except BadImageError as error:
        return entry._replace(error=entry.error or str(error))
    return entry


def _members(archive: Location) -> Iterator[Member]:
    if _is_parquet(archive.name):
        table = ParquetImages(archive.open(), str(archive))
        for group in range(len(table.row_group_sizes())):
            for name, image, *_ in table.rows(group):
                yield Member(name, len(image), None, image.__bytes__)
    else:
        yield from _unpacked(archive, archive.open(), 0, "")


def _unpacked(archive: Location, file: IO[bytes], start: int, prefix: str) -> Iterator[Member]:
    """An archive's members.

    An archive within an uncompressed tar is entered, as ImageNet's tars of classes are.
    """
    title = f"{archive}/{prefix}".rstrip("/")
    depth = sum(bool(ARCHIVE_SUFFIX.search(part)) for part in prefix.split("/"))
    for member in (zip_members if is_zip(file) else tar_members)(file, title):
        name = prefix + member.name
        offset = None if member.offset is None else start + member.offset
        if is_litter(member.name):
            continue
        if offset is not None and ARCHIVE_SUFFIX.search(name) and depth < _MAX_NESTING:
            yield from _unpacked(archive, archive.open(offset, member.size), offset, f"{name}/")
        else:
            yield member._replace(name=name, offset=offset)
