"""Files with random spellings, decoys and axis orders give the true result, or a refusal that names an option."""

import json
import re
import tempfile

import numpy as np
import pandas as pd
import pytest
from case_sets import write
from helpers import binary_nll, labelled, problem, raw_nll
from scipy.special import expit, logit, softmax

from calibrant.cli.main import run
from calibrant.demo import synthetic

SETS = 80


def read_or_refused(capsys, command, nll):
    """Whether it was read."""
    status, (out, err) = run([*command, "--json"]), capsys.readouterr()
    if status == 0:
        assert json.loads(out)["before"]["nll"] == pytest.approx(nll, rel=1e-4), err
    else:
        assert re.search(r"Error: .* --[a-z]", err), err
    return status == 0


def random_tables(rng):
    """Writes tables, and gives their names and the true NLL."""

    def pick(*options):
        return options[rng.integers(len(options))]

    rows, count = 150, pick(1, 1, 3)
    probs, targets = labelled(rows, count, rng.integers(1000))
    probs = probs.astype(float).clip(0.002, 0.998).round(3)
    known = rng.random(targets.shape) > pick(0, 0.1)
    labels = ["late", "Pleural Effusion", "AF"][:count]
    score_name = pick("{}_probability", "prob_{}", "P({})", "{} score", *(["prob", "y_score", "risk"] * (count == 1)))
    truth_name = pick("{}", "actual_{}", "{}_true", *(["target", "y_true", "Exited"] * (count == 1)))
    decision_name = pick("predicted_{}", "{}_pred", *(["y_pred", "y_hat", "flag", "label"] * (count == 1)))
    separator, mark = pick((",", "."), (";", ","), ("\t", "."), (";", "."), ("|", "."))
    spell = pick(repr, "{:.5e}".format, lambda p: f"{100 * p:.1f}%", lambda p: repr(float(logit(p))))
    words, gap = pick(("0", "1"), ("No", "Yes"), ("FALSE", "TRUE"), ("0.0", "1.0")), pick("", "NA", "n/a")
    ids = np.array([pick("{}", "{}", "Ü_{}", "{:05}.png")] * rows)
    repeats = pick(*[1] * 9, 2)
    key = {pick("id", "CustomerID", "image"): [pattern.format(row // repeats + 5) for row, pattern in enumerate(ids)]}
    scores, truth = {}, {}
    for label, p, y, counts in zip(labels, probs.T, targets.T, known.T, strict=True):
        scores[score_name.format(label)] = [spell(value).replace(".", mark) for value in p.tolist()]
        truth[truth_name.format(label)] = np.where(counts, np.array(words)[y], gap)
        if pick(True, False):
            scores[decision_name.format(label)] = np.array(words)[
                (p + pick(0, 0.03) * rng.standard_normal(rows) > pick(0.5, 0.3)) * 1
            ]
    decoys = {
        "sex": rng.integers(0, 2, rows),
        "fold": np.arange(rows) % 5,
        "age": rng.integers(20, 90, rows),
        "income": [f"{value:.2f}".replace(".", mark) for value in rng.uniform(100, 900, rows)],
        "ratio": [f"{value:.2f}".replace(".", mark) for value in rng.random(rows)],
        "genre": rng.choice(["Action|Drama", "War; Peace", "Drama, old"], rows),
    }
    decoys = {name: column for name, column in decoys.items() if rng.random() < 0.25}
    tables = {"t.csv": key | scores | truth | decoys}
    if pick(True, False):
        tables = {"p.csv": key | scores | pick({}, decoys), "y.csv": key | truth | decoys}
    if mark == "." and pick(False, False, True):
        tables = {name.replace("csv", "parquet"): columns for name, columns in tables.items()}
    for name, columns in tables.items():
        frame = pd.DataFrame(columns).sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng)
        if name.endswith("parquet"):
            frame.to_parquet(name, index=False)
            continue
        text = pick("", "Results\n\n") + frame.reset_index(drop=True).to_csv(sep=separator, index=pick(True, False))
        with open(
            name, "w", encoding=pick("utf-8", "utf-8-sig", "cp1252", "utf-16"), newline=pick("\n", "\r\n")
        ) as file:
            file.write(text)
    names = list(tables)
    nll = np.mean([binary_nll(p[counts], y[counts]) for p, y, counts in zip(probs.T, targets.T, known.T, strict=True)])
    return [names[0], names[-1]], nll


def random_classes(rng):
    """The same for one of three classes."""

    def pick(*options):
        return options[rng.integers(len(options))]

    logits, labels = problem((150, 3), rng.integers(1000))
    classes = np.array(
        pick(["cat", "dog", "eel"], ["0", "1", "2"], ["3", "1", "2"], ["Low", "Very Low", "High"], ["-1", "0", "1"])
    )
    name, values = pick("{}", "prob_{}", "P({})", "Status_{}", "{}_score"), pick(logits, softmax(logits, axis=1))
    columns = {name.format(one): column for one, column in zip(classes, values.T, strict=True)}
    decoys = {
        pick("prediction", "label", "top"): classes[logits.argmax(1)],
        "sex": rng.integers(0, 2, 150),
        "age": rng.uniform(20, 90, 150),
        "ratio": rng.random(150),
    }
    columns |= {name: column for name, column in decoys.items() if rng.random() < 0.4}
    has_truth = pick(True, True, True, False)
    columns |= {pick("species", "y_true", "target"): classes[labels]} if has_truth else {}
    frame = pd.DataFrame(columns).sample(frac=1, axis=1, random_state=rng)
    frame.to_csv("t.csv", index_label="id")
    return ["t.csv", "t.csv"], raw_nll(logits, labels) if has_truth else np.nan


def random_cases(rng):
    """Writes a set of cases, and gives its folders and the true NLL."""

    def pick(*options):
        return options[rng.integers(len(options))]

    classes, shape = pick(2, 3, 4), pick((32, 40), (36, 36), (18, 24, 20), (20, 20, 20))
    flat, folder = len(shape) == 2, tempfile.mkdtemp(dir=".")
    logits, labels = map(
        np.stack, zip(*(synthetic.segmentation(classes, shape, rng.integers(99)) for _ in "ab"), strict=True)
    )
    as_probs, one_channel = pick(True, False), classes == 2 and pick(True, False)
    own_suffix = pick(".npy", ".npz", ".nii.gz")
    label_suffix = pick(".npy", ".nii.gz", ".tif", *([".png", ".bmp"] if flat else [".nrrd", ".mha"]))
    class_axis = -1 if own_suffix == ".nii.gz" else pick(0, 0, -1)
    order = pick(*[tuple(range(len(shape)))] * 2, tuple(range(len(shape)))[::-1], tuple(rng.permutation(len(shape))))
    one_hot = label_suffix == ".npy" and not one_channel and order == tuple(sorted(order)) and pick(True, False)
    white, ending = pick(1, 255) if classes == 2 else 1, pick("", "_mask", "_seg")
    for index, (scores, truth) in enumerate(zip(logits, labels, strict=True)):
        if one_channel:
            scores = expit(np.float64(scores[1] - scores[0])) if as_probs else scores[1] - scores[0]
        else:
            scores = np.moveaxis(softmax(np.float64(scores), axis=0) if as_probs else scores, 0, class_axis)
        if one_hot:
            truth = np.moveaxis(np.eye(classes, dtype=np.uint8)[truth], -1, class_axis)
        write(f"{folder}/pred/c{index}{own_suffix}", scores, "predictions")
        write(f"{folder}/labels/c{index}{ending}{label_suffix}", white * (truth if one_hot else truth.transpose(order)))
    return [f"{folder}/pred", f"{folder}/labels"], raw_nll(logits, labels)


@pytest.mark.parametrize(("make", "least_share"), [(random_tables, 0.65), (random_classes, 0.45), (random_cases, 0.45)])
def test_the_true_result_or_a_refusal(make, least_share, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    read = 0
    for seed in range(SETS):
        files, nll = make(np.random.default_rng(seed))
        read += read_or_refused(capsys, ["evaluate", *files], nll)
    assert read >= least_share * SETS
