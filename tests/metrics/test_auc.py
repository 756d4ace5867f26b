"""AUC and its intervals."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import labelled
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

import calibrant as cb


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("decimals", [1, 3, 12])
def test_auc_equals_scikit_learns(decimals, weighted):
    probs, targets = labelled()
    probs, targets[:, 0] = probs.round(decimals), 1 - targets[:, 0]
    weight = np.random.default_rng(1).integers(0, 4, len(probs)) * 0.37 if weighted else None
    macro, per_label = cb.multilabel_auc(targets, probs, sample_weight=weight)
    expected = roc_auc_score(targets, probs, average=None, sample_weight=weight)
    np.testing.assert_allclose([macro, *per_label.values()], [expected.mean(), *expected], rtol=0, atol=1e-12)
    micro, _ = cb.multilabel_auc(targets, probs, average="micro", sample_weight=weight)
    assert micro == pytest.approx(roc_auc_score(targets, probs, average="micro", sample_weight=weight), abs=1e-12)


def test_missing_targets_drop_their_cell_only():
    probs, targets = labelled(labels=2)
    holed, scores = targets.astype(float), probs.copy()
    holed[::3, 0], holed[1::3, 0], scores[::3, 0] = np.nan, -100, np.nan
    expected = [roc_auc_score(targets[2::3, 0], probs[2::3, 0]), roc_auc_score(targets[:, 1], probs[:, 1])]
    assert list(cb.multilabel_auc(holed, scores)[1].values()) == pytest.approx(expected, abs=1e-12)


def test_known_aucs():
    assert cb.multilabel_auc([0, 1], np.float32([20, 30]))[0] == 1
    assert cb.multilabel_auc([0, 1], [0.5, 0.5]) == (0.5, {"label_0": 0.5})
    with pytest.warns(cb.CalibrationWarning, match="left out.*: c"):
        assert cb.multilabel_auc([[0, 1, 0], [1, 0, 0]], [[1, 1, 1], [2, 2, 2]], "abc") == (0.5, {"a": 1, "b": 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (labelled(), "swapped"),
        (([0, 0], [0.1, 0.2]), "no label has both"),
        (([0, 1], [0.1, np.nan]), "y_pred must be finite"),
        (([0, 1, 1], [0.1, 0.2]), "2 rows.*3 rows"),
        (([0, 1], [0.1, 0.2], "ab"), "2 label names"),
        ((pd.Series([0, 1], [1, 0]), pd.Series([0.1, 0.2])), "different orders"),
    ],
)
def test_auc_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        cb.multilabel_auc(*arguments)


def test_auc_of_frames_maps_and_streams():
    probs, targets = labelled(1200, 3)
    expected = cb.multilabel_auc(targets, probs, "abc")
    assert (
        cb.multilabel_auc(pd.DataFrame(targets, columns=[*"abc"])[[*"cab"]], pl.DataFrame(probs, [*"abc"])) == expected
    )
    maps = [array.reshape(4, 15, 20, 3).transpose(0, 3, 1, 2) for array in (probs, targets)]
    assert cb.multilabel_auc(maps[1], maps[0], "abc") == expected
    assert cb.multilabel_auc(map(cb.Case, *maps, strict=True), label_names="abc") == expected


def test_the_collector_equals_all_batches_at_once():
    probs, targets = labelled(900)
    logits = np.log(probs / (1 - probs))
    logits[:300] = probs[:300]
    first, second, buffer = (
        cb.MultilabelAUC(),
        cb.MultilabelAUC(),
        torch.empty(300, 4, dtype=torch.float64, requires_grad=True),
    )
    for collector, rows in ((first, slice(300)), (first, slice(300, 600)), (second, slice(600, 900))):
        buffer.data[:] = torch.tensor(logits[rows])
        collector.update(torch.tensor(targets[rows]), buffer)
    assert first.merge(pickle.loads(pickle.dumps(second))).compute()[0] == pytest.approx(
        roc_auc_score(targets, logits), abs=1e-12
    )
    first.reset()
    with pytest.raises(ValueError, match="no data"):
        first.compute()


def test_delong_equals_its_definition():
    probs, targets = labelled(300, 1)
    scores, positive = probs[:, 0].round(2), targets[:, 0] == 1
    wins = (np.sign(scores[positive, None] - scores[~positive]) + 1) / 2
    error = np.sqrt(wins.mean(1).var(ddof=1) / len(wins) + wins.mean(0).var(ddof=1) / wins.shape[1])
    interval = cb.auc_interval(positive, scores)
    assert (interval.low, interval.high) == pytest.approx(wins.mean() + 1.959964 * error * np.array([-1, 1]))


@pytest.mark.parametrize("positives", [1, 5, 10, 30])
def test_intervals_cover_a_high_auc_with_few_positives(positives):
    scores = np.random.default_rng(0).standard_normal((500 + positives, 300))
    scores[:positives] += 2.5
    targets = np.broadcast_to(np.arange(len(scores))[:, None] < positives, scores.shape)
    covered = [
        one.low < norm.cdf(2.5 / np.sqrt(2)) < one.high for one in cb.auc_interval(targets, scores).per_label.values()
    ]
    assert np.mean(covered) > 0.92


@pytest.mark.parametrize("copies", [1, 4])
def test_intervals_agree_with_a_bootstrap_over_groups(copies):
    probs, targets = labelled(500, 3)
    rng = np.random.default_rng(1)
    other = probs + 0.2 * rng.standard_normal(probs.shape)
    draws = [
        [cb.multilabel_auc(targets[rows], p[rows])[0] for p in (probs, other)]
        for rows in rng.integers(0, 500, (600, 500))
    ]
    first, second = np.transpose(draws)
    y, a, b, groups = (np.repeat(array, copies, axis=0) for array in (targets, probs, other, np.arange(500)))
    groups = groups if copies > 1 else None
    for interval, samples in (
        (cb.auc_interval(y, a, groups), first),
        (cb.compare_auc(y, a, b, groups), first - second),
    ):
        assert [interval.low, interval.high] == pytest.approx(
            np.percentile(samples, [2.5, 97.5]), abs=0.4 * samples.std()
        )
    assert cb.compare_auc(y, a, b, groups).p_value < 0.01
    assert cb.compare_auc(y, a, a).p_value == 1


@pytest.mark.parametrize("positives", [5, 10])
@pytest.mark.parametrize(("labels", "distance"), [(2, 1.5), (6, 2.5), (4, 3.3), (12, 1.0)])
def test_the_macro_interval_and_the_paired_one_cover_with_few_positives(positives, labels, distance):
    rng, covered = np.random.default_rng(0), []
    targets = np.broadcast_to(np.arange(300)[:, None] < positives, (300, labels))
    first_auc, second_auc = norm.cdf(np.array([distance, distance - 0.5]) / np.sqrt(2))
    for _ in range(250):
        noise, other = rng.standard_normal((2, *targets.shape))
        first, second = noise + distance * targets, 0.8 * noise + 0.6 * other + (distance - 0.5) * targets
        one, paired = cb.auc_interval(targets, first), cb.compare_auc(targets, first, second)
        covered.append([one.low < first_auc < one.high, paired.low < first_auc - second_auc < paired.high])
        assert paired.excludes_zero == (paired.p_value < 0.05)
    assert (np.mean(covered, axis=0) >= 0.92).all()
