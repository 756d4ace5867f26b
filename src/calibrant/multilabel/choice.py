"""Choose each label's map by cross-validation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.tails import softplus
from calibrant.engine.folds import FOLDS
from calibrant.labels.table import MISSING, LabelTable
from calibrant.metrics.runs import sorted_runs
from calibrant.multilabel.isotonic import isotonic_knots
from calibrant.multilabel.logistic import ROUGH, Logistic, LogisticFit
from calibrant.multilabel.scale import Scale

# Five folds give a rough standard error, and among many labels some will win by luck.
_STANDARD_ERRORS = 2.5
_LEAST_NATS = 2.0


def fold_losses(
    table: LabelTable,
    scale: Scale,
    fits: Mapping[str, tuple[Logistic, LogisticFit]],
    usable: Array,
    *,
    keeps_decision: bool,
) -> dict[str, Array]:
    """For each method, the summed held-out loss of each (label, fold)."""
    folds = table.folds()
    losses = {name: np.zeros((len(table), FOLDS)) for name in (*fits, "isotonic", "unchanged")}
    for fold in range(FOLDS):
        held = np.flatnonzero(folds == fold)
        rest = replace(table, targets=np.where(folds == fold, np.int8(MISSING), table.targets))
        x = scale(table.scores[:, held].astype(np.float64))
        logits = {"unchanged": x, "isotonic": x.copy()}
        for name, (family, fit) in fits.items():
            theta = family.solve(rest, fit.prior, fit.theta, ROUGH).theta
            logits[name] = (theta[:, None] @ family.features(x))[:, 0]
        for label in np.flatnonzero(usable & (rest.targets.max(axis=1) >= 0)).tolist():
            knots = isotonic_knots(
                sorted_runs(*rest.cells(label)), scale.of_label(label), keeps_decision=keeps_decision
            )
            logits["isotonic"][label] = np.interp(x[label], *knots)
        weight, sign = table.weights()[:, held], 1 - 2 * table.targets[:, held]
        for name, values in logits.items():
            losses[name][:, fold] = np.vecdot(softplus(sign * values), weight)
    if scale.input_type == "scores":
        del losses["unchanged"]
    return losses


def choose_methods(losses: Mapping[str, Array], is_identity: Array, is_flexible: Array) -> Array:
    """Start from Platt, or from "unchanged" where `is_identity`; switch only on clear evidence, where `is_flexible`."""
    methods = np.where(is_identity, "unchanged", "platt").astype(object)
    best_losses = np.where(is_identity[:, None], losses.get("unchanged", np.nan), losses["platt"])
    for name in ("beta", "isotonic"):
        if name not in losses:
            continue
        gain = best_losses - losses[name]
        is_better = is_flexible & (gain.sum(axis=1) > np.maximum(_STANDARD_ERRORS * _error(gain), _LEAST_NATS))
        methods[is_better] = name
        best_losses[is_better] = losses[name][is_better]
    return methods


def _error(gains: Array) -> Array:
    """The standard error of a sum over folds."""
    return gains.std(axis=-1, ddof=1) * np.sqrt(FOLDS)
