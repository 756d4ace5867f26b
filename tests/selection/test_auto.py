"""AutoCalibrator."""

import numpy as np
import pytest
from helpers import draw, nll, problem, raw_nll, volumes
from scipy.special import softmax

import calibrant as cb
from calibrant.selection import search
from calibrant.softmax.calibrators import Unchanged


@pytest.mark.parametrize("count", [1, 6])
def test_auto_picks_spatial_for_a_segmentation_even_from_one_case(count):
    logits, labels = volumes((128, 128), count)
    calibrator = cb.AutoCalibrator().fit(zip(logits[:, None], labels[:, None], strict=True))
    assert isinstance(calibrator.best_, cb.SpatialScaling)
    assert "chosen" in calibrator.summary()
    np.testing.assert_array_equal(calibrator.transform(logits).argmax(axis=1), logits.argmax(axis=1))


@pytest.mark.parametrize(
    ("preserve", "expected"),
    [
        ("order", {"unchanged", "ts", "ets", "cmsop"}),
        ("argmax", {"cmsap", "spatial"}),
        (None, {"vs", "ms", "msc", "dc", "cdc", "spatial (free)"}),
    ],
)
def test_auto_tries_what_preserve_allows(preserve, expected):
    calibrator = cb.AutoCalibrator(preserve=preserve).fit(*problem((5000, 3)))
    notes = {row["method"]: row["note"] for row in calibrator.scores_}
    assert expected <= notes.keys()
    assert ("ms" in notes) == (preserve is None)
    assert ("cmsap" in notes) == (preserve != "order")
    assert "no spatial axes" in notes.get("spatial", "no spatial axes")


@pytest.mark.parametrize("input_type", ["logits", "probs"])
def test_auto_leaves_calibrated_probabilities_alone(input_type):
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((5000, 4))
    given = logits if input_type == "logits" else softmax(logits, axis=1)
    calibrator = cb.AutoCalibrator(preserve=None, input_type=input_type)
    np.testing.assert_allclose(calibrator.fit_transform(given, draw(logits, rng)), softmax(logits, axis=1), atol=1e-6)
    assert isinstance(calibrator.best_, Unchanged)


def test_auto_keeps_groups_together(monkeypatch):
    """Copies of a row would otherwise reward a weak prior."""
    logits, labels = problem((60, 5))
    seen = []
    monkeypatch.setattr(search.Folds, "error", lambda folds, *_: seen.append(folds) or 0.0)
    cb.AutoCalibrator(preserve="order").fit(
        np.repeat(logits, 9, axis=0), np.repeat(labels, 9), groups=np.repeat(np.arange(60), 9)
    )
    for rest, held in seen[0].parts:
        assert not set(rest.survey.sample.values[0]) & set(held.values[0])


@pytest.mark.filterwarnings("ignore:No target has class")
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_auto_on_almost_nothing(rows):
    logits, labels = problem((500, 3), temperature=1)
    assert nll(cb.AutoCalibrator().fit(logits[:rows], labels[:rows]).transform(logits), labels) < 1.3 * raw_nll(
        logits, labels
    )


def make_biased_logits(shape):
    """Return calibrated logits, the same with one class favoured, and labels."""
    logits = 2 * np.random.default_rng(0).standard_normal(shape)
    biases = np.reshape([0, 3, 0], (3,) + (1,) * (len(shape) - 2))
    return logits, logits + biases, draw(logits, np.random.default_rng(1))


def test_default_changes_the_top_class_of_rows_only_for_a_clear_gain(cli):
    logits, biased, labels = make_biased_logits((6000, 3))
    np.savez("all.npz", logits=biased, labels=labels)
    output = cli("fit", "all.npz", "all.npz", "-o", "cal.json").out
    assert "top class of a row may change" in output
    assert "pass --preserve argmax" in output
    for calibrator in (cb.load_calibrator("cal.json"), cb.AutoCalibrator().fit(biased, labels)):
        assert nll(calibrator.transform(biased), labels) < 1.005 * raw_nll(logits, labels)
    calibrator = cb.AutoCalibrator().fit(2 * logits, labels)
    assert "top class of every row is preserved" in calibrator.summary()
    np.testing.assert_array_equal(calibrator.predict(2 * logits), logits.argmax(axis=1))


def test_exact_duplicates_share_a_fold_in_cross_fitting():
    logits, labels = problem((200, 5))
    probs = cb.cross_fit(cb.MatrixScaling(), np.tile(logits, (3, 1)), np.tile(labels, 3))
    np.testing.assert_allclose(probs[:200], probs[400:], atol=1e-6)


def test_equal_scores_of_a_discrete_model_are_independent_rows():
    logits, labels = problem((3000, 2))
    votes = np.sign(logits[:, 1] - logits[:, 0]) * 6
    accuracy = ((votes > 0) == labels).mean()
    probs = cb.AutoCalibrator().fit(votes, labels).transform(votes)
    assert np.maximum(probs, 1 - probs).mean() == pytest.approx(accuracy, abs=0.01)


@pytest.mark.parametrize(("shape", "options"), [((6000, 3), ["--preserve", "argmax"]), ((12, 3, 30, 30), [])])
def test_summary_reports_a_large_cost_of_preserving_the_argmax(shape, options, cli):
    logits, weighted, labels = make_biased_logits(shape)
    np.savez("all.npz", logits=weighted, labels=labels)
    assert "pass --preserve none" in cli("fit", "all.npz", "all.npz", "-o", "cal.json", *options).out
    np.testing.assert_array_equal(cb.load_calibrator("cal.json").predict(weighted), weighted.argmax(axis=1))
    assert "pass preserve=None" in cb.load_calibrator("cal.json").summary()
    assert "Keeping" not in cb.AutoCalibrator(preserve=None).fit(weighted, labels).summary()
    assert "Keeping" not in cb.AutoCalibrator().fit(2 * logits, labels).summary()


def test_the_summary_gives_the_best_no_error():
    calibrator = cb.AutoCalibrator().fit(*problem())
    lines = {line.split()[0]: line for line in calibrator.summary().splitlines() if line}
    best = min((row for row in calibrator.scores_ if row["nll"]), key=lambda row: row["nll"])
    assert "held-out NLL" in lines["method"]
    assert "±" in lines["unchanged"]
    assert "0.00000" not in calibrator.summary()
    assert best["error"] == 0
