"""The reviewer: whether its promises hold, how tight they are, and what they cost."""

import functools
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from mapie.risk_control import SemanticSegmentationController
from scipy.special import softmax
from scipy.stats import spearmanr

import calibrant as cb
from benchmarks.common import (
    CALIBRANT,
    SHARED,
    extra_memory,
    peak_of,
    row,
    seconds,
    segmentations,
    table,
    timed,
    versus,
)
from benchmarks.default import folders
from calibrant.demo import synthetic

FITTING_CASES = 40


def cases_of(*sets):
    """Without their spacing, so that volumes are in voxels."""
    read = (case for name in sets for case in cb.read_cases(*folders(name)))
    return [cb.Case(case.predictions, case.targets, name=case.name, ignore_index=case.ignore_index) for case in read]


def figures(reviewer, cases):
    """Each figure by class, counted from the labels here. Those of whole cases are under None."""
    review, found, dices = reviewer.review(cases), defaultdict(list), defaultdict(list)
    rows = {(one["case"], one["class"]): one for one in review.rows("per_structure")}
    for case, masks in zip(cases, reviewer.sensitive_masks(cases), strict=True):
        drawn = np.where(case.targets < len(masks), case.predictions.argmax(axis=0), -1)
        for label in range(1, len(masks)):
            own, truth, mask = rows[case.name, label], case.targets == label, drawn == label
            if own["volume_low"] is not None:
                found["volume covered", label].append(own["volume_low"] <= truth.sum() <= own["volume_high"])
                found["width", label].append(own["volume_high"] - own["volume_low"])
            found["volume", label].append(truth.sum())
            if truth.any() or mask.any():
                dices[case.name].append(2 * (truth & mask).sum() / (truth.sum() + mask.sum()))
            if mask.any() and own["dice_low"] is not None:
                found["Dice covered", label].append(dices[case.name][-1] >= own["dice_low"])
            if truth.any():
                found["mask covered", label].append(masks[label][truth].mean() >= 0.9)
                found["mask size", label].append(masks[label].sum() / truth.sum())
    scored = [one for one in review.rows() if dices[one["case"]]]
    expected, low = ([one[key] for one in scored] for key in ("dice", "dice_low"))
    true = np.array([np.mean(dices[one["case"]]) for one in scored])
    found["Dice covered", None] = [dice >= bound for dice, bound in zip(true, low, strict=True) if bound is not None]
    found["Dice error", None] = abs(true - expected)
    found["Spearman", None] = spearmanr(expected, true).statistic
    found["unusual", None] = [one["unusual"] for one in review.rows()]
    means = {key: np.mean(values) for key, values in found.items()}
    return means | {key: value / means["volume", key[1]] for key, value in means.items() if key[0] == "width"}


def over_splits(cases, splits, others=None):
    """The figures of each split."""
    results = defaultdict(list)
    for seed in range(splits):
        order = np.random.default_rng(1000 + seed).permutation(len(cases))
        reviewer = cb.Reviewer().fit([cases[index] for index in order[:FITTING_CASES]])
        for key, value in figures(reviewer, [cases[index] for index in order[FITTING_CASES:][:100]]).items():
            results[key].append(value)
        for name, shifted in (others or {}).items():
            results[name, None].append(np.mean([one["unusual"] for one in reviewer.review(shifted).rows()]))
    return results


def promises():
    shifted = {name: cases_of(f"shifted/{name}") for name in ("noise", "strong_blur")}
    lesions = [cb.Case(*synthetic.lesions(seed), name=str(seed)) for seed in range(1000)]
    sets = {
        "hippocampus": over_splits(cases_of("hippocampus/calibration", "hippocampus/test"), 50, shifted),
        "camvid": over_splits(cases_of("camvid/calibration", "camvid/test"), 50),
        "small lesions": over_splits(lesions, 50),
    }

    def of_classes(results, figure, digits=2):
        means = [np.mean(values) for (name, label), values in results.items() if name == figure and label is not None]
        shown = [f"{value:.{digits}f}" for value in (means if len(means) <= 2 else (min(means), max(means)))]
        return (" and " if len(means) <= 2 else " to ").join(shown)

    def of_cases(results, figure):
        return f"{np.mean(results[figure, None]):.3f}" if (figure, None) in results else ""

    table("The promises at a level and a sensitivity of 0.9, over 50 splits with 40 fitting cases", "", *sets)
    for title, figure, cell in [
        ("volume intervals that hold", "volume covered", of_classes),
        ("Dice bounds that hold", "Dice covered", of_classes),
        ("the same for whole cases", "Dice covered", of_cases),
        ("sensitive masks that hold", "mask covered", of_classes),
        ("width of the intervals, in mean volumes", "width", lambda *given: of_classes(*given, 3)),
        ("size of the masks, in true volumes", "mask size", of_classes),
        ("mean error of a case's expected Dice", "Dice error", of_cases),
        ("Spearman of its expected and true Dice", "Spearman", of_cases),
        ("flagged as unusual: familiar cases", "unusual", of_cases),
        ("under noise", "noise", of_cases),
        ("under a strong blur", "strong_blur", of_cases),
    ]:
        row(title, *(cell(results, figure) for results in sets.values()))
    spreads = (np.percentile(results["volume covered", 1], [5, 95]) for results in sets.values())
    row(
        "intervals of class 1 that hold, 5th to 95th percentile of splits", *(f"{a:.2f} to {b:.2f}" for a, b in spreads)
    )


def commands():
    table("The commands, with time and peak memory", "set", "`fit`", "`fit --review`", "`apply`", "`review`")
    for name, level in (("hippocampus", 0.9), ("body_15", 0.8), ("body_97", 0.8)):
        train, new = folders(f"{name}/calibration"), folders(f"{name}/test")[0]
        with tempfile.TemporaryDirectory() as scratch:
            plain, saved, out = (Path(scratch, part) for part in ("plain.json", "cal.json", "out"))
            cells = []
            for job in (
                ["fit", *train, "-o", plain],
                ["fit", *train, "--review", "-o", saved],
                ["apply", plain, new, "-o", out],
                ["review", saved, new, "--level", level, "-o", out],
            ):
                took, peak = peak_of([*CALIBRANT, *job])
                cells.append(f"{seconds(took)}, {peak:,.0f} MB")
                shutil.rmtree(out, ignore_errors=True)
        row(name, *cells)


def mapie():
    table("Sensitive masks: fitting on 40 cases, and masking 40", "cases", "MAPIE", "default", "temperature")
    for classes, side in ((2, 128), (2, 448), (5, 224)):
        logits, labels = segmentations(classes, 2 * FITTING_CASES, (side, side))
        train, truth, new = logits[:FITTING_CASES], labels[:FITTING_CASES], logits[FITTING_CASES:]

        def ours(calibrator, train=train, truth=truth, new=new):
            return cb.Reviewer(calibrator).fit(train, truth).sensitive_masks(new)

        def theirs(train=train, truth=truth, new=new):
            one_hot = truth[:, None] == np.arange(1, train.shape[1])[:, None, None]
            controller = SemanticSegmentationController(lambda values: softmax(values, axis=1)[:, 1:], method="crc")
            return controller.calibrate(train, one_hot.astype(int)).predict(new)

        time, memory, cells = timed(theirs)[0], extra_memory(theirs), []
        for call in (functools.partial(ours, calibrator) for calibrator in (None, cb.TemperatureScaling())):
            cells.append(f"{versus(timed(call)[0], time)}, {extra_memory(call):,.0f} MB")
        row(f"{side} × {side}, {classes} classes", f"{seconds(time)}, {memory:,.0f} MB", *cells)


BENCHMARKS = [promises, commands, mapie] if SHARED.exists() else [mapie]
