"""Give the sample its context: for each drawn voxel, a few of its classes with their local means."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant.backend.arrays import Array, beside, to_numpy
from calibrant.backend.operations import gather, top_class
from calibrant.engine.dataset import Dataset, Tiling
from calibrant.engine.folds import CaseKey, case_keys
from calibrant.engine.pieces import Piece
from calibrant.engine.places import find_places
from calibrant.engine.stacking import stacked_pieces
from calibrant.engine.threads import add
from calibrant.engine.tiles import Tile
from calibrant.softmax.fit.data import FitData, FitSettings
from calibrant.softmax.fit.temperature import fit_temperature, with_warm_start
from calibrant.softmax.spatial.neighbourhood import MEANS, Neighbourhood, piece_numbers
from calibrant.softmax.spatial.volumes import VolumeModel, measure_volumes

# Under this probability a class counts as absent.
_FLOOR = 1e-3
_LOWEST_GAP = -30.0
# Rivals are drawn as if the temperature were this much higher, since the fit may raise a distant one.
_FLATTENING = 2
# With more rivals than this, that many are drawn for each voxel, so that a fit costs the same for any number.
MOST_RIVALS = 12
# A context is (1 + rivals, 8, voxels), the top class first. After the means come these two.
CLASS, LOG_WEIGHT = MEANS, MEANS + 1


def with_neighbourhoods(data: FitData, dataset: Dataset) -> FitData:
    """For a sample that has its places. The temperature is that of the sample."""
    data = with_warm_start(data, of_all_data=False)
    assert data.warm_start is not None
    info = data.survey.info
    spacings = [spacing for spacing in info.spacings if len(spacing) == len(info.spacings[0])]
    usual = tuple(np.median(spacings, axis=0).tolist()) if spacings else None
    temperature, dimensions = data.warm_start.temperature, tuple(sorted(info.dimensions))
    around = Neighbourhood(data.survey.encoding, temperature, math.log(_FLOOR), _LOWEST_GAP, usual, dimensions)
    sample, case_volumes = read_context(data.survey.sample, around, dataset)
    labelled_group_ids = data.survey.labelled_group_ids
    volumes = np.array([row for case, row in case_volumes.items() if case.unit in labelled_group_ids])
    survey = replace(data.survey, sample=sample)
    # The prior of the warm start counts cases. A missed structure needs all the softening that the voxels support.
    voxel_temperature = fit_temperature(replace(data.on_sample(), counts_cases=False), FitSettings()).map.temperature
    volume_model = VolumeModel.fit(volumes, min(temperature / voxel_temperature, 1))
    return replace(data, survey=survey, neighbourhood=around, volume_model=volume_model, all_data=dataset)


def read_context(sample: Tile, around: Neighbourhood, dataset: Dataset) -> tuple[Tile, dict[CaseKey, Array]]:
    """Return the sample with its context, in NumPy and sorted by voxel index, and each case's class volumes."""
    sample = Tile(*(None if array is None else to_numpy(array) for array in vars(sample).values()))
    sample = sample.take(np.argsort(sample.places))
    rows, log_weights = _chosen_classes(sample, around)
    context = np.zeros((len(rows), LOG_WEIGHT + 1, sample.size), np.float32)
    context[:, CLASS], context[:, LOG_WEIGHT] = rows, log_weights
    read = functools.partial(_read_chunks, around, sample.places, rows)
    sampled_means, case_volumes = dataset.sum(Tiling(tuple, piece_numbers(len(sample.values)), compact=True), read)
    for sample_indices, means in sampled_means:
        context[:, :MEANS, sample_indices] = means
    return replace(sample, context=context), case_volumes


def _read_chunks(
    neighbourhood: Neighbourhood, voxel_indices: Array, class_indices: Array, pieces: Sequence[Piece]
) -> tuple[list[tuple[Array, Array]], dict[CaseKey, Array]]:
    """Return the local means at `voxel_indices`, and the volumes that `pieces` contribute to each case."""
    pieces = stacked_pieces(pieces)
    case_volumes: dict[CaseKey, Array] = {}
    for piece in pieces:
        volumes = measure_volumes(neighbourhood, piece)
        case_volumes = add(case_volumes, dict(zip(case_keys(piece, 0), volumes, strict=True)))
    return _means_at_places(neighbourhood, voxel_indices, class_indices, pieces), case_volumes


def _chosen_classes(sample: Tile, around: Neighbourhood) -> tuple[Array, Array]:
    """The top class and the rivals of each voxel, with the log of how many classes each stands for.

    The true class is always among them. The others are drawn by priority sampling, as the voxels were.
    """
    classes, top = len(sample.values), top_class(sample.values).astype(np.int32)
    if classes <= MOST_RIVALS + 1:
        others = np.arange(classes - 1, dtype=np.int32)[:, None]
        return np.concat([top[None], others + (others >= top)]), np.zeros((classes, 1))
    voxels = np.arange(sample.size)
    importance = np.exp(around.gaps(sample.values).T / _FLATTENING, order="C") + np.float32(_FLOOR)
    keys = np.random.default_rng(0).random(importance.shape, np.float32) / importance
    importance[voxels, sample.targets], keys[voxels, sample.targets] = np.inf, -1
    keys[voxels, top] = np.inf
    smallest = np.argpartition(keys, MOST_RIVALS, axis=1)
    rivals, bound = smallest[:, :MOST_RIVALS], keys[voxels, smallest[:, MOST_RIVALS], None]
    log_weights = -np.log(np.minimum(np.take_along_axis(importance, rivals, axis=1) * bound, 1))
    return np.concat([top[None], rivals.T.astype(np.int32)]), np.concat([np.zeros((1, sample.size)), log_weights.T])


def _means_at_places(
    around: Neighbourhood, places: Array, rows: Array, pieces: Sequence[Piece]
) -> list[tuple[Array, Array]]:
    """For each piece, which of the places lie in it, and the means of their classes."""
    results = []
    for piece in pieces:
        found, coordinates = find_places(piece, places)
        if not len(found):
            continue
        own_rows, result = rows[:, found], np.zeros((len(rows), MEANS, len(found)), np.float32)
        for row, box, means in around.of_piece(piece)[1]:
            slots, voxels = np.nonzero(own_rows == row)
            in_box = coordinates[:, voxels] - np.array([part.start for part in box])[:, None]
            inside = ((in_box >= 0) & (in_box < np.array(means[0].shape)[:, None])).all(axis=0)
            index = beside(np.ravel_multi_index(in_box[:, inside], means[0].shape), means[0])
            values = [to_numpy(gather(mean.reshape(-1), index)) for mean in means]
            result[slots[inside], :, voxels[inside]] = np.transpose(values)
        results.append((found, result))
    return results
