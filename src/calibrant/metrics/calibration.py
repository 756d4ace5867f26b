"""NLL, Brier score, ECE, ACE and the reliability curve, pooled over voxels.

Each function takes probabilities `(B, C, *spatial)` with targets `(B, *spatial)`, or an iterable of batches or cases.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from calibrant.backend.arrays import Array, cast, is_tensor, move, namespace, to_numpy
from calibrant.backend.operations import at_rows, column_dots, gather, tally, top_class, total, total_weight, where_true
from calibrant.core.errors import check_number
from calibrant.core.limits import MAX_BINS
from calibrant.engine.dataset import Tiling
from calibrant.engine.opening import open_dataset
from calibrant.engine.tiles import Tile, TileReader
from calibrant.inputs import frames
from calibrant.inputs.batches import BatchReader
from calibrant.inputs.binary import as_two_columns
from calibrant.inputs.checks import InputCheck, check_tile
from calibrant.inputs.guessing import noun_of, peek
from calibrant.inputs.streams import as_items

SMALLEST_PROBABILITY = 1e-12


@dataclass(frozen=True, eq=False)
class ReliabilityCurve:
    """Top-class confidence against accuracy in equal-width bins. Curves of separate data merge with `+`."""

    bin_counts: Array
    confidence_sums: Array
    correct_sums: Array

    def __add__(self, other: ReliabilityCurve) -> ReliabilityCurve:
        return ReliabilityCurve(
            self.bin_counts + other.bin_counts,
            self.confidence_sums + other.confidence_sums,
            self.correct_sums + other.correct_sums,
        )

    @property
    def bin_edges(self) -> Array:
        sums = self.confidence_sums
        return namespace(sums).linspace(0, 1, len(sums) + 1, dtype=sums.dtype, device=sums.device)

    @property
    def bin_confidence(self) -> Array:
        """Zero in empty bins, like `bin_accuracy`."""
        return self.confidence_sums / (self.bin_counts + (self.bin_counts == 0))

    @property
    def bin_accuracy(self) -> Array:
        return self.correct_sums / (self.bin_counts + (self.bin_counts == 0))

    @property
    def ece(self) -> float:
        return float(abs(self.confidence_sums - self.correct_sums).sum() / self.bin_counts.sum())

    @property
    def ace(self) -> float:
        return float(abs(self.bin_confidence - self.bin_accuracy).sum() / (self.bin_counts > 0).sum())


def confidence_bins(confidence: Array, n_bins: int) -> Array:
    """Bins are closed on the right, with 0 in the first; a value on an edge but for float32 rounding is on it."""
    index = cast(cast(confidence, "float64") * (n_bins * (1 - 6e-8)), "int64")
    return namespace(index).clip(index, 0, n_bins - 1)


def log_losses(true_probs: Array) -> Array:
    xp = namespace(true_probs)
    return -xp.log(xp.clip(cast(true_probs, "float64"), SMALLEST_PROBABILITY, None))


def squared_errors(probs: Array, true_probs: Array) -> Array:
    """Each voxel's Brier score."""
    others = column_dots(probs, probs) - true_probs * true_probs
    return cast(namespace(probs).clip(others, 0, None) + (1 - true_probs) ** 2, "float64")


def negative_log_likelihood(probs: Any, targets: Any = None, mask: Any = None, ignore_index: int = -100) -> float:
    """The mean of `-log p[true class]`, with probabilities floored at 1e-12.

    >>> round(negative_log_likelihood([[0.5, 0.5]], [1]), 4)
    0.6931
    """
    count, loss = _pooled(_nll, probs, targets, mask, ignore_index)
    return float(loss) / count


def brier_score(probs: Any, targets: Any = None, mask: Any = None, ignore_index: int = -100) -> float:
    """The mean of `sum((p - one_hot) ** 2)` over the classes.

    >>> brier_score([[0.5, 0.5]], [1])
    0.5
    """
    count, error = _pooled(_brier, probs, targets, mask, ignore_index)
    return float(error) / count


def reliability_curve(
    probs: Any, targets: Any = None, mask: Any = None, ignore_index: int = -100, n_bins: int = 15
) -> ReliabilityCurve:
    """Count, mean confidence and accuracy in each bin; tensors on the same device if `probs` is a tensor."""
    check_number("n_bins", n_bins, 1, MAX_BINS, whole=True)
    _, sums = _pooled(functools.partial(_bins, n_bins=n_bins), probs, targets, mask, ignore_index)
    return ReliabilityCurve(*(move(to_numpy(part), probs.device if is_tensor(probs) else None) for part in sums))


def expected_calibration_error(
    probs: Any, targets: Any = None, mask: Any = None, ignore_index: int = -100, n_bins: int = 15
) -> float:
    """The gap between top-class confidence and accuracy in each bin, averaged by the bins' counts.

    >>> round(expected_calibration_error([[0.95, 0.05], [1.0, 0.0]], [0, 1], n_bins=10), 3)
    0.475
    """
    return reliability_curve(probs, targets, mask, ignore_index, n_bins).ece


def average_calibration_error(
    probs: Any, targets: Any = None, mask: Any = None, ignore_index: int = -100, n_bins: int = 15
) -> float:
    """The same gaps as in `expected_calibration_error`, averaged equally over the bins that are not empty."""
    return reliability_curve(probs, targets, mask, ignore_index, n_bins).ace


def _nll(tile: Tile) -> Array:
    return total(log_losses(at_rows(tile.values, tile.targets)), tile.weight)


def _brier(tile: Tile) -> Array:
    return total(squared_errors(tile.values, at_rows(tile.values, tile.targets)), tile.weight)


def _bins(tile: Tile, n_bins: int) -> tuple[Array, Array, Array]:
    xp = namespace(tile.values)
    peak = xp.max(tile.values, axis=0)
    correct = top_class(tile.values, peak) == tile.targets
    if tile.weight is not None:
        index = confidence_bins(cast(peak, "float64"), n_bins)
        counts, sums, hits = (tally(index, n_bins, tile.weight * factor) for factor in (1, peak, correct))
        return counts, sums, hits
    # Most voxels are right and in the last bin. Adding those up is far quicker than binning them.
    rest = where_true(~correct | (peak <= (n_bins - 0.999) / n_bins))
    confidence = cast(gather(peak, rest), "float64")
    index = confidence_bins(confidence, n_bins)
    sums = tally(index, n_bins, confidence)
    counts = tally(2 * index + gather(correct, rest), 2 * n_bins).reshape(n_bins, 2)
    sums = cast(sums, "float64")
    if len(rest) < tile.size:
        sums[-1] += xp.sum(peak, dtype=xp.float64) - sums.sum()
        counts[-1, 1] += tile.size - len(rest)
    return counts.sum(1), sums, cast(counts[:, 1], "float64")


def _pooled(
    function: Callable[[Tile], Any], probs: Any, targets: Any, mask: Any, ignore_index: int
) -> tuple[float, Any]:
    def checked(tile: Tile) -> tuple[InputCheck, float, Any]:
        weight = float(total_weight(tile.weight, tile.size))
        return check_tile(tile.values, "probs", noun), weight, function(tile) if tile.size else None

    check_number("ignore_index", ignore_index, -math.inf, whole=True, optional=True)
    values, targets = frames.class_columns(probs, targets, None)
    first, items = peek(as_items(as_two_columns(values, "probs"), targets, mask, ignore_index=ignore_index))
    noun = noun_of(first)
    with open_dataset(items, BatchReader(), probs.device if is_tensor(probs) and probs.is_cuda else "cpu") as data:
        check, weight, sums = data.sum(Tiling(TileReader(ignore_index)), checked) or (InputCheck(), 0.0, None)
    check.finish("probs", noun)
    return weight, sums
