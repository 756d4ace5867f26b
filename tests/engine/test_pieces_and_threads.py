"""Cutting data into blocks, and adding results in order."""

import numpy as np
import pytest

from calibrant.engine.pieces import blocks
from calibrant.engine.threads import sum_over


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("shape", [(7,), (5, 3), (2, 70, 90), (1, 40, 3, 77), (3, 9, 9, 9, 9)])
def test_blocks_cover_each_voxel_once(shape, compact):
    for voxels in (1, 50, 2000, 10**6):
        covered = np.zeros(shape, int)
        for index in blocks(shape, voxels, compact=compact):
            covered[index] += 1
            assert compact or covered[index].size <= voxels
        assert (covered == 1).all()


def test_sums_keep_their_order_and_raise_the_first_error():
    assert sum_over(range(200), lambda item: [item]) == list(range(200))
    with pytest.raises(IndexError):
        sum_over(range(200), lambda item: list(range(50))[item] + (1 // (item - 60)))
