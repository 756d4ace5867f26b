"""Many piecewise-linear functions, one for each row of a tile, evaluated together."""

from collections.abc import Sequence

import numpy as np

from calibrant.backend.arrays import Array, beside, is_tensor, namespace
from calibrant.backend.operations import gather, where_true
from calibrant.backend.shortcuts import spare
from calibrant.core.saving import Json, read_numbers

Knots = tuple[Array, Array]

_CELLS_PER_KNOT = 8


class Curves:
    """Each is flat beyond its knots. A binary search costs five times the rest, so NumPy has a grid for most of it."""

    BUFFERS = ("first", "last", "low", "high", "x", "y", "slope")

    def __init__(self, knots: Sequence[Knots]) -> None:
        self.knots = list(knots)
        counts = np.array([len(x) for x, _ in knots])
        # All curves' knots in one row, and for each curve the places and values of its two ends.
        self.x, self.y = (np.concat(arrays) for arrays in zip(*knots, strict=True))
        self.last = np.cumsum(counts)[:, None] - 1
        self.first = self.last - counts[:, None] + 1
        self.low, self.high = self.x[self.first], self.x[self.last]
        self._search_steps = int(counts.max() - 1).bit_length()
        cells = counts[:, None] * _CELLS_PER_KNOT
        with np.errstate(all="ignore"):
            self.slope = np.nan_to_num(np.diff(self.y, append=0) / np.diff(self.x, append=0), posinf=0, neginf=0)
            self._cells_per_unit = np.nan_to_num((cells - 1) / (self.high - self.low), posinf=0)
        self._following = np.append(self.x[1:], 0)
        self.slope[self.last], self._following[self.last] = 0, np.inf
        self._first_cell = np.cumsum(cells + 1, axis=0) - cells - 1
        owner = np.repeat(np.arange(len(counts)), counts)
        cell = np.nan_to_num((self.x - self.low[owner, 0]) * self._cells_per_unit[owner, 0]).astype(np.int64)
        cell += self._first_cell[owner, 0]
        # For each cell, the last knot of the cells before it, which is surely not above anything in it.
        self._before = np.cumsum(np.bincount(cell + 1, minlength=int((cells + 1).sum()) + 1)) - 1
        self._before[self._first_cell] += 1

    def __call__(self, values: Array) -> Array:
        """`values` is (curves, n), in float64."""
        xp = namespace(values)
        values = xp.minimum(xp.maximum(values, beside(self.low, values)), beside(self.high, values))
        if is_tensor(values):
            x, first, last = (beside(table, values) for table in (self.x, self.first, self.last))
            return self._interpolate(values, _bisect(x, values, first, last, self._search_steps))
        cell = ((values - self.low) * self._cells_per_unit).astype(np.int64)
        cell += self._first_cell
        # A tile of rows is worked on as it lies in memory, which saves two transpositions.
        order = "C" if values.flags.c_contiguous else "F"
        flat = values.ravel(order)
        return self._interpolate(flat, self._knots_below(flat, cell.ravel(order))).reshape(values.shape, order=order)

    def _knots_below(self, values: Array, cell: Array) -> Array:
        knot = gather(self._before, cell)
        knot += gather(self._following, knot) <= values
        crowded = where_true(gather(self._following, knot) <= values)
        if len(crowded):
            low, high = gather(knot, crowded), gather(self._before, gather(cell, crowded) + 1)
            knot[crowded] = _bisect(self.x, gather(values, crowded), low, high, int((high - low).max()).bit_length())
        return knot

    def _interpolate(self, values: Array, knot: Array) -> Array:
        """It uses up `values`."""
        result = namespace(values).subtract(values, gather(beside(self.x, values), knot), out=spare(values))
        result *= gather(beside(self.slope, values), knot)
        result += gather(beside(self.y, values), knot)
        return result

    def saved(self) -> list[Json]:
        return [{"x": x, "y": y} for x, y in self.knots]

    @classmethod
    def restore(cls, saved: Sequence[Json], count: int) -> Curves:
        knots = []
        for curve in saved:
            x = read_numbers(curve, "x", (None,))
            y = read_numbers(curve, "y", (len(x),))
            if (x[1:] <= x[:-1]).any() or (y[1:] < y[:-1]).any():
                raise ValueError("a curve is not increasing")
            knots.append((x, y))
        if len(knots) != count:
            raise ValueError(f"it has {len(knots)} curves, not {count}")
        return cls(knots)


def _bisect(x: Array, values: Array, low: Array, high: Array, steps: int) -> Array:
    """The last knot from `low` to `high` that is not above each value."""
    xp = namespace(x)
    for power in reversed(range(steps)):
        trial = xp.minimum(low + (1 << power), high)
        low = low + (trial - low) * xp.astype(gather(x, trial) <= values, xp.int64)
    return low
