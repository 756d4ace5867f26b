"""The vector and matrix methods. Each is a function that gives its features, and a description."""

import numpy as np

from calibrant.backend.arrays import Array, namespace
from calibrant.backend.shortcuts import filled_like
from calibrant.backend.softmax import log_softmax
from calibrant.softmax.methods.linear import LinearMethod, off_diagonal
from calibrant.softmax.methods.views import EqualRowSums, FromGaps, FromMargins
from calibrant.softmax.model.linear import Features, LinearModel
from calibrant.softmax.model.links import Cumulative
from calibrant.softmax.model.orders import descending, top_first


def with_constant(features: Array, value: float = 1.0) -> Array:
    """Append the feature whose weight is the bias."""
    return namespace(features).concat([features, filled_like(features[:1], value)], axis=0)


def _own_logit(logits: Array) -> Features:
    return Features(logits[:, None], filled_like(logits[:1], 1))


def _all_logits(logits: Array) -> Features:
    return Features(None, with_constant(logits))


def _centred_logits(logits: Array) -> Features:
    return Features(None, with_constant(logits - logits.mean(0)))


def _log_probabilities(logits: Array) -> Features:
    return Features(None, with_constant(log_softmax(logits)))


def _margins(logits: Array) -> Features:
    """Negated, like the constant, so that weights of zero or more keep every rival below the top class."""
    return Features(None, with_constant(logits[1:] - logits[0], -1))


def _gaps(logits: Array) -> Features:
    return Features(None, with_constant(logits[1:] - logits[:-1], -1))


def _diagonal(identity: Array, classes: int) -> Array:
    return identity / classes


def _off_induced_diagonal(identity: Array, classes: int) -> Array:
    """The induced matrix has one more column, for the top class, which comes first."""
    return off_diagonal(np.eye(classes - 1, classes + 1, 1), classes)


VECTOR = LinearMethod("vs", model=LinearModel(_own_logit, own=1, matrix=False), penalised=_diagonal)
MATRIX = LinearMethod("ms", model=LinearModel(_all_logits))
TRANSLATION_INVARIANT = LinearMethod("msc", model=LinearModel(_centred_logits), view=EqualRowSums())
DIRICHLET = LinearMethod("dc", model=LinearModel(_log_probabilities))
CLASS_CONDITIONAL = LinearMethod("cdc", model=LinearModel(_log_probabilities, experts=True))
ARGMAX_PRESERVING = LinearMethod(
    "cmsap",
    keeps="argmax",
    model=LinearModel(_margins, experts=True, order=top_first, anchored=True),
    penalised=_off_induced_diagonal,
    view=FromMargins(),
)
ORDER_PRESERVING = LinearMethod(
    "cmsop",
    keeps="order",
    model=LinearModel(_gaps, experts=True, order=descending, anchored=True, link=Cumulative()),
    penalised=_off_induced_diagonal,
    view=FromGaps(),
)
