"""Pictures of an `Evaluation`, a `Comparison` or a blend. Each draws on `ax`, or on a new figure, and returns it."""

from calibrant.plots.calibration import boundary_ece, calibration_curve, reliability_diagram
from calibrant.plots.rows import blend_weights, case_changes, label_auc, method_metric
from calibrant.plots.slices import confidence_slice

__all__ = [
    "blend_weights",
    "boundary_ece",
    "calibration_curve",
    "case_changes",
    "confidence_slice",
    "label_auc",
    "method_metric",
    "reliability_diagram",
]
