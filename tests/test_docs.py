"""Every example in the manual runs, page by page, and the references are complete."""

import glob
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from export_helpers import import_onnxruntime
from helpers import problem
from matplotlib import pyplot
from PIL import Image
from scipy.special import softmax
from torch.utils.data import DataLoader, TensorDataset

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.demo.files import write_examples

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
# Examples that import one of these libraries run in separate tests, because not every test environment has them.
OPTIONAL_IMPORT = re.compile(r"^(?:import|from) (monai|onnxruntime)\b", re.MULTILINE)
NUMBER = r"(?<![\w.])[-+]?\d+\.\d+"


def volumes(shape, seeds):
    return tuple(map(np.stack, zip(*(synthetic.segmentation(3, shape, seed) for seed in seeds), strict=True)))


def loader(*arrays):
    return DataLoader(TensorDataset(*map(torch.tensor, arrays)), batch_size=64 if arrays[0].ndim == 2 else 2)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the examples speak of."""
    root = tmp_path_factory.mktemp("manual")
    write_examples(root / "demo")
    for job in ("segmentation", "multilabel", "blend"):
        shutil.copytree(root / "demo" / job, root, dirs_exist_ok=True)
    results = root / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    for case, (logits, labels) in enumerate(zip(*volumes((12, 24, 20), range(7)), strict=True)):
        folder = results / f"fold_{case % 2}/validation" if case < 6 else root / "predictions"
        for path, image in ((folder, logits.argmax(0)), (root / "gt_segmentations", labels))[: 1 + (case < 6)]:
            path.mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(image.T.astype(np.uint8), np.eye(4)).to_filename(path / f"case_{case}.nii.gz")
        np.savez_compressed(folder / f"case_{case}.npz", probabilities=softmax(logits, axis=0))
    (results / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "organ": 1, "tumour": 2}}))
    (root / "segformer/labels").mkdir(parents=True)
    for case, labels in enumerate(volumes((96, 96), range(4))[1]):
        Image.fromarray(labels).save(root / f"segformer/labels/{case}.png")
    names = variables()
    tables = {"risk": (names["risk"], 0), "new_risk": (names["test_risk"], 2000)}
    for name, (risk, first) in tables.items():
        pd.DataFrame({"id": first + np.arange(2000), "risk": risk}).to_csv(root / f"{name}.csv", index=False)
    outcomes = {"disease": np.r_[names["disease"], names["test_disease"]], "site": np.tile(names["site"], 2)}
    pd.DataFrame(outcomes).to_csv(root / "outcomes.csv", index_label="id")
    return root


def variables():
    """The arrays, models and loaders that the examples speak of."""
    names = {}
    for prefix, first in (("", 0), ("validation_", 10), ("test_", 20)):
        names[f"{prefix}logits"], names[f"{prefix}labels"] = volumes((10, 24, 24), range(first, first + 5))
        names[f"{prefix}scans"] = names[f"{prefix}logits"].max(axis=1)
    names["second_labels"] = np.roll(names["labels"], 1, axis=1)
    names["other_logits"] = names["test_logits"] + np.random.default_rng(0).normal(0, 1, names["test_logits"].shape)
    names["row_logits"], names["row_labels"] = problem()
    names["oof"], names["targets"] = synthetic.multilabel(2000, 4, 0)
    names["test_scores"] = names["other_oof"] = synthetic.multilabel(2000, 4, 1)[0]
    scores, names["outcome"] = synthetic.models(2000, 4, 0)
    names["oof_by_model"] = names["test_by_model"] = dict(
        zip(("boosting", "forest", "linear", "network"), scores.T, strict=True)
    )
    for prefix, seed in (("", 0), ("test_", 1)):
        names[f"{prefix}risk"], names[f"{prefix}disease"] = (one[:, 0] for one in synthetic.multilabel(2000, 3, seed))
    names["patient"], names["site"] = np.arange(2000) // 2, np.repeat(["north", "south", "west"], [700, 700, 600])
    features = np.random.default_rng(0).standard_normal((1000, 11), np.float32)
    findings = np.float32(features[:, :3] + features[:, 8:] > 0.5)
    torch.manual_seed(0)
    return names | {
        "patients": np.arange(2000) // 2,
        "model": torch.nn.Identity(),
        "calibration_loader": loader(names["logits"], names["labels"]),
        "test_loader": loader(names["test_logits"], names["test_labels"]),
        "train_loader": loader(features[:600, :8], findings[:600]),
        "validation_loader": loader(features[600:, :8], findings[600:]),
        "named_images": list(enumerate(torch.tensor(volumes((96, 96), range(4))[0]))),
        "segformer": lambda pixel_values: SimpleNamespace(logits=torch.nn.functional.avg_pool2d(pixel_values, 4)),
    }


def check_shown(shown, printed):
    """A line of dots stands for lines that are left out. Decimals may differ a little between machines."""
    for part in filter(str.split, re.split(r"(?m)^\.\.\.$", shown)):
        between = (re.escape(text).replace(r"\ ", r"\s+") for text in re.split(NUMBER, " ".join(part.split())))
        found = re.search(f"({NUMBER})".join(between), printed)
        assert found, f"{part} is not in\n{printed}"
        expected = list(map(float, re.findall(NUMBER, part)))
        assert list(map(float, found.groups())) == pytest.approx(expected, rel=0.02, abs=0.002)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run_and_print_what_is_shown(page, files, cli, tmp_path, capsys):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    names = variables()
    for language, code, shown in EXAMPLE.findall(page.read_text()):
        if OPTIONAL_IMPORT.search(code):
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        for line in code.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line)
            assert program == "calibrant"
            printed += cli(*(one for word in words for one in (sorted(glob.glob(word)) if "*" in word else [word]))).out
        check_shown(shown, printed)
    pyplot.close("all")


def run_examples_importing(library, capsys):
    """Run each example that imports `library`, in the namespace left by the first example of its page."""
    example_count = 0
    for page in PAGES:
        examples = EXAMPLE.findall(page.read_text())
        selected = [example for example in examples[1:] if library in OPTIONAL_IMPORT.findall(example[1])]
        if not selected:
            continue
        namespace = variables()
        for _, code, expected_output in [examples[0], *selected]:
            exec(compile(code, page.name, "exec"), namespace)
            check_shown(expected_output, capsys.readouterr().out)
        example_count += len(selected)
    assert example_count > 0


def test_onnxruntime_examples_run(tmp_path, monkeypatch, capsys):
    import_onnxruntime()
    monkeypatch.chdir(tmp_path)
    run_examples_importing("onnxruntime", capsys)


@pytest.mark.parametrize("page", [page for page in PAGES if page.stem != "architecture"], ids=lambda page: page.name)
def test_the_codes_own_words_stay_on_the_architecture_page(page):
    assert not re.findall(r"(?i)\b(?:tile|piece|survey|expert|fitted map|spool|hedge|halo)s?\b", page.read_text())


def test_the_references_name_everything(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert all(re.search(rf"`{name}\b", (ROOT / "docs/python.md").read_text()) for name in cb.__all__)
    for command in ("demo", "fit", "apply", "review", "evaluate", "blend"):
        shown = cli(command, "--help").out
        assert "Example: calibrant" in shown
        for option in set(re.findall(r"--(?:no-)?([a-z-]+)", shown)):
            assert re.search(rf"--(no-)?{option}\b", (ROOT / "docs/command-line.md").read_text()), option


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or re.search(rf"(?im)^#+ {anchor.replace('-', '[ -]')}$", target.read_text()), anchor
