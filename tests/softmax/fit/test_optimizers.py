"""Adam, L-BFGS and early stopping."""

import numpy as np
import pytest
import torch
from helpers import POINTWISE, each, nll, plain, problem, raw_nll

import calibrant as cb

TRAIN, VALIDATION = problem((150, 4)), problem((1500, 4), seed=1)
WATCHED = {"val_predictions": VALIDATION[0], "val_targets": VALIDATION[1]}
short_is_fine = pytest.mark.filterwarnings("ignore:.*short of its optimum")


def torch_adam(steps, lr, decay_after=None):
    """The validation NLL of matrix scaling at each step of torch's own Adam."""
    weights = torch.eye(4, 5, dtype=torch.float64, requires_grad=True)
    optimizer, losses = torch.optim.Adam([weights], lr), []
    plateau = decay_after and torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=decay_after - 1, threshold=0
    )

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(
            torch.tensor(np.c_[logits, np.ones(len(logits))]) @ weights.T, torch.tensor(labels)
        )

    for _ in range(steps + 1):
        losses.append(loss(*VALIDATION).item())
        if plateau:
            plateau.step(losses[-1])
        optimizer.zero_grad()
        loss(*TRAIN).backward()
        optimizer.step()
    return np.array(losses)


@pytest.mark.parametrize("min_delta", [0, 0.02])
def test_early_stopping_restores_the_true_minimum(min_delta):
    calibrator = plain(cb.MatrixScaling, lr=0.05, patience=5, min_delta=min_delta).fit(*TRAIN, **WATCHED)
    result, losses = calibrator.result_, torch_adam(calibrator.result_.iterations, 0.05)
    assert result.stopped_early
    assert result.iterations < 100
    assert min_delta or losses.argmin() == result.iterations - 5
    assert nll(calibrator.transform(VALIDATION[0]), VALIDATION[1]) == pytest.approx(losses.min(), rel=1e-5)


@short_is_fine
def test_the_rate_decays_on_a_plateau():
    calibrator = plain(cb.MatrixScaling, lr=0.5, lr_patience=2, lr_factor=0.5, max_iter=40).fit(*TRAIN, **WATCHED)
    assert nll(calibrator.transform(VALIDATION[0]), VALIDATION[1]) == pytest.approx(
        torch_adam(40, 0.5, 2).min(), rel=1e-4
    )
    assert torch_adam(40, 0.5, 2).min() != pytest.approx(torch_adam(40, 0.5).min(), rel=1e-3)


@short_is_fine
@each(POINTWISE)
def test_early_stopping_never_ends_worse_than_raw(method, tmp_path):
    calibrator = method(patience=3, lr_patience=2).fit(*TRAIN, **WATCHED)
    assert nll(calibrator.transform(VALIDATION[0]), VALIDATION[1]) < raw_nll(*VALIDATION)
    calibrator.save(tmp_path / "cal.json")
    assert cb.load_calibrator(tmp_path / "cal.json").get_config() == calibrator.get_config() | {"device": "cpu"}


@each(POINTWISE)
def test_adam_reaches_the_optimum_given_time(method):
    result = method(optimizer="adam", max_iter=600).fit(*VALIDATION).result_
    assert result.converged
    assert result.nll_after == pytest.approx(method().fit(*VALIDATION).result_.nll_after, rel=1e-3)


def test_adam_returns_its_start_if_that_was_best_and_says_so():
    with pytest.warns(cb.CalibrationWarning, match="short of its optimum"):
        result = cb.MatrixScaling(lr=100, max_iter=3).fit(*TRAIN).result_
    assert not result.converged
    assert result.nll_after == pytest.approx(result.nll_before, rel=1e-5)


def test_independent_experts_each_stop_on_their_own_voxels():
    top = VALIDATION[0].argmax(axis=1)

    def weights(mask, independent):
        method = plain(
            cb.ClassConditionalMatrixScaling, patience=3, lr=0.05, max_iter=80, independent_experts=independent
        )
        return method.fit(*TRAIN, **WATCHED, val_mask=mask)

    apart = weights(top != 3, True)
    assert apart.result_.iterations == 80
    for expert in range(3):
        np.testing.assert_allclose(apart.weights_[expert], weights(top == expert, False).weights_[expert], atol=1e-6)
    with pytest.warns(cb.CalibrationWarning):
        unwatched = plain(cb.ClassConditionalMatrixScaling, lr=0.05, max_iter=80).fit(*TRAIN)
    np.testing.assert_allclose(apart.weights_[3], unwatched.weights_[3], atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"patience": 3}, {}, "val_predictions"),
        ({}, WATCHED, "patience"),
        ({"optimizer": "lbfgs", "lr_patience": 3}, WATCHED, "Adam"),
        ({"optimizer": "lbfgs"}, WATCHED, "Adam"),
        ({"patience": 3}, {"val_targets": VALIDATION[1]}, "need val_predictions"),
        ({"patience": 3}, WATCHED | {"val_predictions": VALIDATION[0][:, :3]}, "validation data.*3 classes"),
        ({"patience": 3}, WATCHED | {"val_mask": np.zeros(1500, bool)}, "validation data.*no valid"),
        ({"optimizer": "sgd"}, {}, "optimizer must be"),
        ({"lr": 0}, {}, "lr must be"),
        ({"lr": 1e38}, {}, "non-finite"),
        ({"lambda_reg": -1}, {}, "lambda_reg must be"),
    ],
)
def test_settings_that_cannot_work(settings, options, message):
    with pytest.raises(ValueError, match=message):
        cb.MatrixScaling(**settings).fit(*TRAIN, **options)
