"""The spacing of MONAI's `MetaTensor`, which is recognised by its `affine` attribute."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, is_tensor, to_numpy
from calibrant.inputs.spacing.units import Spacing, parse_length_units, parse_nifti_units


def read_tensor_spacings(tensor: Any, shape: Sequence[int]) -> tuple[Spacing | None, ...] | None:
    """Return the spacing of each case of a batch of `shape`, (B, *spatial), from the affine of a `MetaTensor`.

    An identity affine is MONAI's default, so it gives None. The result is None if no case has a spacing.
    """
    case_count = shape[0]
    axis_count = len(shape) - 1
    if not (axis_count and is_tensor(tensor) and hasattr(tensor, "affine")):
        return None
    affines = to_numpy(tensor.affine).astype(np.float64)
    affines = affines.reshape(-1, *affines.shape[-2:])
    meta = getattr(tensor, "meta", {})
    spacings = tuple(
        _compute_spacing(affine, _read_meta_units(meta, index), axis_count) for index, affine in enumerate(affines)
    )
    if len(set(spacings)) == 1:
        return None if spacings[0] is None else spacings[:1] * case_count
    if len(spacings) != case_count:
        raise ValueError(
            f"The MetaTensor has {len(spacings)} affines with different spacings, but {case_count} cases. "
            "Pass each case as Case(predictions, spacing=...)."
        )
    return spacings


def _compute_spacing(affine: Array, units: Spacing | None, axis_count: int) -> Spacing | None:
    if len(affine) <= axis_count or np.allclose(affine, np.eye(len(affine))):
        return None
    directions = affine[:-1, :axis_count].copy()
    if units is not None:
        directions[:3] *= np.reshape(units, (3, 1))[: len(directions)]
    spacing = np.linalg.norm(directions, axis=0)
    return tuple(spacing.tolist()) if all(0 < step < math.inf for step in spacing) else None


def _read_meta_units(meta: Mapping[str, Any], case_index: int) -> Spacing | None:
    """MONAI's NibabelReader and NrrdReader keep the header's fields, and leave the affine in the header's unit."""
    if "xyzt_units" in meta:
        codes = to_numpy(meta["xyzt_units"]).reshape(-1)
        # ITKReader stores the code as text, and has converted the affine to millimetres.
        return None if codes.dtype.kind == "U" else parse_nifti_units(int(codes[case_index % len(codes)]))
    # Collation turns each axis's unit into a sequence with an entry for each case.
    names = (np.reshape(axis_names, -1) for axis_names in meta.get("space units", ()))
    return parse_length_units(str(axis_names[case_index % len(axis_names)]) for axis_names in names)
