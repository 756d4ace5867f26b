"""The sums, bounds and regressions of a review, each against a plain computation."""

import numpy as np
import pytest
from helpers import volumes
from sklearn.linear_model import Ridge

import calibrant as cb
from calibrant.engine.opening import open_dataset
from calibrant.fitted.estimator import fit_in_folds, fitted_map
from calibrant.inputs.batches import BatchReader
from calibrant.review.conformal import Bounds, Correction, cases_needed
from calibrant.review.masks import SENSITIVITIES, lowest_probabilities, probability_bins
from calibrant.review.sums import Summer
from calibrant.review.table import LabelledTable


@pytest.mark.parametrize(("level", "needed"), [(0.5, 1), (0.8, 4), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_the_bound_is_the_conformal_quantile(level, needed):
    scores = np.random.default_rng(0).normal(size=150)
    assert cases_needed(level) == needed
    assert np.isnan(Bounds.of(scores[: needed - 1], np.arange(needed - 1)).at(level))
    assert Bounds.of(scores[:needed], np.arange(needed)).at(level) == scores[:needed].max()
    assert Bounds.of(scores, np.arange(150)).at(level) == np.quantile(scores, level * 151 / 150, method="inverted_cdf")


def test_copies_within_a_group_count_once_and_thinning_errs_on_the_safe_side():
    scores = np.random.default_rng(0).normal(size=5000)
    copies = np.repeat(np.arange(30), np.arange(30) % 4 + 1)
    np.testing.assert_array_equal(Bounds.of(scores[copies], copies).scores, np.sort(scores[:30]))
    thinned = Bounds.of(scores, np.arange(5000))
    assert thinned.count < 200
    assert 0.912 <= np.mean(scores <= thinned.at(0.912)) <= 0.92


def test_corrections_are_ridge_fits_and_held_out_ones_leave_out_the_whole_group():
    rng = np.random.default_rng(0)
    features, units = rng.normal(3, 2, (40, 2)), np.arange(40) // 2
    misses = features @ [1, -2] + rng.normal(size=40)
    correction, held_out = Correction.fit(features, misses, units, 3.0)
    design = np.c_[np.full(40, np.sqrt(3 / 0.5)), (features - features.mean(0)) / (features.std(0) + 1e-3)]

    def ridge(rows):
        return Ridge(2 * 3.0, fit_intercept=False).fit(design[rows], misses[rows]).predict(design)

    np.testing.assert_allclose(correction(features), ridge(units >= 0))
    np.testing.assert_allclose(held_out[units == 7], ridge(units != 7)[units == 7])
    assert correction(np.array([1e9, 1e9])) == correction(features.max(axis=0))


def test_a_probability_lies_in_its_bin():
    probs = np.float32([0, 1e-12, *np.random.default_rng(0).random(1000) ** 8, 1])
    bins = probability_bins(probs)
    assert (lowest_probabilities(bins) <= probs).all()
    assert (probs < lowest_probabilities(bins + 1)).all()


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("shape", [(14, 12), (30, 100, 110)])
def test_the_sums_are_those_of_the_transformed_cases(shape, device):
    logits, labels = volumes(shape, 3)
    calibrator = cb.TemperatureScaling().fit(logits, labels)
    labels[:, :2], mask = 255, np.random.default_rng(0).random(labels.shape) > 0.1
    if device:
        import torch

        device = torch.device(device)
    with open_dataset([(logits, labels, mask)], BatchReader(), None) as dataset:
        dataset.device = device
        table = LabelledTable.of(Summer([fitted_map(calibrator)], 255).of_dataset(dataset))
    probs = calibrator.transform(logits, mask).astype(float)
    for case, label in np.ndindex(3, 3):
        own, drawn = probs[case, label], (probs[case].argmax(0) == label) & mask[case]
        true, labelled = (labels[case] == label) & mask[case], labels[case] != 255
        predicted = drawn.sum(), own.sum(), own[drawn].sum(), (own * (1 - own)).sum()
        truth = (labelled & mask[case]).sum(), true.sum(), (true & drawn).sum(), (drawn & labelled).sum()
        found = [sums[case, label] for sums in (*table.predicted[2:], *table.truth)]
        np.testing.assert_allclose(found, [*predicted, *truth, own[~labelled].sum()], rtol=1e-3, atol=1e-3)
        for sensitivity, highest in zip(SENSITIVITIES, table.highest_bins[case, label], strict=True):
            low, high = lowest_probabilities(np.array([highest, highest + 1]))
            assert not true.any() or np.mean(own[true] >= low) >= sensitivity - 1e-4
            assert not true.any() or np.mean(own[true] >= high) < sensitivity + 1e-4


@pytest.mark.parametrize("calibrator", [cb.VectorScaling(), cb.PerLabelCalibration(input_type="logits")], ids=repr)
def test_a_cases_own_labels_have_no_say_in_its_probabilities(calibrator):
    logits, labels = volumes((24, 24), 10)
    per_label = isinstance(calibrator, cb.PerLabelCalibration)

    def outputs(labels):
        targets = labels[:, None] == np.arange(3)[:, None, None] if per_label else labels
        with open_dataset([(logits, targets)], BatchReader(per_label), None, "1GB") as dataset:
            maps = fit_in_folds(calibrator, dataset, None, 10**9)
            return LabelledTable.of(Summer(maps).of_dataset(dataset)).predicted.mass

    spoiled = labels.copy()
    spoiled[0] = 2
    changes = abs(outputs(spoiled) - outputs(labels)).max(axis=1)
    assert changes[0] < 0.1
    assert changes[1:5].min() > 3
