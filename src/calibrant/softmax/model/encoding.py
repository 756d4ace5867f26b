"""How predictions become the logits that every method starts from."""

import math
from dataclasses import dataclass

from calibrant.backend.arrays import (
    Array,
    cast,
    device_of,
    widest_float,
)
from calibrant.backend.shortcuts import log_of, lower_bound
from calibrant.backend.tails import LOG_ZERO, floored
from calibrant.core.errors import check_number
from calibrant.core.saving import Json

INPUT_TYPES = ("logits", "probs")


@dataclass(frozen=True)
class Encoding:
    """`knee` is the log-probability below which the floor sets in, and None for logits."""

    knee: float | None = None

    BUFFERS = ("knee",)

    @property
    def input_type(self) -> str:
        return "logits" if self.knee is None else "probs"

    def logits(self, values: Array, *, monotone: bool = False) -> Array:
        """float32 logits, which may be `values` itself. float32's own logarithm is not `monotone` in its last bits."""
        if self.knee is None:
            return cast(values, "float32")
        lowest = lower_bound(values)
        if lowest < 0:
            values = values.clip(0, None)
        if monotone:
            values = cast(values, widest_float(device_of(values)))
        logs = cast(log_of(values), "float32")
        return floored(logs, self.knee) if lowest <= 0 or math.log(lowest) <= self.knee else logs

    @classmethod
    def restore(cls, saved: Json, input_type: str) -> Encoding:
        if input_type == "probs":
            check_number("log_floor", saved["log_floor"], LOG_ZERO, 0, strict=True)
            return cls(float(saved["log_floor"]))
        if saved["log_floor"] is not None:
            raise ValueError("it has a log_floor, which logits cannot have")
        return cls()
