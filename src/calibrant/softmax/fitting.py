"""A softmax calibrator's fit, from the user's arguments to a map: open the data, survey it, fit the method, report."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.backend.operations import total
from calibrant.core.errors import RareLabelWarning, listing, warn
from calibrant.core.limits import DEFAULT_MEMORY, memory_bytes
from calibrant.core.progress import track
from calibrant.engine.dataset import Dataset, Tiling
from calibrant.engine.folds import FOLDS, case_units, fold_of, fold_units, is_held_out
from calibrant.engine.opening import open_dataset
from calibrant.engine.tiles import Tile, TileReader
from calibrant.fitted.maps import check_class_count
from calibrant.inputs import frames
from calibrant.inputs.batches import BatchReader, group_codes
from calibrant.inputs.binary import as_two_columns
from calibrant.inputs.checks import InputCheck, check_tile, noun_for
from calibrant.inputs.streams import as_items
from calibrant.inputs.targets.classes import infer_class_names
from calibrant.softmax.fit.bounds import MAX_ISOLATED_OUTLIERS
from calibrant.softmax.fit.data import FitData, FitSettings
from calibrant.softmax.fit.survey import MAX_LOSS, Survey, survey
from calibrant.softmax.methods.method import Method
from calibrant.softmax.model.base import SoftmaxMap
from calibrant.softmax.spatial.sample import with_neighbourhoods

# On very large data, a larger sample costs little and saves passes. It holds at most this many predictions.
_LEAST_SHARE, _SAMPLE_NUMBERS = 0.005, 2_500_000
_FEWEST_DRAWN = 1000
_NOTABLE_OUTLIER_FRACTION = 0.001


@dataclass(frozen=True)
class FitResult:
    """How a fit went. The NLLs are means over the fitting data, without any penalty."""

    converged: bool
    passes: int
    iterations: int
    nll_before: float
    nll_after: float
    stopped_early: bool = False


def class_names_of(predictions: Any, targets: Any) -> tuple[str, ...] | None:
    """Return the names from the columns of a data frame, from a data set's description, or from text `targets`."""
    if frames.is_frame(predictions):
        return tuple(frames.column_names(predictions))
    return getattr(predictions, "class_names", None) or infer_class_names(predictions, targets)


@dataclass(frozen=True, eq=False)
class ClassReader:
    """Opens and surveys predictions with their class indices, as a calibrator's settings say."""

    input_type: str
    ignore_index: int
    device: Any = None
    memory: int | str = DEFAULT_MEMORY
    client: Any = None
    names: tuple[str, ...] | None = None

    def open(
        self, predictions: Any, targets: Any, mask: Any, weight: Any = None, groups: Any = None, images: Any = None
    ) -> Dataset:
        predictions, targets = frames.class_columns(predictions, targets, self.names)
        items = as_items(as_two_columns(predictions, self.input_type), targets, mask, weight, self.ignore_index, images)
        reader = BatchReader(groups=group_codes(groups))
        return open_dataset(items, reader, self.device, memory_bytes(self.memory), self.client)

    def survey(
        self, dataset: Dataset, size: int, *, with_context: bool, in_folds: bool = False, choosing: bool = False
    ) -> FitData:
        """Draw about `size` voxels. Their context takes a second pass, since it is made of tempered probabilities."""
        info = dataset.info()
        if not with_context:
            size = min(max(size, int(info.voxels * _LEAST_SHARE)), max(_SAMPLE_NUMBERS // info.classes, _FEWEST_DRAWN))
        reader = TileReader(self.ignore_index, fold_units(info) if in_folds else None, with_places=with_context)
        found = survey(dataset, reader, self.input_type, size)
        if reader.units is case_units and (units := fold_units(info, found.units)) is not case_units:
            # Most cases turned out to have no voxel that counts.
            found = survey(dataset, replace(reader, units=units), self.input_type, size)
        counts_cases = with_context or (choosing and info.axes > 0)
        data = FitData(found, None if found.is_whole else dataset, self.ignore_index, counts_cases=counts_cases)
        return with_neighbourhoods(data, dataset) if with_context else data

    def check_validation(self, validation: Dataset, classes: int) -> None:
        check_class_count(validation.info().classes, classes)
        noun = noun_for(validation.info().axes)
        of_tile = functools.partial(_check, self.input_type, noun)
        check = validation.sum(Tiling(TileReader(self.ignore_index)), of_tile) or InputCheck()
        check.finish(self.input_type, noun)


def _check(input_type: str, noun: str, tile: Tile) -> InputCheck:
    return check_tile(tile.values, input_type, noun)


def fit_method(
    method: Method, settings: FitSettings, data: FitData, dataset: Dataset, names: tuple[str, ...] | None
) -> tuple[SoftmaxMap, FitResult]:
    """Fit on surveyed data, and warn of all that deserves a look."""
    survey = data.survey
    if survey.absent.any():
        absent = listing(names[index] if names else index for index in np.flatnonzero(survey.absent))
        warn(f"No target has class {absent}, so the data cannot show how to calibrate it.", RareLabelWarning)
    if survey.outlier_weight > max(MAX_ISOLATED_OUTLIERS * survey.unit, _NOTABLE_OUTLIER_FRACTION * survey.weight):
        warn(
            f"{describe_outliers(survey)} A masked class keeps probability 0. To give it a small probability instead, "
            "pass the softmax of the logits with input_type='probs'."
        )
    fit = method.fit(data, settings)
    if fit.worse_than_chance:
        warn("The model is worse than chance on these targets, or no better. Do they belong to these predictions?")
    if not (fit.converged or fit.stopped_early):
        warn(
            f"The fit ended short of its optimum after {fit.iterations} iterations. "
            "Raise max_iter, or leave optimizer and the penalties at their defaults."
        )
    nll = fit.nll if fit.is_nll_exact else _mean_loss(fit.map, data)
    nll += MAX_LOSS * survey.outlier_weight / survey.weight
    result = FitResult(fit.converged, dataset.passes, fit.iterations, survey.nll, nll, fit.stopped_early)
    return replace(fit.map, names=names, fingerprint=survey.fingerprint.saved(), prevalence=survey.prevalence), result


def describe_outliers(survey: Survey) -> str:
    """Return a sentence on the rows that the fit excludes, or "" if there are none."""
    if not survey.outlier_weight:
        return ""
    noun = noun_for(survey.info.axes)
    return (
        f"The true class is masked or far out of range in {survey.outlier_weight / survey.weight:.2%} of the {noun}s, "
        "which the fit and its held-out figures exclude."
    )


def fold_maps(method: Method, settings: FitSettings, data: FitData) -> list[SoftmaxMap]:
    """For each fold, the method fitted on the sample of the others, if they have any."""
    folds = fold_of(data.survey.sample.units)
    held_out = (is_held_out(folds, fold) for fold in track(range(FOLDS), "Cross-fitting", FOLDS))
    return [method.fit(data.without(held), settings).map for held in held_out]


def _mean_loss(fitted: SoftmaxMap, data: FitData) -> float:
    of_tile = functools.partial(_summed_loss, fitted)
    if data.dataset is None:
        return float(of_tile(data.survey.sample)) / data.survey.weight
    tiling = Tiling(data.get_reader(data.dataset), fitted.tile_numbers)
    return float(data.dataset.sum(tiling, of_tile)) / data.survey.weight


def _summed_loss(fitted: SoftmaxMap, tile: Tile) -> Any:
    return total(fitted.losses(tile), tile.weight) if tile.size else 0.0
