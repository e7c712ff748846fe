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

from data_prep import attempts, merge, pipeline, shards
from data_prep.job import ShardJob
from tests.support.archives import class_tars, tar_of, zip_of
from tests.support.pictures import encode, picture, write_files
from tests.support.shards import checksums
from tests.support.sources import classes_by_file, images_at, trees_under
from vitscale.errors import UserError
from vitscale.storage import Location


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


class Inputs:
    """A source, a label file, a class list, images to exclude and options, which all change."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.form = rng.choice(["folder", "tar", "gz", "zip", "class tars"])
        self.files = {f"{'abc'[n % 3]}/{n}.bmp": self.image() for n in range(15)}
        self.excluded = rng.choice(list(self.files.values()))
        self.labels = {name.partition("/")[2]: rng.choice("ab") for name in self.files}
        self.options = {"shard_samples": 4}
        self.written = {}
        for _ in range(2):
            self.change_option()

    def image(self):
        """All have one size, so that no change shows in the sizes."""
        return encode(picture(self.rng.randrange(10**9), (16, 16)), "BMP")

    def change_option(self):
        choices = {
            "seed": [0, 1],
            "short_side": [None, 12],
            "val_per_class": [0, 1],
            "shard_samples": [4, 7],
            "split": [None, "train", "extra"],
            "scratch": [None, str(self.folder / "scratch")],
            "exclude": [(), (str(self.folder / "test"),)],
            "labels": [None, str(self.folder / "labels.csv")],
            "classes": [None, str(self.folder / "classes.txt")],
        }
        key = self.rng.choice(list(choices))
        self.options[key] = self.rng.choice([v for v in choices[key] if v != self.options.get(key)])

    def change(self):
        name, kind = self.rng.choice(list(self.files)), self.rng.randrange(7)
        if kind == 0:
            self.files[name] = self.image()
        elif kind == 1:
            self.files["cab"["abc".index(name[0])] + name[1:]] = self.files.pop(name)
        elif kind == 2:
            self.excluded = self.files[name]
        elif kind == 3:
            self.labels = {file: self.rng.choice("ab") for file in self.labels}
        elif kind < 6:
            self.change_option()

    def job(self, dataset):
        files = dict(sorted(self.files.items()))
        packed = {
            "folder": lambda: {f"source/{name}": data for name, data in files.items()},
            "class tars": lambda: {f"source/{n}": data for n, data in class_tars(files).items()},
            "tar": lambda: {"source": tar_of(files)},
            "gz": lambda: {"source": gzip.compress(tar_of(files), mtime=0)},
            "zip": lambda: {"source": zip_of(files)},
        }[self.form]()
        packed["test/0.bmp"], packed["classes.txt"] = self.excluded, b"b\na"
        packed["labels.csv"] = "\n".join(map(",".join, self.labels.items())).encode()
        for name in self.written.keys() - packed.keys():
            (self.folder / name).unlink()
        changed = {name: data for name, data in packed.items() if self.written.get(name) != data}
        for name in changed:  # As `cp -p` does, this keeps the time of modification.
            os.utime(write_files(self.folder, {name: changed[name]}) / name, (0, 0))
        self.written = packed
        source, dataset = str(self.folder / "source"), str(self.folder / dataset)
        return ShardJob(source=source, dataset=dataset, **self.options)


@pytest.mark.parametrize("seed", range(30))
def test_a_rerun_after_any_change_equals_a_fresh_run_or_is_refused(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(
        "data_prep.publish.contact_sheet", lambda data, split: data.fingerprint(split).encode()
    )
    monkeypatch.setattr(os, "fsync", lambda file: None)
    rng = random.Random(seed)
    inputs, out = Inputs(tmp_path, rng), tmp_path / "out"
    for _ in range(rng.randint(1, 3)):
        with contextlib.suppress(UserError):
            shard_until(inputs.job("out"), rng.randrange(40), monkeypatch)
        for _ in range(rng.randint(0, 3)):
            inputs.change()
        if (out / "manifest.json").exists():
            break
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
    monkeypatch.setattr("vitscale.training.lock.BEAT_SECONDS", 0.1)
    with attempts.locked(ShardJob(source=str(images), dataset="out")):
        assert "Another command is writing" in cli("shard", images, "out", expect=2).err
    cli("shard", images, "out", "--workers=1")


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


def test_a_rerun_repeats_the_doubts_of_a_scan_that_it_reuses(cli, tmp_path):
    write_files(tmp_path / "source", images_at("oak/"))
    pipeline.run_stage(ShardJob(source="source", dataset="out"), "scan", workers=1)
    assert "the only class" in cli("shard", "source", "out", "--workers=1").err


def test_many_copies_are_not_held_in_memory_and_have_a_limit(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    files = dict.fromkeys(
        (f"oak/{n}.png" for n in range(150)), encode(Image.fromarray(noise), "PNG")
    )
    job = ShardJob(source=str(write_files(tmp_path / "source", files)), dataset="out")
    for stage in pipeline.STAGES[:3]:
        pipeline.run_stage(job, stage, workers=1)
    monkeypatch.setattr(shards, "_READ_BYTES", 500_000)
    tracemalloc.start()
    pipeline.run_stage(job, "write", workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(map(len, files.values())) / 5
    monkeypatch.setattr(merge, "MAX_COPIES", 100)
    with pytest.raises(UserError, match="over 100 copies of one image"):
        pipeline.shard(job)
