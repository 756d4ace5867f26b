"""What the verdict owns up to."""

import numpy as np
import pytest
from helpers import draw, labelled, problem, volumes
from scipy.special import expit

import calibrant as cb


def calibrated_data(kind, rng):
    """Labels that are drawn from the very probabilities. The voxels of a case share their noise."""
    if kind == "labels":
        probs = expit(1.5 * rng.standard_normal((800, 30)) + np.linspace(-7, 2, 30))
        return probs, rng.random(probs.shape) < probs
    if kind == "cases":
        logits = 3 * rng.standard_normal((12, 3, 8, 8)) + np.array([3, 0, 0])[:, None, None]
        return logits, (logits + rng.gumbel(size=(12, 3, 8, 1))).argmax(axis=1)
    if kind == "lesions":
        chance = rng.uniform(0.02, 0.3, (10, 1, 1))
        probs = np.pad(chance * np.ones((3, 3)), ((0, 0), (2, 2), (2, 2)))
        return np.stack([1 - probs, probs], axis=1), (probs > 0) * (rng.random(chance.shape) < chance).astype(int)
    logits = 3 * rng.standard_normal((300, 2 if kind == "binary" else 10))
    return logits, draw(logits, rng)


@pytest.mark.parametrize("kind", ["labels", "cases", "lesions", "binary", "classes"])
def test_calibrated_data_is_not_called_miscalibrated(kind):
    rng = np.random.default_rng(0)
    assert [found for _ in range(40) if (found := cb.evaluate(*calibrated_data(kind, rng)).miscalibration)] == []


def test_a_clear_but_tiny_error_does_not_matter():
    probs, targets = labelled(300_000, 1, slope=1, shift=-0.1)
    found = cb.evaluate(probs, targets)
    assert found.intervals["before"]["intercept"].excludes_zero
    assert not found.miscalibration


@pytest.mark.parametrize("calibrator", [cb.PerLabelCalibration(), cb.MatrixScaling(input_type="probs")], ids=repr)
def test_another_prevalence_is_named_with_its_size_and_its_remedy_works(calibrator):
    (probs, targets), (new, new_targets) = ((one[:, 0] for one in labelled(20_000, 1, seed)) for seed in (0, 1))
    kept = (new_targets == 0) | (np.arange(20_000) % 8 == 0)
    new, new_targets, fitted = new[kept], new_targets[kept], calibrator.fit(probs, targets)
    found = cb.evaluate(new, new_targets, fitted)
    assert found.verdict == "better"
    assert "still miscalibrated" in found.sentence
    assert f"{fitted.transform(new).mean() / new_targets.mean():.1f} times too high" in found.sentence
    assert "with_prevalence" in found.sentence
    assert not cb.evaluate(new, new_targets, fitted.with_prevalence(new_targets.mean())).miscalibration


@pytest.mark.parametrize(("temperature", "direction"), [(5, "over-confident"), (0.7, "under-confident")])
def test_a_shifted_model_is_named_with_its_direction(temperature, direction):
    found = cb.evaluate(*problem((4000, 4), 1, temperature), cb.MatrixScaling().fit(*problem((2000, 4))))
    assert f"still miscalibrated: they are {direction}" in found.sentence
    assert "fit again" in found.remedy
    assert found.to_dict()["miscalibration"][0]["kind"] == "confidence"


def test_a_bias_that_the_kept_top_class_hides_asks_for_preserve_none():
    logits, labels = problem((4000, 3), temperature=1)
    found = cb.evaluate(logits + np.array([3, 0, 0]), labels, cb.TemperatureScaling(), cross_fit=True)
    assert "those of class 0 are" in found.sentence
    assert "Try AutoCalibrator (--method auto), with preserve=None" in found.remedy
    freed = cb.evaluate(logits + np.array([3, 0, 0]), labels, cb.AutoCalibrator(preserve=None), cross_fit=True)
    assert not freed.miscalibration


def test_a_prevalence_that_moved_the_other_way_is_not_blamed():
    fitted = cb.PerLabelCalibration().fit(*labelled(20_000, 1))
    probs, targets = labelled(20_000, 1, 1)
    riskier = probs[:, 0] > np.quantile(probs, 0.6)
    found = cb.evaluate(probs[riskier] ** 0.3, targets[riskier], fitted)
    assert "too high" in found.sentence
    assert "prevalence" not in found.remedy


def test_a_miscalibrated_site_is_named():
    probs, targets = (one[:, 0] for one in labelled(30_000, 1, slope=1, shift=0))
    site = np.where(np.arange(30_000) % 10 == 0, "south", "north")
    probs = np.where(site == "south", probs**0.5, probs)
    factor = probs[::10].mean() / targets[::10].mean()
    assert (
        f"in the sub-group south: they are {factor:.1f} times too high" in cb.evaluate(probs, targets, by=site).sentence
    )


def test_a_metric_that_got_worse_is_named_beside_a_better_nll():
    """The model is calibrated but for a few wild errors, and softening those makes all the rest too unsure."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((20_000, 3))
    labels = draw(logits, rng)
    logits[::100] = -20 * np.eye(3)[labels[::100]]
    found = cb.evaluate(logits, labels, cb.TemperatureScaling(), cross_fit=True)
    assert (found.verdict, "ece" in found.worse) == ("better", True)
    assert f"ECE went from {found.before['ece']:.4f} to {found.after['ece']:.4f}" in found.sentence


def test_the_class_that_dice_leaves_out_is_named():
    data, names = volumes((12, 12)), ["sky", "road", "car"]
    assert all(part in str(cb.evaluate(*data, names=names)) for part in ("Dice without sky", "--background -1"))
    assert "without" not in str(cb.evaluate(*data, names=names, background=None))


@pytest.mark.parametrize("shape", [(300, 3), (4, 3, 6, 6)])
def test_one_hot_targets_are_classes(shape):
    logits, labels = problem(shape)
    one_hot = np.moveaxis(np.eye(3)[labels], -1, 1)
    assert cb.evaluate(logits, one_hot).before == pytest.approx(cb.evaluate(logits, labels).before)
    assert cb.evaluate(expit(logits), one_hot).kind == "multilabel"
    assert cb.evaluate(logits, one_hot, per_label=True).kind == "multilabel"
    with pytest.raises(ValueError, match="one-hot"):
        cb.evaluate([(logits, one_hot)])


def build_cases(case_count, seed, corrupt_indices=(), temperature=2.0, *, per_label=False):
    """Return cases of which those at `corrupt_indices` have the labels of another case."""
    logits, labels = problem((case_count, 2, 16, 16), seed, temperature, scale=12)
    labels[list(corrupt_indices)] = labels[[index - 1 for index in corrupt_indices]]
    if per_label:
        logits = np.diff(logits, axis=1)
        labels = labels[:, None]
    return [cb.Case(logits[index], labels[index], name=f"scan_{index}") for index in range(case_count)]


@pytest.mark.parametrize("per_label", [False, True])
def test_cases_with_corrupt_labels_are_named(per_label):
    calibrator = cb.PerLabelCalibration(input_type="logits") if per_label else cb.TemperatureScaling()
    calibrator.fit(build_cases(20, 1, per_label=per_label))
    corrupt_indices = range(3, 60, 8)
    result = cb.evaluate(build_cases(60, 0, corrupt_indices, per_label=per_label), calibrator=calibrator)
    expected = {f"scan_{index}" for index in corrupt_indices}
    assert set(result.to_dict()["outliers"]["cases"]) == expected
    assert all(name in result.sentence for name in expected)
    assert "fit again" not in result.sentence
    losses = result.to_frame("per_case").set_index("case")["nll_after"]
    assert result.outliers.loss_fraction == pytest.approx(losses[list(expected)].sum() / losses.sum())
    assert cb.evaluate(build_cases(60, 0, per_label=per_label), calibrator=calibrator).outliers is None


def test_outliers_do_not_hide_shift_of_all_cases():
    calibrator = cb.TemperatureScaling().fit(build_cases(20, 1))
    result = cb.evaluate(build_cases(30, 0, [5, 9, 20], temperature=5), calibrator=calibrator)
    assert "3 of 30 cases carry" in result.sentence
    assert "fit again" in result.remedy


@pytest.mark.parametrize(("preserve", "is_constrained"), [("argmax", True), (None, False)])
def test_remedy_follows_invariant_of_fitted_model(preserve, is_constrained):
    def generate_rows(seed):
        logits, labels = problem((3000, 3), seed, temperature=1)
        return logits + np.array([4, 0, 0]), labels

    calibrator = cb.AutoCalibrator(preserve=preserve).fit(*generate_rows(0))
    logits, labels = generate_rows(1)
    result = cb.evaluate(logits + np.array([0, 0, 1]), labels, calibrator)
    assert result.miscalibration
    assert ("keeps the top class" in result.remedy) == is_constrained
