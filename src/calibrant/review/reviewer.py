"""`Reviewer`: what users call."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from calibrant.backend.arrays import Array, beside, cast
from calibrant.backend.process import computing
from calibrant.core.atomic import StrPath
from calibrant.core.errors import check_number, listing, warn
from calibrant.core.limits import DEFAULT_MEMORY, memory_bytes
from calibrant.core.read_options import check_read_options
from calibrant.core.saving import Json
from calibrant.engine.opening import open_dataset
from calibrant.fitted.estimator import (
    Estimator,
    check_not_changed,
    document_of,
    fit_in_folds,
    from_document,
    is_per_label,
    tile_map,
)
from calibrant.fitted.maps import TileMap
from calibrant.fitted.transforming import check_readable_twice, transform_input
from calibrant.inputs.batches import BatchReader, group_codes
from calibrant.inputs.cases import LazyCases
from calibrant.inputs.guessing import guess_input_type, has_labels, peek
from calibrant.inputs.streams import as_items
from calibrant.multilabel.calibrator import PerLabelCalibration
from calibrant.review.conformal import cases_needed, check_level
from calibrant.review.masks import lowest_probabilities
from calibrant.review.promises import Promises
from calibrant.review.result import Review, review_of
from calibrant.review.sums import Summer, check_spatial_axes
from calibrant.review.table import LabelledTable, Table
from calibrant.selection.auto import AutoCalibrator
from calibrant.softmax.calibrators import SOFTMAX_CALIBRATORS

CALIBRATORS: tuple[type[Estimator[Any]], ...] = (*SOFTMAX_CALIBRATORS, AutoCalibrator, PerLabelCalibration)
_FEWEST_CASES = 3
_MUCH_UNLABELLED = 0.25


@dataclass(repr=False, eq=False)
class Reviewer(Estimator[TileMap]):
    """A calibrator that also says, for cases without labels, how good and how large their structures are.

    Args:
        calibrator: Its settings are used, and it stays as it is. None is `AutoCalibrator()` or, for yes/no labels,
            `PerLabelCalibration("auto")`, for the kind of predictions that `fit` is given.
        device: Unset, the calibrator's.
    """

    calibrator: Any = None
    device: Any = None

    _map_type = TileMap

    def __post_init__(self) -> None:
        if self.device is None:
            self.device = getattr(self.calibrator, "device", None)

    def fit(
        self,
        predictions: Any,
        targets: Any = None,
        mask: Any = None,
        *,
        groups: Any = None,
        images: Any = None,
        memory: int | str = DEFAULT_MEMORY,
        client: Any = None,
    ) -> Self:
        """Fit the calibrator, and learn its errors by cross-fitting. The arguments are those of its own `fit`."""
        self._check_settings()
        ignore_index = getattr(self.calibrator, "ignore_index", None)
        first, items = peek(as_items(predictions, targets, mask, ignore_index=ignore_index, images=images))
        calibrator = replace(self.calibrator or _default_for(first, items), device=self.device)
        reader = BatchReader(is_per_label(calibrator), groups=group_codes(groups))
        with open_dataset(items, reader, self.device, memory, client) as dataset, computing():
            info = dataset.info()
            check_spatial_axes(info.axes)
            _check_enough(info.units)
            maps = fit_in_folds(calibrator, dataset, getattr(items, "class_names", None), memory_bytes(memory))
            table = LabelledTable.of(Summer(maps, calibrator.ignore_index).of_dataset(dataset))
            _check_enough(len(np.unique(table.units)))
            promises = Promises.fit(table)
        _warn_of_unlabelled(table)
        self._calibrator, self._promises = calibrator, promises
        return self._commit(tile_map(calibrator), getattr(predictions, "hints", None))

    def review(
        self,
        predictions: Any,
        level: float = 0.9,
        *,
        mask: Any = None,
        images: Any = None,
        background: int | None = 0,
        client: Any = None,
    ) -> Review:
        """The expected Dice and the volumes of new cases, with the least trustworthy first. Labels are not used.

        Args:
            predictions: A `Case`, a list or stream of them, a batch, or `read_cases(...)`.
            level: The share of cases in which each interval and bound should hold.
            background: The class that is no structure, or None. Yes/no labels have none.
        """
        check_level(level)
        fitted, items = self._map, as_items(predictions, mask=mask, images=images)
        background = background_of(fitted, background)
        reader = BatchReader(fitted.per_label, labelled=False)
        with open_dataset(items, reader, self.device, None, client) as dataset, computing():
            table = Table.of(Summer([fitted]).of_dataset(dataset))
        return review_of(self._promises, table, fitted.names, level, background)

    def sensitive_masks(
        self, predictions: Any, sensitivity: float = 0.9, level: float = 0.9, *, mask: Any = None, images: Any = None
    ) -> Any:
        """Booleans in the shape of `transform`'s result. In a share `level` of the cases that have a structure, its
        mask holds at least a share `sensitivity` of it.

        A structure that too few fitting cases had gets the whole image, with a warning.
        """
        check_level(level)
        fitted = self._map
        if message := self._promises.too_few(level):
            raise ValueError(message)
        bins = self._promises.mask_bins(sensitivity, level)
        if np.isnan(bins).any():
            rare = listing(name for name, own in zip(fitted.shown_names, bins, strict=True) if np.isnan(own))
            warn(
                f"A level of {level:g} needs {cases_needed(level)} fitting cases that have a structure. "
                f"There were fewer for {rare}, so only the whole image is sure to hold those."
            )
        thresholds = lowest_probabilities(np.nan_to_num(bins))[:, None]

        def masks_of(values: Array, context: Array | None, out: Array | None) -> Array:
            return cast(fitted.probabilities(values, context), "float32") >= beside(thresholds, values)

        return transform_input(fitted, predictions, mask, self.device, masks_of, "bool", images=images)

    def transform(self, predictions: Any, mask: Any = None, *, images: Any = None) -> Any:
        """That of its calibrator."""
        return transform_input(self._map, predictions, mask, self.device, images=images)

    def fit_transform(self, predictions: Any, targets: Any = None, mask: Any = None, **options: Any) -> Any:
        """`fit`, then `transform` the same predictions."""
        check_readable_twice(predictions)
        self.fit(predictions, targets, mask, **options)
        return self.transform(predictions, mask, images=options.get("images"))

    def save(self, path: StrPath) -> None:
        """Write the reviewer with its calibrator as one JSON file, which `load_calibrator` reads."""
        check_not_changed(type(self.calibrator_))
        super().save(path)

    @property
    def calibrator_(self) -> Any:
        """Fitted on all the cases."""
        self._check_fitted()
        return self._calibrator

    @property
    def n_cases_(self) -> int:
        """How many cases, or groups of them, it was fitted on."""
        self._check_fitted()
        return self._promises.count

    def __getattr__(self, name: str) -> Any:
        """Whatever else its calibrator offers, so that a program for that one also takes this."""
        self._check_fitted()
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._calibrator, name)

    def _check_settings(self) -> None:
        if not (self.calibrator is None or isinstance(self.calibrator, CALIBRATORS)):
            raise ValueError(f"calibrator must be a calibrator of one model, or None, but is {self.calibrator!r}.")

    def _commit(self, fitted: TileMap, hints: Mapping[str, Any] | None = None) -> Self:
        check_read_options(dict(hints or {}))
        self._calibrator._commit(fitted, hints)
        super()._commit(fitted, hints)
        # The saved calibrator has its own settings.
        self._fitted_config["calibrator"] = None
        return self

    def _saved(self) -> Json:
        return {"calibrator": document_of(self._calibrator) | {"files": {}}, **self._promises.saved()}

    def _restore(self, saved: Json) -> TileMap:
        self._calibrator = from_document(saved["calibrator"], CALIBRATORS, self.device)
        self.calibrator, fitted = replace(self._calibrator), tile_map(self._calibrator)
        self._promises = Promises.restore(saved, fitted.classes)
        return fitted


def promises_of(calibrator: Any) -> Promises | None:
    """None for a calibrator that has no reviewer."""
    if not isinstance(calibrator, Reviewer):
        return None
    calibrator._check_fitted()
    return calibrator._promises


def without_reviewer(calibrator: Any) -> Any:
    """A reviewer's fitted calibrator. Anything else is returned as it is."""
    return calibrator.calibrator_ if promises_of(calibrator) else calibrator


def background_of(fitted: TileMap, background: int | None) -> int | None:
    if fitted.per_label:
        return None
    check_number("background", background, 0, fitted.classes - 1, whole=True, optional=True)
    return background


def _default_for(first: Any, items: Iterable[Any]) -> Any:
    per_label = items.per_label if isinstance(items, LazyCases) else has_labels(first)
    input_type = getattr(items, "input_type", None) or guess_input_type(first, per_label=per_label)
    return PerLabelCalibration("auto", input_type) if per_label else AutoCalibrator(input_type=input_type)


def _check_enough(units: int) -> None:
    if units < _FEWEST_CASES:
        raise ValueError(
            f"A reviewer needs at least {_FEWEST_CASES} labelled cases or groups, and {cases_needed(0.9)} for a level "
            f"of 0.9, but there {'is' if units == 1 else 'are'} {units}."
        )


def _warn_of_unlabelled(table: LabelledTable) -> None:
    share = 1 - table.truth.labelled.max(axis=1).sum() / table.predicted.voxels.sum()
    if share > _MUCH_UNLABELLED:
        warn(
            f"{share:.0%} of the voxels have no label, so the true volumes are uncertain and their intervals will be "
            "wide. If those voxels are no part of the image, leave them out with a mask."
        )
