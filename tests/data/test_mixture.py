"""A mix keeps its weights, its datasets' epochs and its labels, on any layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from tests.support.pictures import encode, picture, write_files
from tests.support.runs import column, on_ranks, plan, small, train
from tests.support.shards import labelled
from vitscale.data.mixture import MixedOrder
from vitscale.data.order import micro_batches

SOURCES = st.lists(
    st.tuples(st.integers(1, 700), st.booleans(), st.floats(0.05, 10)), min_size=2, max_size=4
)


def check(sources, samples, slack):
    total, first = sum(weight for *_, weight in sources), 0
    for size, _, weight in sources:
        is_own = (first <= samples) & (samples < first + size)
        due = weight / total * np.arange(1, len(samples) + 1)
        assert abs(is_own.cumsum() - due)[slack - 1 :: slack].max() < len(sources) * min(slack, 32)
        own, first = samples[is_own] - first, first + size
        yield size, own, is_own


@given(SOURCES, st.integers(0, 100), st.sampled_from([(12, 1, 12), (12, 3, 2), (96, 4, 8)]))
@pytest.mark.slow
def test_weights_and_epochs_hold_on_any_layout(sources, seed, layout):
    batch_size, ranks, micro = layout
    order = MixedOrder.for_training(sources, seed, batch_size, lanes=True)
    samples = order(range(2400))
    for size, own, _ in check(sources, samples, slack=1):
        for start in range(0, len(own), size):
            assert len(set(epoch := own[start : start + size].tolist())) == len(epoch)
    spans = [s for rank in range(ranks) for s in micro_batches(5, batch_size, micro, rank, ranks)]
    assert (
        np.concatenate(list(map(order, spans))).tolist()
        == samples[5 * batch_size :][:batch_size].tolist()
    )


def test_a_large_batch_keeps_them_for_each_window_and_reads_whole_blocks():
    sources = [(20_001, True, 3), (9_000, True, 1)]
    order = MixedOrder.for_training(sources, 0, 1024, lanes=True)
    samples = order(range(20 * 4096))
    for size, own, is_own in check(sources, samples, slack=4096):
        for end in is_own.cumsum()[4095::4096]:
            assert np.ptp(np.bincount(own[:end], minlength=size)) <= 1
    of_one_rank = samples[:4096].reshape(4, 1024)[:, 16:32]
    assert (np.diff(np.sort(of_one_rank, axis=None)) > 1).sum() == 1


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    root = tmp_path_factory.mktemp("other")
    files = {f"{('amber', 'red')[n % 2]}/{n}.jpg": encode(picture((7, n))) for n in range(20)}
    shard(ShardJob(source=str(write_files(root / "images", files)), dataset=str(root / "dataset")))
    return root / "dataset"


def mixed(dataset, other, run, *overrides):
    mix = f"data.mix.lab.root={other}", "data.mix.lab.weight=1", "data.weight=2"
    return small(dataset, run, *mix, "train.optimizer=sgd", *overrides)


def test_classes_are_matched_by_name(dataset, other):
    job = plan(mixed(dataset, other, "run", "data.cache_dir=cache"))
    assert job.model.classes == ["blue", "green", "red", "amber"]
    truth, theirs = labelled(dataset) | labelled(other), labelled(other)
    samples = job.sampling.training_reader().read(job.order(range(120)))
    assert [[job.model.classes[n] for n in s.labels] for s in samples] == [
        truth[s.image] for s in samples
    ]
    assert sum(sample.image in theirs for sample in samples) == 40


@pytest.mark.slow
def test_it_trains_alike_on_other_layouts_and_from_s3(cli, dataset, other, tmp_path, s3):
    assert "33.3% of each batch is from" in cli("pretrain", *mixed(dataset, other, "one")).err
    cli("shard", other.parent / "images", s3)
    more = "data.workers=1", "train.micro_batch_size=3", f"data.cache_dir={tmp_path}/cache"
    on_ranks(2, [mixed(dataset, s3, tmp_path / "two", *more)], tmp_path)
    assert column("two") == pytest.approx(column("one"), abs=1e-5)


def test_a_resume_keeps_the_mix_and_its_config_holds_it(cli, dataset, other):
    train(mixed(dataset, other, "run", "train.steps=2"))
    cli("pretrain", "run/config.yaml", "data.weight=4", "data.mix.lab.weight=2")
    refusal = cli("pretrain", "run/config.yaml", "data.mix.lab.weight=2", expect=2).err
    assert "at 0.333333 there" in refusal
    cli("evaluate", "run", dataset)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.mix.lab.root=007"], "data.mix.lab.weight is missing"),
        (
            ["data.mix.a.root=Red", "data.mix.a.weight=1", "data.root=Red", "data.holdout=0.4"],
            "1 copy of held-out",
        ),
        (["data.mix=lab"], "needs data.mix.NAME.root"),
        (["data.mix.lab=somewhere"], "needs data.mix.NAME.root"),
        (["data.mix.lab.root=007", "data.mix.lab.weight=1"], "/007: it does not exist"),
        (["data.mix.lab.root=a", "data.mix.lab.weight=-1"], "data.mix.lab.weight cannot be -1"),
        (["data.mix.lab.root=Red", "data.mix.lab.weight=1"], "only in letter case"),
        (["data.mix.lab.root=bare", "data.mix.lab.weight=1"], "bare has no labels"),
    ],
)
def test_refusals(cli, dataset, tmp_path, settings, message):
    images = write_files(
        tmp_path / "images", {f"{n}/a.jpg": encode(picture(len(n))) for n in ("Red", "x")}
    )
    shard(ShardJob(source=str(images), dataset="Red"))
    shard(ShardJob(source=str(images), dataset="bare", unlabelled=True))
    assert message in cli("pretrain", *small(dataset, "run", *settings), expect=2).err
