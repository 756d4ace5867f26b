"""The softmax and its relatives, over the first axis of a tile."""

import numpy as np

from calibrant.backend.arrays import Array, cast, contiguous, is_tensor, namespace
from calibrant.backend.operations import at_rows, top_class, where_true
from calibrant.backend.shortcuts import row_numbers, spare

# Vectorised exp is not monotone in its last bits. Subtracting this rounds to a grid that is coarser than its error.
_COARSENING = 8.0
# Stands in for a probability of zero, whose logarithm is wanted.
_SMALLEST = 1e-45


def shifted(logits: Array) -> Array:
    """A new, contiguous array in which each voxel's largest logit is zero."""
    peak = namespace(logits).max(logits, axis=0)
    return contiguous(logits - peak) if is_tensor(logits) else np.subtract(logits, peak, order="C")


def log_softmax(logits: Array) -> Array:
    xp, logs = namespace(logits), shifted(logits)
    return xp.subtract(logs, xp.log(xp.exp(logs).sum(0)), out=spare(logs))


def finite_log(probs: Array) -> Array:
    """In float64, and finite at zero."""
    return namespace(probs).log(cast(probs, "float64") + _SMALLEST)


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Each voxel's loss, for logits whose maximum is zero. It uses them up."""
    xp, at_truth = namespace(logits), at_rows(logits, targets)
    loss = xp.log(xp.exp(logits, out=logits).sum(0))
    loss -= at_truth
    return loss


def normalised_exp(logits: Array, out: Array | None = None, *, monotone: bool = False) -> Array:
    """The softmax of logits whose maximum is zero. It uses them up. If `monotone`, it never swaps two classes."""
    xp = namespace(logits)
    if monotone:
        logits = xp.subtract(logits, _COARSENING, out=spare(logits))
    powers = xp.exp(logits, out=spare(logits))
    return xp.divide(powers, powers.sum(0), out=spare(powers) if out is None else out)


def keep_top(outputs: Array, top: Array) -> Array:
    """Where rounding has moved the argmax away from `top`, lift that class above the rest. It uses up `outputs`."""
    xp = namespace(outputs)
    peak = xp.max(outputs, axis=0)
    has_moved = top_class(outputs, peak) != top
    # ONNX has no nextafter, and its optimiser drops a product with nearly one and a sum with nearly zero.
    precision = xp.finfo(outputs.dtype)
    lifted = peak + (abs(peak) * float(precision.eps)).clip(float(precision.smallest_normal), None)
    if is_tensor(outputs):
        return lifted.where((row_numbers(outputs) == top) & has_moved, outputs)
    moved = where_true(has_moved)
    outputs[top[moved], moved] = lifted[moved]
    return outputs
