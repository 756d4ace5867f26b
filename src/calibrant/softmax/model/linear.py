"""The model behind the matrix methods: order a voxel's classes, compute features, apply its expert's weights."""

import functools
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, beside, namespace
from calibrant.backend.operations import top_class
from calibrant.backend.shortcuts import filled_like
from calibrant.core.saving import Json
from calibrant.engine.pieces import TILE_NUMBERS, blocks, run_length
from calibrant.engine.tiles import Tile
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.bounds import BoundedLogits, InputBounds
from calibrant.softmax.model.links import Direct
from calibrant.softmax.model.orders import ClassOrder, as_given
from calibrant.softmax.model.routing import by_top_class, for_each_expert

_FEW_CLASSES = 8


class Features(NamedTuple):
    """The output of row r is its weights times its `own` features, then the `shared` ones, whose last is constant.

    Attributes:
        own: (rows, K1, voxels), or None.
        shared: (K2, voxels).
    """

    own: Array | None
    shared: Array


@dataclass(frozen=True)
class LinearModel:
    """All that a linear map is, but for its parameters, which are (experts, rows, features).

    Attributes:
        features: From logits in `order`. It must not write to them.
        own: How many features each row has to itself.
        matrix: Whether there is a shared feature for each row, beside the constant.
        experts: Whether each top class has weights of its own.
        anchored: Whether the first output in `order` is zero, and has no weights.
    """

    features: Callable[[Array], Features]
    own: int = 0
    matrix: bool = True
    experts: bool = False
    order: Callable[[Array, Any], ClassOrder] = as_given
    anchored: bool = False
    link: Direct = field(default_factory=Direct)

    def shape(self, classes: int) -> tuple[int, int, int]:
        rows = classes - 1 if self.anchored else classes
        return classes if self.experts else 1, rows, self.own + (rows if self.matrix else 0) + 1

    def identity(self, classes: int) -> Array:
        """One expert's parameters that leave the probabilities unchanged."""
        _, rows, width = self.shape(classes)
        return np.eye(rows, width, self.own) if self.matrix else np.tile(np.eye(1, width), (rows, 1))

    def outputs(self, features: Features, weights: Array) -> Array:
        """For one expert's (rows, features) weights."""
        own, shared = features
        xp = namespace(shared)
        result = xp.empty((len(weights) + self.anchored, shared.shape[1]), dtype=shared.dtype, device=shared.device)
        result[0] = 0
        rows = result[1:] if self.anchored else result
        if own is None:
            xp.matmul(weights, shared, out=rows)
            return result
        if self.own == 1:
            xp.multiply(own[:, 0], weights[:, :1], out=rows)
        else:
            xp.matmul(weights[:, None, : self.own], own, out=rows[:, None])
        rows += weights[:, self.own :] @ shared if self.matrix else weights[:, self.own :] * shared
        return result

    def outputs_in_graph(self, features: Features, weights: Array, top: Array) -> Array:
        """For tensors, with all experts' weights. Unlike a matrix product, TF32 and autocast do not round this."""

        def term(index: int, column: Array) -> Array:
            of_experts = weights[..., index].T
            return of_experts.index_select(1, top).mul_(column) if self.experts else of_experts * column

        columns = [*(() if features.own is None else features.own.unbind(1)), *features.shared.unbind()]
        rows = functools.reduce(operator.iadd, (term(index, column) for index, column in enumerate(columns)))
        return namespace(rows).concat([filled_like(rows[:1], 0), rows], axis=0) if self.anchored else rows

    def runs(self, tile: Tile, only: Collection[int] | None = None) -> Iterator[tuple[int, Array]]:
        """Split a tile into runs of voxels that have one expert and fit the cache."""
        classes = len(tile.values)
        longest = run_length(tile.values, classes)
        groups = by_top_class(top_class(tile.values), classes) if self.experts and tile.size else [(0, None)]
        for expert, voxels in groups:
            if only is None or expert in only:
                for (run,) in blocks((tile.size if voxels is None else len(voxels),), longest):
                    yield expert, run if voxels is None else voxels[run]


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearMap(SoftmaxMap):
    """A linear model of the bounded logits. An out-of-range class then gets its excess back, times `tail_slope`.

    Attributes:
        fitted_bounds: The range of the fitting data. Files of format versions 1 and 2 have none.
    """

    model: LinearModel
    parameters: Array
    fitted_bounds: InputBounds | None = None
    weights: Array = field(init=False)
    bounds: InputBounds = field(init=False)
    tail_slope: float = field(init=False)
    BUFFERS = ("encoding", "weights", "bounds", "tail_slope")

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", self.model.link.weights(self.parameters).astype(np.float32))
        mean_slope = float(self.parameters[:, self.model.identity(self.classes) != 0].mean())
        bounds = self.fitted_bounds or InputBounds.from_slope(mean_slope, self.classes)
        object.__setattr__(self, "bounds", bounds)
        # The slope is positive even for an uninformative model, so that a masked class has probability 0.
        object.__setattr__(self, "tail_slope", max(mean_slope, 1 / bounds.max_margin))

    def compute_bounded_logits(self, values: Array) -> BoundedLogits:
        preserve_order = self.keeps == "order"
        return self.bounds.apply(self.encoding.logits(values, monotone=preserve_order), preserve_order=preserve_order)

    def logits(self, values: Array, context: Array | None) -> Array:
        top = top_class(values) if self.model.experts else 0
        order = self.model.order(values, top)
        logits, excess = self.compute_bounded_logits(values)
        outputs = self.model.outputs_in_graph(self.model.features(order.arrange(logits)), self.weights, top)
        return self._add_excess(order.restore(outputs), excess)

    def tile_logits(self, values: Array, context: Array | None) -> Array:
        if not self.model.experts:
            return self._logits_of_expert(0, values)
        return for_each_expert(self._logits_of_expert, top_class(values), self.classes, [values])

    @property
    def tile_numbers(self) -> int:
        """Experts split a tile between them, so theirs are larger."""
        return 2 * TILE_NUMBERS if self.model.experts and self.classes > _FEW_CLASSES else TILE_NUMBERS

    def saved(self) -> Json:
        saved = {**super().saved(), "parameters": self.parameters}
        if self.fitted_bounds is not None:
            saved["input_bounds"] = self.fitted_bounds.to_dict()
        return saved

    def _logits_of_expert(self, expert: int, values: Array) -> Array:
        order, weights = self.model.order(values, expert), beside(self.weights[expert], values)
        logits, excess = self.compute_bounded_logits(values)
        outputs = self.model.outputs(self.model.features(order.arrange(logits)), weights)
        if self.keeps == "order":
            outputs = _never_rising(outputs)
        return self._add_excess(order.restore(outputs), excess)

    def _add_excess(self, outputs: Array, excess: Array | None) -> Array:
        return outputs if excess is None else outputs + excess * self.tail_slope


def _never_rising(outputs: Array) -> Array:
    """A matrix product may round its rows differently. Outputs that it has put out of order are tied instead."""
    if bool((outputs[1:] > outputs[:-1]).any()):
        for row in range(1, len(outputs)):
            outputs[row] = namespace(outputs).minimum(outputs[row], outputs[row - 1])
    return outputs
