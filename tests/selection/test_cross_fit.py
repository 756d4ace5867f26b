"""Cross-fitting."""

import numpy as np
import pytest
from helpers import nll, problem, volumes

import calibrant as cb


def test_cross_fitting_never_lets_a_row_or_its_group_see_its_own_label():
    logits, labels = problem((400, 3))
    groups, altered = np.arange(400) // 4, labels.copy()
    altered[:4] = (labels[:4] + 1) % 3
    first, second = (cb.cross_fit(cb.MatrixScaling(), logits, targets, groups=groups) for targets in (labels, altered))
    np.testing.assert_array_equal(first[:4], second[:4])
    assert (first != second).any(axis=1).mean() == pytest.approx(0.8)
    assert cb.evaluate(logits, labels, cb.MatrixScaling(), groups=groups, cross_fit=True).after["nll"] == pytest.approx(
        nll(first, labels)
    )


def test_cross_fitting_cases_equals_leaving_each_out():
    logits, labels = volumes((32, 32))
    result = cb.cross_fit(cb.SpatialScaling(), list(logits), list(labels))
    np.testing.assert_allclose(
        result[0], cb.SpatialScaling().fit(logits[1:], labels[1:]).transform(logits[:1])[0], atol=1e-6
    )
    np.testing.assert_array_equal(cb.cross_fit(cb.SpatialScaling(), logits, labels), np.stack(result))
