"""Check that predictions are what `input_type` says they are."""

import math
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array, is_float, namespace, to_numpy
from calibrant.backend.operations import gather, where_true
from calibrant.core.errors import NothingCountsError

# Covers bfloat16, and text with three significant digits.
_SUM_SLACK = 0.005
_GRIDS = (0.1, 0.01, 1 / 255, 0.001, 0.0001)
DOZENS = 24
# About this many rows show what kind of predictions a table has.
ROW_PROBES = 4096
# How far rounding may take a probability outside [0, 1]: one step of float16 above 1.
TOLERANCE = 1e-3
# Where this share of the values lies in [0, 1], the rest are faults in probabilities and no sign of logits.
_MOSTLY = 0.9
_LEAST_SPREAD = 0.05
FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class InputCheck:
    """What tiles show about the input as a whole. Add those of all its tiles, then `finish`."""

    count: int = 0  # of voxels, or of cells for yes/no labels
    like_probs: bool = True
    # What two_channel_from_binary makes of probabilities that it was told are logits.
    like_binary_probs: bool = True
    varied: bool = False
    # The range of the scores of yes/no labels.
    low: float = math.inf
    high: float = -math.inf

    def __add__(self, other: InputCheck) -> InputCheck:
        return InputCheck(
            self.count + other.count,
            self.like_probs and other.like_probs,
            self.like_binary_probs and other.like_binary_probs,
            self.varied or other.varied,
            min(self.low, other.low),
            max(self.high, other.high),
        )

    def finish(self, input_type: str, noun: str, *, may_be_empty: bool = False) -> None:
        """`noun` is "row" or "voxel"."""
        if not (self.count or may_be_empty):
            raise NothingCountsError(f"There is no valid {noun}: mask, ignore_index and sample_weight leave none.")
        if input_type != "logits" or self.count < DOZENS:
            return
        if self.like_probs:
            raise ValueError(
                f"input_type is 'logits', but predictions are not negative and sum to 1 in every {noun}, "
                "so they are probabilities. Pass the logits, or fit with input_type='probs'."
            )
        if self.like_binary_probs and self.varied:
            raise ValueError(
                "input_type is 'logits', but the one channel of predictions lies in [0, 1] throughout, so it holds "
                "probabilities. Pass the logits, or use input_type='probs' in the fit, and in two_channel_from_binary"
                " if you call that."
            )
        if is_unit_range(self.low, self.high) and self.high - self.low > _LEAST_SPREAD:
            raise ValueError(
                "input_type is 'logits', but predictions lies in [0, 1] throughout, so it holds probabilities."
            )


def noun_for(spatial_axes: int) -> str:
    """What messages call one entry of the predictions."""
    return "voxel" if spatial_axes else "row"


def looks_like_probabilities(values: Array) -> bool:
    """Real logits do not all lie in [0, 1]. NaN has no say."""
    return not _outside(values).any()


def is_unit_range(low: Array, high: Array) -> Array:
    return (low >= -TOLERANCE) & (high <= 1 + TOLERANCE)


def input_type_of(values: Array, *, per_label: bool) -> str:
    """What (classes or labels, n) predictions are: "probs", "logits" or "scores". NaN has no say."""
    lows, highs = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    if looks_like_probabilities(np.stack([lows, highs])):
        return "probs"
    # Zeros are left out, since masks and the first of two binary channels are full of them.
    counted = np.count_nonzero(values) - np.count_nonzero(np.isnan(values))
    if np.count_nonzero(_outside(values)) <= (1 - _MOSTLY) * counted:
        return "probs"
    never_negative = np.nanmin(lows) >= -TOLERANCE
    if not per_label:
        if never_negative and len(values) > 1 and np.allclose(values.sum(axis=0), 100, atol=1):
            raise ValueError("the scores sum to 100 over the classes, so they are percentages. Divide them by 100.")
        return "logits"
    if never_negative:
        return "scores"
    if values.shape[1] >= DOZENS and (is_unit_range(lows, highs) & (highs - lows > 0.5)).any():
        raise ValueError(
            "some labels have probabilities, and others have negative scores. "
            "Bring them to one scale, or pass input_type='scores'."
        )
    return "logits"


def could_be_classes(values: Array, input_type: str) -> bool:
    """Whether (classes, n) predictions can be a softmax model's. If so, one-hot targets mean one class of several."""
    return input_type == "logits" or (input_type == "probs" and unexplained_sum(values) is None)


def check_same_input_type(found: str | None, fitted: str | None) -> None:
    if {found, fitted} == {"logits", "probs"}:
        raise ValueError(
            f"it holds {in_words(str(found))}, but the calibrator was fitted on {in_words(str(fitted))}, "
            "which is its input_type."
        )


def in_words(input_type: str) -> str:
    return {"probs": "probabilities", "logits": "logits", "scores": "raw scores"}[input_type]


def _outside(values: Array) -> Array:
    return (values < -TOLERANCE) | (values > 1 + TOLERANCE)


def check_scores(values: Array, name: str = "predictions") -> tuple[float, float]:
    """Reject NaN and `+inf`, and return the minimum and maximum. `-inf` is valid: it is a probability of 0."""
    low = float(values.min())
    high = float(values.max())
    if math.isnan(low) or high == math.inf:
        found = "NaN" if math.isnan(low) else "+inf. If that is the logit of a probability of 1, pass the probabilities"
        raise ValueError(f"{name} must be finite or -inf, but has {found}.")
    return low, high


def _check_logit_range(logits: Array, low: float, high: float, noun: str) -> None:
    """Require that the largest logit of each column of `logits` is finite in float32."""
    if high > FLOAT32_MAX:
        raise ValueError(f"predictions must fit in float32, but has {high:g}.")
    if low < -FLOAT32_MAX and float(namespace(logits).max(logits, axis=0).min()) < -FLOAT32_MAX:
        raise ValueError(
            f"predictions must have a finite float32 logit in each {noun}, but in some {noun}s every class is -inf. "
            f"Exclude those {noun}s with mask."
        )


def check_unit_range(low: float, high: float, name: str = "predictions") -> None:
    if low < -TOLERANCE or high > 1 + TOLERANCE:
        worst = low if low < -TOLERANCE else high
        raise ValueError(
            f"{name} must be probabilities in [0, 1] for input_type='probs', but has {worst:g}. "
            "Logits need input_type='logits' where that can be set, and else a softmax or sigmoid first."
        )


def check_label_range(cells: int, low: float, high: float, input_type: str) -> InputCheck:
    """Check the scores of yes/no labels, of which only the range matters."""
    if input_type == "probs":
        check_unit_range(low, high)
    return InputCheck(cells, like_probs=False, like_binary_probs=False, low=low, high=high)


def check_tile(values: Array, input_type: str, noun: str, *, per_label: bool = False) -> InputCheck:
    """Check a (C, n) tile of logits, of probabilities that sum to 1, or of the scores of yes/no labels."""
    if not values.shape[1]:
        return InputCheck()
    if per_label:
        return check_label_range(math.prod(values.shape), *check_scores(values), input_type)
    if input_type == "probs" and float(values.min()) >= 0:
        sums = values.sum(0)
        if float(sums.min()) >= 1 - _SUM_SLACK and float(sums.max()) <= 1 + TOLERANCE:
            return InputCheck(values.shape[1])
    low, high = check_scores(values)
    if input_type == "logits":
        _check_logit_range(values, low, high, noun)
        if not is_unit_range(low, high):
            return InputCheck(values.shape[1], like_probs=False, like_binary_probs=False)
        binary = len(values) == 2 and not bool(values[0].any())
        return InputCheck(values.shape[1], unexplained_sum(values) is None, binary, float(values[-1].min()) < high)
    check_unit_range(low, high)
    if (bad := unexplained_sum(values)) == 0:
        raise ValueError(
            f"predictions sums to 0 in some {noun}s. If a calibrator masked them, pass the same mask here."
        )
    if bad is not None:
        raise ValueError(
            f"predictions must sum to 1 over the classes for input_type='probs', but one {noun} sums to {bad:.6g}, "
            "which rounding cannot explain. Check input_type and the class axis; independent labels need "
            "PerLabelCalibration."
        )
    return InputCheck(values.shape[1])


def unexplained_sum(probs: Array) -> float | None:
    """The sum of some voxel that misses 1 by more than the rounding of its values explains."""
    sums = probs.sum(0)
    if float(sums.min()) >= 1 - _SUM_SLACK and float(sums.max()) <= 1 + _SUM_SLACK:
        return None
    rows = to_numpy(gather(probs, where_true(abs(sums - 1) > _SUM_SLACK)))
    for grid in _GRIDS:
        miss = rows.sum(0) - 1
        on_grid = (abs(rows - np.rint(rows / grid) * grid) <= np.minimum(rows * 1e-3, grid / 20) + 1e-7).all(0)
        # Any value may have been rounded down, but a zero was not rounded up.
        allowed = np.where(miss > 0, (rows > 0).sum(0), len(rows)) * grid / 2 + _SUM_SLACK
        rows = rows[:, ~(on_grid & (abs(miss) <= np.minimum(allowed, 0.999)))]
    return float(rows[:, 0].sum()) if rows.size else None


def as_mask(mask: Array) -> Array:
    """Booleans for a mask of any dtype."""
    if is_float(mask) and bool((mask != namespace(mask).round(mask)).any()):
        raise ValueError("mask must be true or false throughout, but has fractions or NaN.")
    return mask != 0


def counted_positions(flags: Array | None, weight: Array | None) -> Array | None:
    """Where `flags` is true and the weight is positive, or None if that is everywhere. Weights are checked there."""
    if weight is not None:
        is_bad = both(flags, ~((weight >= 0) & (weight < math.inf)))
        if bool(is_bad.any()):
            raise ValueError(f"sample_weight must be finite and not negative, but has {float(weight[is_bad][0]):g}.")
        flags = both(flags, weight > 0)
    return None if flags is None or bool(flags.all()) else where_true(flags)


def both(flags: Array | None, others: Array) -> Array:
    """None stands for true everywhere."""
    return others if flags is None else flags & others
