import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model

from tests.support.runs import assert_identical, metrics, small, train
from vitscale.api import load, open_dataset
from vitscale.data.manifest import Dataset
from vitscale.evaluation.evaluators.fewshot import Fewshot
from vitscale.evaluation.probes.ridge import Ridge


def sklearns_scores(support, labels, queries, classes):
    def prepared(x):
        return np.c_[(x - support.mean(0)) / (support.std(0) + 1e-5), np.full(len(x), 100)]

    ridge = linear_model.Ridge(alpha=1024, fit_intercept=False, solver="svd")
    return ridge.fit(prepared(support), 2 * np.eye(classes)[labels] - 1).predict(prepared(queries))


@settings(max_examples=40)
@given(classes=st.integers(2, 9), shots=st.integers(1, 25), width=st.integers(1, 90))
def test_the_solution_is_scikit_learns_in_the_primal_and_the_dual(classes, shots, width):
    rng, labels = np.random.default_rng(0), np.arange(classes).repeat(shots)
    support = rng.normal(3, 2, (classes, width))[labels] + rng.normal(size=(len(labels), width))
    queries = rng.normal(3, 2, (7, width))
    probe = Ridge.fit(torch.tensor(support), torch.tensor(labels), classes)
    expected = sklearns_scores(support, labels, queries, classes)
    np.testing.assert_allclose(probe.scores(torch.tensor(queries)), expected, atol=1e-8)


def test_supports_are_distinct_images_of_each_class_and_differ_by_seed(dataset):
    support = Fewshot(Dataset.open(dataset), None, [5, 1], seeds=3).support
    labels = np.array([label for _, label in open_dataset(dataset)])
    assert (labels[support] == np.arange(3)[:, None]).all()
    assert [len(np.unique(chosen)) for chosen in support] == [15] * 3
    assert len(np.unique(support)) > 30
    fewer = Fewshot(Dataset.open(dataset), None, [2], seeds=1).support
    assert (fewer == support[:1, :, :2]).all()


@pytest.fixture
def noisy(cli, images, tmp_path):
    """A third of each class is filed under the next, so that the choice of shots matters."""
    source = shutil.copytree(images, tmp_path / "source")
    moves = [(f, b) for a, b in ("br", "rg", "gb") for f in sorted(source.glob(f"*/{a}*/*"))[::3]]
    for file, initial in moves:
        file.rename(next(file.parents[1].glob(f"{initial}*")) / file.name)
    cli("shard", source, "noisy", "--workers=1")
    return "noisy"


def test_the_command_gives_what_scikit_learn_gives_on_the_same_features(cli, trained, noisy):
    found = json.loads(cli("fewshot", trained, noisy, "--json", "--batch-size=7").out)
    model, preprocess, _ = load(trained)

    def features(split):
        pixels, labels = zip(*open_dataset(noisy, split, preprocess), strict=True)
        return model(torch.stack(pixels), "pre_logits").detach().double().numpy(), np.array(labels)

    (x, y), (queries, truth) = features("train"), features("val")
    support = Fewshot(Dataset.open(noisy), None, [25], 3).support
    assert (list(found["shots"]), found["count"]) == (["1", "5", "10", "25"], 37)
    for shots, scores in found["shots"].items():
        chosen = support[..., : int(shots)].reshape(3, -1)
        top1 = [(sklearns_scores(x[n], y[n], queries, 3).argmax(1) == truth).mean() for n in chosen]
        assert scores["top1"] == pytest.approx(top1)
        assert (scores["mean"], scores["std"]) == pytest.approx((np.mean(top1), np.std(top1)))
        assert scores["interval"][0] < scores["mean"] - 0.1 < scores["mean"] < scores["interval"][1]
    assert found["shots"]["1"]["std"] > 0


@pytest.mark.slow
def test_the_probe_runs_during_pretraining_and_changes_nothing(cli, dataset, noisy):
    probe = [f"fewshot.data={noisy}", "fewshot.shots=1,5", "fewshot.every=4"]
    said = cli("pretrain", *small(dataset, "run", "train.zero_stage=3", *probe)).err
    train(small(dataset, "plain", "train.zero_stage=3"))
    assert_identical("run/final", "plain/final")
    assert [row["step"] for row in metrics("run") if "fewshot_5" in row] == [4, 8, 10]
    found = json.loads(cli("fewshot", "run", noisy, "--shots", "1, 5", "--json").out)["shots"]
    last = metrics("run")[-1]
    assert (last["fewshot_1"], last["fewshot_5_std"]) == (found["1"]["mean"], found["5"]["std"])
    assert "5-shot" in said


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--shots=34", "green, red lack"),
        ("--shots=0,5", "whole numbers"),
        ("--shots=five", "whole numbers"),
        ("--split=train", "needs another split"),
    ],
)
def test_mistakes(cli, trained, dataset, option, message):
    assert message in cli("fewshot", trained, dataset, option, expect=2).err
