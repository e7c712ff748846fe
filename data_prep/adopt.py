"""Makes a dataset of existing WebDataset shards, which stay where and as they are.

Each shard is read to check its images and find their offsets, and the findings are kept
until all are done, so an interrupted job resumes. Broken samples are left out of the index.
"""

import hashlib
from collections import Counter
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from pydantic import BaseModel

from data_prep import attempts
from data_prep.images import MIN_SIDE, decode_fully
from data_prep.labels.numbering import Numbering
from data_prep.layout.pattern import Layout, folder_of
from data_prep.pool import run_tasks
from data_prep.scaling import DeepImages, refuse_unscaled
from data_prep.shard_job import ShardJob, content_key, read_json, write_json
from data_prep.sources.archives import TAR_SUFFIX, is_compressed
from data_prep.sources.listing import File, own_manifest
from data_prep.sources.source import Piece, Source
from data_prep.sources.webdatasets import Label, is_webdataset, webdataset_records
from data_prep.stages.check import LeftOut
from data_prep.stages.publish import discard_work, new_split, publish
from data_prep.stages.write import Receipt, write_index
from vitscale.console import log
from vitscale.data.class_list import read_class_list
from vitscale.data.images import BadImageError, check_file_size
from vitscale.data.index import Entry
from vitscale.data.manifest import HELD_OUT_SPLITS, Manifest, Split
from vitscale.errors import UserError
from vitscale.storage.locations import Location


class Tar(NamedTuple):
    file: Location
    name: str
    size: int
    split: str
    stamp: str = ""

    def findings(self, job: ShardJob) -> Location:
        return job.work / content_key([self.file.url, self.size, self.split, self.stamp])


class Findings(BaseModel):
    sha256: str
    entries: list[tuple[int, int, int, bool]] = []  # Index entries, less their labels.
    labels: list[list[Label]] = []
    sizes: list[tuple[int, int]] = []
    rejected: list[LeftOut] = []
    deep: DeepImages = DeepImages()


def adopt(job: ShardJob, workers: int = 1) -> Manifest:
    source = Source(job.source)
    with attempts.locked(job):
        if attempts.finish_published(job, lambda: content_key(_tar_files(source))):
            return Manifest.read(job.root)
        return _adopt(job, source, workers)


def _adopt(job: ShardJob, source: Source, workers: int) -> Manifest:
    listed = read_class_list(job.classes) if job.classes else None
    own = own_manifest(source.folder)
    numbering = Numbering.of(job, listed).for_shards(own.classes if own else None, listed)
    files = _tar_files(source)
    tars = _tars(job, source, files)
    sizes = {number: tar.size for number, tar in enumerate(tars)}
    run_tasks("index", partial(_examine, job, tars), sizes, workers, in_bytes=True)

    found: dict[str, set[str]] = {tar.split: set() for tar in tars}
    deep = []
    for tar in tars:
        findings = _read(job, tar)
        found[tar.split].update(numbering.name(n) for row in findings.labels for n in row)
        deep.append(findings.deep)
    refuse_unscaled(job, DeepImages.merged(deep))
    numbering = numbering.model_copy(update={"is_filter": False, "dropped": []})
    numbering.check(job, found)
    classes = numbering.ordered(set().union(*found.values()))
    splits = {}
    for name in found:
        if not found[name]:
            raise UserError(f"No sample of {name} in {source.given} has a usable image and label.")
        splits[name] = _index(job, [tar for tar in tars if tar.split == name], numbering, classes)
    rejected = (file for tar in tars for file in _read(job, tar).rejected)
    attempts.begin(job)
    attempts.record(job, inputs=content_key(files), publishing=list(splits))
    manifest = publish(job, classes, [], splits, rejected, [], own.intensity if own else None)
    discard_work(job)
    return manifest


def is_sorted(neighbours: int, alike: int, class_counts: list[int]) -> bool:
    """Whether far more neighbouring samples share a class than chance would have."""
    chance = sum(count**2 for count in class_counts) / sum(class_counts) ** 2
    expected = chance * neighbours
    return alike > max(1.25 * expected, expected + 4 * (expected * (1 - chance)) ** 0.5 + 2)


def _tar_files(source: Source) -> list[File]:
    files = [file for file in source.listing() if TAR_SUFFIX.search(file.name)]
    if unreadable := [file for file in files if file.kind == "unreadable"]:
        raise UserError(f"Cannot read {source.folder / unreadable[0].name}: {unreadable[0].note}.")
    return [file for file in files if file.kind == "file"]


def _tars(job: ShardJob, source: Source, files: list[File]) -> list[Tar]:
    pieces = [Piece(file.name, file.size, "webdataset", stamp=file.stamp) for file in files]
    if not pieces:
        raise UserError(f"There are no .tar shards at {source.given}.")
    layout = Layout.of_shards({folder_of(piece) for piece in pieces}, job.split)
    job.check_free(layout.split_names, copying=False)
    tars = [
        Tar(source.folder / piece.name, piece.name, piece.size, split, piece.stamp)
        for split in layout.split_names
        for piece in pieces
        if layout.place(folder_of(piece))[0] == split
    ]
    if not is_webdataset(tars[0].file.open(), str(tars[0].file)):
        raise UserError(
            f"{tars[0].file} has no samples with an image and a label (.cls, or label in .json). "
            "If it is a tar of one class's images, use: vitscale shard"
        )
    return tars


def _read(job: ShardJob, tar: Tar) -> Findings:
    return Findings(**read_json(tar.findings(job)))


def _examine(job: ShardJob, tars: list[Tar], number: int) -> None:
    tar = tars[number]
    if tar.findings(job).exists():
        return
    file = tar.file.open()
    if is_compressed(file):
        raise UserError(
            f"{tar.file} is compressed, so it cannot be read in ranges. Use: vitscale shard"
        )
    findings = Findings(sha256=hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]
    for record in webdataset_records(file, str(tar.file)):
        try:
            if not record.image or record.image.offset is None:
                raise BadImageError("not an image", "the sample has no image member")
            if not record.labels:
                raise BadImageError("no class", "it has no label")
            check_file_size(record.image.size)
            decoded = decode_fully(record.data, MIN_SIDE)
            if decoded.span:
                raise BadImageError(
                    "no intensity range", "only `vitscale shard` scales such pixels"
                )
        except BadImageError as error:
            name = f"{tar.name}/{record.image.name if record.image else record.key}"
            findings.rejected.append(LeftOut(tar.split, name, error.reason, error.detail))
            continue
        findings.entries.append(
            Entry.of(record.image.offset, record.data, [], not decoded.is_plain)[:4]
        )
        findings.labels.append(record.labels)
        findings.sizes.append(decoded.size)
        if decoded.depth:
            findings.deep.add(f"{tar.name}/{record.image.name}", decoded.depth)
    write_json(tar.findings(job), findings.model_dump())


def _index(job: ShardJob, tars: list[Tar], numbering: Numbering, classes: list[str]) -> Split:
    numbers = {name: number for number, name in enumerate(classes)}
    receipts: list[Receipt] = []
    counts, alike, split = [0] * len(classes), 0, tars[0].split
    for tar in tars:
        findings = _read(job, tar)
        labels = [sorted({numbers[numbering.name(n)] for n in row}) for row in findings.labels]
        if not labels:
            continue
        for label in (label for row in labels for label in row):
            counts[label] += 1
        alike += sum(a[0] == b[0] for a, b in pairwise(labels))
        entries = [Entry(*entry, row) for entry, row in zip(findings.entries, labels, strict=True)]
        path = tar.file.url.removeprefix(f"{job.root.url}/")
        name = f"_indexes/{split}-{len(receipts):06d}"
        shard = write_index(job.root, name, entries, path, tar.size, findings.sha256)
        short, long = Counter(map(min, findings.sizes)), Counter(map(max, findings.sizes))
        receipts.append(Receipt(key=name, shard=shard, short_sides=short, long_sides=long))
    shuffled = not is_sorted(sum(r.shard.samples - 1 for r in receipts), alike, counts)
    if not shuffled and split not in HELD_OUT_SPLITS:
        log.warning(
            "The %s shards are sorted by class. Training will still be shuffled, but with a "
            "request for every image, which is slow on S3. `vitscale shard` makes shuffled copies.",
            split,
        )
    return new_split(receipts, counts, duplicates=0, shuffled=shuffled)
