"""What every command promises: a clear error, and nothing lost."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import files_under, labelled, problem

import calibrant as cb

COMMAND = [sys.executable, "-m", "calibrant"]


@pytest.mark.parametrize(
    ("module", "option", "extra"), [("torch", "--device=cuda", "torch"), ("distributed", "--scheduler=x", "dask")]
)
def test_a_missing_extra_gets_its_install_command(cli, monkeypatch, module, option, extra):
    np.savez("all.npz", **dict(zip(("logits", "labels"), problem(), strict=True)))
    monkeypatch.setitem(sys.modules, module, None)
    cli("fit", "all.npz", "all.npz", "-o", "cal.json", option, fails=f'pip install ".[{extra}]"')


def test_the_demo_does_all_three_jobs_and_spares_other_files(cli):
    said = cli("demo", "here").out
    assert said.count("Calibration made the probabilities better") == 2
    assert "which makes it better" in said
    assert "Voxels that changed class: 0." in said
    assert len(list(Path("here").glob("*.html"))) == 3
    cli("demo", ".", fails="other files")
    assert cli("--version").out.strip() == cb.__version__


@pytest.fixture
def inputs(cli):
    np.savez("all.npz", **dict(zip(("logits", "labels"), problem((20_000, 4)), strict=True)))
    for name, array in zip(("oof.csv", "labels.csv"), labelled(3000), strict=True):
        pd.DataFrame(array, columns=[*"abcd"]).to_csv(name, index_label="id")
    cli("fit", "all.npz", "all.npz", "--method", "ts", "-o", "ts.json")
    cli("fit", "oof.csv", "labels.csv", "-o", "labels.json")
    os.link("oof.csv", "link.csv")
    return {name: Path(name).read_bytes() for name in files_under(".")}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("fit oof.csv labels.csv -o labels.csv", "is an input"),
        ("apply labels.json oof.csv -o link.csv", "is an input"),
        ("apply ts.json all.npz -o .", "is an input"),
        ("evaluate oof.csv labels.csv --calibrator labels.json --report labels.json", "is an input"),
        ("blend oof.csv --labels labels.csv -o x.csv --save x.csv", "two outputs"),
        ("fit oof.csv labels.csv -o oof.csv/cal.json", "cannot be written"),
        ("fit oof.csv labels.csv -o .", "is a folder"),
        ("fit nothing.csv labels.csv -o x.json", "No such file"),
        ("fit oof.csv . -o x.json", "must both be"),
        ("fit oof.csv labels.csv -o x.json --method ts", "platt"),
        ("fit all.npz all.npz -o x.json --method platt", "per-label method does not apply"),
        ("fit all.npz all.npz -o x.json --method ms --preserve argmax", "cannot promise"),
        ("fit all.npz all.npz -o x.json --memory lots", "memory must be"),
        ("fit all.npz all.npz -o x.json --groups patient", "does not apply"),
        ("apply oof.csv oof.csv -o x.csv", "not a saved calibrator"),
        ("apply ts.json oof.csv -o x.csv", "no scores for"),
    ],
)
def test_mistakes_lose_nothing(cli, inputs, command, words):
    cli(*command.split(), fails=words)
    assert {name: Path(name).read_bytes() for name in files_under(".")} == inputs


@pytest.mark.parametrize(
    "command",
    [
        "apply ts.json all.npz -o out/x.npz",
        "apply labels.json oof.csv -o link.csv.gz",
        "evaluate all.npz all.npz --report r.html",
    ],
)
def test_a_full_disk_leaves_no_partial_file(inputs, command):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = subprocess.run([*COMMAND, *command.split()], capture_output=True, text=True, preexec_fn=small_disk)
    assert done.returncode == 1
    assert "File too large" in done.stderr
    assert "Traceback" not in done.stderr
    assert files_under(".") == list(inputs)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_mid_fit_leaves_nothing(tmp_path, stop):
    np.savez(tmp_path / "all.npz", **dict(zip(("logits", "labels"), problem((4, 30, 200, 200)), strict=True)))
    arguments = [*COMMAND, "fit", "all.npz", "all.npz", "-o", "cal.json", "--preserve", "none", "--memory", "0"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE, text=True
    ) as process:
        assert "Reading" in process.stderr.readline()
        time.sleep(0.2)
        process.send_signal(stop)
        assert process.stderr.read().startswith("Interrupted")
        assert process.wait() == 130
    assert files_under(tmp_path) == ["all.npz"]
