"""Operating points, prevalence, thresholds and sub-groups from the command line."""

import numpy as np
import pandas as pd
import pytest
from helpers import labelled, volumes

import calibrant as cb


@pytest.fixture
def tables(cli):
    probs, targets = (pd.DataFrame(values, columns=["Mass", "Edema"]) for values in labelled(600, 2))
    probs.to_csv("p.csv", index_label="id")
    targets.assign(site=np.arange(600) % 2)[::-1].to_csv("y.csv", index_label="id")
    return probs, targets


def test_operating_points_prevalence_and_own_thresholds(cli, tables):
    rules = ["--threshold-metric", "specificity=0.9", "--threshold-metric", "Mass:sensitivity=0.8"]
    said = cli("fit", "p.csv", "y.csv", "-o", "cal.json", *rules, "--json").json
    calibrator = cb.load_calibrator("cal.json")
    assert calibrator.threshold_metric == {"Mass": "sensitivity=0.8", "Edema": "specificity=0.9"}
    assert said["operating_points"]["Mass"]["low"] == calibrator.operating_points_["Mass"].low
    changes = ["--prevalence", "Mass=0.02", "--thresholds", "Edema=0.1"]
    moved = calibrator.with_prevalence({"Mass": 0.02}).with_thresholds({"Edema": 0.1})
    assert "may change" in cli("apply", "cal.json", "p.csv", "-o", "out.csv", *changes[:2]).err
    np.testing.assert_allclose(pd.read_csv("out.csv", index_col=0), moved.transform(tables[0]))
    cli("apply", "cal.json", "p.csv", "-o", "flags.csv", "--decisions", *changes)
    np.testing.assert_array_equal(pd.read_csv("flags.csv", index_col=0), moved.predict(tables[0]))
    cli("apply", "cal.json", "p.csv", "-o", "out.csv", "--prevalence", "0.02", fails="a number for each of the labels")
    cli("fit", "p.csv", "y.csv", "-o", "c.json", "--threshold-metric", "sensitivity=90", fails='"sensitivity=0.9"')


def test_sub_groups_of_rows(cli, tables):
    rows = cli("evaluate", "p.csv", "y.csv", "--by", "site", "--json", "--report", "r.html").json["by"]
    found = next(row["before"] for row in rows if (row["by"], row["metric"]) == ("1", "auc"))
    assert found == pytest.approx(cb.multilabel_auc(tables[1][1::2], tables[0][1::2])[0])
    cli("evaluate", "p.csv", "y.csv", "--by", "ward", fails="--by COLUMN")


def test_sub_groups_of_cases(cli, tmp_path):
    logits, labels = volumes((12, 14), 4)
    for folder, arrays in (("logits", logits), ("labels", labels)):
        (tmp_path / folder).mkdir()
        for case, array in enumerate(arrays):
            np.save(f"{folder}/c{case}.npy", array)
    pd.DataFrame({"case": ["c0", "c1", "c2", "c3"], "patient": [*"wxyz"], "site": [*"aabb"]}).to_csv("m.csv")
    for options in (["--by", "m.csv:site"], ["--groups", "m.csv:patient", "--by", "site"]):
        rows = cli("evaluate", "logits", "labels", *options, "--json").json["by"]
        found = next(row["before"] for row in rows if (row["by"], row["metric"]) == ("b", "nll"))
        assert found == pytest.approx(cb.evaluate(logits[2:], labels[2:]).before["nll"])
