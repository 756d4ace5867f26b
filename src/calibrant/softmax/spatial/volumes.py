"""The predicted volume of each class in a case, which shows when the network has missed or invented a structure.

The spatial model learns that a structure is never far from where it was predicted, and so would confirm the miss. A
case in which a volume is far from those of the fitting cases therefore falls back to temperature scaling.
"""

import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace, to_numpy
from calibrant.backend.operations import tally, top_class
from calibrant.backend.shortcuts import row_numbers
from calibrant.core.errors import check_number
from calibrant.core.saving import Json, read_numbers
from calibrant.engine.folds import FOLDS
from calibrant.engine.pieces import Piece
from calibrant.inputs.batches import Batch
from calibrant.inputs.spacing.units import match_length_unit
from calibrant.softmax.spatial.neighbourhood import Neighbourhood, part_numbers

# The fallback weight rises linearly from 0 to its maximum between these z-scores. They are part of the file format.
_START_Z_SCORE = 3.5
_END_Z_SCORE = 7.5
_MAX_FALLBACK_WEIGHT = 0.8
# For a normal distribution, the median absolute deviation and the distance of the 5% quantile below the median.
_MAD_PER_SCALE = 0.6745
_LOW_QUANTILE = 0.05
_LOW_QUANTILE_PER_SCALE = 1.645
_MIN_SCALE = 0.1
# A class is monitored only if its absence has at least this z-score. Lesions, which are often absent, are not.
_MIN_ABSENCE_Z_SCORE = 5.0
# A class's scale is raised toward the median of all classes, which counts as this many cases.
_FEW_CASE_COUNT = 4
# This quantile of the held-out cases' z-scores is at most this.
_HELD_OUT_QUANTILE = 0.8
_HELD_OUT_Z_SCORE = 2.5
# One case shows no variation, so its scales are this multiple of the minimum.
_SINGLE_CASE_INFLATION = 5.0


@dataclass(frozen=True, eq=False)
class VolumeModel:
    """The robust location and scale of `log(1 + volume)` over the fitting cases, each of shape `(classes,)`.

    Volumes count in voxels of the fitting data's median spacing. A class that is not monitored has a median of 0.
    `log_case_volume` is the median for all classes together. The fallback is the softmax of the spatial model's
    temperature-scaled logits times `fallback_slope`.
    """

    medians: Array
    scales: Array
    log_case_volume: float
    fallback_slope: float = 1.0
    BUFFERS = ("medians", "scales", "log_case_volume", "fallback_slope")

    @classmethod
    def fit(cls, volumes: Array, fallback_slope: float) -> VolumeModel | None:
        """Fit on `volumes` of shape `(cases, classes)`. Return None if no class is monitored."""
        model = cls._estimate(volumes)
        if not model.medians.any():
            return None
        scales = model.scales * _compute_scale_inflation(volumes)
        return cls(model.medians.astype(np.float32), scales.astype(np.float32), model.log_case_volume, fallback_slope)

    @classmethod
    def _estimate(cls, volumes: Array) -> VolumeModel:
        log_volumes = np.log1p(volumes)
        medians = np.median(log_volumes, axis=0)
        mad_scales = np.median(abs(log_volumes - medians), axis=0) / _MAD_PER_SCALE
        # This scale is large for a class that is absent in some cases.
        tail_scales = (medians - np.quantile(log_volumes, _LOW_QUANTILE, axis=0)) / _LOW_QUANTILE_PER_SCALE
        scales = np.maximum(mad_scales, tail_scales)
        # With few cases, some class has a small scale by chance.
        few_case_weight = _FEW_CASE_COUNT / len(volumes)
        pooled_scales = (scales + few_case_weight * np.median(scales)) / (1 + few_case_weight)
        scales = np.maximum(scales, pooled_scales).clip(_MIN_SCALE, None)
        is_monitored = medians >= _MIN_ABSENCE_Z_SCORE * scales
        if medians.argmax() == 0:
            # Class 0 is the background, whose volume shows only the field of view.
            is_monitored[0] = False
        return cls(np.where(is_monitored, medians, 0), scales, float(np.median(np.log1p(volumes.sum(axis=1)))))

    def compute_z_scores(self, volumes: Array) -> Array:
        """Return each case's largest deviation in any monitored class, for `volumes` of shape `(cases, classes)`."""
        xp = namespace(volumes)
        medians = beside(self.medians, volumes)
        deficits = medians - xp.log(volumes + 1)
        # A larger field of view may hold proportionally more of each class.
        allowances = (xp.log(volumes.sum(1) + 1) - self.log_case_volume).clip(0, None)
        deviations = xp.maximum(deficits, -deficits - allowances[:, None])
        return xp.max(xp.where(medians > 0, deviations, 0.0) / beside(self.scales, volumes), axis=1)

    def compute_fallback_weights(self, volumes: Array) -> Array:
        """Return each case's weight of the temperature-scaled probabilities."""
        ramp = (self.compute_z_scores(volumes) - _START_Z_SCORE) / (_END_Z_SCORE - _START_Z_SCORE)
        return cast(_MAX_FALLBACK_WEIGHT * ramp.clip(0, 1), "float32")

    def to_dict(self) -> Json:
        return {
            "medians": self.medians,
            "scales": self.scales,
            "log_case_volume": self.log_case_volume,
            "fallback_slope": self.fallback_slope,
        }

    @classmethod
    def from_dict(cls, saved: Json, class_count: int) -> VolumeModel:
        medians = read_numbers(saved, "medians", (class_count,), 0)
        scales = read_numbers(saved, "scales", (class_count,), _MIN_SCALE / 2)
        log_case_volume = float(read_numbers(saved, "log_case_volume", (), 0))
        check_number("fallback_slope", saved["fallback_slope"], 0, strict=True)
        return cls(
            medians.astype(np.float32), scales.astype(np.float32), log_case_volume, float(saved["fallback_slope"])
        )


def _compute_scale_inflation(volumes: Array) -> float:
    """Return a factor for the scales that keeps held-out cases below the ramp, however many classes there are."""
    if len(volumes) == 1:
        return _SINGLE_CASE_INFLATION
    # Sorting makes the folds independent of the order of the cases.
    volumes = volumes[np.lexsort(volumes.T)]
    folds = np.arange(len(volumes)) % FOLDS
    z_scores = [
        VolumeModel._estimate(volumes[folds != fold]).compute_z_scores(volumes[folds == fold])
        for fold in np.unique(folds)
    ]
    return max(float(np.quantile(np.concat(z_scores), _HELD_OUT_QUANTILE)) / _HELD_OUT_Z_SCORE, 1.0)


def measure_volumes(neighbourhood: Neighbourhood, piece: Piece) -> Array:
    """Return the volume of each top class among the unmasked voxels of `piece`, in NumPy, as `(cases, classes)`."""
    class_count = piece.batch.classes
    counts = np.zeros((piece.shape[0], class_count))
    for chunk in piece.split(part_numbers(class_count)):
        values, valid_mask = neighbourhood.usable_values(chunk)
        case_count = chunk.shape[0]
        offsets = beside(np.arange(case_count)[:, None] * class_count, values)
        bins = (top_class(values).reshape(case_count, -1) + offsets).reshape(-1)
        chunk_counts = tally(bins, case_count * class_count, valid_mask)
        counts[chunk.within(piece)[0]] += to_numpy(chunk_counts).reshape(case_count, class_count)
    return counts * _compute_voxel_volume(neighbourhood, piece.batch.spacing)


def measure_volumes_in_graph(
    neighbourhood: Neighbourhood, predictions: Array, spacing: Sequence[float] | None
) -> Array:
    """Return `measure_volumes` for a tensor of shape `(classes, cases, *spatial)`."""
    values = predictions.flatten(1)
    is_top = (row_numbers(values) == top_class(values)).reshape(predictions.shape)
    return is_top.flatten(2).sum(2).T * _compute_voxel_volume(neighbourhood, spacing)


@dataclass
class _CacheEntry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    volumes: dict[Hashable, Array] = field(default_factory=dict)


# Every chunk of a batch needs the volumes of its whole case. The first measures them, before any output overwrites
# the predictions, and the others wait for it.
_cache: weakref.WeakKeyDictionary[Batch, _CacheEntry] = weakref.WeakKeyDictionary()
_cache_lock = threading.Lock()


def get_case_volumes(neighbourhood: Neighbourhood, piece: Piece) -> Array:
    """Return `measure_volumes` for the whole of each case that `piece` overlaps."""
    batch = piece.batch
    if piece.shape[1:] == batch.shape[1:]:
        return measure_volumes(neighbourhood, piece)
    with _cache_lock:
        entry = _cache.setdefault(batch, _CacheEntry())
    cases = piece.index[0]
    key = (cases.start, cases.stop, neighbourhood.spacing)
    with entry.lock:
        if key not in entry.volumes:
            whole_cases = replace(piece, index=(cases, *(slice(0, size) for size in batch.shape[1:])))
            entry.volumes[key] = measure_volumes(neighbourhood, whole_cases)
    return entry.volumes[key]


def _compute_voxel_volume(neighbourhood: Neighbourhood, spacing: Sequence[float] | None) -> float:
    """Return the volume of a voxel of `spacing` in median voxels of the fitting data, or 1 if either is unknown."""
    if spacing is None or neighbourhood.spacing is None or len(spacing) != len(neighbourhood.spacing):
        return 1.0
    return math.prod(match_length_unit(spacing, neighbourhood.spacing)) / math.prod(neighbourhood.spacing)
