"""An append adds what sharding everything would have, atomically, and leaves older runs alone."""

import itertools
import json
import random
import shlex
import shutil

import numpy as np
import pytest
import torch

from data_prep.pipeline import STAGES, run_stage, shard
from data_prep.shard_job import ShardJob
from data_prep.verify import verify
from tests.support.pictures import colour_files, encode, picture, write_files
from tests.support.runs import assert_identical, plan, rewind, small, stored, train
from tests.support.shards import checksums, rejects, samples
from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.errors import UserError
from vitscale.storage.locations import Location


def job(source, dataset, **options):
    return ShardJob(source=str(source), dataset=str(dataset), shard_samples=7, **options)


def jpeg(seed):
    return encode(picture(seed))


def content(root, split="train"):
    dataset = Dataset.open(root)
    reader = SplitReader(dataset, split)
    found = reader.read(np.arange(len(reader)))
    counts = np.bincount(
        [n for sample in found for n in sample.labels], minlength=len(dataset.classes)
    )
    assert counts.tolist() == dataset.split(split).class_counts
    assert not verify(dataset)
    return sorted((s.image, sorted(dataset.classes[n] for n in s.labels)) for s in found)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_in_parts_it_gives_what_sharding_all_at_once_does(tmp_path, seed):
    rng, options = random.Random(seed), {"short_side": 24 if seed % 2 else None}
    numbers = itertools.count()
    for part, classes in enumerate(("mn", "mna", "nz")):
        files = {
            f"train/{rng.choice(classes)}/{next(numbers)}.jpg": jpeg(rng.randrange(30))
            for _ in range(20)
        }
        files |= {f"val/n/{next(numbers)}.jpg": jpeg(100 + 2 * part + n) for n in range(2)}
        files[f"train/n/broken-{part}.jpg"] = b"no image"
        write_files(tmp_path / "all", files)
        source = write_files(tmp_path / f"part-{part}", files)
        tars = {
            k: v for k, v in checksums(tmp_path / "parts").items() if k.endswith((".tar", ".idx"))
        }
        shard(job(source, "parts", append=part > 0, seed=part, **options), workers=1)
        assert tars.items() <= checksums(tmp_path / "parts").items()
    shard(job("all", "whole", **options))

    grown, whole = Dataset.open("parts"), Dataset.open("whole")
    assert grown.classes == ["m", "n", "a", "z"]
    for split in ("train", "val"):
        assert content("parts", split) == content("whole", split)
        assert grown.split(split).duplicates == whole.split(split).duplicates
        assert grown.split(split).rejected == whole.split(split).rejected
        assert len(samples(tmp_path / "parts", split)) == whole.split(split).samples
    assert rejects(tmp_path / "parts") == rejects(tmp_path / "whole")


@pytest.fixture
def base(images, tmp_path):
    shard(job(images, tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def more(images, tmp_path):
    """A new class that sorts first, an image that is there in another class, and a broken file."""
    files = {f"amber/{n}.jpg": jpeg(n) for n in range(12)} | colour_files(8, seed=5)
    files["green/again.jpg"] = (images / "train/blue/0000.jpg").read_bytes()
    return write_files(tmp_path / "more", files | {"red/broken.jpg": b"no image"})


@pytest.mark.slow
def test_the_same_images_again_change_nothing(cli, images, base):
    before = checksums(base)
    assert "is unchanged" in cli("shard", images, base, "--append").err
    assert checksums(base) == before


@pytest.mark.slow
def test_images_that_were_held_out_stay_out_of_training(cli, tmp_path):
    photos = write_files(tmp_path / "photos", colour_files(30))
    cli("shard", photos, "data", "--val-per-class", 2)
    write_files(photos, colour_files(45))
    cli("shard", photos, "data", "--append", "--val-per-class", 1)
    trained_on, held_out = ({image for image, _ in content("data", s)} for s in ("train", "val"))
    assert (len(trained_on), len(held_out), len(trained_on & held_out)) == (36, 9, 0)
    assert list(rejects(tmp_path / "data", "excluded").values()) == ["in a held-out split"] * 6


@pytest.mark.parametrize("shuffled", [True, False])
def test_a_holdout_takes_its_share_of_each_part(base, more, shuffled):
    manifest = Dataset.open(base).manifest
    manifest.splits["train"].shuffled = shuffled
    manifest.write(Location.of(base))
    held_before = plan(small(base, "run", "data.holdout=0.171")).sampling.held_out_reader()
    old = {image for image, _ in content(base)}
    shard(job(more, base, append=True))
    grown = plan(small(base, "run", "data.holdout=0.171"))
    held, rest, before = (
        {sample.image for sample in reader.read(np.arange(len(reader)))}
        for reader in (
            grown.sampling.held_out_reader(),
            grown.sampling.training_reader(),
            held_before,
        )
    )
    assert (len(held), len(rest), len(held | rest)) == (18 + 4, 98, 120)
    assert held & old == before


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_one_version_or_the_other(base, more, tmp_path, monkeypatch):
    shutil.copytree(base, tmp_path / "whole")
    original, written, seen = Location.write, [], set()
    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", lambda *call: written.append(call[0]) or original(*call))
        shard(job(more, "whole", append=True))
    outcomes = [content(base), content("whole")]
    total = sum("/locks/" not in file.url for file in written)
    for count in [*range(0, total - 14, 6), *range(total - 14, total)]:  # All of the commit's.
        copy, allowed = shutil.copytree(base, tmp_path / f"copy-{count}"), iter(range(count))

        def write(file, data, allowed=allowed):
            if "/locks/" not in file.url and next(allowed, None) is None:
                raise Killed
            original(file, data)

        with monkeypatch.context() as patch:
            patch.setattr(Location, "write", write)
            with pytest.raises(Killed):
                shard(job(more, copy, append=True))
        seen.add(outcomes.index(content(copy)))
        shard(job(more, copy, append=True))
        assert checksums(copy) == checksums(tmp_path / "whole"), count
    assert seen == {0, 1}


def test_a_chain_of_jobs_notices_another_append(base, more, tmp_path):
    slow = job(more, base, append=True)
    for stage in STAGES[:-1]:
        run_stage(slow, stage, workers=1)
    extra = write_files(tmp_path / "extra", colour_files(6, seed=9))
    shard(job(extra, base, append=True, split="val"))
    with pytest.raises(UserError, match="has changed meanwhile"):
        run_stage(slow, STAGES[-1], workers=1)
    shard(slow)
    assert (len(content(base)), len(content(base, "val"))) == (120, 43)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["Red/a.jpg", "blue/b.jpg"], [], "Red and red"),
        (["train/red/a.jpg", "val/pink/b.jpg", "val/red/c.jpg"], [], "classes that the dataset's"),
        (["red/a.jpg", "blue/b.jpg"], ["--unlabelled"], "need labels too"),
        (["red/a.txt.jpg", "blue/b.txt.jpg"], [], "no usable image"),
    ],
)
def test_a_refused_append_leaves_the_dataset_as_it_was(
    cli, base, tmp_path, files, options, message
):
    before = checksums(base)
    source = write_files(
        tmp_path / "new", {f: b"text" if "txt" in f else jpeg(len(f)) for f in files}
    )
    assert message in cli("shard", source, base, "--append", *options, expect=2).err
    assert checksums(base) == before


def test_it_needs_a_dataset_and_is_offered_for_one(cli, base, more, tmp_path):
    assert "to append to" in cli("shard", more, "typo", "--append", expect=2).err
    assert not (tmp_path / "typo").exists()
    assert "--append" in cli("shard", more, base, expect=2).err


@pytest.mark.slow
def test_on_s3(images, base, more, s3):
    shard(job(images, s3))
    for root in (s3, base):
        shard(job(more, root, append=True))
    assert content(s3) == content(base)
    assert Dataset.open(s3).manifest == Dataset.open(base).manifest


@pytest.mark.slow
def test_a_run_keeps_to_its_data_and_a_fork_takes_the_new(cli, base, more, tmp_path):
    words = small(base, "whole", "train.checkpoint_every=5")
    train(words)
    cli("shard", more, base, "--append")
    run = rewind(tmp_path / "whole", tmp_path / "run", 5)
    refusal = cli("pretrain", *words, f"run.dir={run}", "train.lr=0.1", expect=2).err
    assert "data.version=0" in refusal  # Another learning rate alone brings no new data.
    log = cli("pretrain", *words, f"run.dir={run}").err
    assert_identical(run / "final", tmp_path / "whole/final")

    (command,) = (line for line in log.splitlines() if " fork=" in line)
    assert "The head gains 1 class: amber" in cli(*shlex.split(command)[1:]).err
    old, new = (
        stored(tmp_path / name / "checkpoints/step-00000005") for name in ("run", "run-fork")
    )
    for kind in ("model", "exp_avg"):
        assert torch.equal(new[kind, "head.weight"][:3], old[kind, "head.weight"])
        assert not new[kind, "head.weight"][3].any()
    assert json.loads(cli("info", "run-fork", "--json").out)["classes"][3] == "amber"


def test_a_run_pins_no_version_of_a_dataset_that_it_has_not_used(cli, base, more, trained):
    shard(job(more, base, append=True, split="extra"))
    shard(job(more, base, append=True))
    words = small(base, trained, "train.steps=30", "data.train_split=extra")
    refusal = cli(
        "pretrain", *words, f"data.mix.a.root={base}", "data.mix.a.weight=1", expect=2
    ).err
    assert "fork=" in refusal
    assert ".version=0" not in refusal


def test_older_weights_are_still_evaluated_and_added_labels_survive_a_copy(
    cli, base, more, trained
):
    before = cli("evaluate", trained, base, "--json").out
    shard(job(more, base, append=True))
    assert cli("evaluate", trained, base, "--json").out == before
    shard(job(base, "again"))
    assert content("again") == content(base)


@pytest.mark.slow
def test_a_class_list_chooses_among_the_new_images(cli, base, more, tmp_path):
    (tmp_path / "classes.txt").write_text("red\namber\n")
    cli("shard", more, base, "--append", "--classes", "classes.txt")
    assert Dataset.open(base).split("train").class_counts == [34, 33, 33 + 2, 12]
