"""What solvers take and give. Parameters are (problems, size): each row is a problem of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from calibrant.backend.arrays import Array


class Derivatives(NamedTuple):
    loss: Array
    gradient: Array
    hessian: Array = None


# Takes the parameters of some problems, their row numbers, and whether the Hessian is wanted.
Objective = Callable[[Array, Array, bool], Derivatives]


@dataclass(frozen=True)
class Tolerance:
    """A problem is solved when the gain that a further step promises is below this.

    Newton also takes a short step that promises up to `leap` times as much as its last, without checking it.
    """

    relative: float
    absolute: float = 1e-15
    leap: float = 1.0

    def at(self, loss: Array) -> Array:
        return self.relative * abs(loss) + self.absolute

    def within_noise(self, gain: Array, loss: Array) -> Array:
        """Whether float32 rounding explains that a promised gain could not be had."""
        return gain <= 1e-5 * abs(loss) + 10 * self.absolute


@dataclass(frozen=True)
class Solution:
    x: Array
    loss: Array
    converged: Array  # for each problem
    iterations: int
    hessian: Array = None
    stopped_early: bool = False
