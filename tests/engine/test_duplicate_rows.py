"""Copies of rows are grouped, and ties of a discrete score are not."""

import numpy as np
import pytest
from scipy.special import logit

from calibrant.engine.duplicates import group_duplicate_rows


@pytest.mark.parametrize("decimals", [1, 2, 3])
@pytest.mark.parametrize("encode", [np.atleast_2d, lambda p: logit(p)[None], lambda p: np.stack([1 - p, p])])
def test_ties_of_a_rounded_separable_score_are_not_grouped(decimals, encode):
    probs = np.random.default_rng(0).random(3000).round(decimals)
    assert group_duplicate_rows(encode(probs), probs > 0.5) is None


def test_ties_of_multiclass_votes_are_not_grouped():
    rng = np.random.default_rng(0)
    votes = rng.multinomial(50, rng.dirichlet(np.full(5, 0.1), 3000))
    assert group_duplicate_rows(votes.T / 50, votes.argmax(axis=1)) is None


@pytest.mark.parametrize(("column_count", "decimals"), [(1, 15), (3, 15), (8, 2)])
def test_copies_are_grouped(column_count, decimals):
    scores = np.random.default_rng(0).random((column_count, 200)).round(decimals)
    rows = np.arange(1000) % 200
    np.testing.assert_array_equal(group_duplicate_rows(scores[:, rows], scores[0, rows] > 0.5), rows)
