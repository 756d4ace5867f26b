"""`to_torch`, which imports torch only when it is called."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.core.errors import check_number, import_extra
from calibrant.fitted.maps import TileMap


def torch_module(fitted: TileMap, spacing: Sequence[float] | None) -> Any:
    import_extra("torch", "torch")
    from calibrant.export.module import CalibrationModule

    if spacing is not None:
        if np.ndim(spacing) != 1:
            raise ValueError(f"spacing needs a positive number for each spatial axis, but is {spacing!r}.")
        spacing = tuple(map(float, spacing))
        for step in spacing:
            check_number("Each entry of spacing", step, strict=True)
    return CalibrationModule(fitted, spacing)
