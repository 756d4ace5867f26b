"""The speed of blending, beside a logistic stack, hill climbing, Nelder-Mead and the usual recipe."""

import contextlib
import functools
import time

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit
from scipy.stats import rankdata
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import cross_val_predict
from threadpoolctl import threadpool_limits

import calibrant as cb
from benchmarks import common
from benchmarks.blend_quality import CLIMBS, climbs, real_sets
from benchmarks.common import SHARED, row, table, timed, versus
from calibrant.backend.process import computing
from calibrant.blend.search import Ranked, best_weights
from calibrant.demo import synthetic

CAP_SECONDS, CLIMB_SECONDS = 45, 60


def nelder_mead(ranks, targets):
    """Its time and its best AUC. It is stopped at the cap."""
    start, aucs = time.perf_counter(), []

    def loss(weights):
        if time.perf_counter() - start > CAP_SECONDS:
            raise TimeoutError
        aucs.append(roc_auc_score(targets, ranks @ (abs(weights) / abs(weights).sum())))
        return -aucs[-1]

    with contextlib.suppress(TimeoutError):
        minimize(loss, np.full(ranks.shape[1], 1 / ranks.shape[1]), method="Nelder-Mead")
    return time.perf_counter() - start, max(aucs)


def search():
    columns = ("weight search", "whole `fit`", "AUC less the peer's", "memory, MB (allowed)")
    table(f"Against Nelder-Mead on `roc_auc_score` (* stopped after {CAP_SECONDS} s)", "models × rows", *columns)
    for rows, count in ((35_000, 5), (35_000, 50), (1_000_000, 5), (1_000_000, 50)):
        scores, targets = synthetic.models(rows, count, 0)
        ranks = rankdata(scores, axis=0) / rows
        theirs, peer_auc = nelder_mead(ranks, targets)
        whole, blend = timed(functools.partial(cb.RankBlend().fit, scores, targets))
        data = Ranked([np.ascontiguousarray(ranks.T, np.float32)], targets[None])
        with computing():
            alone = timed(functools.partial(best_weights, data, list(blend.weights_).index(blend.verdict_.best)))[0]
        gain = roc_auc_score(targets, ranks @ list(blend.weights_.values())) - peer_auc
        used = common.extra_memory(functools.partial(cb.RankBlend().fit, scores, targets))
        capped = "*" * (theirs > CAP_SECONDS)
        allowed = 3 * scores.nbytes / 1e6 + 150
        row(
            f"{count} × {rows:,}",
            versus(alone, theirs) + capped,
            versus(whole, theirs) + capped,
            f"{gain:+.1e}",
            f"{used:.0f} ({allowed:.0f})",
        )


def recipe():
    scores, _ = synthetic.models(1_000_000, 2, 0)

    def usual():
        blended = rankdata(scores, axis=0) @ [0.7, 0.3] / len(scores)
        bins = np.minimum((blended * 1000).astype(np.int32), 999)
        means = np.array([scores[inside, 0].mean() if (inside := bins == one).any() else 0 for one in range(1000)])
        return IsotonicRegression().fit_transform(np.arange(1000), means)[bins]

    table("Without labels, against `rankdata`, a loop over bins and `IsotonicRegression`", "work", "time, speed-up")
    ours = timed(lambda: cb.RankBlend([0.7, 0.3], reference=0, n_bins=1000).fit_transform(scores))[0]
    row("`fit_transform`, 1,000,000 rows, 2 models, 1,000 bins", versus(ours, timed(usual)[0]))


def hill_climb_seconds(scores, targets, metric):
    """With scikit-learn's metric. It is stopped after a minute, and scaled to all its steps."""
    loss = log_loss if metric == "nll" else lambda y, p: -roc_auc_score(y, p)
    start, calls = time.perf_counter(), []

    def counted(y, probs):
        if time.perf_counter() - start > CLIMB_SECONDS:
            raise TimeoutError
        calls.append(loss(y, probs))
        return calls[-1]

    with contextlib.suppress(TimeoutError):
        list(climbs(scores, targets, counted))
    return (time.perf_counter() - start) * CLIMBS * scores.shape[1] / len(calls)


def five_fold_stack(scores, targets):
    # BLAS's threads make it ten times as slow on two cores.
    with threadpool_limits(1):
        features = logit(scores.clip(1e-7, 1 - 1e-7))
        return cross_val_predict(LogisticRegression(), features, targets, method="predict_proba")


def whole_fit():
    table(
        "`Blend.fit`, with its choice and its verdict",
        "models × rows",
        "against",
        "`nll`",
        "`auc`",
        "memory, MB (allowed)",
    )
    sets = [synthetic.models(2_000, 5, 0), synthetic.models(500_000, 300, 0)]
    if SHARED.exists():
        sets.insert(1, real_sets()["43 AutoML models"][:2])
    for scores, targets in sets:
        is_large, cells = len(scores) > 100_000, []
        for metric in ("nll", "auc"):
            ours = timed(functools.partial(cb.Blend(metric=metric).fit, scores, targets), 2)[0]
            peer = functools.partial(five_fold_stack, scores, targets)
            cells.append(versus(ours, hill_climb_seconds(scores, targets, metric) if is_large else timed(peer, 2)[0]))
        used = common.extra_memory(functools.partial(cb.Blend().fit, scores, targets))
        memory = f"{used:,.0f} ({2 * scores.nbytes / 1e6 + 150:,.0f})"
        row(
            f"{scores.shape[1]} × {len(scores):,}", "hill climbing" if is_large else "a five-fold stack", *cells, memory
        )


BENCHMARKS = [whole_fit, search, recipe]
