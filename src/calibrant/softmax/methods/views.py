"""The matrices that constrained methods induce on the logits, which is where explicit penalties apply.

The last column is the bias, before and after.
"""

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.softmax.fit.penalty import View
from calibrant.softmax.model.links import Cumulative


class EqualRowSums(View):
    """The nearest matrix whose rows have one sum. A projection is its own transpose."""

    def forward(self, theta: Array) -> Array:
        means, result = theta[..., :-1].mean(axis=-1, keepdims=True), theta.copy()
        result[..., :-1] -= means - means.mean(axis=-2, keepdims=True)
        return result

    def backward(self, gradient: Array) -> Array:
        return self.forward(gradient)


class FromMargins(View):
    """A weight on a margin is that weight on the rival, and minus it on the top class, which comes first."""

    def forward(self, theta: Array) -> Array:
        return np.concat([-theta[..., :-1].sum(axis=-1, keepdims=True), theta], axis=-1)

    def backward(self, gradient: Array) -> Array:
        return np.concat([gradient[..., 1:-1] - gradient[..., :1], gradient[..., -1:]], axis=-1)


class FromGaps(View):
    """A weight on a gap is that weight on the lower class, and minus it on the one above."""

    def forward(self, theta: Array) -> Array:
        weights = Cumulative().weights(theta)
        return np.concat([-np.diff(weights[..., :-1], prepend=0, append=0), weights[..., -1:]], axis=-1)

    def backward(self, gradient: Array) -> Array:
        return Cumulative().gradient(np.concat([np.diff(gradient[..., :-1]), gradient[..., -1:]], axis=-1))
