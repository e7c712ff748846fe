import shutil
import sys
from types import SimpleNamespace

import fsspec
import pytest

from data_prep import pipeline, space
from data_prep.shard_job import ShardJob
from data_prep.stages import check
from tests.support.archives import class_tars, tar_of
from tests.support.pictures import colour_files
from tests.support.runs import started, wait_until
from tests.support.shards import checksums
from vitscale.storage.locations import Location


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    file = tmp_path_factory.mktemp("archive") / "source.tar.gz"
    file.write_bytes(tar_of(colour_files(1500), "gz"))
    return file


@pytest.mark.slow
def test_a_job_killed_in_each_stage_ends_with_the_same_bytes(cli, archive, tmp_path):
    options = ["--shard-size=0.05", "--val-per-class=20", "--short-side=32"]
    cli("shard", archive, "whole", *options, "--workers=1")
    out = tmp_path / "out"
    for sign in ("_work/*/copies/[!.]*", "_work/*/parts/*.json", "train/*.tar"):
        with started(
            ["vitscale", "shard", archive, out, *options, "--workers=2"], tmp_path / "log"
        ):
            wait_until(lambda: any(out.glob(sign)), pause=0.001)  # noqa: B023
        assert "only partly sharded" in cli("info", out, expect=2).err
    cli("shard", archive, out, *options, "--workers=2")
    assert checksums(out) == checksums(tmp_path / "whole")


def test_a_rerun_does_only_what_is_missing(cli, archive, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "commit", interrupt)
        cli("shard", archive, "out", "--workers=1", "--shard-size=1", expect=130)
    (tmp_path / "out/train/train-000001.tar").unlink()
    written = (tmp_path / "out/train/train-000000.tar").stat().st_mtime_ns
    monkeypatch.setattr(check, "decode_fully", interrupt)
    cli("shard", archive, "out", "--workers=1", "--shard-size=1")
    assert (tmp_path / "out/train/train-000000.tar").stat().st_mtime_ns == written
    assert "1,500 samples" in cli("verify", "out").out


@pytest.mark.slow
def test_a_rerun_with_other_settings_keeps_nothing_stale(cli, archive, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "commit", lambda *arguments: sys.exit(1))
        cli("shard", archive, "out", "--workers=1", "--shard-size=0.5", "--short-side=16", expect=1)
    cli("shard", archive, "out", "--workers=1")
    cli("shard", archive, "fresh", "--workers=1")
    assert checksums(tmp_path / "out") == checksums(tmp_path / "fresh")


@pytest.mark.parametrize("compression", ["", "gz"])
def test_space_is_checked_before_the_work(cli, tmp_path, monkeypatch, compression):
    (tmp_path / "source").write_bytes(tar_of(class_tars(colour_files(90)), compression))
    monkeypatch.setattr(space.shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with monkeypatch.context() as patch:
        patch.setattr(check, "decode_fully", None)
        said = cli("shard", "source", "out", "--workers=1", expect=2).err
    assert "where there is room for 5" in said
    assert not (tmp_path / "out").exists()
    cli("shard", "source", "out", "--workers=1", "--no-check-space")


def test_other_peoples_shards_with_our_names_are_not_overwritten(cli, images, dataset, tmp_path):
    shutil.copytree(dataset / "train", tmp_path / "theirs/train")
    before = checksums(tmp_path / "theirs")
    assert "holds other files" in cli("shard", images, "theirs", "--workers=1", expect=2).err
    assert checksums(tmp_path / "theirs") == before


@pytest.fixture
def scanned(archive, tmp_path):
    pipeline.run_stage(ShardJob(source=str(archive), dataset="out"), "scan", workers=1)
    return tmp_path / "out"


def test_a_mistyped_rerun_deletes_nothing(cli, archive, scanned):
    before = checksums(scanned)
    cli("shard", "mistyped.tgz", scanned, expect=2)
    cli("shard", archive, scanned, "--split=..", expect=2)
    assert checksums(scanned) == before


def test_a_purged_scratch_copy_is_made_again(cli, archive, scanned):
    next(scanned.glob("_work/*/copies/*")).unlink()
    assert "has gone from scratch" in cli("shard", archive, scanned, "--workers=1", expect=2).err
    assert "1,500 samples" in cli("shard", archive, scanned, "--workers=1").out


def test_a_stores_refusal_is_not_a_broken_image(cli, s3, monkeypatch):
    for name, data in colour_files(6).items():
        Location.of(f"{s3}/{name}").write(data)

    def expired(*arguments, **options):
        raise PermissionError("The provided token has expired.")

    monkeypatch.setattr(fsspec.url_to_fs(s3, use_listings_cache=False)[0], "cat_file", expired)
    assert "has expired" in cli("shard", s3, "out", "--workers=1", expect=2).err


def test_a_users_file_with_one_of_our_names_is_not_overwritten(cli, images, tmp_path):
    (tmp_path / "preview.jpg").write_text("mine")
    assert "preview.jpg" in cli("shard", images, tmp_path, expect=2).err
    assert (tmp_path / "preview.jpg").read_text() == "mine"
