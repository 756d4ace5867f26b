"""The best cut for each label."""

import numpy as np
import pytest
from helpers import labelled
from sklearn.metrics import fbeta_score

import calibrant as cb


@pytest.mark.parametrize("metric", ["f1", "f2", "f0.5", "youden", (1, 5)])
def test_thresholds_beat_or_equal_every_other_cut(metric):
    probs, targets = labelled(150, 2)
    probs = probs.round(2).astype(np.float32)

    def merit(chosen, truth):
        if metric == "youden":
            return chosen[truth == 1].mean() - chosen[truth == 0].mean()
        return (
            fbeta_score(truth, chosen, beta=float(metric[1:]))
            if isinstance(metric, str)
            else -np.sum(chosen > truth) - 5 * np.sum(chosen < truth)
        )

    calibrator = cb.PerLabelCalibration(threshold_metric=metric).fit(probs, targets)
    np.testing.assert_array_equal(
        calibrator.predict(probs), calibrator.transform(probs) >= list(calibrator.thresholds_.values())
    )
    for scores, truth, threshold, chosen in zip(
        probs.T,
        targets.T,
        cb.tune_thresholds(probs, targets, metric).values(),
        calibrator.predict(probs).T,
        strict=True,
    ):
        best = max(merit(scores >= cut, truth) for cut in [*np.unique(scores), 2])
        assert merit(scores >= threshold, truth) == pytest.approx(best)
        # A calibrator's threshold for an F-score is meant for new rows, and is tested on those.
        assert str(metric).startswith("f") or merit(chosen, truth) == pytest.approx(best)


def test_a_threshold_can_take_all_or_nothing():
    assert cb.tune_thresholds([0.0, 0.5, 1.0], [1, 0, 1], (1, 100))["label_0"] == 0
    assert cb.tune_thresholds([0.0, 0.5, 1.0], [1, 1, 0], (100, 1))["label_0"] > 1
