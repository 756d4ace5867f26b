"""Fits against Fiducio, against a direct fit, and by each route."""

import fiducio
import numpy as np
import pytest
import torch
from helpers import POINTWISE, each, nll, plain, problem
from scipy.optimize import minimize

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.softmax.estimator import method_of
from calibrant.softmax.fit import linear, minimising
from calibrant.solvers.lbfgs import lbfgs


@each(POINTWISE)
def test_plain_fits_are_no_worse_than_fiducios(method):
    logits, labels = problem((2000, 3))
    peer = getattr(fiducio, method.__name__)(optimizer="lbfgs", device="cpu").fit(logits, labels)
    for optimizer in ("auto", "lbfgs"):
        ours = plain(method, optimizer=optimizer).fit_transform(logits, labels)
        assert nll(ours, labels) <= nll(peer.transform(logits).numpy(), labels) * (1 + 1e-4)


@each([kind for kind in POINTWISE if "mu_reg" in kind().get_params()])
def test_explicit_penalties_match_a_direct_fit(method):
    """Each map is written out as the matrix that it induces, and fitted by SciPy with torch's gradients."""
    logits, labels = problem((500, 3))
    z, name = torch.tensor(logits, dtype=torch.float64), method_of(method()).alias
    anchored, experts = name in ("cmsap", "cmsop"), name in ("cdc", "cmsap", "cmsop")
    logs, off = z.log_softmax(1), ~torch.eye(3, dtype=torch.bool)
    order = (
        logs.argsort(1, descending=True)
        if name == "cmsop"
        else torch.tensor([[0, 1, 2], [1, 0, 2], [2, 0, 1]])[z.argmax(1)]
    )
    differences = torch.tensor([[1.0, -1, 0], [0, 1, -1] if name == "cmsop" else [1, 0, -1]], dtype=torch.float64)
    spread = torch.tensor([[0.0, 0], [1, 0], [name == "cmsop", 1]], dtype=torch.float64)

    def maps(flat):
        if anchored:
            theta = flat.reshape(3, 2, 3)
            return torch.eye(3)[0] - spread @ theta[..., :2] @ differences, -(spread @ theta[..., 2:])[..., 0]
        weights, bias = flat.reshape(-1, 3, 4)[..., :3], flat.reshape(-1, 3, 4)[..., 3]
        if name == "msc":
            weights = weights - weights.mean(2, keepdim=True) + weights.mean()
        return weights * ~off if name == "vs" else weights, bias

    def log_probs(flat):
        weights, bias = (part[z.argmax(1) * experts] for part in maps(flat))
        inputs = logs.gather(1, order) if anchored else logs if name in ("dc", "cdc") else z
        outputs = (weights @ inputs[..., None])[..., 0] + bias
        return (outputs.gather(1, order.argsort(1)) if anchored else outputs).log_softmax(1)

    def loss(flat):
        weights, bias = maps(flat := torch.tensor(flat, requires_grad=True))
        shrunk = weights[:, ~off] - 1 if name == "vs" else weights[:, off]
        value = -log_probs(flat)[range(500), labels].mean() + 0.4 * shrunk.square().mean() + 0.2 * bias.square().mean()
        return value.item(), torch.autograd.grad(value, flat)[0].numpy()

    size = 18 if anchored else 36 if experts else 12
    best = minimize(loss, np.full(size, 0.1), jac=True, bounds=[(0 if anchored else None, None)] * size, tol=1e-13)
    ours = method(lambda_reg=0.4, mu_reg=0.2).fit_transform(logits, labels)
    np.testing.assert_allclose(ours, log_probs(torch.tensor(best.x)).exp(), atol=5e-4)


@each(POINTWISE)
@pytest.mark.parametrize("settings", [{}, {"lambda_reg": 0}])
def test_the_sampled_route_reaches_the_optimum_of_all_the_data(method, settings, monkeypatch):
    logits, labels = (array[None] for array in synthetic.segmentation(4, (400, 400), 0))
    quick = method(**settings).fit(logits, labels)
    assert 1 < quick.result_.passes < (40 if settings else 10)
    monkeypatch.setattr("calibrant.softmax.fit.survey._WHOLE_FROM", 0)
    whole = method(**settings).fit(logits, labels)
    assert whole.result_.passes < quick.result_.passes
    assert nll(quick.transform(logits), labels) == pytest.approx(nll(whole.transform(logits), labels), rel=1e-5)


@each([cb.MatrixScaling, cb.OrderPreservingMatrixScaling])
def test_the_route_for_many_parameters_agrees_with_newton(method, monkeypatch):
    logits, labels = problem((2, 5, 30, 30))
    dense = method().fit_transform(logits, labels)
    runs = []
    monkeypatch.setattr(minimising, "DENSE_LIMIT", 1)
    monkeypatch.setattr(minimising, "lbfgs", lambda *args, **options: runs.append(args) or lbfgs(*args, **options))
    monkeypatch.setattr(linear, "_STATE_NUMBERS", 1000)
    np.testing.assert_allclose(method().fit_transform(logits, labels), dense, atol=5e-3)
    # L-BFGS ran, and took the experts in several groups.
    assert len(runs) == 1 if method is cb.MatrixScaling else len(runs) > 1
