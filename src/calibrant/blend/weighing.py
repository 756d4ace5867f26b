"""Rank the models, tune their weights unless those are given, and judge the result."""

import functools

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.blend.inputs import ModelScores, checked
from calibrant.blend.ranks import auc_of_ranks, exact_ranks
from calibrant.blend.search import Ranked, best_weights
from calibrant.blend.verdict import Verdict, held_out_gain, rank_correlation
from calibrant.core.errors import listing, warn
from calibrant.engine.threads import run_all
from calibrant.labels.table import LabelTable
from calibrant.metrics.auc import scored_labels
from calibrant.metrics.runs import area_under_roc


def rank_models(models: ModelScores, table: LabelTable) -> tuple[Array, Array, Array]:
    """The (L, M, n) ranks, each model's AUC for each label, and its macro AUC."""
    count, names = len(table), models.names
    ranks = np.empty((count, len(names), table.size), np.float32 if table.size < 1 << 22 else np.float64)
    is_known = table.targets.min(axis=1) >= 0

    def rank(pair: tuple[int, int]) -> float:
        label, model = pair
        own = ranks[pair] = exact_ranks(checked(names[model], models.scores[model][label]))
        if is_known[label]:
            return auc_of_ranks(own, table.targets[label])
        return area_under_roc(*LabelTable(own[None], table.targets[label][None]).cells(0))

    aucs = np.reshape(run_all(rank, np.ndindex(count, len(names))), (count, len(names)))
    macro = aucs[list(scored_labels(aucs[:, 0].tolist(), models.labels).values())].mean(axis=0)
    if worse := [name for name, auc in zip(names, macro, strict=True) if auc < 0.5 - 1e-12]:
        warn(f"These models have an AUC below 0.5, so their scores may be reversed: {listing(worse)}.")
    return ranks, aucs, macro


def weigh(models: ModelScores, table: LabelTable, given: Array | None, *, per_label: bool) -> tuple[Array, Verdict]:
    """The (L, M) weights, and the verdict on them."""
    count, names = len(table), models.names
    ranks, aucs, macro = rank_models(models, table)
    best = int(np.argmax(macro))

    def tune(targets: Array, quick: bool) -> Array:
        weights = np.tile(np.eye(len(names))[best], (count, 1))
        scored = np.flatnonzero((targets == 0).any(axis=1) & (targets == 1).any(axis=1))
        if per_label:
            for label in scored:
                data = Ranked([ranks[label]], targets[label, None])
                weights[label] = best_weights(data, int(np.argmax(aucs[label])), quick=quick)
        elif len(scored):
            weights[:] = best_weights(Ranked([ranks[label] for label in scored], targets[scored]), best, quick=quick)
        return weights

    weights = tune(table.targets, quick=False) if given is None else given
    gain = held_out_gain(ranks, table, best, functools.partial(tune, quick=True) if given is None else given)
    auc_of, weight_of = (dict(zip(names, values.tolist(), strict=True)) for values in (macro, weights.mean(axis=0)))
    return weights, Verdict(auc_of, weight_of, rank_correlation(ranks), names[best], gain)
