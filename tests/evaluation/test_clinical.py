"""The figures of a clinical paper, against scikit-learn and statsmodels, and by sub-group."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import labelled, volumes
from scipy.special import expit, logit
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

import calibrant as cb

CALIBRATOR = cb.PerLabelCalibration("beta").fit(*labelled(300, 3, seed=1))


def ends(row, name):
    return [row[name + end] for end in ("", "_low", "_high")]


def lines(y, probs, **options):
    family, x = sm.families.Binomial(), logit(probs)
    slope = sm.GLM(y, np.c_[x, np.ones(len(x))], family).fit(**options)
    return {"slope": slope, "intercept": sm.GLM(y, np.ones(len(x)), family, offset=x).fit(**options)}


@pytest.mark.parametrize("rows", [500, 20_000])
def test_each_figure_and_its_interval(rows):
    probs, targets = labelled(rows, 3)
    probs = probs.round(3).clip(0.001, 0.999)
    found, calibrated = cb.evaluate(probs, targets, CALIBRATOR), CALIBRATOR.transform(probs)
    decisions = CALIBRATOR.predict(probs)
    for row, y, p, chosen in zip(found.rows("per_label"), targets.T, calibrated.T, decisions.T, strict=True):
        (right_no, alarms), (misses, hits) = metrics.confusion_matrix(y, chosen)
        shares = {"recall": (hits, misses), "specificity": (right_no, alarms), "precision": (hits, alarms)}
        for name, (met, unmet) in shares.items():
            expected = [met / (met + unmet), *proportion_confint(met, met + unmet, method="wilson")]
            assert ends(row, f"{name}_after") == pytest.approx(expected)
        for name, fit in lines(y, p).items():
            assert ends(row, f"{name}_after") == pytest.approx([fit.params[0], *fit.conf_int()[0]], abs=1e-3)
        assert row["observed_over_expected_after"] == pytest.approx(y.sum() / p.sum())
        assert row["flagged_after"] == chosen.sum()
        assert row["average_precision"] == pytest.approx(metrics.average_precision_score(y, p))
    assert found.after["micro_f1"] == pytest.approx(metrics.f1_score(targets, decisions, average="micro"))
    assert found.after["average_precision"] == pytest.approx(metrics.average_precision_score(targets, probs))
    assert found.after["flagged"] == decisions.sum()
    assert found.before["observed_over_expected"] == pytest.approx(targets.sum() / probs.sum())


def test_copies_within_a_group_narrow_no_interval():
    probs, targets = labelled(800, 3)
    once = cb.evaluate(probs, targets, CALIBRATOR)
    copies = cb.evaluate(probs.repeat(6, 0), targets.repeat(6, 0), CALIBRATOR, groups=np.arange(800).repeat(6))
    for name, interval in once.intervals["after"].items():
        other, factor = copies.intervals["after"][name], 6 if name == "flagged" else 1
        assert other.high - other.low == pytest.approx(factor * (interval.high - interval.low), rel=0.2), name
    row, other = once.rows("per_label")[0], copies.rows("per_label")[0]
    for name in (key.removesuffix("_low") for key in row if key.endswith("_low") and "flagged" not in key):
        width = row[f"{name}_high"] - row[f"{name}_low"]
        assert other[f"{name}_high"] - other[f"{name}_low"] == pytest.approx(width, rel=0.3), name


def test_the_interval_of_the_average_precision_agrees_with_a_bootstrap():
    probs, targets = labelled(1500, 3)
    rng = np.random.default_rng(0)
    draws = [metrics.average_precision_score(targets[i], probs[i]) for i in rng.integers(0, 1500, (300, 1500))]
    interval = cb.evaluate(probs, targets).intervals["before"]["average_precision"]
    assert interval.high - interval.low == pytest.approx(3.92 * np.std(draws), rel=0.12)


def test_few_positives_that_are_all_found_still_have_an_interval_but_no_slope():
    row = cb.evaluate(np.r_[np.linspace(0.01, 0.3, 50), 0.7, 0.8, 0.9], np.arange(53) >= 50).rows("per_label")[0]
    assert ends(row, "recall_before") == pytest.approx([1, *proportion_confint(3, 3, method="wilson")])
    assert np.isnan(ends(row, "slope_before")).all()


def test_the_smooth_curve_follows_a_bend_in_a_rare_label():
    rng = np.random.default_rng(0)
    x = rng.normal(-6, 1.5, 200_000)

    def truth(logits):
        return expit(logits + 0.08 * (logits + 5) ** 2 - 0.5)

    found = cb.evaluate(expit(x), rng.random(len(x)) < truth(x))
    curve = found.curves()["before"]
    wanted, inner = truth(logit(curve.predicted)), slice(10, -10)
    assert curve.predicted[0] < 0.001
    np.testing.assert_allclose(curve.observed[inner], wanted[inner], rtol=0.25)
    assert np.mean((curve.low < wanted) & (wanted < curve.high)) > 0.75
    assert "0.001" in [text.get_text() for text in cb.plots.calibration_curve(found).get_xticklabels()]


def test_each_site_gets_what_it_would_get_alone():
    probs, targets = labelled(900, 3)
    site, groups = pd.Series(["north", "south", None] * 300), np.arange(900) // 6
    found = cb.evaluate(probs, targets, CALIBRATOR, groups=groups, by=site)
    assert list(found.by) == ["north", "south", "(missing)"]
    alone = cb.evaluate(probs[1::3], targets[1::3], CALIBRATOR, groups=groups[1::3])
    pd.testing.assert_frame_equal(found.by["south"].to_frame(), alone.to_frame())
    assert found.after == pytest.approx(cb.evaluate(probs, targets, CALIBRATOR).after)
    assert found.to_frame("by").query("by == 'south' and metric == 'nll'")["after"].item() == alone.after["nll"]
    assert "south" in str(found)
    with pytest.raises(ValueError, match="one entry for each of the 900"):
        cb.evaluate(probs, targets, by=site[:5])


def test_sites_of_cases_share_the_folds_of_the_whole():
    logits, labels = volumes((16, 16), 10)
    site = np.arange(10) % 2
    found = cb.evaluate(logits, labels, cb.TemperatureScaling(), cross_fit=True, by=site)
    probs = cb.cross_fit(cb.TemperatureScaling(), logits, labels)
    assert found.by["1"].after["nll"] == pytest.approx(cb.negative_log_likelihood(probs[1::2], labels[1::2]))
    assert sorted(row["case"] for row in found.by["1"].rows("per_case")) == [f"case_{n}" for n in range(1, 10, 2)]


def test_probabilities_that_were_rounded_to_0_and_1_do_not_rule_the_slope():
    probs, targets = labelled(5000, 1, slope=1, shift=0)
    assert cb.evaluate(probs.round(1), targets).before["slope"] == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("weight", [0.001, 100])
def test_the_scale_of_the_weights_leaves_a_shares_interval_alone(weight):
    probs, targets = labelled(900, 2)
    plain, weighted = (
        cb.evaluate([(probs, targets, None, own)]).intervals["before"]["recall"] for own in (None, np.full(900, weight))
    )
    assert (weighted.low, weighted.high) == pytest.approx((plain.low, plain.high), abs=0.01)


def test_sub_groups_keep_their_names_and_one_without_labels_is_left_out():
    probs, targets = labelled(400, 1)
    grade = np.array(["None", "grade 10", "grade 9", "unread"] * 100, object)
    with pytest.warns(cb.CalibrationWarning, match="'unread'"):
        found = cb.evaluate(probs, targets, mask=grade != "unread", by=grade)
    assert list(found.by) == ["None", "grade 9", "grade 10"]
