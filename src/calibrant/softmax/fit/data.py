"""What a method's fit is given, and what it gives back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from calibrant.backend.arrays import Array, device_of, to_numpy
from calibrant.backend.operations import tally, total, where_true
from calibrant.engine.dataset import Dataset, Tiling, on_device
from calibrant.engine.pieces import SMALL_TILE_NUMBERS, TILE_NUMBERS, Piece
from calibrant.engine.threads import sum_over
from calibrant.engine.tiles import Tile, TileReader, weights_of
from calibrant.softmax.fit.bounds import drop_outliers
from calibrant.softmax.fit.survey import Survey
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.spatial.neighbourhood import Neighbourhood
from calibrant.softmax.spatial.volumes import VolumeModel
from calibrant.solvers.adam import Patience

# Applies a function to lists of prepared tiles, and adds the results.
Source = Callable[[Callable[[Sequence[Any]], Any]], Any]
# Turns a tile into what an objective works on: a list of objects that have `nbytes`.
Prepare = Callable[[Tile], list[Any]]
ReadTile = Callable[[Sequence[Piece]], Tile]


class LossSums(NamedTuple):
    """What an objective with one problem adds up over its tiles."""

    weight: Array
    loss: Array
    gradient: Array
    hessian: Array | None


@dataclass(frozen=True)
class WarmStart:
    """The default temperature and its NLL. The matrix methods start from it, and their prior is centred on it."""

    temperature: float
    nll: float
    worse_than_chance: bool


@dataclass(frozen=True, eq=False)
class FitData:
    """`dataset` is None where the survey's sample is all there is."""

    survey: Survey
    dataset: Dataset | None = None
    ignore_index: int | None = None
    validation: Dataset | None = None
    neighbourhood: Neighbourhood | None = None  # if the sample has its context
    all_data: Dataset | None = None  # likewise, and even if the sample is all there is
    volume_model: VolumeModel | None = None
    warm_start: WarmStart | None = None
    # Whether the evidence for a temperature is counted in cases, since the voxels of one err together.
    counts_cases: bool = False
    # Cross-validation compares fits and does not deliver them, so they may be less exact.
    rough: bool = False

    @property
    def classes(self) -> int:
        return len(self.survey.absent)

    def on_sample(self) -> FitData:
        return replace(self, dataset=None, validation=None, rough=True)

    def without(self, is_held_out: Array) -> FitData:
        """The rest of the sample, as if it were all the data."""
        rest = self.survey.sample.take(where_true(~is_held_out))
        weight = float(total(weights_of(rest)))
        prevalence = to_numpy(tally(rest.targets, self.classes, rest.weight)) / weight
        survey = replace(self.survey, sample=rest, weight=weight, prevalence=prevalence)
        return replace(self.on_sample(), survey=survey)

    def held(self, tiles: Sequence[Any]) -> Source:
        """A source for tiles that were prepared from the sample."""
        wanted = round(sum(tile.nbytes for tile in tiles) / (4 * SMALL_TILE_NUMBERS))
        tasks = max(1, min(len(tiles), wanted))
        grouped, device = [tiles[start::tasks] for start in range(tasks)], device_of(self.survey.sample.values)

        def source(function: Callable[[Sequence[Any]], Any]) -> Any:
            with on_device(device) as threads:
                return sum_over(grouped, function, threads)

        return source

    def streamed(self, dataset: Dataset, prepare: Prepare, numbers: int = TILE_NUMBERS) -> Source:
        """A source for `dataset` or for `validation`, whose prepared tiles are kept as far as memory allows."""
        read = functools.partial(_read_and_prepare, self.get_reader(dataset), prepare)
        return functools.partial(dataset.sum, Tiling(read, numbers, cache=True))

    def get_reader(self, dataset: Dataset) -> ReadTile:
        """Return a function that reads tiles of `dataset` without the rows whose true class is out of range."""
        reader = TileReader(self.ignore_index)
        if dataset is self.dataset and not self.survey.may_have_outliers:
            return reader
        return functools.partial(_read_inliers, reader, self.survey.encoding, self.survey.max_margin)


def _read_inliers(reader: TileReader, encoding: Encoding, max_margin: float, pieces: Sequence[Piece]) -> Tile:
    return drop_outliers(reader(pieces), encoding, max_margin)


def _read_and_prepare(reader: ReadTile, prepare: Prepare, pieces: Sequence[Piece]) -> list[Any]:
    return prepare(reader(pieces))


@dataclass(frozen=True)
class FitSettings:
    """The user's settings, with what was left unset filled in. The penalties stay None for the default prior."""

    optimizer: str = "auto"
    lr: float = 1.0
    max_iter: int = 100
    patience: Patience | None = None
    lambda_reg: float | None = None
    mu_reg: float | None = None
    prior_strength: float = 1.0
    # For a network.
    steps: int | None = None
    seed: int = 0
    device: Any = None


@dataclass(frozen=True, eq=False)
class MethodFit[Map: SoftmaxMap]:
    map: Map
    nll: float  # of the fitting data, over the classes that were fitted
    is_nll_exact: bool = True  # if not, it takes another pass to know
    converged: bool = True
    iterations: int = 0
    stopped_early: bool = False
    worse_than_chance: bool = False
