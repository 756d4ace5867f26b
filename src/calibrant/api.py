"""The public names that need only NumPy."""

from calibrant.blend.calibrator import RankBlend
from calibrant.blend.mixed.calibrator import Blend
from calibrant.core.errors import CalibrationWarning, NotFittedError
from calibrant.evaluation.comparing.compare import compare
from calibrant.evaluation.comparing.comparison import Comparison
from calibrant.evaluation.evaluate import evaluate
from calibrant.evaluation.result import Evaluation
from calibrant.inputs.binary import two_channel_from_binary
from calibrant.inputs.cases import Case
from calibrant.inputs.raters import Raters, Shares
from calibrant.metrics.auc import MultilabelAUC, multilabel_auc
from calibrant.metrics.calibration import (
    ReliabilityCurve,
    average_calibration_error,
    brier_score,
    expected_calibration_error,
    negative_log_likelihood,
    reliability_curve,
)
from calibrant.metrics.delong import auc_interval, compare_auc
from calibrant.metrics.thresholds import tune_thresholds
from calibrant.multilabel.calibrator import PerLabelCalibration
from calibrant.registry import load_calibrator
from calibrant.review.result import Review
from calibrant.review.reviewer import Reviewer
from calibrant.selection.auto import AutoCalibrator
from calibrant.selection.cross_fit import cross_fit
from calibrant.softmax.calibrators import (
    ArgmaxPreservingMatrixScaling,
    ClassConditionalMatrixScaling,
    DirichletCalibration,
    EnsembleTemperatureScaling,
    MatrixScaling,
    NeuralScaling,
    OrderPreservingMatrixScaling,
    SpatialScaling,
    TemperatureScaling,
    TranslationInvariantMatrixScaling,
    VectorScaling,
)
from calibrant.solvers.stopping import EarlyStopping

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
    "reliability_curve",
    "tune_thresholds",
    "two_channel_from_binary",
]
