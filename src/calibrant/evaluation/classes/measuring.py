"""Read predictions of classes, and give their results as they are and under each calibrator."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibrant.core.errors import check_number, warn
from calibrant.engine.dataset import Tiling
from calibrant.engine.pieces import HALO_TILE_NUMBERS
from calibrant.engine.threads import add
from calibrant.evaluation.classes.counting import ClassCounter, ClassTotals, KeptRows
from calibrant.evaluation.classes.results import ClassResults
from calibrant.evaluation.labels.measuring import measure_labels
from calibrant.evaluation.labels.results import LabelResults
from calibrant.evaluation.outside import stack_outside_counts
from calibrant.evaluation.parts import RAW, Part, Settings
from calibrant.evaluation.units import stacked
from calibrant.inputs.batches import group_codes

_BYTES_FOR_A_BINARY_ROW = 200


def measure_classes(settings: Settings, parts: Sequence[Part]) -> tuple[dict[str, ClassResults], ClassTotals]:
    totals = ClassTotals()
    for number, part in enumerate(parts):
        counter = ClassCounter(
            part.maps,
            settings.input_type,
            settings.ignore_index,
            settings.background,
            settings.n_bins,
            number,
            settings.summer,
            # Rows that are in memory already are always kept.
            sys.maxsize if isinstance(part.items, list) else settings.memory // _BYTES_FOR_A_BINARY_ROW,
        )
        halos = [fitted.halo_numbers for fitted in part.maps.values() if fitted.halo_numbers]
        with settings.open_classes(part) as data:
            tiling = Tiling(tuple, min(halos, default=HALO_TILE_NUMBERS), compact=True)
            totals = add(totals, data.sum(tiling, counter))
    totals.check.finish(settings.input_type, "row" if None in (totals.by_case or [None]) else "voxel")
    assert totals.by_case
    assert totals.bins
    settings.check_names(classes := len(totals.bins[RAW].weight))
    check_number("background", settings.background, 0, classes - 1, whole=True, optional=True)
    names, (keys, sums) = settings.names or tuple(map(str, range(classes))), stacked(totals.by_case)
    as_label = (
        _second_class_as_label(totals.binary_rows, replace(settings, names=names[1:])) if totals.binary_rows else {}
    )
    results = {
        stage: ClassResults(
            names=names,
            background=settings.background,
            keys=keys,
            weight=sums.weight,
            sums=own._replace(outside=stack_outside_counts(totals.outside_counts, keys)),
            mean_weight=float(sums.weight.sum()) / totals.check.count,
            are_independent=not (keys or totals.groups),
            bins=totals.bins[stage],
            snapshot=totals.snapshot,
            confidence=totals.snapshot and totals.snapshot.confidence[stage],
            as_label=as_label.get(stage),
            is_cross_fitted=settings.cross_fit and stage != RAW,
        )
        for stage, own in sums.stages.items()
    }
    return results, totals


def _second_class_as_label(kept: KeptRows, settings: Settings) -> dict[str, LabelResults]:
    """A binary classifier also gets all the figures of a yes/no label.

    Each stage is a model of its own there, since some calibrators change the order of the rows.
    """
    if not (rows := kept.parts):
        warn(
            f"AUC and the other figures of the second class are left out, since {kept.count:,} rows are past the "
            "memory budget. Raise memory, or evaluate that class's column alone."
        )
        return {}
    targets, weight, groups = np.concat([one.targets for one in rows]), None, None
    if any(one.weight is not None for one in rows):
        weight = np.concat([np.ones(len(one.targets)) if one.weight is None else one.weight for one in rows])
    if all(one.units is not None for one in rows):
        groups = group_codes(np.concat([one.units for one in rows]))
    results = {}
    for stage in rows[0].scores:
        input_type = settings.input_type if stage == RAW else "logits"
        own = replace(settings, input_type=input_type, device="cpu", client=None, summer=None)
        whole = Part([(np.concat([one.scores[stage] for one in rows]), targets, None, weight)], groups, {})
        stage_results = measure_labels(own, whole, [whole])[0][RAW]
        results[stage] = replace(stage_results, is_cross_fitted=settings.cross_fit and stage != RAW)
    return results
