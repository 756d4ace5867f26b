"""`Blend` on real models, beside its own kinds, hill climbing and a logistic stack."""

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import calibrant as cb
from benchmarks.common import SHARED, geometric_mean, row, table

SPLITS = 10
CLIMBS = 20
LOAN = ("gbm", "gbm_balanced", "linear", "mlp", "trees")


def real_sets():
    """For each: (N, M) or (N, L, M) probabilities, the targets, and the rows that are usually fitted on."""
    automl = np.load(SHARED / "automl.npz")
    sets = {"43 AutoML models": (automl["probs"], automl["labels"], np.arange(len(automl["labels"])) % 2 == 0)}
    parts = [pd.read_csv(SHARED / f"loan/{part}_labels.csv", index_col=0) for part in ("train", "test")]
    labels = pd.concat(parts)
    files = {
        name: [pd.read_csv(SHARED / f"loan/{part}_{name}.csv", index_col=0) for part in ("oof", "test")]
        for name in LOAN
    }
    probs = np.stack([pd.concat(files[name]).loc[labels.index, "pred"] for name in LOAN], axis=1)
    for title, first in (("loans, 5 models", 0), ("loans, without the best", 1), ("loans, 3 weak models", 2)):
        sets[title] = (probs[:, first:], labels.to_numpy()[:, 0], np.arange(len(labels)) < len(parts[0]))
    *seeds, labels = (
        pd.read_csv(SHARED / f"ecg/{name}.csv", index_col=0).to_numpy()
        for name in (*(f"model_{seed}" for seed in range(1, 6)), "labels")
    )
    return sets | {"ECG, 5 seeds": (np.stack(seeds, axis=2), labels, np.arange(len(labels)) % 2 == 0)}


def by_model(probs):
    return {str(model): probs[..., model] for model in range(probs.shape[-1])}


def nll(targets, probs):
    probs = probs.clip(1e-12, 1 - 1e-12)
    return float(-np.mean(np.log(np.where(targets == 1, probs, 1 - probs))))


def climbs(probs, targets, loss):
    """Hill climbing: add the model that most improves the mean, with replacement. It yields each step's weights."""
    total, counts = np.zeros(probs.shape[:-1]), np.zeros(probs.shape[-1])
    for step in range(1, CLIMBS + 1):
        losses = [loss(targets, (total + probs[..., model]) / step) for model in range(len(counts))]
        total += probs[..., np.argmin(losses)]
        counts[np.argmin(losses)] += 1
        yield min(losses), counts / step


def logistic_stack(probs, targets, test):
    x, new = (logit(values.clip(1e-7, 1 - 1e-7)).reshape(len(values), -1, values.shape[-1]) for values in (probs, test))
    columns = enumerate(targets.reshape(len(targets), -1).T)
    found = [LogisticRegression(max_iter=1000).fit(x[:, at], y).predict_proba(new[:, at])[:, 1] for at, y in columns]
    return np.transpose(found).reshape(test.shape[:-1])


def contenders(probs, targets, test, metric):
    methods = {"`Blend`": "auto", "its rank blend": "rank", "its mean": "mean", "its stack": "stack"}
    found = {
        title: cb.Blend(method, metric).fit(by_model(probs), targets).transform(by_model(test))
        for title, method in methods.items()
    }
    loss = nll if metric == "nll" else lambda y, p: -cb.multilabel_auc(y, p)[0]
    return found | {
        "`RankBlend`": cb.RankBlend().fit(by_model(probs), targets).transform(by_model(test)),
        "plain mean": test.mean(axis=-1),
        "hill climbing": test @ min(climbs(probs, targets, loss), key=lambda step: step[0])[1],
        "logistic stack": logistic_stack(probs, targets, test),
    }


def usual_split():
    for metric, measure in (("nll", nll), ("auc", roc_auc_score)):
        for number, (title, (probs, targets, fits)) in enumerate(real_sets().items()):
            found = contenders(probs[fits], targets[fits], probs[~fits], metric)
            if not number:
                table(f'Test {metric.upper()} with `metric="{metric}"`', "models", *found)
            row(title, *(f"{measure(targets[~fits], one):.4f}" for one in found.values()))


def repeated_splits():
    ratios = []
    for number, (title, (probs, targets, _)) in enumerate(real_sets().items()):
        own = []
        for seed in range(SPLITS):
            fits = np.random.default_rng(seed).random(len(targets)) < 0.5
            found = contenders(probs[fits], targets[fits], probs[~fits], "nll")
            losses = np.array([nll(targets[~fits], one) for one in found.values()])
            own.append(losses[1:] / losses[0])
        if not number:
            table(
                f"Test NLL over that of `Blend`, the geometric mean of {SPLITS} random splits",
                "models",
                *list(found)[1:],
            )
        ratios += own
        row(title, *(f"{geometric_mean(column):.4f}" for column in np.transpose(own)))
    row("all five", *(f"{geometric_mean(column):.4f}" for column in np.transpose(ratios)))


def dropping():
    table("Test NLL without the models that the verdict calls droppable", "models", "dropped", "all", "the rest")
    for title, (probs, targets, fits) in real_sets().items():
        dropped = cb.Blend().fit(by_model(probs[fits]), targets[fits]).verdict_.droppable
        cells = []
        for own in (probs, np.delete(probs, list(map(int, dropped)), axis=-1)):
            blend = cb.Blend().fit(by_model(own[fits]), targets[fits])
            cells.append(f"{nll(targets[~fits], blend.transform(by_model(own[~fits]))):.4f}")
        row(title, len(dropped), *cells)


BENCHMARKS = [usual_split, dropping, repeated_splits] if SHARED.exists() else []
