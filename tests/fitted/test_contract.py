"""What every calibrator promises, whatever its family."""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pytest
import sklearn.base
import torch
from helpers import EVERY, binary_nll, labelled, nll, problem
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.fitted.estimator import document_of


class Example(NamedTuple):
    """A calibrator with two draws of data that it can take. Rows or cases are on the first axis."""

    kind: type
    settings: dict
    data: tuple
    fresh: tuple

    def make(self):
        return self.kind(**self.settings)

    def fitted(self):
        return self.make().fit(*self.data)

    def nll(self, probs):
        return nll(probs, self.fresh[1]) if self.kind in EVERY else binary_nll(probs, self.fresh[1])


def of_classes(seed):
    logits, labels = problem((8, 3, 12, 14), seed)
    return softmax(logits, axis=1).round(3), labels


def of_models(seed):
    probs, targets = labelled(1500, 1, seed)
    noisy = expit(np.log(probs / (1 - probs)) + np.random.default_rng(seed).normal(size=(1500, 3)))
    return noisy, targets[:, 0]


EXAMPLES = [
    *(Example(kind, {"input_type": "probs", "ignore_index": 255}, of_classes(0), of_classes(1)) for kind in EVERY),
    *(
        Example(cb.PerLabelCalibration, {"method": method}, labelled(1500, 3), labelled(1500, 3, seed=1))
        for method in ("beta", "isotonic", "auto")
    ),
    Example(cb.PerLabelCalibration, {}, labelled(1500, 3), labelled(1500, 3, seed=1)),
    Example(cb.RankBlend, {}, of_models(0), of_models(1)),
]
pytestmark = pytest.mark.parametrize(
    "example", EXAMPLES, ids=lambda one: f"{one.kind.__name__}-{one.settings.get('method', '')}".rstrip("-")
)
MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()


def test_it_gives_better_probabilities_on_fresh_data_and_leaves_its_input_alone(example):
    given, kept = example.fresh[0], copy.deepcopy((example.data, example.fresh))
    calibrator = example.fitted()
    probs = calibrator.transform(given)
    assert ((probs >= 0) & (probs <= 1)).all()
    assert example.nll(probs) < 0.98 * example.nll(given[:, 0] if probs.ndim == 1 else given)
    np.testing.assert_array_equal(calibrator.predict_proba(given), probs)
    np.testing.assert_equal((example.data, example.fresh), kept)


def test_fit_transform_is_fit_then_transform(example):
    np.testing.assert_allclose(example.make().fit_transform(*example.data), example.fitted().transform(example.data[0]))


def test_a_row_or_case_does_not_depend_on_its_company(example):
    calibrator, given = example.fitted(), example.fresh[0]
    np.testing.assert_allclose(calibrator.transform(given[3:5]), calibrator.transform(given)[3:5], atol=1e-6)


def test_a_tensor_comes_back_as_a_tensor(example):
    calibrator, given = example.fitted(), example.fresh[0]
    torch.testing.assert_close(calibrator.transform(torch.tensor(given)), torch.tensor(calibrator.transform(given)))


def test_it_survives_saving_pickling_and_cloning(example, tmp_path):
    calibrator, given = example.fitted(), example.fresh[0]
    calibrator.save(tmp_path / "cal.json")
    joblib.dump(calibrator, tmp_path / "cal.joblib")
    copies = [
        cb.load_calibrator(tmp_path / "cal.json"),
        pickle.loads(pickle.dumps(calibrator)),
        joblib.load(tmp_path / "cal.joblib"),
        sklearn.base.clone(calibrator).fit(*example.data),
        example.kind(**calibrator.get_config()).fit(*example.data),
        eval(f"cb.{calibrator!r}").fit(*example.data),
    ]
    for other in copies:
        assert type(other) is example.kind
        assert getattr(other, "result_", None) == getattr(calibrator, "result_", None)
        np.testing.assert_array_equal(other.transform(given), calibrator.transform(given))


def test_use_before_a_fit_is_refused(example, tmp_path):
    unfitted = example.make()
    for name in (name for name in dir(unfitted) if name.endswith("_") and not name.startswith("_")):
        with pytest.raises(cb.NotFittedError):
            getattr(unfitted, name)
    with pytest.raises(cb.NotFittedError):
        unfitted.transform(example.fresh[0])
    with pytest.raises(cb.NotFittedError):
        unfitted.save(tmp_path / "cal.json")


@pytest.mark.parametrize("fault", [ValueError, KeyboardInterrupt])
def test_a_failed_refit_leaves_the_earlier_fit_whole(example, fault, monkeypatch):
    calibrator = example.fitted()
    before = document_of(calibrator)

    def fail(*_, **__):
        raise fault

    monkeypatch.setattr("calibrant.solvers.newton._active_set", fail)
    monkeypatch.setattr("calibrant.multilabel.isotonic._inside", fail)
    with pytest.raises(fault):
        calibrator.fit(*example.fresh)
    np.testing.assert_equal(document_of(calibrator), before)


def test_changed_settings_do_not_reach_the_fit(example, tmp_path):
    calibrator, given = example.fitted(), example.fresh[0]
    expected = calibrator.transform(given)
    changes = {"preserve": None, "input_type": "logits", "weights": [1, 0, 0]}
    calibrator.set_params(**{name: value for name, value in changes.items() if name in calibrator.get_params()})
    calibrator.save(tmp_path / "cal.json")
    for one in (calibrator, cb.load_calibrator(tmp_path / "cal.json")):
        np.testing.assert_array_equal(one.transform(given), expected)


def test_threads_can_share_it(example):
    calibrator, given = example.fitted(), example.fresh[0]
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(calibrator.transform, [given] * 8):
            np.testing.assert_array_equal(result, calibrator.transform(given))


def test_input_with_other_columns_is_refused(example):
    with pytest.raises(ValueError, match=r"\b2\b"):
        example.fitted().transform(example.fresh[0][:, :2])


def test_it_shows_only_what_the_manual_names(example):
    for name in dir(example.fitted()):
        assert name.startswith("_") or re.search(rf"[`(] ?{name}\b|, {name}\b", MANUAL), name
    assert sum(kind.__module__.startswith("calibrant.") for kind in example.kind.__mro__[1:]) <= 3
