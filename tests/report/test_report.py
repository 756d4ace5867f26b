"""Plots, and the report in a real browser."""

import os
import shutil

import numpy as np
import pytest
from helpers import labelled, problem
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright
from scipy.special import softmax

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.report.content.evaluation import least_calibrated

UNLABELLED = "This blend was made without labels, so its gain is unknown."
ODD = ["<script>alert(1)</script>", r"$\frac{$ & {{ 7*7 }}", "肺炎 " + "long" * 40]


@pytest.fixture(scope="module")
def results():
    cases = [cb.Case(*synthetic.segmentation(3, (8, 40, 44), seed), name=name) for seed, name in enumerate(ODD)]
    probs, targets = (dict(zip(ODD, array.T, strict=True)) for array in labelled(800, 3))
    scores, truth = synthetic.models(2000, 3, 0)
    return {
        "segmentation": cb.evaluate(cases, calibrator=cb.TemperatureScaling(), cross_fit=True, names=ODD),
        "uncalibrated": cb.evaluate(cases[:1], names=ODD),
        "classifier": cb.evaluate(*problem((500, 3)), names=ODD),
        "multilabel": cb.evaluate(probs, targets, cb.PerLabelCalibration(), cross_fit=True),
        "scores": cb.evaluate(probs, targets, input_type="scores"),
        "blend": cb.RankBlend().fit(dict(zip(ODD, scores.T, strict=True)), truth),
        "mixed": cb.Blend().fit(dict(zip(ODD, scores.T, strict=True)), truth),
        "comparison": cb.compare(cases, calibrators=dict.fromkeys(ODD, cb.TemperatureScaling()), cross_fit=True),
        "models": cb.compare(dict(zip(ODD, scores.T, strict=True)), truth, by=np.arange(2000) % 2),
        "recipe": cb.RankBlend([1, 1, 1], reference=0).fit(dict(zip(ODD, scores.T, strict=True))),
    }


def test_reports_open_offline_fit_the_screen_and_keep_names_as_text(results, tmp_path):
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(str(what)))
        for name, result in results.items():
            cb.write_report(result, tmp_path / f"{name}.html")
            page.goto((tmp_path / f"{name}.html").as_uri())
            for width in (360, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                # Only long tables may scroll sideways, and only on a phone.
                boxes = page.locator(".scroll:has(.cards)" if width == 360 else ".scroll")
                assert not any(boxes.evaluate_all("boxes => boxes.map(box => box.scrollWidth > box.clientWidth)")), name
            assert f"calibrant {cb.__version__}" in page.inner_text("dl")
            assert page.evaluate(
                "document.images.length > 0 && [...document.images].every(image => image.naturalWidth > 0)"
            )
            assert all(odd in page.inner_text("body") for odd in ODD)
            assert not page.locator("script").count()
            verdict = result if isinstance(result, cb.Evaluation | cb.Comparison) else result.verdict_
            assert page.inner_text("h1 + p") == (verdict.sentence if verdict else UNLABELLED)
        assert not events


@pytest.mark.parametrize("kind", ["labels", "cases"])
def test_a_thousand_labels_or_cases_stay_under_five_megabytes(kind, tmp_path):
    train, test = (labelled(300, 1000, seed) if kind == "labels" else problem((1000, 3, 6, 6), seed) for seed in (0, 1))
    calibrator = (cb.PerLabelCalibration() if kind == "labels" else cb.TemperatureScaling()).fit(*train)
    cb.write_report(cb.evaluate(*test, calibrator), tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert len(text) < 5e6
    assert f"<td>{kind[:-1]}_999</td>" in text


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize(
    ("plot", "name"),
    [
        ("boundary_ece", "segmentation"),
        ("case_changes", "segmentation"),
        ("confidence_slice", "segmentation"),
        ("boundary_ece", "comparison"),
        ("case_changes", "comparison"),
        ("method_metric", "comparison"),
        ("calibration_curve", "models"),
        ("label_auc", "multilabel"),
        ("blend_weights", "blend"),
    ],
)
def test_plots_draw_on_the_axes_given_or_on_new_ones(results, plot, name, tmp_path):
    ax = Figure().subplots()
    assert getattr(cb.plots, plot)(results[name], ax=ax) is ax
    assert ax.has_data()
    getattr(cb.plots, plot)(results[name]).figure.savefig(tmp_path / "plot.pdf")


def test_the_reliability_diagram_shows_the_curve():
    logits, labels = problem()
    curve = cb.reliability_curve(softmax(logits, axis=1), labels)
    for arguments in ((curve,), (softmax(logits, axis=1), labels)):
        line = cb.plots.reliability_diagram(*arguments, ax=Figure().subplots()).lines[1]
        np.testing.assert_allclose(
            line.get_xydata(), np.c_[curve.bin_confidence, curve.bin_accuracy][curve.bin_counts > 0], atol=1e-6
        )


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("layout", [None, "constrained"])
def test_a_diagram_keeps_to_its_place_in_a_grid_and_its_legend_covers_nothing(results, layout):
    figure = Figure((9, 9), layout=layout)
    upper, lower = figure.subplots(2)
    cb.plots.reliability_diagram(results["comparison"], ax=upper)
    figure.draw_without_rendering()
    assert figure.axes[-1].get_tightbbox().y0 > lower.get_window_extent().y1
    assert upper.get_legend().get_window_extent().y0 >= upper.get_window_extent().y1
    assert len({line.get_color() for line in upper.lines[1:]}) == len(upper.get_legend().get_texts()) == 4


def test_the_worst_cases_are_the_worst():
    result = cb.evaluate(*problem((40, 3, 6, 6)), cb.TemperatureScaling(), cross_fit=True)
    cases = result.to_frame("per_case").eval("gain = nll_before - nll_after")
    for metric, order, column in (("dice", "worst", "dice_after"), ("nll", "gain", "gain")):
        ax = cb.plots.case_changes(result, metric, order=order, most=5, ax=Figure().subplots())
        assert [text.get_text() for text in ax.get_yticklabels()] == list(cases.nsmallest(5, column)["case"])


def test_the_least_calibrated_class_need_not_be_a_common_one():
    rng = np.random.default_rng(0)
    probs = rng.random((30_000, 3)) * [1, 1, 0.02]
    result = cb.evaluate(probs, rng.random(probs.shape) < probs * [0.95, 0.95, 0.3])
    assert np.argmin([row["ece_before"] for row in result.rows("per_label")]) == 2
    assert least_calibrated(result)[0] == 2


def test_the_slice_has_the_image_under_it_and_a_key():
    logits, labels = synthetic.segmentation(3, (30, 40), 0)
    image = np.broadcast_to(np.arange(40.0), (30, 40))
    result = cb.evaluate(cb.Case(logits, labels, image=image), names=["air", "liver", "tumour"])
    ax = cb.plots.confidence_slice(result, ax=Figure().subplots())
    assert {text.get_text() for text in ax.get_legend().get_texts()} == {"liver", "tumour", "error"}
    assert np.corrcoef(ax.images[0].get_array()[labels == 0, 0], image[labels == 0])[0, 1] > 0.99
