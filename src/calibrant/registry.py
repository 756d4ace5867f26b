"""Every kind of calibrator: by the name in its saved file, and by its method's short name."""

from typing import Any

from calibrant.blend.calibrator import RankBlend
from calibrant.blend.mixed.calibrator import Blend
from calibrant.core.atomic import StrPath
from calibrant.core.errors import about, check_choice
from calibrant.core.saving import Json, read_document
from calibrant.fitted.estimator import Estimator, from_document
from calibrant.multilabel.calibrator import PER_LABEL_METHODS, PerLabelCalibration
from calibrant.review.reviewer import CALIBRATORS, Reviewer
from calibrant.selection.auto import AutoCalibrator
from calibrant.selection.search import ALLOWED
from calibrant.softmax.calibrators import CALIBRATOR_OF
from calibrant.softmax.estimator import method_of
from calibrant.softmax.spatial.migration import spatial_from_version_1

ESTIMATORS: tuple[type[Estimator[Any]], ...] = (*CALIBRATORS, Blend, RankBlend, Reviewer)
PER_LABEL_ONLY = tuple(method for method in PER_LABEL_METHODS if method != "auto")


def load_calibrator(path: StrPath, map_location: Any = "cpu") -> Any:
    """Read a file written by `save`. No code in it is run. `map_location` becomes its `device`."""
    with about(path):
        document = read_document(path)
        try:
            return from_document(_migrated(document), ESTIMATORS, map_location)
        except KeyError as error:
            raise ValueError(f"the saved calibrator is damaged: it lacks {error}.") from error
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
            raise ValueError(f"the saved calibrator is damaged: {str(error).rstrip('.')}.") from error


def _migrated(document: Json) -> Json:
    return _from_version_1(document) if document["format_version"] == 1 else document


def _from_version_1(document: Json) -> Json:
    if document["class"] == "AutoCalibrator":
        saved = document["fitted"]
        return document | {"fitted": saved | {"best": _from_version_1(saved["best"]), "remarks": []}}
    return spatial_from_version_1(document) if document["class"] == "SpatialScaling" else document


def needs_labels(alias: str) -> bool | None:
    """Whether a method is for yes/no labels; None for "auto", which serves both."""
    return None if alias.lower() == "auto" else alias.lower() in PER_LABEL_ONLY


def make_calibrator(alias: str, preserve: str, *, per_label: bool, **settings: Any) -> Any:
    """`preserve` is "auto" for the method's own default, and "none" for no guarantee."""
    alias = alias.lower()
    if per_label:
        check_choice("For yes/no labels, the method", alias, PER_LABEL_METHODS)
        return PerLabelCalibration(alias, preserve={"auto": "auto", "none": None}.get(preserve, "decision"), **settings)
    if alias in PER_LABEL_ONLY:
        raise ValueError(
            f"method={alias} is for yes/no labels. Choose one score column with columns=NAME, or use auto."
        )
    by_alias: dict[str, Any] = {"auto": AutoCalibrator} | {method.alias: kind for method, kind in CALIBRATOR_OF.items()}
    check_choice("For one class of several, the method", alias, by_alias)
    calibrator = by_alias[alias](**settings)
    if preserve == "auto":
        return calibrator
    wanted = {"none": None, "decision": "argmax"}.get(preserve, preserve)
    if "preserve" in calibrator.get_params():
        return calibrator.set_params(preserve=wanted)
    if method_of(calibrator).keeps not in ALLOWED[wanted]:
        raise ValueError(
            f"method={alias} cannot promise preserve={wanted}. Use method=auto, or one such as ts or cmsop."
        )
    return calibrator
