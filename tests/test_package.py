"""The package as a whole: its layers and its imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import calibrant as cb

LAYERS = [
    "core",
    "backend",
    "inputs",
    "engine",
    "labels solvers",
    "metrics fitted",
    "export",
    "softmax multilabel",
    "blend",
    "selection",
    "review",
    "evaluation registry",
    "plots io api sklearn",
    "demo report",
    "cli",
]
FAMILIES = {
    "softmax": "SoftmaxCalibrator|SoftmaxMap",
    "multilabel": "PerLabel",
    "blend": r"Blend\b|BlendMap|MixedMap|ModelsMap",
}


def test_imports_point_down_only():
    level = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
    root = Path(cb.__file__).parent
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own in level else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("calibrant."):
                other = node.module.split(".")[1]
                assert other == own or level[other] < level[own], f"{path} imports {node.module}"
        assert own in level or own.startswith("__")


def test_nothing_outside_a_family_asks_for_it_or_reads_an_estimators_private_state():
    for path in Path(cb.__file__).parent.rglob("*.py"):
        text = path.read_text()
        for family, classes in FAMILIES.items():
            assert family in path.parts or not re.search(rf"is(instance|subclass)\(.*({classes})", text), path
        assert (
            path.name == "estimator.py"
            or not re.search(r"(?<!self)\._(map|result|methods)\b", text)
            or (path.name == "calibrators.py")
        ), path


def test_a_fit_imports_nothing_heavy():
    code = (
        "import sys, calibrant as cb; cb.MatrixScaling(device='cpu').fit([[0, 1], [2, 0]], [1, 0]); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "scipy", "sklearn", "pandas", "matplotlib", "duckdb", "distributed"} & set(loaded)
