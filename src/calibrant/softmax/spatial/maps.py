"""The fitted spatial map."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from calibrant.backend.arrays import Array, beside, cast, contiguous, namespace
from calibrant.backend.operations import column_dots, copy_where, gather, gather_runs, top_class, where_true
from calibrant.backend.shortcuts import filled_like, log_of, positive_part, spare, upper_bound, zero_at_rows
from calibrant.backend.softmax import finite_log, normalised_exp, shifted
from calibrant.core.saving import Json
from calibrant.engine.pieces import Index, Piece, blocks, overlap, relative, run_length
from calibrant.softmax.model.base import SoftmaxMap, without_overflow
from calibrant.softmax.model.routing import for_each_expert
from calibrant.softmax.spatial.features import BIAS, GAP, MATRIX, NEAR, OF_TOP, RATIO, PairWeights, near_features
from calibrant.softmax.spatial.hedge import with_factors
from calibrant.softmax.spatial.neighbourhood import MEANS, Neighbourhood, part_numbers, piece_numbers
from calibrant.softmax.spatial.volumes import VolumeModel, get_case_volumes, measure_volumes_in_graph

# In a gated map, a margin above this is wide.
_WIDE = 3.0
# How many arrays of each feature must fit the cache together.
_COPIES = 4
# Past this share of the voxels, computing on all is quicker than picking them out.
_MOST = 0.7


class Fallback(NamedTuple):
    """The temperature-scaled probabilities, `(classes, n)`, and their weight in each voxel's output, `(n,)`."""

    weights: Array
    probabilities: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class SpatialMap(SoftmaxMap):
    """A voxel's context has each class's weighted sum of its `NEAR` features, the means of its top class, and,
    with a `volume_model`, the fallback weight of its case.

    Attributes:
        hedge: The share of the tempered probabilities that is mixed in.
        hedge_factors: If set, each class's tempered probability is first multiplied by its factor.
        volume_model: If set, a case with an outlying class volume gets more weight on temperature scaling.
        gated: If set, the `NEAR` sums fade out toward a tie, and each pair has this weight for a wide margin.
            Only files of format version 1 have it.
    """

    neighbourhood: Neighbourhood
    weights: PairWeights
    hedge: float
    hedge_factors: Array | None = None
    volume_model: VolumeModel | None = None
    gated: Array | None = None

    BUFFERS: ClassVar[tuple[str, ...]] = ("neighbourhood", "weights", "hedge", "hedge_factors", "volume_model", "gated")

    @property
    def halo_numbers(self) -> int:
        return piece_numbers(self.classes)

    @property
    def tile_numbers(self) -> int:
        return part_numbers(self.classes)

    def check_dimensions(self, spatial_shape: Sequence[int]) -> None:
        self.neighbourhood.check_dimensions(spatial_shape)

    def read_around(self, piece: Piece) -> Callable[[Piece], Array]:
        top, of_classes = self.neighbourhood.of_piece(piece)
        xp, near = namespace(top), []
        of_top = xp.zeros((MEANS, *piece.shape), dtype=xp.float32, device=top.device)
        for row, box, means in of_classes:
            own_top = top[box]
            is_top = own_top == row
            for target, mean in zip(of_top, means, strict=True):
                copy_where(target[box], mean, is_top)
            near.append((row, box, self._near_sum(row, own_top, is_top, means)))
        fallback_weights = None
        if self.volume_model is not None:
            volumes = get_case_volumes(self.neighbourhood, piece)
            fallback_weights = beside(self.volume_model.compute_fallback_weights(volumes), top)
        return functools.partial(_context_of_part, self.classes, piece, near, of_top, fallback_weights)

    def forward(self, predictions: Array, spacing: Sequence[float] | None) -> Array:
        values, context = predictions.reshape(self.classes, -1), self._context_in_graph(predictions, spacing)
        return self._mixed(values, context, self._sums_in_graph, None).reshape(predictions.shape)

    def probabilities(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        return without_overflow(self._mixed(values, context, self._sums_by_expert, out))

    def logits(self, values: Array, context: Array | None) -> Array:
        if not self.hedge:
            return self._logits_and_ratios(values, context, self._sums_by_expert)[0]
        return cast(shifted(finite_log(self.probabilities(values, context))), "float32")

    def saved(self) -> Json:
        own = {"hedge": self.hedge, "gated": self.gated}
        own |= {} if self.hedge_factors is None else {"hedge_factors": self.hedge_factors}
        if self.volume_model is not None:
            own["volumes"] = self.volume_model.to_dict()
        return {**super().saved(), **self.neighbourhood.saved(), **self.weights.saved(), **own}

    def _near_sum(self, row: int, top: Array, is_top: Array, means: Sequence[Array]) -> Array:
        """One class's weighted `NEAR` features. They have no say where it is on top itself."""
        xp = namespace(top)
        result = xp.zeros(top.shape, dtype=xp.float32, device=top.device)
        voxels = where_true(~is_top.reshape(-1))
        takes_all = len(voxels) > _MOST * len(result.reshape(-1))
        weights = contiguous(beside(self.weights.of(slice(None), row)[:, NEAR].T, top))
        flat = [array.reshape(-1) for array in (top, *means)]
        for (run,) in blocks(flat[0].shape if takes_all else voxels.shape, run_length(top, _COPIES * NEAR.stop)):
            some = run if takes_all else voxels[run]
            own_top, *own_means = (array[some] if takes_all else gather(array, some) for array in flat)
            features = near_features(own_means, self.neighbourhood.log_floor)
            result.reshape(-1)[some] = column_dots(gather_runs(weights, own_top), xp.stack(features))
        return result

    def _context_in_graph(self, predictions: Array, spacing: Sequence[float] | None) -> Array:
        xp, top = namespace(predictions), top_class(predictions.reshape(self.classes, -1))
        means = [mean.reshape(self.classes, -1) for mean in self.neighbourhood.of_whole(predictions, spacing)]
        near = self.weights.sum_in_graph(top, near_features(means, self.neighbourhood.log_floor), NEAR.start)
        rows = [near, *(mean.gather(0, top[None]) for mean in means)]
        if self.volume_model is not None:
            volumes = measure_volumes_in_graph(self.neighbourhood, predictions, spacing)
            fallback_weights = self.volume_model.compute_fallback_weights(volumes)
            rows.append(fallback_weights[:, None].expand_as(predictions[0].flatten(1)).reshape(1, -1))
        return xp.concat(rows, axis=0)

    def _sums_in_graph(self, top: Array, gaps: Array, ratios: Array, of_top: Array) -> Array:
        features = [gaps, ratios, *of_top.unbind(), filled_like(gaps[0], 1)]
        return self.weights.sum_in_graph(top, [*features, *gaps.unbind()] if self.weights.has_matrix else features, GAP)

    def _sums_by_expert(self, top: Array, gaps: Array, ratios: Array, of_top: Array) -> Array:
        return for_each_expert(self._sums_of_expert, top, self.classes, [gaps, ratios, of_top])

    def _sums_of_expert(self, expert: int, gaps: Array, ratios: Array, of_top: Array) -> Array:
        weights = beside(self.weights.of(expert, slice(None)), gaps)
        sums = weights[:, OF_TOP] @ of_top
        sums += weights[:, BIAS, None]
        sums += weights[:, GAP, None] * gaps
        sums += weights[:, RATIO, None] * ratios
        if self.weights.has_matrix:
            sums += weights[:, MATRIX] @ gaps
        return sums

    def _logits_and_ratios(self, values: Array, context: Array, sums_of: Callable[..., Array]) -> tuple[Array, Array]:
        xp = namespace(values)
        top = top_class(values)
        gaps, is_masked = self.neighbourhood.compute_gaps_and_mask(values)
        ratios, near = xp.exp(gaps), context[: self.classes]
        if self.gated is not None:
            widest = -self.neighbourhood.log_floor - xp.log(ratios.sum(0))
            wide = positive_part(xp.minimum(-gaps, widest) - _WIDE)
            near = (near + gather(beside(self.gated, gaps).T, cast(top, "int64")) * wide) * (1 - ratios)
        logits = sums_of(top, gaps, ratios, context[self.classes : self.classes + MEANS])
        logits += near
        if is_masked is not None:
            logits = xp.where(is_masked, -math.inf, logits)
            ratios = xp.where(is_masked, 0.0, ratios)
        logits = zero_at_rows(logits, top)
        return pooled_with_top(logits, top) if self.keeps else logits, ratios

    def _mixed(self, values: Array, context: Array, sums_of: Callable[..., Array], out: Array | None) -> Array:
        logits, ratios = self._logits_and_ratios(values, context, sums_of)
        fallback = self._compute_fallback(ratios, context)
        if self.hedge_factors is not None:
            ratios = with_factors(ratios, self.hedge_factors, top_class(values) if self.keeps else None)
        finish = functools.partial(hedged_softmax, ratios=ratios, hedge=self.hedge, fallback=fallback, out=out)
        if self.keeps:
            return self._keeping_top(logits, values, finish)
        xp = namespace(logits)
        return finish(xp.subtract(logits, xp.max(logits, axis=0), out=spare(logits)))

    def _compute_fallback(self, ratios: Array, context: Array) -> Fallback | None:
        if self.volume_model is None or upper_bound(context[-1]) <= 0:
            return None
        logits = log_of(ratios) * self.volume_model.fallback_slope
        return Fallback(context[-1], normalised_exp(logits))


def pooled_with_top(logits: Array, top: Array) -> Array:
    """Where a rival has passed the top class, whose logit is zero, give both the mean of their probabilities.

    With one such rival, no result that keeps the top class has a lower expected loss. Further ones are cut down to the
    same level. It uses up the logits.
    """
    xp = namespace(logits)
    peak = xp.max(logits, axis=0)
    if upper_bound(peak) <= 0:
        return logits
    level = peak + xp.log((1 + xp.exp(-peak)) / 2)
    return zero_at_rows(xp.subtract(logits, level, out=spare(logits)).clip(None, 0), top)


def hedged_softmax(
    logits: Array, ratios: Array, hedge: Array, out: Array | None, fallback: Fallback | None = None
) -> Array:
    """For logits whose maximum is zero. It uses up them and the ratios."""
    xp = namespace(logits)
    powers = xp.exp(logits, out=spare(logits))
    own = xp.multiply(powers, (1 - hedge) / powers.sum(0), out=spare(powers))
    tempered = xp.multiply(ratios, hedge / ratios.sum(0), out=spare(ratios))
    if fallback is not None:
        own = own * (1 - fallback.weights)
        tempered = tempered * (1 - fallback.weights) + fallback.probabilities * fallback.weights
    return xp.add(own, tempered, out=spare(own) if out is None else out)


def _context_of_part(
    classes: int,
    piece: Piece,
    near: Sequence[tuple[int, Index, Array]],
    of_top: Array,
    fallback_weights: Array | None,
    part: Piece,
) -> Array:
    xp, index = namespace(of_top), part.within(piece)
    row_count = classes + MEANS + int(fallback_weights is not None)
    context = xp.zeros((row_count, *part.shape), dtype=xp.float32, device=of_top.device)
    context[classes : classes + MEANS] = of_top[(slice(None), *index)]
    if fallback_weights is not None:
        context[-1].reshape(part.shape[0], -1)[:] = fallback_weights[index[0], None]
    for row, box, sums in near:
        if (common := overlap(box, index)) is not None:
            context[row][relative(common, index)] = sums[relative(common, box)]
    return context.reshape(row_count, -1)
