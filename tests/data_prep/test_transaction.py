"""Whatever happens between an interruption and the rerun, the result is that of a fresh run."""

import contextlib
import gzip
import itertools
import os
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_prep import attempts, pipeline
from data_prep.shard_job import ShardJob
from data_prep.stages import merge, write
from data_prep.verify import verify
from tests.support.archives import class_tars, tar_of, zip_of
from tests.support.pictures import encode, picture, write_files
from tests.support.shards import checksums
from tests.support.sources import classes_by_file, images_at, trees_under
from vitscale.data.manifest import Dataset, Manifest
from vitscale.errors import UserError
from vitscale.runs import lock
from vitscale.storage.locations import Location


class Killed(BaseException):
    pass


def shard_until(job, writes, monkeypatch):
    """Stop at a write or a deletion, as a kill does. Returns whether it was stopped."""
    counter = itertools.count()

    def dying(method):
        def replacement(file, *arguments):
            if "/_lock/" not in file.url and next(counter) >= writes:
                if arguments and file.is_local:
                    write_files(Path(file.parent.url), {".0123.partial": b"half"})
                raise Killed
            return method(file, *arguments)

        return replacement

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", dying(Location.write))
        patch.setattr(Location, "remove", dying(Location.remove))
        try:
            pipeline.shard(job)
        except Killed:
            return True
    return False


OPTIONS = {
    "seed": [0, 1],
    "short_side": [None, 12],
    "val_per_class": [0, 1],
    "min_per_class": [0, 5],
    "shard_samples": [4, 7],
    "split": [None, "train", "extra"],
    "scratch": [None, "scratch"],
    "exclude": [(), ("test",)],
    "labels": [None, "labels.csv"],
    "classes": [None, "classes.txt"],
}
CHANGES = [
    *("nothing", "an image", "an image's folder"),
    *(f"the file of {option}" for option in ("exclude", "labels", "classes")),
    *OPTIONS,
]


class Inputs:
    """A source, a label file, a class list, images to exclude and options, which all change."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.form = rng.choice(["folder", "tar", "gz", "zip", "class tars"])
        self.files = {f"{'abc'[n % 3]}/{n}.bmp": self.image() for n in range(15)}
        self.excluded = rng.choice(list(self.files.values()))
        self.labels = {name.partition("/")[2]: rng.choice("ab") for name in self.files}
        self.classes = b"b\na"
        self.options = {option: values[0] for option, values in OPTIONS.items()}
        self.written = {}
        for option in rng.sample(list(OPTIONS), 2):
            self.change(option)

    def image(self):
        """All have one size, so that no change shows in the sizes."""
        return encode(picture(self.rng.randrange(10**9), (16, 16)), "BMP")

    def change(self, kind):
        """`kind` is one of CHANGES."""
        name = self.rng.choice(list(self.files))
        if kind == "an image":
            self.files[name] = self.image()
        elif kind == "an image's folder":
            self.files["cab"["abc".index(name[0])] + name[1:]] = self.files.pop(name)
        elif kind == "the file of exclude":
            self.excluded = self.files[name]
        elif kind == "the file of labels":
            self.labels = {file: self.rng.choice("ab") for file in self.labels}
        elif kind == "the file of classes":
            self.classes = self.classes[::-1]
        elif kind in OPTIONS:
            others = [value for value in OPTIONS[kind] if value != self.options[kind]]
            self.options[kind] = self.rng.choice(others)

    def job(self, dataset):
        files = dict(sorted(self.files.items()))
        packed = {
            "folder": lambda: {f"source/{name}": data for name, data in files.items()},
            "class tars": lambda: {f"source/{n}": data for n, data in class_tars(files).items()},
            "tar": lambda: {"source": tar_of(files)},
            "gz": lambda: {"source": gzip.compress(tar_of(files), mtime=0)},
            "zip": lambda: {"source": zip_of(files)},
        }[self.form]()
        packed["test/0.bmp"], packed["classes.txt"] = self.excluded, self.classes
        packed["labels.csv"] = "\n".join(map(",".join, self.labels.items())).encode()
        for name in self.written.keys() - packed.keys():
            (self.folder / name).unlink()
        changed = {name: data for name, data in packed.items() if self.written.get(name) != data}
        for name in changed:  # As `cp -p` does, this keeps the time of modification.
            os.utime(write_files(self.folder, {name: changed[name]}) / name, (0, 0))
        self.written = packed
        source, dataset = str(self.folder / "source"), str(self.folder / dataset)
        return ShardJob(source=source, dataset=dataset, **self.options)


@pytest.mark.parametrize("seed", range(3 * len(CHANGES)))
def test_a_rerun_after_any_change_equals_a_fresh_run_or_is_refused(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(
        "data_prep.stages.publish.contact_sheet",
        lambda data, split: data.fingerprint(split).encode(),
    )
    monkeypatch.setattr(os, "fsync", lambda file: None)
    rng = random.Random(seed)
    inputs, out = Inputs(tmp_path, rng), tmp_path / "out"
    last = CHANGES[seed % len(CHANGES)]
    for _ in range(rng.randint(0, 2)):
        with contextlib.suppress(UserError):
            shard_until(inputs.job("out"), rng.randrange(35), monkeypatch)
        for kind in rng.choices(CHANGES, k=rng.randint(0, 3)):
            inputs.change(kind)
    # The last change comes alone, so that no other hides it, and once there is work to reuse.
    if (option := last.removeprefix("the file of ")) != last:
        inputs.options[option] = OPTIONS[option][1]
    if not (out / "manifest.json").exists():
        with contextlib.suppress(UserError):
            shard_until(inputs.job("out"), rng.randrange(12, 20), monkeypatch)
    inputs.change(last)
    committed = (out / "manifest.json").read_bytes() if (out / "manifest.json").exists() else None

    def outcome(dataset):
        try:
            pipeline.shard(inputs.job(dataset))
        except UserError as error:
            return str(error)
        return checksums(tmp_path / dataset)

    rerun, fresh = outcome("out"), outcome("fresh")
    if committed and rerun != fresh:  # Then the dataset was finished, and can only gain a split.
        now = (out / "manifest.json").read_bytes()
        assert (now == committed) == isinstance(rerun, str)
    else:
        assert rerun == fresh
        assert isinstance(fresh, str) or not list(tmp_path.glob("scratch/*"))


@pytest.mark.slow
def test_a_kill_at_every_write_leaves_nothing_in_the_way(tmp_path, monkeypatch):
    source = str(write_files(tmp_path / "source", trees_under("train", "val")))
    pipeline.shard(ShardJob(source=source, dataset="fresh"))
    job = ShardJob(source=source, dataset="out")
    for writes in itertools.count():
        if not shard_until(job, writes, monkeypatch):
            break
        pipeline.shard(job)
        assert checksums(tmp_path / "out") == checksums(tmp_path / "fresh"), writes
        assert not (tmp_path / "out/_work").exists()
        shutil.rmtree(tmp_path / "out")
    assert writes > 20


def test_an_archive_that_is_replaced_after_the_scan_is_not_misread(tmp_path):
    (tmp_path / "source").write_bytes(tar_of(images_at("elm/", "oak/")))
    job = ShardJob(source="source", dataset="out")
    pipeline.run_stage(job, "scan", workers=1)
    (tmp_path / "source").write_bytes(tar_of(images_at("oak/", "elm/")))
    with pytest.raises(UserError, match="has changed since it was listed"):
        pipeline.run_stage(job, "check", workers=1)


@pytest.mark.slow
def test_a_file_that_changes_on_s3_is_read_again(s3, tmp_path):
    def put(seed):
        for name in ("elm", "oak"):
            Location.of(f"{s3}/source/{name}/0.bmp").write(
                encode(picture((seed, ord(name[0]))), "BMP")
            )

    job = ShardJob(source=f"{s3}/source", dataset=f"{s3}/out")
    put(0)
    for stage in pipeline.STAGES[:-1]:
        pipeline.run_stage(job, stage, workers=1)
    put(1)
    assert pipeline.shard(job) == pipeline.shard(ShardJob(source=job.source, dataset="fresh"))
    assert not (job.root / "_work").exists()


def test_a_second_command_is_refused_while_the_first_lives(cli, images, monkeypatch):
    monkeypatch.setattr("vitscale.runs.lock.BEAT_SECONDS", 0.1)
    with attempts.locked(ShardJob(source=str(images), dataset="out")):
        assert "Another command is writing" in cli("shard", images, "out", expect=2).err
    cli("shard", images, "out", "--workers=1")


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.slow
def test_a_command_that_wakes_after_losing_the_lock_writes_nothing(
    tmp_path, monkeypatch, request, remote
):
    """It is suspended inside each of its writes in turn, while another command runs to its end."""
    monkeypatch.setattr(lock.RunLock, "_is_gone", lambda *arguments: True)
    monkeypatch.setattr(os, "fsync", lambda file: None)
    monkeypatch.setattr("data_prep.stages.publish.contact_sheet", lambda data, split: b"")
    source = str(write_files(tmp_path / "source", trees_under("train")))
    expected = pipeline.shard(ShardJob(source=source, dataset="fresh", short_side=12))
    place, verb = (request.getfixturevalue("s3"), "create") if remote else (tmp_path, "write")
    original = getattr(Location, verb)
    for writes in itertools.count():
        first = ShardJob(source=source, dataset=f"{place}/out-{writes}")
        counter, finished = itertools.count(), []

        def suspended(file, data, first=first, counter=counter, finished=finished, writes=writes):
            if "/_lock/" not in file.url and next(counter) == writes:
                finished.append(pipeline.shard(first.model_copy(update={"short_side": 12})))
            return original(file, data)

        with monkeypatch.context() as patch, contextlib.suppress(attempts.SupersededError):
            patch.setattr(Location, verb, suspended)
            pipeline.shard(first)
        if not finished:
            break
        assert Manifest.read(first.root) == expected, writes
        assert not verify(Dataset.open(first.root))
    assert writes > (0 if remote else 15)


def test_a_later_chain_of_jobs_ends_the_earlier_unless_their_splits_differ(tmp_path):
    def job(name, **options):
        source = write_files(tmp_path / name, trees_under(name))
        return ShardJob(source=str(source), dataset="out", **options)

    first, second, other = job("a"), job("b", scratch="scratch"), job("c", split="val")
    for stage in ("scan", "check", "plan"):
        for each in (first, other):
            pipeline.run_stage(each, stage, workers=1)
    pipeline.run_stage(second, "scan", workers=1)
    with pytest.raises(UserError, match="Another command has taken over"):
        pipeline.run_stage(first, "write", workers=1)
    for each, stages in ((other, pipeline.STAGES[3:]), (second, pipeline.STAGES[1:])):
        for stage in stages:
            pipeline.run_stage(each, stage, workers=1)
    found = classes_by_file(tmp_path / "out")
    assert {split: min(files)[0] for split, files in found.items()} == {"train": "b", "val": "c"}
    assert not (tmp_path / "out/_work").exists()


def test_many_copies_are_not_held_in_memory_and_have_a_limit(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    files = dict.fromkeys(
        (f"oak/{n}.png" for n in range(150)), encode(Image.fromarray(noise), "PNG")
    )
    job = ShardJob(source=str(write_files(tmp_path / "source", files)), dataset="out")
    for stage in pipeline.STAGES[:3]:
        pipeline.run_stage(job, stage, workers=1)
    monkeypatch.setattr(write, "_READ_BYTES", 500_000)
    tracemalloc.start()
    pipeline.run_stage(job, "write", workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, files.values())) / 5
    monkeypatch.setattr(merge, "MAX_COPIES", 100)
    with pytest.raises(UserError, match="over 100 copies of one image"):
        pipeline.shard(job)
