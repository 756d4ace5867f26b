"""Nothing of the user's is lost, and no folder ends up with a mix of runs."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from case_sets import APPLY, FIT, IMAGES, VOLUMES, write, write_nnunet, write_set
from helpers import files_under, labelled
from scipy.special import expit

import calibrant as cb
from calibrant.cli.main import run
from calibrant.io.writing.one_case import CaseWriter


def contents(folder="."):
    return {name: Path(folder, name).read_bytes() for name in files_under(folder)}


def before_each_case(monkeypatch, action):
    ordinary = CaseWriter.write

    def write_cases(writer, outputs):
        for output in outputs:
            action(output.target)
            ordinary(writer, [output])
        return []

    monkeypatch.setattr("calibrant.engine.threads._ASKED", "1")
    monkeypatch.setattr(CaseWriter, "write", write_cases)


@pytest.mark.parametrize("suffix", ["nii.gz", "png"])
def test_files_in_the_way_stop_the_run_before_it_starts(cli, suffix):
    scale = 255 if suffix == "png" else 1
    write_set([(scale * expit(z[1] - z[0]), y) for z, y in IMAGES], f"pred/c{{}}.{suffix}", f"labels/c{{}}.{suffix}")
    cli(*FIT, "--method", "ts")
    write(f"out/c3.{suffix}", np.float32(IMAGES[0][0][0] % 200))
    before = contents()
    cli(*APPLY, fails=[f"c3.{suffix}", "--overwrite"])
    cli(*APPLY, "--resume", fails="--overwrite")
    assert contents() == before
    cli(*APPLY, "--overwrite")
    cli(*APPLY)
    cli("apply", "cal.json", f"pred/c0.{suffix}", "-o", f"out/c0.{suffix}")
    cli(*APPLY)
    assert len(list(Path("out/.calibrant").iterdir())) == 4
    write(f"out/c1.{suffix}", IMAGES[0][1])
    cli(*APPLY, fails=f"c1.{suffix}")


def test_the_labels_of_the_fit_are_never_replaced(cli):
    for name, array in zip(("oof.csv", "labels.csv"), labelled(300, 2), strict=True):
        pd.DataFrame(array, columns=["a", "b"]).to_csv(name, index_label="id")
    cli("fit", "oof.csv", "labels.csv", "-o", "cal.json")
    cli("blend", "oof.csv", "--labels", "labels.csv", "--target", "a", "--save", "blend.json")
    assert "labels.csv" not in Path("cal.json").read_text()
    shutil.copy("labels.csv", "moved.csv")
    Path("labels.csv").write_text(Path("labels.csv").read_text() + "300,1,1\n")
    for calibrator in ("cal.json", "blend.json"):
        for output in ("labels.csv", "moved.csv"):
            cli("apply", calibrator, "oof.csv", "-o", output, fails="holds the labels")
    Path("other.csv").write_text("anything")
    cli("apply", "cal.json", "oof.csv", "-o", "other.csv")
    assert list(pd.read_csv("other.csv")) == ["id", "a", "b"]
    assert not Path(".calibrant").exists()
    Path("out").mkdir()
    Path("out/oof.csv").write_text("mine")
    cli("apply", "cal.json", "oof.csv", "-o", "out", fails="--overwrite")


def test_a_users_own_dataset_json_stays(cli):
    write_nnunet({"background": 0, "body": 1, "head": 2})
    cli(*FIT, "--method", "ts")
    Path("out").mkdir()
    Path("out/dataset.json").write_text("{}")
    for arguments in (["pred/fold_0/validation", "-o", "out"], ["pred/fold_0/validation/c0.npz", "-o", "out/x.npz"]):
        cli("apply", "cal.json", *arguments, fails=["dataset.json", "--overwrite"])
    assert contents("out") == {"dataset.json": b"{}"}


def test_resuming_keeps_only_what_this_run_would_write(cli, monkeypatch, capsys):
    write_set()
    cli("fit", "pred", "labels", "--method", "ts", "-o", "old.json")
    cli(*FIT, "--method", "vs")
    cli("apply", "cal.json", "pred", "-o", "expected")
    cli("apply", "old.json", "pred", "-o", "out")
    with monkeypatch.context() as patch:
        before_each_case(patch, lambda target: target.stem == "c2" and signal.raise_signal(signal.SIGINT))
        assert run(APPLY) == 130
    written = []
    before_each_case(monkeypatch, lambda target: written.append(target.stem))
    cli(*APPLY, "--resume")
    assert contents("out") == contents("expected")
    assert written == ["c2", "c3"]
    stamp = os.stat("pred/c1.npy")
    write("pred/c1.npy", VOLUMES[1][0] / 2)
    os.utime("pred/c1.npy", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    cli(*APPLY, "--resume")
    assert written[2:] == ["c1"]
    cli(*APPLY, "--resume", "--dtype", "float16")
    assert len(written) == 7


def test_a_run_that_fails_removes_only_its_own_files(cli, monkeypatch):
    write_set()
    cli(*FIT, "--method", "ts")
    for index, (logits, _) in enumerate(VOLUMES):
        write(f"{'ab'[index // 2]}/1.2.840.{index}.npz", logits * (np.nan if index == 3 else 1))
    calibrator = cb.load_calibrator("cal.json")
    before_each_case(
        monkeypatch, lambda target: target.name == "1.2.840.3.npz" and not cb.apply_cases(calibrator, "a", "out")
    )
    cli("apply", "cal.json", "b", "-o", "out", fails="NaN")
    assert files_under("out") == ["1.2.840.0.npz", "1.2.840.1.npz"]


def test_a_killed_blend_leaves_no_copy_of_a_table(tmp_path):
    probs, targets = labelled(300, 2)
    pd.DataFrame({"a": probs[:, 0], "b": probs[:, 1], "y": targets[:, 0]}).to_csv(tmp_path / "t.csv", index=False)
    (scratch := tmp_path / "tmp").mkdir()
    script = (
        "import os, calibrant as cb; from calibrant.cli.main import run;"
        "cb.Blend.fit = lambda *_, **__: os.kill(os.getpid(), 9); run('blend t.csv --labels t.csv'.split())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)})
    assert done.returncode == -signal.SIGKILL
    assert not list(scratch.iterdir())


def test_ctrl_c_during_start_up(tmp_path):
    script = (
        "import runpy, signal, sys;"
        "sys.addaudithook(lambda event, what: event == 'import' and what[0] == 'numpy' and signal.raise_signal(2));"
        "runpy.run_module('calibrant', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
