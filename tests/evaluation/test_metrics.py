"""The metrics beside scikit-learn's, on made-up logits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from tests.support.scores import assessed, expected, made_up, probabilities
from vitscale.data.multi_label import has_many_labels
from vitscale.errors import UserError
from vitscale.evaluation.metrics import ranking
from vitscale.evaluation.metrics.diagnoses import collapse
from vitscale.evaluation.metrics.metric_intervals import intervals
from vitscale.evaluation.metrics.summary import class_lines, class_table, facts, metric_lines
from vitscale.tools.report.scores import confusion_matrix

KINDS = [("softmax", False), ("sigmoid", False), ("sigmoid", True), ("softmax", True)]


def assert_matches(found, wanted, within=1e-6):
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, abs=within, nan_ok=True)


@settings(max_examples=40)
@given(
    st.integers(0, 999),
    st.integers(1, 150),
    st.integers(2, 9),
    st.sampled_from(KINDS),
    st.booleans(),
)
def test_every_metric_is_scikit_learns(seed, images, classes, kind, ties):
    loss, multi_label = kind
    logits, truth = made_up(seed, images, classes, multi_label)
    if ties:
        logits = logits[np.arange(images) % 5]
    wanted = expected(probabilities(logits, loss), truth, multi_label)
    assert_matches(assessed(logits, truth, *kind).scores(), wanted)


@pytest.mark.parametrize(("loss", "multi_label"), KINDS[::2])
def test_each_class_has_scikit_learns_precision_and_recall(loss, multi_label):
    logits, truth = made_up(0, 2000, 13, multi_label)
    logits[:, -1] = -9  # It is never predicted.
    scores, found = probabilities(logits, loss), assessed(logits, truth, loss, multi_label)
    predicted = scores > 0.5 if multi_label else np.eye(13, dtype=bool)[scores.argmax(1)]
    rates = metrics.precision_recall_fscore_support(truth, predicted, zero_division=np.nan)
    wanted = dict(zip(("precision", "recall", "f1", "count"), rates, strict=True))
    wanted["ap"] = metrics.average_precision_score(truth, scores, average=None)
    wanted["auroc"] = metrics.roc_auc_score(truth, scores, average=None)
    table = class_table(found)
    assert table["c12"]["precision"] is None
    for key, values in wanted.items():
        ours = np.array([row[key] for row in table.values()], float)
        np.testing.assert_allclose(ours, values, atol=1e-6)
    assert len(class_lines(found, every_class=False)) == 2 + 13


def test_a_model_may_have_more_outputs_than_the_dataset_and_in_another_order():
    logits, truth = made_up(0, 300, 6)
    outputs = [4, 0, 3]
    kept = truth[:, outputs].any(1)
    logits, truth = logits[kept], truth[kept]
    found = assessed(logits, truth[:, outputs], outputs=outputs)
    assert_matches(found.scores(), expected(probabilities(logits, "softmax"), truth))


@pytest.mark.parametrize("exact_scores", [ranking.EXACT_SCORES, 0])
@pytest.mark.parametrize("kind", KINDS[::2])
def test_damaged_images_and_the_batch_size_change_nothing(kind, exact_scores, monkeypatch):
    monkeypatch.setattr(ranking, "EXACT_SCORES", exact_scores)
    logits, truth = made_up(0, 200, 5, kind[1])
    whole = np.arange(200) % 7 > 0
    damaged = np.flatnonzero(~whole).tolist()
    found = assessed(logits, truth & whole[:, None], *kind, batch_size=9, damaged=damaged).scores()
    assert_matches(found, assessed(logits[whole], truth[whole], *kind).scores(), 1e-7)
    with pytest.raises(UserError, match="No sample could be read"):
        assessed(logits[:0], truth[:0], *kind)


@pytest.mark.parametrize("exact_scores", [ranking.EXACT_SCORES, 0])
def test_an_image_with_no_label_is_a_negative_of_every_class(exact_scores, monkeypatch):
    monkeypatch.setattr(ranking, "EXACT_SCORES", exact_scores)
    logits, truth = made_up(0, 200, 5, multi_label=True)
    truth[::3], logits[::6] = False, logits[::6] - 5
    found = assessed(logits, truth, "sigmoid", True).scores()
    assert_matches(found, expected(probabilities(logits, "sigmoid"), truth, True), 1e-4)
    labelled = truth.any(1)
    assert found["top1"] == truth[labelled, logits[labelled].argmax(1)].mean()
    assert found["count"] == 200


def test_probabilities_that_round_to_one_keep_their_order():
    logits = np.float32([[40, 0], [30, 0], [50, 0], [0, 20]])
    found = assessed(logits, np.eye(2, dtype=bool)[[0, 1, 0, 1]]).scores()
    assert (found["auroc"], found["map"]) == (1, 1)


def test_an_undefined_metric_is_null_and_has_no_interval():
    found = assessed(made_up(0, 9, 3)[0], np.eye(3, dtype=bool)[[0] * 9])
    said = facts(found, intervals(found, 10))
    assert said["auroc"] is None
    assert "auroc" not in said["intervals"]


@pytest.mark.parametrize("kind", KINDS[::2])
def test_rounded_scores_are_within_the_stated_error(kind, monkeypatch):
    """With the levels that each of 21,841 classes gets."""
    monkeypatch.setattr(ranking, "EXACT_SCORES", 0)
    monkeypatch.setattr(ranking, "HISTOGRAM_CELLS", ranking.HISTOGRAM_CELLS // 21_841 * 40)
    logits, truth = made_up(0, 5000, 40, kind[1])
    found = assessed(logits, truth, *kind)
    wanted = expected(probabilities(logits, kind[0]), truth, kind[1])
    assert_matches(found.scores(), {"map": wanted.pop("map")}, 1e-3)
    assert_matches(found.scores(), {"auroc": wanted.pop("auroc")}, 1e-4)
    assert_matches(found.scores(), wanted)
    assert "rounded to 1,536 levels" in metric_lines(found, {})[-1]


def test_the_scores_of_21841_classes_take_bounded_memory():
    for images in (700, 1000, 500_000):
        store = ranking.score_store(images, 21_841, 1, torch.device("meta"))
        held = sum(each.nbytes for each in vars(store).values() if torch.is_tensor(each))
        assert 0 < held <= 2**27 + 2**26 + 4 * (images + 21_841)


@pytest.mark.parametrize(
    ("counts", "right_others", "warns"),
    [([60, 30, 10], 0, True), ([990, 10], 0, True), ([990, 10], 8, False), ([99, 1], 0, False)],
)
def test_a_model_that_predicts_nearly_one_class_is_doubted(counts, right_others, warns):
    truth = np.eye(len(counts), dtype=bool).repeat(counts, 0)
    logits = truth.astype(np.float32)
    logits[: len(truth) - right_others, 0] = 2
    diagnosis = collapse(assessed(logits, truth))
    assert bool(diagnosis) == warns
    assert not warns or "one class: c0 for 100.0% of the images" in diagnosis


def test_a_multi_label_model_that_predicts_nothing_is_doubted():
    logits, truth = made_up(0, 100, 5, multi_label=True)
    assert collapse(assessed(logits, truth, "sigmoid", True)) is None
    assert "no label for any image" in collapse(assessed(logits - 50, truth, "sigmoid", True))


def test_merged_duplicates_do_not_make_a_dataset_multi_label():
    assert not has_many_labels(images=1000, labels=1080, duplicates=90)
    assert has_many_labels(images=1000, labels=1080, duplicates=0)
    assert has_many_labels(images=1000, labels=1500, duplicates=500)  # Filed in several folders.


def test_the_confusion_matrix_is_scikit_learns():
    logits, truth = made_up(0, 2000, 8)
    wanted = metrics.confusion_matrix(truth.argmax(1), logits.argmax(1))
    found = assessed(logits, truth)
    assert (confusion_matrix(found, 8)[0] == wanted).all()
    counts, rows, columns = confusion_matrix(found, 3)
    shown = [found.names.index(name) for name in rows]
    assert columns == [*rows, "(any other)"]
    assert (counts[:, :3] == wanted[np.ix_(shown, shown)]).all()
    assert (counts.sum(1) == wanted[shown].sum(1)).all()
    assert counts[0, 1] == (wanted - np.diag(wanted.diagonal())).max()
