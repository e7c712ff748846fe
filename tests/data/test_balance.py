import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from tests.support.pictures import COLOURS, encode, picture, write_files
from tests.support.runs import assert_identical, column, on_ranks, plan, rewind, small, train
from vitscale.data.balance import BalancedOrder, permuted

COUNTS = st.lists(st.integers(0, 40), min_size=1, max_size=8).filter(any)
SEEDS = st.integers(0, 2**63 - 1)


def order_of(counts, seed=0, balance=1):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    return BalancedOrder.of(np.arange(len(labels)), labels, seed, balance), labels


@pytest.fixture(scope="module")
def long_tail(tmp_path_factory):
    root, counts = tmp_path_factory.mktemp("long-tail"), {"blue": 96, "green": 20, "red": 4}
    files = {
        f"{name}/{n}.jpg": encode(picture((count, n), colour=COLOURS[name]))
        for name, count in counts.items()
        for n in range(count)
    }
    source = write_files(root / "images", files)
    shard(ShardJob(source=str(source), dataset=str(root / "dataset"), shard_samples=50))
    return root / "dataset"


def drawn(job, count):
    return job.sampling.training_reader().read(job.order(range(count)))


@given(st.integers(1, 3000), SEEDS)
def test_a_key_picks_a_permutation(size, key):
    found = permuted(np.arange(size), np.full(size, size), np.full(size, key, np.uint64))
    assert sorted(found) == list(range(size))


@given(COUNTS, SEEDS, st.floats(0, 1), st.integers(0, 10**12), st.lists(st.integers(0, 99)))
def test_the_order_is_the_same_however_it_is_cut(counts, seed, balance, start, cuts):
    whole = order_of(counts, seed, balance)[0](range(start, start + 100))
    order, edges = order_of(counts, seed, balance)[0], [0, *sorted(cuts[:5]), 100]
    spans = [range(start + a, start + b) for a, b in itertools.pairwise(edges)]
    assert np.array_equal(np.concatenate([order(span) for span in spans[::-1]][::-1]), whole)


@given(COUNTS, SEEDS, st.floats(0, 1), st.integers(1, 4))
def test_classes_get_their_shares_and_spread_them_evenly(counts, seed, balance, periods):
    order, labels = order_of(counts, seed, balance)
    visits = np.bincount(order(range(periods * order.quotas.sum())), minlength=len(labels))
    total = sum(count ** (1 - balance) for count in counts if count)
    for label in set(labels):
        own, share = visits[labels == label], counts[label] ** (1 - balance) / total
        assert abs(own.sum() / periods - share * len(labels)) < 1
        assert own.max() - own.min() <= 1


def test_batches_and_mixups_pairs_are_random_draws_of_the_classes():
    order, labels = order_of([5000, 2000, 500, 100, 50])
    classes = labels[order(range(20_000))]
    assert chisquare(np.bincount(5 * classes[::2] + classes[1::2])).pvalue > 0.01
    rarest = (classes.reshape(-1, 50) == 4).sum(1)
    assert rarest.var() == pytest.approx(50 * 0.2 * 0.8, rel=0.2)


def test_each_period_and_each_seed_has_its_own_order():
    first, second = order_of([300, 300])[0](range(1200)).reshape(2, 600)
    assert (first == second).mean() < 0.02
    assert (first == order_of([300, 300], seed=1)[0](range(600))).mean() < 0.02


def test_the_order_remains():
    """Runs that have begun depend on it."""
    order = BalancedOrder.of(np.arange(1000), np.arange(1000) // 900, 0, 0.5)
    assert order(range(10**6, 10**6 + 8)).tolist() == [572, 710, 669, 397, 981, 395, 913, 431]


def test_a_sample_with_several_labels_is_drawn_for_each(cli, tmp_path):
    files = {f"a/{n}.jpg": encode(picture(n)) for n in range(12)}
    write_files(
        tmp_path / "in", files | {"b/0.jpg": files["a/0.jpg"], "c/0.jpg": encode(picture(12))}
    )
    cli("shard", "in", "out", "--workers=1")
    samples = drawn(plan(small("out", "run", "data.balance=true")), 36)
    assert Counter(tuple(each.labels) for each in samples) == {(0,): 11, (0, 1): 13, (2,): 12}


def test_held_out_images_are_never_drawn(long_tail):
    job = plan(small(long_tail, "run", "data.balance=1", "data.holdout=0.25", "data.subset=0.8"))
    trained_on = {each.image for each in job.sampling.training_reader().read(np.arange(72))}
    samples = drawn(job, 720)
    assert {each.image for each in samples} == trained_on
    assert set(Counter(each.labels[0] for each in samples).values()) == {240}


def test_each_dataset_of_a_mix_is_balanced_and_keeps_its_weight(long_tail, dataset):
    mix = f"data.mix.lab.root={long_tail}", "data.mix.lab.weight=3", "data.balance=1"
    job = plan(small(dataset, "run", *mix))
    theirs = job.order(range(480)) >= 100
    labels = np.array([each.labels[0] for each in drawn(job, 480)])
    assert np.bincount(labels[theirs]).tolist() == [120] * 3


def test_what_cannot_work_is_refused(cli, long_tail, images):
    words = small(long_tail, "run", "data.balance=1", "train.steps=5")
    assert "twice" in cli("pretrain", *words, "train.class_weights=balanced", expect=2).err
    said = cli("pretrain", *words).err
    assert "0.417 passes over the largest class (96 images), and 10 over the smallest" in said
    assert "data.balance: 1.0 there" in cli("pretrain", *words, "data.balance=0.5", expect=2).err
    cli("shard", images / "val", "bare", "--unlabelled", "--workers=1")
    words = "tiny_masked", "data.root=bare", "data.balance=1"
    assert "several classes" in cli("pretrain", *words, expect=2).err


def test_a_fork_can_turn_it_on(long_tail):
    train(small(long_tail, "run", "train.steps=2"))
    fork = train(small(long_tail, "fork", "fork=run", "train.steps=3", "data.balance=1"))
    assert "data.balance" in fork.parent.changes
    assert Counter(each.labels[0] for each in drawn(fork, 120)) == {0: 40, 1: 40, 2: 40}


@pytest.mark.slow
def test_plan_counts_a_request_for_each_image(cli):
    facts = json.loads(cli("plan", "l16_i21k", "data.balance=1", "--json").out)
    assert facts["storage_requests_per_second"] == pytest.approx(
        facts["images_per_second"], rel=0.01
    )


@pytest.mark.slow
def test_it_trains_alike_on_other_layouts_and_after_a_resume(long_tail, tmp_path):
    def words(run, *more):
        settings = "data.balance=1", "train.optimizer=sgd", "train.checkpoint_every=4"
        return small(long_tail, tmp_path / run, *settings, "augment.mixup=0.5", *more)

    train(words("one"))
    train(words("plain", "data.balance=0"))
    assert column("plain") != pytest.approx(column("one"), abs=1e-3)
    for copy in ("again", "two"):
        rewind(tmp_path / "one", tmp_path / copy, 4)
    train(words("again"))
    assert_identical("again/final", "one/final")
    on_ranks(2, [words("two", "data.workers=1", "train.micro_batch_size=3")], tmp_path)
    assert column("two") == pytest.approx(column("one"), abs=1e-5)
