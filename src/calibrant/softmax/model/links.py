"""From a method's parameters to the weights of its linear map, and derivatives on the way back.

Parameters and weights are (experts, rows, features), and Hessians are (experts, size, size).
"""

import numpy as np

from calibrant.backend.arrays import Array, namespace


class Direct:
    """The parameters are the weights."""

    def weights(self, theta: Array) -> Array:
        return theta

    def gradient(self, gradient: Array) -> Array:
        return gradient

    def hessian(self, theta: Array, hessian: Array) -> Array:
        return hessian

    def reach(self, probs: Array) -> Array:
        """For each row of parameters, the probability of the classes whose output it moves."""
        return probs


class Cumulative(Direct):
    """Each row of parameters adds to its own row of weights and to all below."""

    def weights(self, theta: Array) -> Array:
        return np.cumsum(theta, axis=-2)

    def gradient(self, gradient: Array) -> Array:
        return _from_below(gradient, -2)

    def hessian(self, theta: Array, hessian: Array) -> Array:
        return _from_below(_from_below(hessian.reshape(*theta.shape, *theta.shape[1:]), 1), 3).reshape(hessian.shape)

    def reach(self, probs: Array) -> Array:
        return _from_below(probs, 0)


def _from_below(values: Array, axis: int) -> Array:
    xp = namespace(values)
    return xp.flip(xp.flip(values, axis=axis).cumsum(axis), axis=axis)
