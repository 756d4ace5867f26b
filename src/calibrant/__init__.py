"""Make a trained model's probabilities trustworthy, and measure whether they are."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calibrant import plots
    from calibrant.api import *
    from calibrant.io.blends import read_blend, write_blend
    from calibrant.io.cases.reading import read_cases
    from calibrant.io.tables.reading import read_scores
    from calibrant.io.writing.cases import apply_cases
    from calibrant.io.writing.tables import apply_table
    from calibrant.report.page import write_report
    from calibrant.report.review import review_cases

__version__ = "0.3.0"
__all__ = [
    "ArgmaxPreservingMatrixScaling",
    "AutoCalibrator",
    "Blend",
    "CalibrationWarning",
    "Case",
    "ClassConditionalMatrixScaling",
    "Comparison",
    "DirichletCalibration",
    "EarlyStopping",
    "EnsembleTemperatureScaling",
    "Evaluation",
    "MatrixScaling",
    "MultilabelAUC",
    "NeuralScaling",
    "NotFittedError",
    "OrderPreservingMatrixScaling",
    "PerLabelCalibration",
    "RankBlend",
    "Raters",
    "ReliabilityCurve",
    "Review",
    "Reviewer",
    "Shares",
    "SpatialScaling",
    "TemperatureScaling",
    "TranslationInvariantMatrixScaling",
    "VectorScaling",
    "apply_cases",
    "apply_table",
    "auc_interval",
    "average_calibration_error",
    "brier_score",
    "compare",
    "compare_auc",
    "cross_fit",
    "evaluate",
    "expected_calibration_error",
    "load_calibrator",
    "multilabel_auc",
    "negative_log_likelihood",
    "plots",
    "read_blend",
    "read_cases",
    "read_scores",
    "reliability_curve",
    "review_cases",
    "tune_thresholds",
    "two_channel_from_binary",
    "write_blend",
    "write_report",
]

# Every name loads on first use, so that the command line can handle Ctrl-C before NumPy is imported.
# These need libraries that are slow to import, and the others are in `api`.
_LAZY = {
    "apply_cases": "io.writing.cases",
    "apply_table": "io.writing.tables",
    "read_blend": "io.blends",
    "read_cases": "io.cases.reading",
    "read_scores": "io.tables.reading",
    "review_cases": "report.review",
    "write_blend": "io.blends",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module("calibrant.plots")
    if name in __all__:
        globals()[name] = getattr(importlib.import_module(f"calibrant.{_LAZY.get(name, 'api')}"), name)
        return globals()[name]
    raise AttributeError(f"module 'calibrant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
