"""The base of what users fit: settings with scikit-learn's conventions, around one fitted map."""

import copy
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from calibrant.core.atomic import StrPath
from calibrant.core.errors import NotFittedError, listing
from calibrant.core.saving import Json, plain, write_document
from calibrant.engine.dataset import Dataset
from calibrant.fitted.maps import FittedMap, TileMap

_COMPUTING = ("_methods", "transform", "predict_proba", "predict", "decision_function")


@dataclass(repr=False, eq=False)
class Estimator[Map: FittedMap]:
    """Settings are dataclass fields. What `fit` learns is an immutable map that is set at its very end,
    so a failed refit changes nothing and threads can share a fitted object."""

    _map_type: ClassVar[type[FittedMap]]
    # Whether its map was changed after the fit, so that its settings no longer describe it.
    _is_adjusted = False

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's settings."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        """Change settings. They take effect at the next `fit`, except `device`, which does at once."""
        if unknown := settings.keys() - self.get_params().keys():
            raise ValueError(f"{type(self).__name__} has no setting {listing(sorted(unknown))}.")
        vars(self).update(settings)
        return self

    def get_config(self) -> Json:
        """The constructor's settings as plain JSON values: `type(cal)(**cal.get_config())` is a fresh copy."""
        config: Json = plain(self.get_params())
        if config.get("device") is not None:
            config["device"] = str(config["device"])
        return config

    def save(self, path: StrPath) -> None:
        """Write the fitted calibrator as one JSON file, which `load_calibrator` reads."""
        check_not_changed(type(self))
        write_document(path, document_of(self))

    @property
    def input_type_(self) -> str | None:
        """The `input_type` of the fit, whatever the setting has become since."""
        return self._map.input_type

    def __repr__(self) -> str:
        changed = (field for field in fields(self) if repr(getattr(self, field.name)) != repr(field.default))
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in changed)})"

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted_map" in vars(self)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import Tags, TargetTags, TransformerTags

        return Tags(estimator_type=None, target_tags=TargetTags(required=True), transformer_tags=TransformerTags())

    @property
    def _map(self) -> Map:
        self._check_fitted()
        return self._fitted_map

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _commit(self, fitted: Map, hints: Mapping[str, Any] | None = None) -> Self:
        self._fitted_config, self._is_adjusted = self.get_config(), False
        self._fitted_map = replace(fitted, hints=dict(hints or {}))
        return self

    def _with_map(self, fitted: Map) -> Self:
        changed = copy.copy(self)
        changed._fitted_map, changed._is_adjusted = fitted, True
        return changed

    def _check_settings(self) -> None:
        raise NotImplementedError

    def _fit_in_folds(self, dataset: Dataset, names: tuple[str, ...] | None, memory: int) -> list[Map]:
        raise NotImplementedError

    def _saved(self) -> Json:
        return self._map.saved()

    def _restore(self, saved: Json) -> Map:
        """The reverse of `_saved`."""
        raise NotImplementedError


def fitted_map[Map: FittedMap](estimator: Estimator[Map]) -> Map:
    if not isinstance(estimator, Estimator):
        raise ValueError(f"This needs a fitted calibrator, but got {estimator!r}. load_calibrator opens a saved one.")
    return estimator._map


def fit_in_folds[Map: FittedMap](
    calibrator: Estimator[Map], dataset: Dataset, names: tuple[str, ...] | None, memory: int
) -> list[Map]:
    """Fit on an open dataset, and give for each fold a map that has not seen the cases which `fold_of` deals to it.

    Those maps take no further pass, since they are fitted on the sample or the histograms of the whole fit.
    """
    calibrator._check_settings()
    return calibrator._fit_in_folds(dataset, names, memory)


def tile_map(calibrator: Any) -> TileMap:
    """The fitted map of anything but a blend."""
    _tile_map_type(calibrator)
    fitted: TileMap = fitted_map(calibrator)
    return fitted


def is_blend(estimator: Any) -> bool:
    return isinstance(estimator, Estimator) and not issubclass(estimator._map_type, TileMap)


def is_adjusted(estimator: Any) -> bool:
    """Whether its thresholds or its prevalence were changed after the fit."""
    return isinstance(estimator, Estimator) and estimator._is_adjusted


def check_not_adjusted(estimator: Any) -> None:
    if is_adjusted(estimator):
        raise ValueError(
            "Cross-fitting fits afresh from the settings, so it would lose what with_thresholds or with_prevalence "
            "has changed. Pass the calibrator from before that."
        )


def is_per_label(calibrator: Any) -> bool:
    """Whether a calibrator, fitted or not, takes yes/no labels."""
    return _tile_map_type(calibrator).per_label


def _tile_map_type(calibrator: Any) -> type[TileMap]:
    if not isinstance(calibrator, Estimator):
        raise ValueError(
            f"This needs a calibrator, but got a {type(calibrator).__name__}. Open a saved one with load_calibrator."
        )
    if is_blend(calibrator):
        raise ValueError(
            "This needs a calibrator of one model, but got a blend, which takes a table for each of its models. "
            "Apply it with its transform or with write_blend, and use the probabilities that it gives."
        )
    if calibrator.__sklearn_is_fitted__():
        return type(calibrator._map)
    # A reviewer learns its kind in its fit.
    if calibrator._map_type is TileMap:
        raise ValueError("This needs a fitted Reviewer, or else the calibrator that it would use.")
    return typing.cast(type[TileMap], calibrator._map_type)


def _our_class(kind: type[Estimator[Any]]) -> Any:
    return next(ancestor for ancestor in kind.__mro__ if ancestor.__module__.startswith("calibrant."))


def check_not_changed(kind: type[Estimator[Any]]) -> None:
    """A file holds no code, so a subclass that computes something else would come back changed."""
    ours = _our_class(kind)
    changed = [name for name in _COMPUTING if getattr(kind, name, None) is not getattr(ours, name, None)]
    if changed:
        raise ValueError(
            f"{kind.__name__} has its own {listing(changed)}, which a saved calibrator cannot hold. Use pickle for it."
        )


def document_of(estimator: Estimator[Any]) -> Json:
    """What `save` writes. A user's subclass is saved as the class that it extends, so that the file opens anywhere."""
    ours = _our_class(type(estimator))
    hints = estimator._map.hints
    settings = {field.name: estimator._fitted_config[field.name] for field in fields(ours)}
    document = {"class": ours.__name__, "settings": settings, "fitted": estimator._saved(), "files": hints}
    return document | {"adjusted": True} if estimator._is_adjusted else document


def from_document(document: Json, classes: Iterable[type[Estimator[Any]]], device: Any) -> Any:
    by_name = {kind.__name__: kind for kind in classes}
    if document["class"] not in by_name:
        raise ValueError(f"its class {document['class']!r} is unknown to this version of calibrant")
    estimator = by_name[document["class"]](**document["settings"])
    if "device" in estimator.get_params():
        estimator.set_params(device=device)
    estimator._check_settings()
    estimator._commit(estimator._restore(document["fitted"]), document["files"])
    estimator._is_adjusted = bool(document.get("adjusted"))
    return estimator
