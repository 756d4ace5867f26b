"""The first pass of a fit: check the data, sum it up, and draw the voxels that matter most."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace, to_numpy
from calibrant.backend.operations import at_rows, tally, top_class, total, total_weight
from calibrant.backend.softmax import cross_entropy, shifted
from calibrant.backend.tails import knee_for
from calibrant.engine.dataset import Dataset, DatasetInfo, Tiling
from calibrant.engine.pieces import Piece
from calibrant.engine.places import random_numbers
from calibrant.engine.tiles import Tile, TileReader, join, weights_of
from calibrant.fitted.fingerprint import Fingerprint, of_pieces
from calibrant.inputs.checks import InputCheck, check_tile, noun_for
from calibrant.metrics.calibration import SMALLEST_PROBABILITY
from calibrant.softmax.fit.bounds import drop_outliers, estimate_input_bounds, estimate_max_margin
from calibrant.softmax.fit.sampling import Draw
from calibrant.softmax.model.bounds import InputBounds
from calibrant.softmax.model.encoding import Encoding

# Rather than draw this share of the data, take it all.
_WHOLE_FROM = 0.4
_CAUTION = 1000
_ERROR_FREE_PRIOR_MULTIPLIER = 1e6
# The loss of one row is clipped to this, as in `negative_log_likelihood`.
MAX_LOSS = -math.log(SMALLEST_PROBABILITY)


@dataclass(frozen=True, eq=False)
class Survey:
    """What one pass shows of the fitting data, with a sample of its voxels."""

    encoding: Encoding
    weight: float
    nll: float
    prevalence: Array  # each class's share of the labels
    sample: Tile  # weighted so that it stands for all the data
    share: float  # of the voxels that are in the sample
    fingerprint: Fingerprint
    # The weight of one observation: 1, unless weights are smaller than that on average, as when they sum to 1.
    unit: float
    info: DatasetInfo
    units: int  # the rows, or the cases or groups that have any voxel that counts
    labelled_group_ids: frozenset[int]  # of those cases or groups; empty for rows
    max_margin: float  # above which a class is out of range
    # The weight of the rows whose true class is out of range, estimated from the sample. They are not in `sample`.
    outlier_weight: float
    may_have_outliers: bool  # in the rows that were not sampled

    @functools.cached_property
    def bounds(self) -> InputBounds:
        return estimate_input_bounds(self.sample, self.encoding, self.max_margin)

    @property
    def observations(self) -> float:
        return self.weight / self.unit

    @functools.cached_property
    def absent(self) -> Array:
        return self.prevalence == 0

    @property
    def is_whole(self) -> bool:
        return self.share >= 1

    @functools.cached_property
    def mistakes(self) -> float:
        """The weight of the voxels whose top class is wrong. Nearly all that a fit can learn comes from them."""
        is_wrong = top_class(self.sample.values) != self.sample.targets
        return float(total(cast(is_wrong, "float32"), self.sample.weight)) / self.unit

    @property
    def caution(self) -> float:
        """Multiplies a prior. Data with hardly a mistake asks only for more confidence, which fresh data punishes."""
        if self.mistakes == 0:
            return _ERROR_FREE_PRIOR_MULTIPLIER
        return 1 + _CAUTION / (1 + self.mistakes) ** 2


class _Totals(NamedTuple):
    check: InputCheck | None = None
    fingerprint: Fingerprint | None = None
    weight: Array = None
    loss: Array = None
    class_weight: Array = None
    # For probabilities, each tile's smallest positive one, and whether it has a zero.
    tails: list[tuple[float, bool]] | None = None
    # The one if all voxels are kept, and else the other.
    tiles: list[Tile] | None = None
    draw: Draw | None = None
    units: list[int] | None = None
    max_losses: list[float] | None = None  # of each tile, not clipped


def survey(data: Dataset, reader: TileReader, input_type: str, size: int) -> Survey:
    """Draw `size` voxels, or keep them all if there are not many more."""
    info = data.info()
    most = info.voxels * info.votes
    share = 1.0 if size >= _WHOLE_FROM * most else size / most
    if share < 1:
        reader = replace(reader, context=random_numbers)
    of_tile = functools.partial(_totals, reader=reader, input_type=input_type, size=size)
    totals: _Totals = data.sum(Tiling(tuple), of_tile) or _Totals()
    check = totals.check or InputCheck()
    check.finish(input_type, noun_for(info.axes))
    assert totals.fingerprint
    encoding = Encoding()
    if totals.tails:
        smallest, has_zero = zip(*totals.tails, strict=True)
        encoding = Encoding(float(knee_for(math.log(min(smallest)), any(has_zero))))
    weight = float(totals.weight)
    full_sample = totals.draw.sample() if totals.draw else join(totals.tiles or ())
    max_margin = estimate_max_margin(full_sample, encoding)
    # The loss of a row is at least the margin of its true class.
    may_have_outliers = max(totals.max_losses or ()) > max_margin
    sample = drop_outliers(full_sample, encoding, max_margin) if may_have_outliers else full_sample
    if not sample.size:
        raise ValueError("The true class is masked in every row of predictions. Check that targets belong to them.")
    outlier_weight = 0.0
    if sample is not full_sample:
        outlier_weight = float(total(weights_of(full_sample)) - total(weights_of(sample)))
    if not math.isfinite(nll := float(totals.loss) / weight):
        raise ValueError("sample_weight is so large that the loss is not finite in float32.")
    labelled_group_ids = frozenset(totals.units or ())
    class_weight, unit = to_numpy(totals.class_weight), min(weight / min(check.count, info.voxels), 1)
    return Survey(
        encoding=encoding,
        weight=weight,
        nll=nll,
        prevalence=class_weight / class_weight.sum(),
        sample=sample,
        share=share,
        fingerprint=totals.fingerprint,
        unit=unit,
        info=info,
        units=len(labelled_group_ids) or info.units,
        labelled_group_ids=labelled_group_ids,
        max_margin=max_margin,
        outlier_weight=outlier_weight,
        may_have_outliers=may_have_outliers,
    )


def _totals(pieces: Sequence[Piece], reader: TileReader, input_type: str, size: int) -> _Totals:
    tiles, kept = zip(*map(reader.read, pieces), strict=True)
    tile, units = join(tiles), [unit for pair in zip(pieces, kept, strict=True) for unit in _cases_counted(*pair)]
    check, fingerprint = check_tile(tile.values, input_type, pieces[0].batch.noun), of_pieces(pieces)
    if not tile.size:
        return _Totals(check, fingerprint)
    xp, values, tails = namespace(tile.values), tile.values, None
    if input_type == "logits":
        losses = cross_entropy(shifted(values), tile.targets)
    else:
        losses = -xp.log(xp.clip(at_rows(values, tile.targets), 0, 1))
        low = float(values.min())
        smallest_positive = low if low > 0 else float((values + (values <= 0)).min())
        tails = [(smallest_positive, low <= 0)]
    max_loss = float(losses.max())
    if max_loss > MAX_LOSS:
        losses = losses.clip(None, MAX_LOSS)
    class_weight = cast(tally(tile.targets, len(values), tile.weight), "float64")
    weight, loss = total_weight(tile.weight, tile.size), total(losses, tile.weight)
    totals = _Totals(check, fingerprint, weight, loss, class_weight, tails, units=units, max_losses=[max_loss])
    if tile.context is None:
        return totals._replace(tiles=[tile])
    return totals._replace(draw=Draw.of_tile(size, tile, cast(losses, "float32")))


def _cases_counted(piece: Piece, kept: Array | None) -> list[int]:
    if len(piece.shape) == 1:
        return []
    units = piece.batch.units(piece.index[0])
    if kept is not None:
        ends = np.arange(len(units) + 1) * math.prod(piece.shape[1:])
        units = units[np.diff(to_numpy(kept).searchsorted(ends)) > 0]
    return list(units.tolist())
