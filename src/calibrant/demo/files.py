"""Write the demo's inputs, and say which commands a user would run on them."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

import nibabel
import numpy as np

from calibrant.core.atomic import replacing
from calibrant.demo import synthetic

_MARKER = ".calibrant-demo"
_FITTING_CASES, _NEW_CASES = 20, 12
_FINDINGS = ("atelectasis", "cardiomegaly", "edema", "effusion", "nodule", "pneumothorax")
_MODELS = ("boosting", "forest", "linear", "network")


def write_examples(folder: Path) -> dict[str, list[list[str]]]:
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARKER).exists():
        raise ValueError(f"{folder} already holds other files. Name a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    examples = {"Segmentation": _segmentation, "Multi-label": _multilabel, "Blend": _blend}
    return {title: [list(map(str, command)) for command in write(folder)] for title, write in examples.items()}


def _segmentation(folder: Path) -> list[list[object]]:
    root = folder / "segmentation"
    for case in range(_FITTING_CASES + _NEW_CASES):
        logits, labels = synthetic.segmentation(3, (24 + case % 3 * 2, 48, 44), case)
        part, name = root / ("calibration" if case < _FITTING_CASES else "test"), f"case_{case:02}"
        with replacing(part / "logits" / f"{name}.npz") as partial:
            np.savez(partial, logits=logits.astype(np.float16))
        with replacing(part / "labels" / f"{name}.nii.gz") as partial:
            nibabel.Nifti1Image(labels, np.eye(4)).to_filename(partial)
        with replacing(part / "images" / f"{name}.nii.gz") as partial:
            nibabel.Nifti1Image(synthetic.scan(labels, case), np.eye(4)).to_filename(partial)
    saved = root / "cal.json"
    return [
        ["fit", root / "calibration/logits", root / "calibration/labels", "--review", "-o", saved],
        ["apply", saved, root / "test/logits", "-o", root / "calibrated"],
        ["review", saved, root / "test/logits", "--images", root / "test/images", "-o", folder / "review"],
        [
            "evaluate",
            root / "test/logits",
            root / "test/labels",
            "--calibrator",
            saved,
            "--images",
            root / "test/images",
            "--report",
            folder / "segmentation.html",
        ],
    ]


def _multilabel(folder: Path) -> list[list[object]]:
    root, ids = folder / "multilabel", [f"{row:05}" for row in range(8000)]
    probs, targets = synthetic.multilabel(len(ids), len(_FINDINGS), 0)
    _write_csv(root / "labels.csv", ["id", *_FINDINGS], [ids, *targets.T])
    for name, rows in (("oof", slice(4000)), ("test", slice(4000, None))):
        _write_csv(
            root / f"{name}.csv", ["id", *(f"pred_{finding}" for finding in _FINDINGS)], [ids[rows], *probs[rows].T]
        )
    saved = root / "cal.json"
    return [
        ["fit", root / "oof.csv", root / "labels.csv", "-o", saved],
        ["apply", saved, root / "test.csv", "-o", root / "calibrated.csv"],
        [
            "evaluate",
            root / "test.csv",
            root / "labels.csv",
            "--calibrator",
            saved,
            "--report",
            folder / "multilabel.html",
        ],
    ]


def _blend(folder: Path) -> list[list[object]]:
    root = folder / "blend"
    probs, targets = synthetic.models(15_000, len(_MODELS), 0)
    _write_csv(root / "train.csv", ["id", "default"], [range(10_000), targets[:10_000]])
    for name, scores in zip(_MODELS, probs.T, strict=True):
        _write_csv(root / f"oof_{name}.csv", ["id", "pred"], [range(10_000), scores[:10_000]])
        _write_csv(root / f"test_{name}.csv", ["id", "pred"], [range(10_000, 15_000), scores[10_000:]])
    oof, test = ([root / f"{part}_{name}.csv" for name in _MODELS] for part in ("oof", "test"))
    outputs = ["-o", root / "submission.csv", "--save", root / "blend.json", "--report", folder / "blend.html"]
    return [["blend", *oof, "--labels", root / "train.csv", "--test", *test, *outputs]]


def _write_csv(path: Path, header: Sequence[str], columns: Sequence[Iterable[object]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *zip(*columns, strict=True)])
