"""Every kind of data frame is matched by column name, or rejected: never read by position."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import labelled, problem
from sklearn.metrics import roc_auc_score

import calibrant as cb

PROBS, TARGETS = labelled(600, 3)
NAMES = ["a", "b", "c"]


class PandasSubclass(pd.DataFrame):
    @property
    def _constructor(self):
        return PandasSubclass


class PandasSubclassWithOwnInit(pd.DataFrame):
    def __init__(self, columns):
        super().__init__(columns)


class PolarsSubclass(pl.DataFrame):
    pass


class SeriesSubclass(pd.Series):
    pass


class UnknownFrame:
    columns = NAMES

    def __array__(self, dtype=None, copy=None):
        return PROBS


OUTPUT_TYPES = {
    PandasSubclass: PandasSubclass,
    PandasSubclassWithOwnInit: pd.DataFrame,
    PolarsSubclass: pl.DataFrame,
    pa.record_batch: pa.RecordBatch,
}
every_frame_type = pytest.mark.parametrize("create_frame", OUTPUT_TYPES)


def get_columns(values, order=NAMES):
    return {name: values[:, NAMES.index(name)] for name in order}


def stack_columns(frame):
    return np.column_stack([np.asarray(frame[name]) for name in NAMES])


@every_frame_type
def test_metrics_match_columns_by_name(create_frame):
    scores = create_frame(get_columns(PROBS))
    targets = create_frame(get_columns(TARGETS, "cab"))
    expected = roc_auc_score(TARGETS, PROBS)
    assert cb.multilabel_auc(targets, scores)[0] == pytest.approx(expected)
    assert cb.evaluate(scores, targets).before["auc"] == pytest.approx(expected)


@every_frame_type
@pytest.mark.parametrize("extra_columns", [{}, {"id": np.arange(600)}], ids=["scores", "with id"])
def test_per_label_transform_matches_columns_by_name(create_frame, extra_columns):
    calibrator = cb.PerLabelCalibration("platt")
    calibrator.fit(create_frame(get_columns(PROBS)), create_frame(get_columns(TARGETS, "cab")))
    output = calibrator.transform(create_frame(extra_columns | get_columns(PROBS, "bca")))
    assert isinstance(output, OUTPUT_TYPES[create_frame])
    assert output.shape == (600, 3 + len(extra_columns))
    expected = cb.PerLabelCalibration("platt").fit(PROBS, TARGETS).transform(PROBS)
    np.testing.assert_allclose(stack_columns(output), expected, atol=1e-6)


@every_frame_type
def test_multiclass_transform_matches_columns_by_name(create_frame):
    logits, labels = problem((600, 3))
    calibrator = cb.VectorScaling().fit(create_frame(get_columns(logits)), labels)
    output = calibrator.transform(create_frame(get_columns(logits, "cab")))
    expected = cb.VectorScaling().fit(logits, labels).transform(logits)
    np.testing.assert_allclose(stack_columns(output), expected, atol=1e-5)


@every_frame_type
def test_blend_matches_models_by_name(create_frame):
    blend = cb.RankBlend().fit(create_frame(get_columns(PROBS)), TARGETS[:, 0])
    expected = cb.RankBlend().fit(get_columns(PROBS), TARGETS[:, 0]).transform(get_columns(PROBS))
    np.testing.assert_allclose(np.asarray(blend.transform(create_frame(get_columns(PROBS, "cab")))), expected)


def test_series_subclass_keeps_its_index():
    scores = SeriesSubclass(PROBS[:, 0], index=np.arange(600) + 7)
    output = cb.PerLabelCalibration("platt").fit(PROBS[:, 0], TARGETS[:, 0]).transform(scores)
    assert output.index.equals(scores.index)


def test_unsupported_frame_is_rejected():
    with pytest.raises(ValueError, match="UnknownFrame is not supported"):
        cb.multilabel_auc(pd.DataFrame(get_columns(TARGETS, "cab")), UnknownFrame())
