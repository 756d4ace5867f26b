"""The predictions of several folds or models for one case, pooled into their mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.core.errors import about
from calibrant.inputs.checks import is_unit_range
from calibrant.io.formats.array_file import ArrayFile, has_other_affine


def check_member(member: ArrayFile, first: ArrayFile, others: Sequence[ArrayFile]) -> None:
    """`others` are those that came before."""
    with about(member.path):
        if any(member.path.samefile(other.path) for other in (first, *others)):
            raise ValueError("it is given twice, so it would count twice.")
        if (member.format, member.shape, member.white) != (first.format, first.shape, first.white):
            raise ValueError(
                f"members must be saved alike, but it has shape {member.shape} and dtype {member.dtype}, "
                f"and {first.path} has {first.shape} and {first.dtype}."
            )
        if has_other_affine(member, first):
            raise ValueError(f"its affine is not that of {first.path}. Save all members in one geometry.")


def pooled(first: ArrayFile, members: Sequence[ArrayFile], dtype: Any) -> Array:
    """The mean of logits, or of probabilities. One member is read at a time."""
    mean = first.load(dtype or np.result_type(first.dtype, np.float32))
    are_probabilities = _are_probabilities(mean)
    for member in members:
        values = member.load()
        if _are_probabilities(values) != are_probabilities:
            raise ValueError(
                f"One of {first.path} and {member.path} holds logits and the other probabilities. Save both alike."
            )
        mean += values
    mean /= 1 + len(members)
    return mean


def _are_probabilities(values: Array) -> bool:
    """NaN has no say, since masked voxels may hold it."""
    return bool(is_unit_range(np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)))
