"""Estimate input bounds from a fit's sample, and remove the rows whose true class is out of range.

The range of the data ends at the first wide break in its sorted values. Mask constants and corrupt rows lie beyond such
a break at any scale of the logits, however many there are, while the largest ordinary value does not.
"""

import numpy as np

from calibrant.backend.arrays import Array, namespace, to_numpy
from calibrant.backend.operations import at_rows, where_true
from calibrant.backend.softmax import shifted
from calibrant.engine.tiles import Tile, weights_of
from calibrant.softmax.model.bounds import MASKED_MARGIN, InputBounds, get_fill_margins
from calibrant.softmax.model.encoding import Encoding

# A break is a value of more than this multiple of the next smaller one...
_BREAK_RATIO = 2.0
# ...that also exceeds this. A margin of 30 is a probability of 1e-13.
_MIN_OUTLIER = 30.0
# A value above this is a mask constant, whatever the other values are.
_MAX_INLIER = 1e30
# Breaks are searched above this quantile of the rows' values, since the smallest values are sparse too.
_START_QUANTILE = 0.25
_MIN_UNMASKED_ROWS = 10
# More true classes than this beyond a break are a property of the model, and not corrupt rows.
MAX_ISOLATED_OUTLIERS = 3
# The bounds exceed the range of the data by this fraction of it.
_PADDING = 0.5
# The padding for probabilities, in nats. It stays below the floor that stands for an unseen probability of 0.
_MAX_PROBABILITY_PADDING = 4.0


def estimate_max_margin(sample: Tile, encoding: Encoding) -> float:
    """Return the margin above which a class is out of range."""
    margins = -to_numpy(shifted(encoding.logits(sample.values)))
    largest = float(margins.max())
    if largest > _MIN_OUTLIER:
        largest = _find_largest_inlier(margins, compute_runner_up_margins(margins, np.inf))
        if sample.targets is not None:
            largest = _include_probability_floor(largest, margins, to_numpy(sample.targets))
    if largest == 0:
        return _MIN_OUTLIER
    padding = _PADDING * largest
    if encoding.input_type == "probs":
        padding = min(padding, _MAX_PROBABILITY_PADDING)
    return largest + padding


def estimate_input_bounds(sample: Tile, encoding: Encoding, max_margin: float) -> InputBounds:
    """Return the bounds with the mean margin of each class as its fill value."""
    logits = to_numpy(encoding.logits(sample.values))
    peaks = logits.max(axis=0)
    margins = peaks - logits
    is_counted = (margins > 0) & (margins <= max_margin)
    weights = to_numpy(weights_of(sample)).astype(np.float64)
    margin_sums = np.where(is_counted, margins, 0) @ weights
    class_weights = is_counted @ weights
    overall_mean = margin_sums.sum() / class_weights.sum() if class_weights.any() else 0.0
    mean_margins = np.divide(
        margin_sums, class_weights, out=np.full(len(logits), overall_mean), where=class_weights > 0
    )
    return InputBounds(max_margin, get_fill_margins(mean_margins, max_margin), *_estimate_peak_range(peaks))


def compute_runner_up_margins(margins: Array, limit: float) -> Array:
    """Return the smallest positive value in each column of the NumPy array `margins`, clipped to `limit`."""
    return margins.min(axis=0, where=margins > 0, initial=limit)


def compute_true_margins(tile: Tile, encoding: Encoding) -> Array:
    """Return the margin of each row's true class, which is 0 where that is the top class."""
    logits = encoding.logits(tile.values)
    return namespace(logits).max(logits, axis=0) - at_rows(logits, tile.targets)


def drop_outliers(tile: Tile, encoding: Encoding, max_margin: float) -> Tile:
    """Remove the rows whose true class is out of range. The gradient of one such row could outweigh all others."""
    if not tile.size:
        return tile
    is_in_range = compute_true_margins(tile, encoding) <= max_margin
    return tile if bool(is_in_range.all()) else tile.take(where_true(is_in_range))


def _include_probability_floor(largest_inlier: float, margins: Array, targets: Array) -> float:
    """Extend the range over a finite floor, such as `log(1e-15)`, at which the true class lies in many rows."""
    true_margins = at_rows(margins, targets)
    floor_margins = true_margins[(true_margins > largest_inlier) & (true_margins < MASKED_MARGIN)]
    return float(floor_margins.max()) if len(floor_margins) > MAX_ISOLATED_OUTLIERS else largest_inlier


def _estimate_peak_range(peaks: Array) -> tuple[float, float]:
    deviations = abs(peaks - np.median(peaks))
    inliers = peaks[deviations <= _find_largest_inlier(deviations, deviations)]
    low = float(inliers.min() if len(inliers) else peaks.min())
    high = float(inliers.max() if len(inliers) else peaks.max())
    padding = _PADDING * (high - low)
    return low - padding, high + padding


def _find_largest_inlier(values: Array, row_values: Array) -> float:
    """Return the largest of the non-negative `values` before the first break. `row_values` has one for each row."""
    row_values = row_values[row_values <= _MAX_INLIER]
    start = float(np.quantile(row_values, _START_QUANTILE, method="higher")) if len(row_values) else 0.0
    unmasked_values = row_values[row_values < MASKED_MARGIN]
    if len(unmasked_values) >= _MIN_UNMASKED_ROWS:
        # Where most rows have a single unmasked class, the quantile is the mask constant itself.
        start = min(start, float(unmasked_values.max()))
    start = max(start, _MIN_OUTLIER)
    largest_below = float(values.max(where=values <= start, initial=0))
    tail = np.sort(values[(values > start) & (values <= _MAX_INLIER)])
    sequence = np.concat([[largest_below], tail])
    breaks = np.flatnonzero(sequence[1:] > _BREAK_RATIO * sequence[:-1])
    return float(sequence[breaks[0] if len(breaks) else -1])
