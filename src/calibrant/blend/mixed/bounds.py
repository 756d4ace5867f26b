"""Robust bounds on logits, learnt from the fitting rows."""

import numpy as np

from calibrant.backend.arrays import Array

# This many values at each end may be outliers, and do not move the bounds.
_OUTLIER_COUNT = 2
_MARGIN = 2.0
# No bound lies further than this from the median, however many outliers there are.
_MAX_DISTANCE = 30.0
_MEDIAN_SAMPLE_SIZE = 4096


def compute_bounds(logits: Array) -> tuple[float, float]:
    """Return the lower and the upper bound for `logits` of any shape, of which there is at least one."""
    values = logits.ravel()
    low_index = min(_OUTLIER_COUNT, (len(values) - 1) // 2)
    high_index = len(values) - 1 - low_index
    low, high = np.partition(values, [low_index, high_index])[[low_index, high_index]]
    median = np.median(values[:: max(len(values) // _MEDIAN_SAMPLE_SIZE, 1)])
    return float(max(low - _MARGIN, median - _MAX_DISTANCE)), float(min(high + _MARGIN, median + _MAX_DISTANCE))
