"""Penalties on parameters shaped (experts, rows, features). Each expert's is separate."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from calibrant.backend.arrays import Array


class View:
    """A linear view of the parameters, with its transpose. This one shows them as they are."""

    def forward(self, theta: Array) -> Array:
        return theta

    def backward(self, gradient: Array) -> Array:
        return gradient


@dataclass(frozen=True, eq=False)
class Quadratic:
    """`sum(precision * view(theta - centre) ** 2)`."""

    centre: Array
    precision: Array
    view: View = field(default_factory=View)

    def __call__(self, theta: Array) -> tuple[Array, Array]:
        """Each expert's value, and the gradient."""
        away = self.view.forward(theta - self.centre)
        pull = 2 * self.precision * away
        return np.vecdot(pull.reshape(len(pull), -1), away.reshape(len(away), -1)) / 2, self.view.backward(pull)

    def hessian(self) -> Array:
        if type(self.view) is View:
            return np.diag(self.diagonal().ravel())
        basis = np.eye(self.centre.size).reshape(-1, *self.centre.shape)
        return self.view.backward(2 * self.precision * self.view.forward(basis)).reshape(len(basis), -1)

    def diagonal(self) -> Array:
        """The Hessian's diagonal, or something close to it."""
        return 2 * self.precision[:, -self.centre.shape[1] :]


Penalty = Sequence[Quadratic]
