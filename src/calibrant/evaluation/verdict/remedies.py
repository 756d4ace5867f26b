"""The likely remedy for what is still miscalibrated: a guess from what the calibrator remembers of its fit."""

from typing import Any

from calibrant.evaluation.result import Evaluation
from calibrant.evaluation.verdict.remaining import factor_between
from calibrant.evaluation.verdict.wording import format_outliers
from calibrant.fitted.maps import TileMap

# The model's own NLL differs by this factor only on other data than that of the fit.
_OTHER_NLL = 1.3
# After a change of prevalence, the mean probability lies between the old share and the new, to within this factor.
_SLACK = 1.1


def remedy_for(result: Evaluation, calibrator: Any, fitted: TileMap | None) -> str:
    """`fitted` is the calibrator's model or, in cross-fitting, that of one fold. Without a calibrator, it is None."""
    if not result.miscalibration:
        return ""
    if result.outliers and result.outliers.explain_miscalibration:
        return f"{format_outliers(result)} The other cases do not show this error, so check those labels first."
    if fitted is None:
        return "Fit a calibrator on data like this."
    if result.cross_fitted or result.self_graded:
        return _suggest_method(result, calibrator, fitted)
    if result.kind != "segmentation" and _prevalence_explains(result, fitted):
        return (
            "The prevalence here seems to differ from that of the fitting data. "
            "Correct for it with with_prevalence (--prevalence), or fit again on data like this."
        )
    if not (fit := getattr(calibrator, "result_", None)):
        return "If this data is unlike the fitting data, fit again on data like this. If not, try another method."
    if fit.nll_before / _OTHER_NLL < result.before["nll"] < fit.nll_before * _OTHER_NLL:
        return _suggest_method(result, calibrator, fitted)
    return "This data is probably unlike the fitting data, so fit again on labelled data like this."


def _suggest_method(result: Evaluation, calibrator: Any, fitted: TileMap) -> str:
    """Return the remedy for data like the fitting data. It depends on the model's invariant."""
    # In cross-fitting, another fold's model may have dropped the invariant that `fitted` has.
    is_constrained = fitted.keeps and not result.changed
    has_setting = "preserve" in calibrator.get_config()
    if is_constrained and calibrator.get_config().get("preserve") is not None:
        kept = "every cell on its side of 0.5" if fitted.per_label else "the top class"
        return f"The calibrator keeps {kept}, which may hold it back. Try preserve=None (--preserve none)."
    if has_setting:
        return "The calibrator cannot follow the data. Try another method, or fit it on more data."
    condition = " if the top class may change" if is_constrained else ""
    return (
        "This method cannot follow the data. Try AutoCalibrator (--method auto), "
        f"with preserve=None (--preserve none){condition}."
    )


def _prevalence_explains(result: Evaluation, fitted: TileMap) -> bool:
    """Of the main error in level. A file that does not hold the prevalence gets the benefit of the doubt."""
    finding = next((one for one in result.miscalibration if one.kind == "level"), None)
    if finding is None or fitted.prevalence is None:
        return finding is not None
    share = fitted.prevalence.mean() if finding.name is None else fitted.prevalence[result.names.index(finding.name)]
    as_before = share * finding.total
    has_same_direction = (as_before > finding.observed) == (finding.expected > finding.observed)
    return bool(
        has_same_direction and factor_between(as_before, finding.observed, finding.total) > finding.size / _SLACK
    )
