"""Text targets and NaN classes give the results of their numeric equivalents."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import labelled, problem
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

import calibrant as cb

CLASS_NAMES = np.array(["bird", "cat", "dog"])
LOGITS, CLASSES = problem((300, 3))
PROBS, TARGETS = labelled(300, 2)
WORDS = np.where(TARGETS, "Yes", "no")
each_container = pytest.mark.parametrize("container", [np.array, list, pd.Series, pd.Categorical, pl.Series, pa.array])


@each_container
def test_yes_no_words_match_zeros_and_ones(container):
    probs = PROBS[:, 0]
    words = container(WORDS[:, 0].tolist())
    for calibrator in (cb.PerLabelCalibration(), cb.TemperatureScaling(input_type="probs")):
        expected = calibrator.fit_transform(probs, TARGETS[:, 0])
        np.testing.assert_array_equal(calibrator.fit_transform(probs, words), expected)
    assert cb.multilabel_auc(words, probs)[0] == pytest.approx(roc_auc_score(TARGETS[:, 0], probs))
    assert cb.negative_log_likelihood(probs, words) == pytest.approx(log_loss(TARGETS[:, 0], probs))
    assert cb.evaluate(probs, words).to_dict() == cb.evaluate(probs, TARGETS[:, 0]).to_dict()


@pytest.mark.parametrize(
    "container", [np.array, pd.DataFrame, lambda words: pl.DataFrame(words.tolist(), orient="row")]
)
def test_multilabel_words_with_missing_cells(container):
    words = WORDS.astype(object)
    words[:3, 0] = None, "NA", ""
    targets = TARGETS.astype(float)
    targets[:3, 0] = np.nan
    expected = cb.cross_fit(cb.PerLabelCalibration(), PROBS, targets)
    np.testing.assert_array_equal(cb.cross_fit(cb.PerLabelCalibration(), PROBS, container(words)), expected)
    assert cb.multilabel_auc(container(words), PROBS)[0] == cb.multilabel_auc(targets, PROBS)[0]


def test_yes_no_words_in_a_stream():
    expected = cb.PerLabelCalibration().fit_transform(PROBS, TARGETS)
    np.testing.assert_allclose(cb.PerLabelCalibration().fit([(PROBS, WORDS)]).transform(PROBS), expected)
    assert cb.evaluate([(PROBS, WORDS)]).to_dict() == cb.evaluate([(PROBS, TARGETS)]).to_dict()


@each_container
def test_class_names_index_columns_in_sorted_order(container):
    names = container(CLASS_NAMES[CLASSES].tolist())
    probs = softmax(LOGITS, axis=1)
    expected = cb.VectorScaling().fit_transform(LOGITS, CLASSES)
    np.testing.assert_array_equal(cb.VectorScaling().fit_transform(LOGITS, names), expected)
    assert cb.negative_log_likelihood(probs, names) == pytest.approx(log_loss(CLASS_NAMES[CLASSES], probs), rel=1e-5)
    assert cb.evaluate(LOGITS, names).to_dict() == cb.evaluate(LOGITS, CLASSES).to_dict()


def test_names_option_sets_the_column_order():
    names = CLASS_NAMES[::-1]
    expected = cb.evaluate(LOGITS, CLASSES, names=names)
    assert cb.evaluate(LOGITS, names[CLASSES], names=names).to_dict() == expected.to_dict()


@pytest.mark.parametrize("ignore_index", [-100, 255])
@pytest.mark.parametrize(
    ("columns", "values"), [(None, [0.0, 1.0, 2.0]), (None, CLASS_NAMES), ("abc", list("ABC")), ("123", [1, 2, 3])]
)
def test_nan_class_is_missing(columns, values, ignore_index):
    predictions = LOGITS if columns is None else pd.DataFrame(LOGITS, columns=list(columns))
    targets = pd.Series(np.array(values)[CLASSES]).where(np.arange(len(CLASSES)) >= 20)
    calibrator = cb.TemperatureScaling(ignore_index=ignore_index)
    expected = calibrator.fit(LOGITS[20:], CLASSES[20:]).temperature_
    assert calibrator.fit(predictions, targets).temperature_ == pytest.approx(expected, rel=1e-4)
    assert cb.evaluate(predictions, targets).units == len(CLASSES) - 20
    assert np.isfinite(np.asarray(cb.cross_fit(calibrator, predictions, targets))).all()


@pytest.mark.parametrize(
    "names",
    [
        ["Mild", "None", "Severe"],
        ["N/A", "No", "Yes"],
        ["no", "none", "yes"],
        list(map(str, range(12))),
        sorted(map(str, range(12))),
    ],
)
def test_words_and_numerals_map_to_their_columns(names):
    logits, classes = problem((600, len(names)))
    targets = np.array(names)[classes]
    calibrator = cb.TemperatureScaling().fit(logits, targets)
    assert calibrator.temperature_ == cb.TemperatureScaling().fit(logits, classes).temperature_
    assert cb.evaluate(logits, targets).before == cb.evaluate(logits, classes).before
    test_logits = logits[:100] / 2
    expected = cb.evaluate(test_logits, classes[:100], calibrator).after
    assert cb.evaluate(test_logits, targets[:100], calibrator).after == expected


def test_numerals_in_an_undetermined_order_raise():
    with pytest.raises(ValueError, match=r"numeric order .* or in text order"):
        cb.TemperatureScaling().fit(np.zeros((120, 12)), (np.arange(120) % 12).astype(str))


@pytest.mark.parametrize("calibrator_class", [cb.TemperatureScaling, cb.AutoCalibrator])
def test_fitted_class_names_encode_test_targets(calibrator_class, tmp_path):
    calibrator_class().fit(LOGITS, CLASS_NAMES[CLASSES]).save(tmp_path / "cal.json")
    calibrator = cb.load_calibrator(tmp_path / "cal.json")
    assert calibrator.class_names_ == tuple(CLASS_NAMES)
    logits = LOGITS[CLASSES > 0] / 2
    classes = CLASSES[CLASSES > 0]
    expected = log_loss(classes, calibrator.transform(logits), labels=[0, 1, 2])
    assert cb.evaluate(logits, CLASS_NAMES[classes], calibrator).after["nll"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="targets has the classes fox"):
        cb.evaluate(LOGITS, np.array(["bird", "cat", "fox"])[CLASSES], calibrator)


def test_blend_accepts_text_targets():
    models = {"first": PROBS[:, 0], "second": PROBS.mean(axis=1)}
    expected = cb.Blend().fit(models, TARGETS[:, 0]).transform(models)
    np.testing.assert_array_equal(cb.Blend().fit(models, WORDS[:, 0]).transform(models), expected)
    models = {"first": LOGITS, "second": LOGITS + problem((300, 3), seed=1)[0]}
    expected = cb.Blend().fit(models, CLASSES).transform(models)
    np.testing.assert_array_equal(cb.Blend().fit(models, CLASS_NAMES[CLASSES]).transform(models), expected)


@pytest.mark.parametrize(
    ("predictions", "targets", "message"),
    [
        (PROBS[:, 0], np.where(TARGETS[:, 0], "spam", "ham"), "'ham', 'spam'.*targets == positive_class"),
        (LOGITS, CLASS_NAMES[CLASSES.clip(0, 1)], r"2 class names \(bird, cat\), but predictions has 3 unnamed"),
        (LOGITS, CLASS_NAMES[[1, 2, 0]][CLASSES], "the order cat, dog, bird fits better"),
        (LOGITS, np.array(["1", "2", "0"])[CLASSES], "the order 1, 2, 0 fits better"),
        (LOGITS, np.where(np.arange(300) % 5, CLASS_NAMES[CLASSES.clip(1)], "NA"), "'NA' .* may be a missing value"),
    ],
)
def test_ambiguous_text_raises(predictions, targets, message):
    with pytest.raises(ValueError, match=message):
        cb.evaluate(predictions, targets)
