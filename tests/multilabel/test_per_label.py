"""Per-label calibration and thresholds."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn.base
import torch
from helpers import binary_nll, labelled
from scipy.special import expit, logit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import calibrant as cb
from calibrant.labels.reading import LabelReader, read_table

every_method = pytest.mark.parametrize("method", ["platt", "beta", "isotonic", "auto"])


@every_method
@pytest.mark.parametrize("input_type", ["probs", "logits"])
def test_gains_on_fresh_rows_keeps_the_ranking_and_survives_saving(method, input_type, tmp_path):
    (probs, targets), (fresh, fresh_targets) = labelled(), labelled(20_000, seed=1)
    given, fresh_given = (logit(p) if input_type == "logits" else p.astype(np.float32) for p in (probs, fresh))
    calibrator = cb.PerLabelCalibration(method, input_type).fit(given, targets)
    result = calibrator.transform(fresh_given)
    assert binary_nll(result, fresh_targets) < 1.015 * binary_nll(expit(0.6 * logit(fresh) - 0.8), fresh_targets)
    assert cb.multilabel_auc(fresh_targets, result) == cb.multilabel_auc(fresh_targets, fresh_given)
    calibrator.save(tmp_path / "cal.json")
    for copy in (
        cb.load_calibrator(tmp_path / "cal.json"),
        pickle.loads(pickle.dumps(calibrator)),
        sklearn.base.clone(calibrator).fit(given, targets),
    ):
        np.testing.assert_array_equal(copy.transform(fresh_given), result)
        assert (copy.thresholds_, copy.label_methods_) == (calibrator.thresholds_, calibrator.label_methods_)


@every_method
def test_maps_are_strictly_increasing_out_to_the_ends(method):
    probs, targets = labelled(labels=1, slope=2)
    calibrator = cb.PerLabelCalibration(method).fit(probs.round(2)[:, 0], targets[:, 0])
    result = calibrator.transform(np.r_[0, 1e-200, 1e-30, 1e-9, np.linspace(0.001, 0.999, 999), 1 - 1e-9, 1 - 1e-14, 1])
    assert (np.diff(result) > 0).all()
    assert result[0] > 0
    assert result[-1] < 1


@pytest.mark.parametrize("method", ["platt", "beta"])
def test_with_much_data_it_is_logistic_regression(method):
    probs, targets = (array[:, 0] for array in labelled(200_000, 1))
    features = logit(probs)[:, None] if method == "platt" else np.c_[np.log(probs), -np.log1p(-probs)]
    expected = LogisticRegression(alpha=1e-9, tol=1e-9).fit(features, targets).predict_proba(features)[:, 1]
    np.testing.assert_allclose(cb.PerLabelCalibration(method).fit_transform(probs, targets), expected, atol=1e-4)


def test_isotonic_passes_through_the_blocks_of_scikit_learn():
    probs, targets = (array[:, 0] for array in labelled(20_000, 1))
    probs = probs.round(3)
    ours, theirs = (
        cb.PerLabelCalibration("isotonic").fit_transform(probs, targets),
        IsotonicRegression().fit_transform(probs, targets),
    )
    for level in np.unique(theirs)[1:-1]:
        assert np.sort(ours[theirs == level])[(theirs == level).sum() // 2] == pytest.approx(level, abs=3e-4)


@pytest.mark.filterwarnings("ignore:The scores of these labels")
def test_rare_labels_gain_from_the_others():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((20_600, 40)) - 6
    probs, targets = expit(logits), rng.random(logits.shape) < expit(0.7 * logits - 0.5)
    together = cb.PerLabelCalibration().fit(probs[:600], targets[:600]).transform(probs[600:])
    alone = [
        cb.PerLabelCalibration().fit(p[:600], y[:600]).transform(p[600:])
        for p, y in zip(probs.T, targets.T, strict=True)
    ]
    assert binary_nll(together, targets[600:]) < 0.995 * binary_nll(np.transpose(alone), targets[600:])


@pytest.mark.filterwarnings("ignore:The scores of these labels")
def test_known_answers():
    rng = np.random.default_rng(0)
    probs = rng.random(100_000)
    assert np.abs(cb.PerLabelCalibration().fit_transform(probs, rng.random(100_000) < probs) - probs).max() < 0.01
    unlucky = np.isin(np.arange(2000), np.argsort(probs[:2000])[[3, 20, 50]])
    for method in ("platt", "beta", "isotonic", "auto"):
        result = cb.PerLabelCalibration(method).fit_transform(probs[:2000], unlucky)
        np.testing.assert_array_equal(np.argsort(result), np.argsort(probs[:2000]))
    isotonic = cb.PerLabelCalibration("isotonic")
    assert roc_auc_score([0, 1, 0, 1], isotonic.fit_transform([0.1, 0.2, 0.3, 0.4], [0, 1, 0, 1])) == 0.75
    # One label of three is reversed: its best increasing map is the constant.
    scores, targets = (
        np.tile([[0, 1, 1], [1, 0, 0], [1, 0, 0], [1, 0, 0]], (1000, 1)),
        np.tile([1, 0, 0, 0], (3, 1000)).T,
    )
    with pytest.warns(cb.CalibrationWarning, match="clearly below 0.5: label_0"):
        np.testing.assert_allclose(isotonic.fit_transform(scores, targets)[:, 0], 0.25, atol=1e-3)
    for input_type in ("probs", "logits", "scores"):
        tiny = isotonic.set_params(input_type=input_type).fit_transform(np.arange(40) * 1e-320, np.arange(40) % 3 == 2)
        assert ((tiny > 0) & (tiny < 1)).all()


@pytest.mark.parametrize("factor", [1e-3, 1e4])
def test_logits_of_any_scale(factor):
    probs, targets = labelled(20_000, 2, slope=1, shift=0)
    assert (
        np.abs(cb.PerLabelCalibration(input_type="logits").fit_transform(logit(probs) * factor, targets) - probs).mean()
        < 0.01
    )


@every_method
def test_a_label_with_one_class_or_constant_scores_is_skipped(method):
    probs, targets = labelled()
    targets[:, 1], probs[:, 2] = 0, 0.3
    with pytest.warns(cb.CalibrationWarning, match="label_1, label_2|flag nothing") as caught:
        calibrator = cb.PerLabelCalibration(method).fit(probs, targets)
    assert str(caught[1].message).endswith("flag nothing: label_2.")
    assert [calibrator.label_methods_[f"label_{index}"] for index in (1, 2)] == ["skipped"] * 2
    assert calibrator.thresholds_["label_1"] == 0.5
    np.testing.assert_array_equal(calibrator.transform(probs)[:, 1:3], probs[:, 1:3])


def test_a_skipped_label_of_raw_scores_gets_its_base_rate():
    with pytest.warns(cb.CalibrationWarning):
        np.testing.assert_allclose(
            cb.PerLabelCalibration(input_type="scores").fit_transform(np.arange(98), np.zeros(98)), 0.01
        )


def test_isotonic_takes_over_where_platt_fails():
    probs, targets = labelled(labels=2)
    logits = logit(probs)
    # These cells overflow the float32 sums of Newton's method, and are too many to be excluded as outliers.
    logits[:4, 1] = 1e300
    targets[:4, 1] = 0
    with pytest.warns(cb.CalibrationWarning, match="isotonic took over, for label_1"):
        calibrator = cb.PerLabelCalibration(input_type="logits").fit(logits, targets)
    assert calibrator.label_methods_ == {"label_0": "platt", "label_1": "isotonic"}
    assert binary_nll(calibrator.transform(logits)[:, 1], targets[:, 1]) < 1.01 * binary_nll(
        expit(0.6 * logit(probs[:, 1]) - 0.8), targets[:, 1]
    )


def test_auto_picks_the_map_that_the_label_needs():
    rng = np.random.default_rng(0)
    x = 2 * rng.standard_normal((30_000, 3))
    truth = np.c_[
        expit(0.5 * x[:, 0] - 1),
        expit(2 * np.log(expit(x[:, 1])) - 0.3 * np.log(expit(-x[:, 1]))),
        0.1 + 0.35 * np.digitize(x[:, 2], [-1, 1]),
    ]
    calibrator = cb.PerLabelCalibration("auto")
    assert list(calibrator.fit(expit(x), rng.random(x.shape) < truth).label_methods_.values()) == [
        "platt",
        "beta",
        "isotonic",
    ]
    np.testing.assert_array_equal(calibrator.fit_transform(expit(x), rng.random(x.shape) < expit(x)), expit(x))


def test_no_group_is_on_both_sides_of_a_fold():
    probs, targets = labelled(600)
    groups = np.array([f"patient {row % 37}" for row in range(600)])
    folds = read_table(probs, targets, LabelReader(), groups=groups).folds()
    assert len(set(folds)) == 5
    assert all(len(set(folds[groups == group])) == 1 for group in groups)


@every_method
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sigmoid_maps_keep_their_segmentation(method, dtype):
    probs, targets = (array.reshape(4, 30, 25, 3).transpose(0, 3, 1, 2) for array in labelled(labels=3, slope=0.2))
    probs, half = probs.astype(dtype), dtype(0.5)
    probs[0, :, 0, :3] = np.nextafter(half, dtype(0)), half, np.nextafter(half, dtype(1))
    calibrator = cb.PerLabelCalibration(method).fit(probs, targets)
    result = calibrator.transform(probs)
    np.testing.assert_array_equal(np.sign(result - 0.5), np.sign(probs - half))
    np.testing.assert_array_equal(calibrator.predict(probs), probs > 0.5)
    assert binary_nll(result, targets) < 0.8 * binary_nll(probs, targets)
    assert set(calibrator.thresholds_.values()) == {0.5}


@every_method
def test_missing_cells_and_weights(method):
    probs, targets = (array[:, 0] for array in labelled(1500, 1))
    weight = np.random.default_rng(0).integers(0, 3, 1500)
    expected = cb.PerLabelCalibration(method).fit(np.repeat(probs, weight), np.repeat(targets, weight))
    weighted = cb.PerLabelCalibration(method).fit(
        probs, np.where(weight, targets, np.nan), sample_weight=np.maximum(weight, 1), groups=np.arange(1500)
    )
    if method != "auto":
        assert weighted.thresholds_ == pytest.approx(expected.thresholds_, abs=5e-3)
    assert np.abs(weighted.transform(probs) - expected.transform(probs)).mean() < (0.02 if method == "auto" else 1e-3)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_go_by_name_and_keep_their_other_columns(frame):
    probs, targets = labelled(labels=3)
    scores, truth = (dict(zip("abc", array.T, strict=True)) for array in (probs, targets))
    calibrator = cb.PerLabelCalibration().fit(frame(scores), frame(dict(reversed(truth.items()))))
    given = frame({"c": scores["c"], "id": [f"{row:04}" for row in range(3000)], "a": scores["a"], "b": scores["b"]})
    result = calibrator.transform(given)
    assert type(result) is type(given)
    assert list(getattr(result, "column_names", None) or result.columns) == [
        "c",
        "id",
        "a",
        "b",
    ]
    np.testing.assert_array_equal(
        np.transpose([np.asarray(result[name]) for name in "abc"]),
        cb.PerLabelCalibration().fit_transform(probs, targets),
    )
    assert np.asarray(result["id"])[7] == "0007"
    with pytest.raises(ValueError, match="lacks the columns b"):
        calibrator.transform(frame({"a": scores["a"], "c": scores["c"]}))


def test_series_nullable_columns_and_tensors():
    probs, targets = labelled(labels=1)
    scores, truth = (
        pd.Series(probs[:, 0], np.arange(3000) * 2),
        pd.Series(targets[:, 0], np.arange(3000) * 2, "Int64", "sick"),
    )
    truth.iloc[0] = pd.NA
    calibrator = cb.PerLabelCalibration().fit(scores, truth)
    assert calibrator.label_names_ == ("sick",)
    assert calibrator.transform(scores).index.equals(scores.index)
    np.testing.assert_allclose(
        cb.PerLabelCalibration().fit(scores.to_frame("sick"), truth.to_frame()).transform(probs),
        calibrator.transform(probs),
    )
    assert torch.equal(
        calibrator.transform(torch.tensor(probs, requires_grad=True)), torch.tensor(calibrator.transform(probs))
    )


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, ({"edema": [0.1, 0.2]}, {"edema": [1, -1]}), "'edema' has -1.*ignore_index=-1"),
        ({}, ([0.1, 2.0], [0, 1]), "input_type='logits'"),
        ({"input_type": "logits"}, labelled(), "holds probabilities"),
        ({}, ([(pd.DataFrame({"a": [0.1]}), pd.DataFrame({"a": [1]}))],), "cannot be matched by name"),
        ({}, (pl.LazyFrame({"a": [0.1]}), [1]), "LazyFrame"),
        ({}, ([0.1, np.inf], [0, 1]), "finite"),
        ({}, ({"id": ["a", "b"], "x": [0.1, 0.2]}, {"id": [0, 1], "x": [0, 1]}), "'id'.*numbers"),
        ({"method": "beta", "input_type": "scores"}, ([1, 2], [0, 1]), "needs probabilities or logits"),
        ({"threshold_metric": "best"}, ([0.1, 0.2], [0, 1]), "threshold_metric must be"),
    ],
)
def test_errors(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        cb.PerLabelCalibration(**settings).fit(*arguments)
