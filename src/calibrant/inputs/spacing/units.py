"""Length units."""

import statistics
from collections.abc import Iterable, Sequence

type Spacing = tuple[float, ...]

_MILLIMETRES_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    # The micro sign and the Greek letter mu have the same case folding.
    **dict.fromkeys(("um", "µm".casefold(), "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
}
# From nifti1.h: the low three bits of xyzt_units hold the spatial unit.
_NIFTI_UNIT_NAMES = {1: "meter", 2: "mm", 3: "micron"}
_NIFTI_SPACE_MASK = 0b111
_UNIT_FACTORS = (1e-6, 1e-3, 1e3, 1e6)
_MAX_RESOLUTION_RATIO = 5.0


def parse_length_units(names: Iterable[str]) -> Spacing | None:
    """Return the millimetres per unit on three axes. Names that are no length unit are skipped; None if all are."""
    keys = (name.strip().casefold().removesuffix("s") for name in names)
    units = [_MILLIMETRES_PER_UNIT[key] for key in keys if key in _MILLIMETRES_PER_UNIT]
    return (*units, 1.0, 1.0)[:3] if units else None


def parse_nifti_units(xyzt_units: int) -> Spacing | None:
    """Return the millimetres per unit on three axes, or None for an unknown or undefined code."""
    return parse_length_units([_NIFTI_UNIT_NAMES.get(xyzt_units & _NIFTI_SPACE_MASK, "")] * 3)


def match_length_unit(spacing: Sequence[float], reference: Sequence[float]) -> Spacing:
    """Return `spacing` in the unit of `reference`, if the two differ by about a power of 1000.

    No network accepts voxels 1000 times smaller or larger, so that ratio means that one side is not in millimetres:
    a header that states no unit, or a calibrator of format version 1 or 2, which saved its spacing in header units.
    """
    ratio = statistics.median(reference) / statistics.median(spacing)
    for factor in _UNIT_FACTORS:
        if 1 / _MAX_RESOLUTION_RATIO < ratio / factor < _MAX_RESOLUTION_RATIO:
            return tuple(step * factor for step in spacing)
    return tuple(spacing)
