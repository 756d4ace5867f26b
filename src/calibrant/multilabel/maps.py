"""The fitted map of every label, applied to a tile of them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, exact_float, namespace
from calibrant.backend.curves import Curves
from calibrant.backend.shortcuts import lower_bound, replace_rows, replace_where, spare, upper_bound
from calibrant.backend.tails import sigmoid, softplus, within_unit_range
from calibrant.core.saving import Json, read_names, read_numbers
from calibrant.engine.pieces import SMALL_TILE_NUMBERS
from calibrant.fitted.maps import TileFunction, TileMap
from calibrant.fitted.prevalence import read_prevalence, saved_prevalence
from calibrant.inputs import frames
from calibrant.inputs.batches import Batch
from calibrant.labels.reading import MASKED_SCORE
from calibrant.labels.table import default_names
from calibrant.metrics.intervals import Interval
from calibrant.multilabel.bounds import LabelBounds, compress_excess
from calibrant.multilabel.scale import Scale
from calibrant.multilabel.thresholds.tuning import Tuning

METHODS = ("platt", "beta", "isotonic", "unchanged", "skipped")
# A curve gets this much rise in all, so that its flat stretches keep the ranking.
_RISE = 1e-3
# Past these logits float64 would soon round to 1 or to 0, so the map slows down.
_HIGHEST, _LOWEST = 25.0, -600.0
# Below this many labels, it pays to transpose a tile of rows.
_NARROW = 16


def rising(curves: Curves, x: Array) -> Array:
    """The curves, made strictly increasing. Zero stays zero."""
    size = abs(x) + 1
    rise = namespace(x).divide(x, size, out=spare(size))
    rise *= _RISE
    result = curves(x)
    result += rise
    return result


def tie_free_sigmoid(logits: Array) -> Array:
    """It does not round distinct logits to 0 or 1. It uses them up."""
    if upper_bound(logits) > _HIGHEST:
        logits = replace_where(logits > _HIGHEST, lambda high: _HIGHEST + compress_excess(high - _HIGHEST), logits)
    if lower_bound(logits) < _LOWEST:
        logits = replace_where(logits < _LOWEST, lambda low: _LOWEST - compress_excess(_LOWEST - low), logits)
    return sigmoid(logits)


class _Thresholds(dict[str, float]):
    """Setting one of these would change only a copy, so it is refused."""

    def __setitem__(self, *_: Any, **__: Any) -> None:
        raise TypeError("thresholds_ cannot be changed. Use cal = cal.with_thresholds({label: threshold}).")

    update = __setitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass(frozen=True, eq=False, kw_only=True)
class PerLabelMap(TileMap):
    """A label's logit is `a log p - b log(1 - p) + c` with `p = sigmoid(x)`, or a curve of `x` if it is isotonic."""

    methods: tuple[str, ...]
    scale: Scale
    coefficients: Array  # (L, 3)
    curves: Curves | None
    thresholds: Array
    # For the labels whose threshold is not simply 0.5, how it came about. Files of version 1 do not say.
    tunings: Mapping[int, Tuning] = field(default_factory=dict)
    # None in files of format 1 and 2.
    input_bounds: LabelBounds | None = None
    # The labels that have a curve, those with two slopes, and those whose probabilities pass through; or None.
    curved_rows: Array | None = field(init=False)
    bent_rows: Array | None = field(init=False)
    passed_rows: Array | None = field(init=False)

    per_label = True
    BUFFERS = ("scale", "input_bounds", "coefficients", "curves", "curved_rows", "bent_rows", "passed_rows")

    def __post_init__(self) -> None:
        passed = ("unchanged", "skipped") if self.input_type == "probs" else ()
        for name, methods in (("curved_rows", ("isotonic",)), ("bent_rows", ("beta",)), ("passed_rows", passed)):
            rows = [row for row, method in enumerate(self.methods) if method in methods]
            object.__setattr__(self, name, np.array(rows) if rows else None)

    @property
    def input_type(self) -> str:
        return self.scale.input_type

    @property
    def shown_names(self) -> tuple[str, ...]:
        return self.names or default_names(self.classes)

    @property
    def tile_numbers(self) -> int:
        return SMALL_TILE_NUMBERS

    def forward(self, predictions: Array, spacing: Sequence[float] | None) -> Array:
        scores = predictions.reshape(self.classes, -1)
        # A module computes in the dtype of its buffers, which `.float()` may have narrowed.
        probs = self._calibrated(cast(scores, exact_float(self.coefficients)))
        return self._rounded(probs, scores, "float32").reshape(predictions.shape)

    def probabilities(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        return self.in_dtype(values, "float64")

    def in_dtype(self, scores: Array, dtype: str) -> Array:
        """Probabilities for (L, n) scores."""
        xp = namespace(scores)
        scores = cast(scores, "float64") if self.classes < _NARROW else xp.astype(scores, xp.float64, copy=False)
        return self._rounded(self._calibrated(scores), scores, dtype)

    def decisions(self, probs: Array) -> Array:
        return probs > 0.5 if self.keeps else probs >= beside(self.thresholds[:, None], probs)

    def output_for(self, batch: Batch) -> tuple[TileFunction, str]:
        """Tables get float64, so that no two scores round to a tie."""
        dtype = exact_float(batch.predictions) if len(batch.shape) > 1 else "float64"
        return lambda values, context, out: self.in_dtype(values, dtype), dtype

    def named_thresholds(self) -> dict[str, float]:
        return _Thresholds(zip(self.shown_names, self.thresholds.tolist(), strict=True))

    def operating_points(self) -> dict[str, Interval]:
        names = self.shown_names
        return {names[label]: tuning.reached for label, tuning in self.tunings.items() if tuning.reached}

    def details(self) -> dict[str, Any]:
        return {"method": self.methods, "threshold": self.thresholds}

    def columns_in(self, frame: Any) -> Sequence[str]:
        own = tuple(frames.column_names(frame))
        if self.names or set(self.shown_names) <= set(own):
            return frames.score_columns(frame, self.shown_names, remembered=self.hints.get("columns", ()))
        if len(own) == self.classes == 1 or own == tuple(map(str, range(self.classes))):
            return own
        raise ValueError(
            "The calibrator was fitted on unnamed columns, so a data frame cannot be matched by name. "
            "Pass an array in the fitted order, or fit on a data frame."
        )

    def saved(self) -> Json:
        return {
            "labels": self.shown_names,
            "named": self.names is not None,
            "methods": self.methods,
            **self.scale.saved(),
            "coefficients": self.coefficients,
            "curves": self.curves.saved() if self.curves else [],
            "keeps_decision": self.keeps is not None,
            "thresholds": self.thresholds,
            "fingerprint": self.fingerprint,
            **saved_prevalence(self),
            **({"input_bounds": self.input_bounds.to_dict()} if self.input_bounds else {}),
            **({"tunings": {label: one.saved() for label, one in self.tunings.items()}} if self.tunings else {}),
        }

    @classmethod
    def restore(cls, saved: Json, input_type: str) -> PerLabelMap:
        names, methods = read_names(saved, "labels"), tuple(saved["methods"])
        count = len(names)
        if len(methods) != count or not set(methods) <= set(METHODS):
            raise ValueError(f"methods must name one of {METHODS} for each label")
        return cls(
            classes=count,
            names=names if saved["named"] else None,
            keeps="decision" if saved["keeps_decision"] else None,
            fingerprint=tuple(map(str, saved["fingerprint"])),
            methods=methods,
            scale=Scale.restore(saved, input_type, count),
            coefficients=read_numbers(saved, "coefficients", (count, 3), np.array([0, 0, -np.inf])),
            curves=Curves.restore(saved["curves"], methods.count("isotonic")) if "isotonic" in methods else None,
            thresholds=read_numbers(saved, "thresholds", (count,), 0),
            prevalence=read_prevalence(saved, count),
            input_bounds=LabelBounds.from_dict(saved["input_bounds"], count) if "input_bounds" in saved else None,
            tunings={range(count)[int(label)]: Tuning.restore(one) for label, one in saved.get("tunings", {}).items()},
        )

    def _calibrated(self, scores: Array) -> Array:
        if self.input_type != "probs" and lower_bound(scores) < MASKED_SCORE:
            is_masked = scores < MASKED_SCORE
            xp = namespace(scores)
            finite_scores = xp.where(is_masked, 0.0, scores)
            return xp.where(is_masked, 0.0, tie_free_sigmoid(self._compute_bounded_logits(finite_scores)))
        probs = tie_free_sigmoid(self._compute_bounded_logits(scores))
        if self.passed_rows is None:
            return probs
        rows = beside(self.passed_rows, scores)
        return replace_rows(probs, rows, within_unit_range(scores[rows]))

    def _compute_bounded_logits(self, scores: Array) -> Array:
        x = self.scale(scores)
        bounds = self.input_bounds
        if bounds is None or not bounds.is_exceeded(x):
            return self._logits(x)
        logits = self._logits(bounds.compress(x))
        return logits + bounds.compute_mask_offset(scores) if self.input_type == "logits" else logits

    def _logits(self, x: Array) -> Array:
        """It uses up `x`."""
        if self.curves is not None and len(self.curves.knots) == self.classes:
            return rising(self.curves, x)
        coefficients = beside(self.coefficients, x)
        a, b, c = coefficients[:, :1], coefficients[:, 1:2], coefficients[:, 2:]
        is_affine = self.curves is None and self.bent_rows is None
        logits = namespace(x).multiply(x, a, out=spare(x) if is_affine else None)
        logits += c
        if self.methods.count("beta") == self.classes:
            logits += (b - a) * softplus(x)
        elif self.bent_rows is not None:
            rows = beside(self.bent_rows, x)
            logits = replace_rows(logits, rows, logits[rows] + (b - a)[rows] * softplus(x[rows]))
        if self.curves is not None:
            rows = beside(self.curved_rows, x)
            logits = replace_rows(logits, rows, rising(self.curves, x[rows]))
        return logits

    def _rounded(self, probs: Array, scores: Array, dtype: str) -> Array:
        """If rounding brings a cell to 0.5 or past it and that is to be kept, it goes one step back to its side."""
        xp = namespace(probs)
        probs = xp.astype(probs, getattr(xp, dtype), copy=False)
        if not self.keeps:
            return probs
        side = xp.sign(scores - 0.5 if self.input_type == "probs" else scores)
        step = float(xp.finfo(probs.dtype).eps) / 2
        has_moved = xp.astype(xp.sign(probs - 0.5), side.dtype, copy=False) != side
        return replace_where(has_moved, lambda _, own: 0.5 + cast(own, dtype) * step, probs, side)
