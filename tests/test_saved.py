"""Saved calibrators keep opening. The files in `saved/` are never regenerated."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import EVERY

import calibrant as cb
from calibrant.core.saving import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"
FILES = sorted(path for path in SAVED.glob("v*/*.json") if path.name != "expected.json")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_it_opens_whole_and_gives_the_same_output(path, tmp_path):
    recorded = json.loads(path.with_name("expected.json").read_text())[path.stem]
    calibrator = cb.load_calibrator(path)
    np.testing.assert_allclose(
        calibrator.transform(np.array(recorded["input"])), recorded["output"], rtol=1e-4, atol=1e-6
    )
    calibrator.save(tmp_path / "again.json")
    again, original = (json.loads(one.read_text()) for one in (tmp_path / "again.json", path))
    if path.parent.name == "v1" and path.stem.startswith(("auto", "spatial")):
        # These were migrated, so they are written in another form.
        reopened = cb.load_calibrator(tmp_path / "again.json")
        assert reopened.result_ == calibrator.result_
        np.testing.assert_array_equal(*(one.transform(np.array(recorded["input"])) for one in (reopened, calibrator)))
    else:
        assert again == original | {"format_version": FORMAT_VERSION}


def test_a_reviewer_gives_the_same_review():
    recorded = json.loads((SAVED / "v2/expected.json").read_text())["reviewer"]
    reviewer, logits = cb.load_calibrator(SAVED / "v2/reviewer.json"), np.array(recorded["input"])
    for name, value in recorded["review"].items():
        table, column = name.split()
        assert reviewer.review(logits, 0.8).rows(table)[0][column] == pytest.approx(value, rel=1e-4)
    assert reviewer.sensitive_masks(logits, 0.9, 0.8).sum(axis=(0, 2, 3)).tolist() == recorded["mask_sizes"]


def test_every_class_has_a_saved_file():
    saved = {json.loads(path.read_text())["class"] for path in FILES}
    assert saved >= {kind.__name__ for kind in (*EVERY, cb.PerLabelCalibration, cb.Blend, cb.RankBlend, cb.Reviewer)}


def altered(name, *keys, value, version="v1"):
    document = part = json.loads((SAVED / version / f"{name}.json").read_text())
    for key in keys[:-1]:
        part = part[key]
    if value is ...:
        del part[keys[-1]]
    else:
        part[keys[-1]] = value
    return json.dumps(document)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "", "not valid JSON"),
        (lambda: (SAVED / "v1/ms.json").read_text()[:200], "not valid JSON"),
        (lambda: "[1]", "not a saved calibrator"),
        (lambda: altered("ms", "format_version", value=99), "newer calibrant"),
        (lambda: altered("ms", "class", value="os.system"), "unknown"),
        (lambda: altered("ms", "settings", "colour", value=1), "colour"),
        (lambda: altered("ms", "settings", "input_type", value="probs"), "log_floor"),
        (lambda: altered("ms", "fitted", "classes", value=4), "shape"),
        (lambda: altered("ms", "fitted", "parameters", value=...), "lacks 'parameters'"),
        (lambda: altered("ms", "fitted", "parameters", 0, 0, 0, value=float("nan")), "finite"),
        (lambda: altered("ms", "fitted", "parameters", 0, 0, 0, value=1e300), "float32"),
        (lambda: altered("cmsap", "fitted", "parameters", 0, 0, 0, value=-1), "bound"),
        (lambda: altered("ets", "fitted", "shares", 0, value=2), "sum to 1"),
        (lambda: altered("spatial", "fitted", "temperature", value=0), "bound"),
        (lambda: altered("spatial", "fitted", "parameters", 0, 0, 0, value=-1), "bound"),
        (lambda: altered("spatial", "fitted", "hedge", value=2, version="v2"), "hedge"),
        (lambda: altered("spatial", "fitted", "by_pair", value=None, version="v2"), "shape"),
        (lambda: altered("platt", "fitted", "coefficients", 0, 0, value=-1), "bound"),
        (lambda: altered("isotonic", "fitted", "curves", 0, "y", 0, value=99), "not increasing"),
        (lambda: altered("mixed_blend", "fitted", "kinds", "mean", "share", value=2, version="v2"), "sum to 1"),
        (lambda: altered("mixed_blend", "fitted", "kinds", "rank", "weights", 0, value=5, version="v2"), "sum to 1"),
        (lambda: altered("mixed_blend", "fitted", "one_of_k", value=True, version="v2"), "none for classes"),
        (lambda: altered("mixed_blend", "fitted", "verdict", "kinds", value=[], version="v2"), "lacks the blend"),
        (lambda: altered("other_prevalence", "fitted", "class_factors", 0, value=0, version="v2"), "bound"),
        (
            lambda: altered("operating_point", "fitted", "tunings", "1", "histogram", "first", value=999, version="v2"),
            "first",
        ),
        (lambda: altered("blend", "fitted", "weights", 0, 0, value=5), "sum to 1"),
    ],
)
def test_a_damaged_or_newer_file_is_named_with_its_cause(text, message, tmp_path):
    (tmp_path / "cal.json").write_text(text())
    with pytest.raises(ValueError, match=f"cal.json: .*{message}"):
        cb.load_calibrator(tmp_path / "cal.json")
