"""Every metric of an evaluation, with its title, meaning and formula. A new one needs only a row here."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.evaluation.sums import ClassStage, ClassSums, LabelStage, LabelSums
from calibrant.metrics.calibration import log_losses, squared_errors


@dataclass(frozen=True)
class Metric:
    """Formulas give a value for each entry of the sums' first axis, and those of labels one for each label too.

    Attributes:
        formula: From a stage's sums, the sums around them and, for classes, which of them are foreground.
            Unset, the mean of `of_voxels`.
        of_voxels: A score to add up under this metric's name. For classes it takes a tile of probabilities and those
            of the true classes; for labels, only the probabilities of the truth.
        of_cases: A figure for each whole case, to add up likewise.
        overall: For labels, from their values, the stage's sums and the sums around them. Unset, the mean.
        share: For a metric of labels that is a share, or follows from one by `of_share`: how many trials were met,
            and how many there were.
        error_score: From the metric's value on data without errors, the score that one misclassified cell would have.
        best: "lowest", "highest", the value itself, or None if no value is better than another.
    """

    title: str
    meaning: str
    formula: Callable[..., Array] | None = None
    of_voxels: Callable[..., Array] | None = None
    of_cases: Callable[[ClassStage, Array], Array] | None = None
    overall: Callable[[Array, LabelStage, LabelSums], Array] | None = None
    share: Callable[[LabelStage, LabelSums], tuple[Array, Array]] | None = None
    of_share: Callable[[Array, LabelStage, LabelSums], Array] = lambda share, own, sums: share
    error_score: Callable[[Array], Array] = lambda value: 0.0
    best: str | float | None = "lowest"
    bounds: tuple[float, float] = (0, math.inf)

    def loss(self, value: Array) -> Array:
        """Lower is better. NaN if no value is."""
        if isinstance(self.best, str):
            return value if self.best == "lowest" else -value
        return value * math.nan if self.best is None else abs(value - self.best)


def binned_error(gap: Array, weight: Array) -> Array:
    return abs(gap).sum(axis=-1) / weight.sum(axis=-1)


def mean_of_defined(values: Array) -> Array:
    return np.nansum(values, axis=-1) / np.isfinite(values).sum(axis=-1)


def class_dice(own: ClassStage) -> Array:
    """NaN for a class that is neither true nor predicted."""
    return 2 * own.correct / (own.true_volume + own.chosen)


def class_ece(own: ClassStage, sums: ClassSums) -> Array:
    return abs(own.class_gap).sum(axis=-1) / sums.weight


def _ece(own: ClassStage, *_: object) -> Array:
    return binned_error(own.top_gap.sum(axis=(1, 2)), own.top_weight.sum(axis=(1, 2)))


def _ace(own: ClassStage, *_: object) -> Array:
    gap, weight = own.top_gap.sum(axis=(1, 2)), own.top_weight.sum(axis=(1, 2))
    return mean_of_defined(abs(gap) / np.where(weight > 0, weight, np.nan))


def _foreground_ece(own: ClassStage, *_: object) -> Array:
    return binned_error(own.top_gap[:, :, 1].sum(axis=1), own.top_weight[:, :, 1].sum(axis=1))


def _missed_volume(own: ClassStage, foreground: Array) -> Array:
    return abs(own.volume_gap[:, foreground]).sum(axis=-1)


def _positives(sums: LabelSums) -> Array:
    return np.where(sums.true_volume > 0, sums.true_volume, np.nan)


def _true_negatives(own: LabelStage, sums: LabelSums) -> tuple[Array, Array]:
    negatives = sums.weight - sums.positives
    return negatives - (own.chosen - own.hits), negatives


def _count_overlap(stage: LabelStage, sums: LabelSums) -> tuple[Array, Array]:
    """Return the intersection and the union of each label's positives and flagged cells."""
    return stage.hits, stage.chosen + sums.true_volume - stage.hits


def _count_pooled_overlap(stage: LabelStage, sums: LabelSums) -> tuple[Array, Array]:
    intersection, union = _count_overlap(stage, sums)
    return intersection.sum(axis=-1, keepdims=True), union.sum(axis=-1, keepdims=True)


def _convert_jaccard_to_f1(jaccard: Array, *_: object) -> Array:
    return 2 * jaccard / (1 + jaccard)


def _expected(own: LabelStage, sums: LabelSums) -> Array:
    return sums.positives + own.gap.sum(axis=-1)


def _weighted_by_positives(values: Array, own: LabelStage, sums: LabelSums) -> Array:
    """A line through a handful of positives can be of any steepness."""
    return np.nansum(values * sums.positives, axis=-1) / (np.isfinite(values) * sums.positives).sum(axis=-1)


def _estimate_error_nll(nll: Array) -> Array:
    """Return the loss of the opposite outcome, for a cell whose own loss is `nll`."""
    return log_losses(np.asarray(np.minimum(-np.expm1(-nll), 0.5)))


def _estimate_error_brier(brier: Array) -> Array:
    """Return the squared error of the opposite outcome, for a binary cell whose own squared error is `brier`."""
    return (1 - np.minimum(np.sqrt(brier), 0.5)) ** 2


_SHARE, _ANY = (0.0, 1.0), (-math.inf, math.inf)
_NLL = "Mean of −log of the probability given to the truth. It punishes confident errors most. Lower is better."
_BRIER = "Mean squared distance between the probabilities and the truth. Lower is better."

_OF_CLASSES = {
    "nll": Metric(
        "NLL", _NLL, of_voxels=lambda probs, true_probs: log_losses(true_probs), error_score=_estimate_error_nll
    ),
    "brier": Metric(
        "Brier", _BRIER, of_voxels=squared_errors, error_score=lambda brier: 2 * _estimate_error_brier(brier / 2)
    ),
    "ece": Metric(
        "ECE",
        "Mean gap between stated confidence and how often that was right, over bins of confidence. Lower is better.",
        _ece,
        error_score=np.ones_like,
    ),
    "ace": Metric(
        "ACE",
        "The same gaps with every bin counting equally, so that rare, unsure predictions matter. Lower is better.",
        _ace,
    ),
    "classwise_ece": Metric(
        "class-wise ECE",
        "The gap for each class's own probability, averaged over the classes. Lower is better.",
        lambda own, sums, foreground: class_ece(own, sums).mean(axis=-1),
    ),
    "accuracy": Metric(
        "accuracy",
        "How often the top class is the true one.",
        lambda own, sums, foreground: own.correct.sum(axis=-1) / sums.weight[:, 0],
        error_score=lambda accuracy: -1.0,
        best="highest",
        bounds=_SHARE,
    ),
}
_OF_SEGMENTATIONS = {
    "foreground_ece": Metric(
        "foreground ECE",
        "ECE where the truth or the prediction is not background. "
        "It counts every missed voxel, so even perfect calibration leaves some.",
        _foreground_ece,
    ),
    "case_mean_ece": Metric(
        "ECE, mean over cases",
        "The ECE of each case, averaged, so that errors in opposite directions cannot cancel.",
        lambda own, sums, foreground: own.of_cases["case_mean_ece"] / sums.cases,
        of_cases=_ece,
    ),
    "dice": Metric(
        "Dice",
        "Overlap of the segmentation with the labels, pooled over cases and averaged over foreground classes.",
        lambda own, sums, foreground: mean_of_defined(class_dice(own)[:, foreground]),
        best="highest",
        bounds=_SHARE,
    ),
    "volume_error": Metric(
        "volume error",
        "How far the volumes summed from the probabilities miss the true ones in each case, "
        "as a share of the true volume.",
        lambda own, sums, foreground: own.of_cases["volume_error"] / own.true_volume[:, foreground].sum(axis=-1),
        of_cases=_missed_volume,
    ),
}
_OF_LABELS = {
    # These two are no sums, and have intervals of their own.
    "auc": Metric(
        "macro AUC",
        "The chance that a positive outranks a negative. No increasing map can change it.",
        best="highest",
    ),
    "average_precision": Metric(
        "average precision",
        "The area under the curve of precision against sensitivity. No increasing map can change it.",
        best="highest",
    ),
    "nll": Metric("NLL", _NLL, of_voxels=log_losses, error_score=_estimate_error_nll),
    "brier": Metric(
        "Brier", _BRIER, of_voxels=lambda true_probs: (1 - true_probs) ** 2, error_score=_estimate_error_brier
    ),
    "ece": Metric(
        "ECE",
        "Mean gap between predicted probability and observed frequency, over bins of equal count. Lower is better.",
        lambda own, sums: abs(own.gap).sum(axis=-1) / sums.weight,
        error_score=np.ones_like,
    ),
    "slope": Metric(
        "calibration slope",
        "Of a logistic regression on the logit. It should be 1: below that, the probabilities are too extreme.",
        lambda own, sums: own.scores["slope"] / sums.weight,
        overall=_weighted_by_positives,
        best=1.0,
        bounds=_ANY,
    ),
    "intercept": Metric(
        "calibration intercept",
        "What must be added to the logits to get the mean right. It should be 0: below that, they are too high.",
        lambda own, sums: own.scores["intercept"] / sums.weight,
        overall=_weighted_by_positives,
        best=0.0,
        bounds=_ANY,
    ),
    "observed_over_expected": Metric(
        "observed / expected",
        "The positives, divided by the sum of the probabilities. It should be 1.",
        lambda own, sums: sums.true_volume / _expected(own, sums),
        overall=lambda values, own, sums: sums.true_volume.sum(axis=-1) / _expected(own, sums).sum(axis=-1),
        share=lambda own, sums: (sums.true_volume, sums.weight),
        of_share=lambda share, own, sums: share * sums.weight / _expected(own, sums),
        best=1.0,
    ),
    "recall": Metric(
        "sensitivity (recall)",
        "The share of positives that are flagged: before at 0.5, and after at the calibrator's thresholds.",
        lambda own, sums: own.hits / _positives(sums),
        share=lambda own, sums: (own.hits, sums.true_volume),
        best="highest",
        bounds=_SHARE,
    ),
    "specificity": Metric(
        "specificity",
        "The share of negatives that are not flagged.",
        lambda own, sums: np.divide(*_true_negatives(own, sums)),
        share=_true_negatives,
        best="highest",
        bounds=_SHARE,
    ),
    "precision": Metric(
        "PPV (precision)",
        "The share of flags that are right. A label that has positives and flags nothing counts as 0.",
        lambda own, sums: own.hits / np.where(own.chosen > 0, own.chosen, _positives(sums)),
        share=lambda own, sums: (own.hits, own.chosen),
        best="highest",
        bounds=_SHARE,
    ),
    "f1": Metric(
        "macro F1",
        "The harmonic mean of sensitivity and PPV.",
        lambda own, sums: 2 * own.hits / (own.chosen + _positives(sums)),
        share=_count_overlap,
        of_share=_convert_jaccard_to_f1,
        best="highest",
        bounds=_SHARE,
    ),
    "micro_f1": Metric(
        "micro F1",
        "The F1 of all labels' cells together, in which common labels count most.",
        overall=lambda _, own, sums: 2 * own.hits.sum(axis=-1) / (own.chosen + sums.true_volume).sum(axis=-1),
        share=_count_pooled_overlap,
        of_share=_convert_jaccard_to_f1,
        best="highest",
        bounds=_SHARE,
    ),
    "flagged": Metric(
        "flagged",
        "How many rows are flagged, summed over the labels.",
        lambda own, sums: own.chosen,
        overall=lambda values, own, sums: values.sum(axis=-1),
        share=lambda own, sums: (own.chosen, sums.weight),
        of_share=lambda share, own, sums: share * sums.weight,
        best=None,
    ),
}
# By the `kind` of an evaluation.
METRICS = {"classification": _OF_CLASSES, "segmentation": _OF_CLASSES | _OF_SEGMENTATIONS, "multilabel": _OF_LABELS}
# What a classifier of two classes also has, for its second class.
OF_SECOND_CLASS = tuple(name for name in _OF_LABELS if name not in (*_OF_CLASSES, "micro_f1"))


# Those that leave out the background.
OF_FOREGROUND = ("foreground_ece", "dice", "volume_error")


def voxel_scores(kind: str) -> dict[str, Callable[..., Array]]:
    return {name: metric.of_voxels for name, metric in METRICS[kind].items() if metric.of_voxels}


def class_values(kind: str, sums: ClassSums, stage: str, foreground: Array) -> dict[str, Array]:
    own = sums.stages[stage]
    return {
        name: metric.formula(own, sums, foreground) if metric.formula else (own.scores[name] / sums.weight)[:, 0]
        for name, metric in METRICS[kind].items()
    }


def label_values(sums: LabelSums, stage: str) -> dict[str, Array]:
    own = sums.stages[stage]
    return {
        name: metric.formula(own, sums) if metric.formula else own.scores[name] / sums.weight
        for name, metric in _OF_LABELS.items()
        if metric.formula or metric.of_voxels
    }


def overall_values(sums: LabelSums, stage: str, by_label: dict[str, Array]) -> dict[str, Array]:
    own = sums.stages[stage]
    return {
        name: metric.overall(by_label.get(name), own, sums) if metric.overall else mean_of_defined(by_label[name])
        for name, metric in _OF_LABELS.items()
        if metric.overall or name in by_label
    }
