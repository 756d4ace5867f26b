"""Tables that could be misread, and ordinary ones that could be refused, through the command line."""

import gzip
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import binary_nll, labelled, problem
from scipy.special import logit, softmax
from sklearn.metrics import roc_auc_score

import calibrant as cb

ROWS = 400
PROBS, TARGETS = labelled(ROWS, 3)
P, Y, IDS = PROBS[:, 0], TARGETS[:, 0], np.arange(ROWS) + 1001
AUC = pytest.approx(roc_auc_score(Y, P))
SHUFFLED = np.random.default_rng(0).permutation(ROWS)
ONE, TWO = ("evaluate", "t.csv", "t.csv", "--json"), ("evaluate", "p.csv", "y.csv", "--json")


def save(path, shuffle=False, encoding="utf-8", **columns):
    frame = pd.DataFrame(columns)
    (frame.iloc[SHUFFLED] if shuffle else frame).to_csv(path, index=False, encoding=encoding)


def auc(outcome):
    return outcome.json["before"]["auc"]


def read(path):
    return pd.read_csv(path, dtype=str)


def test_the_models_own_decision_is_not_the_truth(cli):
    save("t.csv", id=IDS, actual_late=Y, predicted_late=(P > 0.5) * 1, late_probability=P)
    found = cli(*ONE)
    assert auc(found) == AUC
    assert "id: id; scores: late_probability, as probabilities; target: actual_late, yes or no, 0 missing" in found.err
    save("t.csv", id=IDS, predicted_late=(P > 0.5) * 1, late_probability=P)
    cli(*ONE, fails=["predicted_late", "cut of the scores", "--target"])
    assert auc(cli(*ONE, "--target", "predicted_late")) == 1


def test_a_calibrators_memory_does_not_make_a_cut_the_truth(cli):
    save("p.csv", id=IDS, late=P)
    save("y.csv", id=IDS, late=Y)
    cli("fit", "p.csv", "y.csv", "-o", "cal.json")
    cli("apply", "cal.json", "p.csv", "-o", "decided.csv", "--decisions")
    cli("evaluate", "p.csv", "decided.csv", "--calibrator", "cal.json", fails="cut of the scores")


def test_a_blend_takes_the_truth_and_two_models_from_one_table(cli):
    other = (P + PROBS[:, 1]) / 2
    save(
        "t.csv", y_true=Y, LR_pred=(P > 0.5) * 1, LR_proba=P, RF_pred=(other > 0.5) * 1, RF_proba=other, age=P * 50 + 9
    )
    found = cli("blend", "t.csv", "--labels", "t.csv", "--json")
    assert found.json["aucs"] == {"LR_proba": AUC, "RF_proba": pytest.approx(roc_auc_score(Y, other))}
    assert "target: y_true" in found.err


@pytest.mark.parametrize(("missing", "options"), [("NA", []), ("", []), ("null", []), ("-1", ["--ignore-index", "-1"])])
def test_missing_targets_stay_missing_beside_positive(cli, missing, options):
    known = np.arange(ROWS) % 8 > 0
    save("t.csv", p=P, status=np.where(known, np.where(Y, np.where(IDS % 2, "late", "Late "), "on time"), missing))
    found = cli(*ONE, "--positive", "late", *options)
    assert auc(found) == pytest.approx(roc_auc_score(Y[known], P[known]))
    assert "50 missing" in found.err


def test_none_is_an_answer_where_there_is_no_other(cli):
    save("t.csv", p=P, finding=np.where(Y, "Mass", "None"))
    assert auc(cli(*ONE, "--positive", "Mass")) == AUC


@pytest.mark.parametrize("stray", [-1e-9, 1.00001])
def test_a_rounding_error_leaves_probabilities_what_they_are(cli, stray):
    row = int(np.flatnonzero((stray > 1) == Y)[0])
    probs = np.where(np.arange(ROWS) == row, stray, P)
    save("t.csv", p=probs, y=Y)
    expected = pytest.approx(binary_nll(probs, Y))
    assert cli(*ONE).json["before"]["nll"] == expected
    assert cb.evaluate(probs, Y).before["nll"] == expected
    both = np.stack([1 - probs, probs], axis=1)
    for kind, scores in ((cb.PerLabelCalibration(), probs), (cb.DirichletCalibration(input_type="probs"), both)):
        np.testing.assert_allclose(kind.fit_transform(scores, Y), kind.fit_transform(scores.clip(0, 1), Y), atol=1e-5)


def test_one_wild_cell_among_probabilities_is_reported(cli):
    probs = np.r_[-1, P[1:]]
    save("t.csv", p=probs, y=Y)
    cli(*ONE, fails=["has -1", "--input-type"])
    with pytest.raises(ValueError, match="has -1"):
        cb.evaluate(probs, Y)


def test_a_file_has_one_decimal_mark(cli):
    save("t.csv", p=["1,234", *P[1:]], y=Y)
    cli(*ONE, fails=["'1,234' on line 2", "one decimal mark"])
    save("t.csv", score=[f"{int(2000 * p):,}" for p in P], y=Y)
    cli(*ONE, fails="thousands")


@pytest.mark.parametrize(("name", "encoding"), [("肺炎-{:04}.png", "utf-8"), ("Ü_{}", "utf-8"), ("é_{}", "cp1252")])
def test_ids_come_back_as_they_went_in(cli, name, encoding):
    ids = [name.format(row) for row in range(ROWS)]
    save("p.csv", encoding=encoding, id=ids, p=P)
    save("y.csv", shuffle=True, id=ids, y=Y)
    cli("fit", "p.csv", "y.csv", "-o", "cal.json")
    cli("apply", "cal.json", "p.csv", "-o", "out.csv")
    assert read("out.csv").id.tolist() == ids


def test_line_breaks_in_ids_and_names_are_kept(cli):
    ids = [f"a\r\n{row}\n \nb" for row in range(ROWS)]
    save("t.csv", id=ids, **{"p": P, "y": Y, "two\r\nlines": "x"})
    cli("fit", "t.csv", "t.csv", "-o", "cal.json")
    cli("apply", "cal.json", "t.csv", "-o", "out.csv")
    assert read("out.csv").id.tolist() == ids
    assert list(read("out.csv")) == ["id", "p", "y", "two\r\nlines"]


def test_an_open_quote_cannot_swallow_rows(cli):
    Path("t.csv").write_text(
        "p,y,note\n" + "".join(f"{p},{y},{chr(34) * (i == 300)}x\n" for i, (p, y) in enumerate(zip(P, Y, strict=True)))
    )
    cli(*ONE, fails="never closed")


def test_an_index_that_parquet_only_describes(cli):
    pd.DataFrame({"p": P}, pd.RangeIndex(1001, 1001 + ROWS, name="id")).to_parquet("p.parquet")
    pd.DataFrame({"y": Y[::-1]}, pd.RangeIndex(1000 + ROWS, 1000, -1, name="id")).to_parquet("y.parquet")
    found = cli("evaluate", "p.parquet", "y.parquet", "--json")
    assert auc(found) == AUC
    assert "joined by id" in found.err


def test_groups_by_column_pattern_or_table(cli):
    images = [f"{row // 4:08}_{row % 4:03}.png" for row in range(ROWS)]
    patients = [f"Pat{chr(0xA0) if row == 1 else ' '}{row // 4}" for row in range(ROWS)]
    save("t.csv", image=images, p=P, y=Y, patient=patients)
    save("sites.csv", shuffle=True, file=images, patient=np.arange(ROWS) // 4, site=np.arange(ROWS) // 40)
    for groups, count in (("patient", 100), ("^(.{8})", 100), ("sites.csv:patient", 100), ("sites.csv:site", 10)):
        assert cli(*ONE, "--groups", groups).json["units"] == count
    cli(*ONE, "--groups", "sites.csv", fails="sites.csv:COLUMN")
    cli(*ONE, "--groups", "^(x)", fails="finds no group")
    save("p.csv", image=images, p=P)
    save("y.csv", image=images, y=Y)
    cli(*TWO, "--groups", "patient", fails=["p.csv", "y.csv", "'patient'"])


def test_scores_from_0_to_90_are_the_same_in_python(cli):
    scores = np.rint(90 * P)
    save("p.csv", id=IDS, risk=scores)
    save("y.csv", id=IDS, y=Y)
    found = cli(*TWO)
    assert "as raw scores" in found.err
    assert found.json["before"] == cb.evaluate(scores, Y).before
    assert found.json["before"]["auc"] == pytest.approx(roc_auc_score(Y, scores))


def test_the_other_classes_probability(cli):
    save("t.csv", p=1 - P, y=Y)
    cli("fit", "t.csv", "t.csv", "-o", "cal.json", fails=["clearly below 0.5", "other class"])
    assert "other class" in cli(*ONE).err
    with pytest.raises(ValueError, match="other class"):
        cb.PerLabelCalibration().fit(1 - PROBS, TARGETS)
    save("t.csv", a_prob=1 - P, b_prob=PROBS[:, 1], c_prob=PROBS[:, 2], a=Y, b=TARGETS[:, 1], c=TARGETS[:, 2])
    assert "Warning: These labels have an AUC clearly below 0.5: a." in cli("fit", "t.csv", "t.csv", "-o", "c.json").err


@pytest.mark.parametrize("genre", ["Action|Drama|War", "a;b;c"])
def test_other_separators_inside_cells(cli, genre):
    pd.DataFrame({"genre": genre, "p": P, "y": Y}).to_csv("t.csv", index=False, quoting=2 * (";" in genre))
    assert auc(cli(*ONE)) == AUC


def test_the_delimiter_can_be_named(cli):
    pd.DataFrame({"p": P, "y": Y}).to_csv("t.csv", index=False, sep="^")
    cli(*ONE, fails="no column of scores")
    assert auc(cli(*ONE, "--delimiter", "^")) == AUC


def test_seven_thousand_columns(tmp_path):
    probs, targets = labelled(30, 7000)
    for name, values in (("p.csv", probs), ("y.csv", targets)):
        pd.DataFrame(values).add_prefix("c").to_csv(tmp_path / name, index_label="id")
    scores = cb.read_scores(tmp_path / "p.csv", tmp_path / "y.csv")
    np.testing.assert_array_equal(np.stack(list(scores.targets.values()), axis=1), targets)
    np.testing.assert_allclose(np.stack(list(scores.predictions.values()), axis=1), probs, rtol=1e-6)


@pytest.mark.parametrize("spelling", ["{:.2f}", "{:.18e}"])
def test_class_labels_written_as_floats(cli, spelling):
    logits, labels = problem((ROWS, 11))
    save("p.csv", **{f"p{index}": column for index, column in enumerate(softmax(logits, axis=1).T)})
    save("y.csv", label=[spelling.format(label) for label in labels])
    assert cli(*TWO).json["before"]["accuracy"] == pytest.approx((logits.argmax(1) == labels).mean())


def test_ids_that_became_floats(cli):
    save("p.csv", id=IDS * 1.0, p=P)
    save("y.csv", shuffle=True, id=IDS, y=Y)
    assert auc(cli(*TWO)) == AUC
    save("p.csv", id=np.r_[0.5, IDS[1:]], p=P)
    cli(*TWO, fails="are not in y.csv")


def test_features_beside_one_probability(cli):
    features = {"income": 900 * PROBS[:, 1], "balance": logit(PROBS[:, 2]), "sex": TARGETS[:, 1]}
    save("t.csv", **features, risk=P, churn=Y)
    cli("fit", "t.csv", "t.csv", "--target", "churn", "-o", "cal.json")
    assert auc(cli(*ONE, "--calibrator", "cal.json")) == AUC
    save("t.csv", **features, ratio=PROBS[:, 1], risk=P, churn=Y)
    cli(*ONE, "--target", "churn", fails="--columns")
    cli("apply", "cal.json", "t.csv", "-o", "out.csv")
    assert (read("out.csv") != read("t.csv")).any()[lambda changed: changed].index.tolist() == ["risk"]


def test_arrays_beside_tables(cli):
    logits, labels = problem((ROWS, 3))
    for name, array in {"one": P, "many": PROBS, "logits": logits, "y": Y}.items():
        np.save(f"{name}.npy", array)
    save("y.csv", id=IDS, y=Y)
    found = cli("evaluate", "one.npy", "y.csv", "--json")
    assert auc(found) == AUC
    assert "paired by position" in found.err
    save("p.csv", id=IDS, p=P)
    assert auc(cli("evaluate", "p.csv", "y.npy", "--json")) == AUC
    save("y.csv", id=IDS, a=Y, b=TARGETS[:, 1], c=TARGETS[:, 2])
    assert list(cli("fit", "many.npy", "y.csv", "-o", "cal.json", "--json").json["thresholds"]) == ["a", "b", "c"]
    cli("apply", "cal.json", "many.npy", "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), cb.load_calibrator("cal.json").transform(PROBS))
    save("y.csv", animal=np.array(["eel", "cat", "dog"])[labels])
    cli("evaluate", "logits.npy", "y.csv", fails="--names")
    found = cli("evaluate", "logits.npy", "y.csv", "--names", "eel,cat,dog", "--json").json
    assert found["before"]["accuracy"] == pytest.approx((logits.argmax(1) == labels).mean())


def test_names_for_numbered_classes(cli):
    logits, labels = problem((ROWS, 3))
    save("t.csv", p0=logits[:, 0], p1=logits[:, 1], p2=logits[:, 2], label=labels)
    cli("fit", "t.csv", "t.csv", "--names", "eel,cat", "-o", "cal.json", fails="--names")
    cli("fit", "t.csv", "t.csv", "--names", 'eel,"cat, wild",dog', "--method", "vs", "-o", "cal.json")
    found = cli(*ONE, "--calibrator", "cal.json").json
    assert [row["class"] for row in found["per_class"]] == ["eel", "cat, wild", "dog"]
    cli("apply", "cal.json", "t.csv", "-o", "out.csv")
    np.testing.assert_allclose(
        pd.read_csv("out.csv").iloc[:, :3], cb.VectorScaling().fit_transform(logits, labels), atol=1e-5
    )


def test_models_named_by_numbers(cli):
    save("p.csv", **{"1400": P, "1300": PROBS[:, 1], "1200": PROBS[:, 2]})
    save("y.csv", y=Y)
    assert cli("blend", "p.csv", "--labels", "y.csv", "--json").json["aucs"]["1400"] == AUC


def test_percentages(cli):
    save("t.csv", p=[f"{100 * p:.0f}%" for p in P], y=Y)
    assert cli(*ONE).json["before"]["nll"] == pytest.approx(binary_nll(P.round(2), Y))


def test_a_key_of_two_columns(cli):
    key = {"patient": np.arange(ROWS) // 20, "visit": np.arange(ROWS) % 20}
    save("p.csv", **key, p=P)
    save("y.csv", shuffle=True, **key, y=Y)
    cli(*TWO, fails="--id")
    assert auc(cli(*TWO, "--id", "patient,visit")) == AUC


def test_labels_in_a_workbook(cli):
    save("p.csv", id=IDS, p=P)
    labels = pd.DataFrame({"id": IDS, "y": Y == 1}).iloc[SHUFFLED]
    labels.to_excel("y.xlsx", index=False, startrow=2, startcol=1)
    assert auc(cli("evaluate", "p.csv", "y.xlsx", "--json")) == AUC
    with pd.ExcelWriter("y.xlsx") as book:
        labels.assign(y=~labels.y).to_excel(book, sheet_name="old", index=False)
        labels.to_excel(book, sheet_name="new", index=False)
    cli("evaluate", "p.csv", "y.xlsx", fails=["old, new", "--sheet"])
    assert auc(cli("evaluate", "p.csv", "y.xlsx", "--sheet", "new", "--json")) == AUC


def test_data_frames_match_names_as_files_do():
    names = ["Edema", "Pleural Effusion", "Mass"]
    scores = pd.DataFrame(PROBS, columns=["prob_Edema", "pleural_effusion_oof", "predMass"])
    targets = pd.DataFrame(TARGETS, columns=names).iloc[:, ::-1]
    calibrator = cb.PerLabelCalibration().fit(scores, targets)
    assert calibrator.label_names_ == tuple(names)
    wider = scores.iloc[:, ::-1].assign(Edema=Y)
    expected = cb.PerLabelCalibration().fit_transform(PROBS, TARGETS)
    pd.testing.assert_frame_equal(
        calibrator.transform(wider), wider.assign(**dict(zip(scores, expected.T, strict=True)))
    )
    macro = pytest.approx(roc_auc_score(TARGETS, PROBS))
    assert cb.multilabel_auc(targets, scores)[0] == macro
    assert cb.evaluate(scores, targets, cross_fit=True, calibrator=calibrator).before["auc"] == macro


def test_a_small_file_that_unpacks_past_the_limit_is_refused_early(cli, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20 * 10**9))
    Path("t.csv.gz").write_bytes(gzip.compress(b"0.5,1\n" * 1_500_000) * 1000)
    unpacked, ordinary = [], gzip.GzipFile.read
    monkeypatch.setattr(gzip.GzipFile, "read", lambda file, size: unpacked.append(size) or ordinary(file, size))
    cli("evaluate", "t.csv.gz", "t.csv.gz", fails=["would need", "20.0 GB of memory is free"])
    assert sum(unpacked) < 10**8


def test_reading_shows_progress(tmp_path, monkeypatch):
    from calibrant.core import progress

    monkeypatch.setattr("calibrant.io.formats.text._BLOCK_BYTES", 1)
    pd.DataFrame({"p": np.tile(P, 20), "y": np.tile(Y, 20)}).to_csv(tmp_path / "t.csv", index=False)
    steps = []
    token = progress.display.set(lambda items, title, total: (steps.append(title) or item for item in items))
    cb.read_scores(tmp_path / "t.csv", tmp_path / "t.csv")
    progress.display.reset(token)
    assert steps.count("Reading") > 10


@pytest.mark.parametrize(
    "command",
    [
        "fit t.csv t.csv -o x.json --upsample",
        "fit t.csv t.csv -o x.json --reduce-zero-label",
        "fit t.csv t.csv -o x.json --no-check-axes",
        "fit t.csv t.csv -o x.json --key a",
        "fit t.csv t.csv -o x.json --sheet a",
        "fit t.csv t.csv -o x.json --no-per-label --method platt",
        "evaluate t.csv t.csv --background 1",
        "apply cal.json t.csv -o x.csv --dtype float16",
        "apply cal.json t.csv -o x.csv --spacing 1,1",
        "apply cal.json t.csv -o x.csv --like .",
        "apply cal.json t.csv -o x.csv --id p",
    ],
)
def test_an_option_that_cannot_apply_is_refused(cli, command):
    save("t.csv", p=P, y=Y)
    cli("fit", "t.csv", "t.csv", "-o", "cal.json")
    cli(*command.split(), fails=["appl", next(word for word in command.split() if word.startswith("--"))])


def test_a_calibrator_finds_its_own_column_in_files_and_in_data_frames(cli):
    save("t.csv", id=IDS, prob_1=P, Churn=np.where(Y, "left", "stayed"))
    cli("fit", "t.csv", "t.csv", "--positive", "left", "-o", "cal.json")
    assert "yes for left and no for stayed" in cli(*ONE, "--calibrator", "cal.json").err
    calibrator, frame = cb.load_calibrator("cal.json"), pd.DataFrame({"prob_1": P, "Churn": Y})
    pd.testing.assert_frame_equal(calibrator.transform(frame), frame.assign(prob_1=calibrator.transform(P)))
    with pytest.warns(cb.CalibrationWarning, match="same data"):
        assert cb.evaluate(frame, frame, calibrator).before["auc"] == AUC
    with pytest.raises(ValueError, match="like targets"):
        calibrator.transform(frame.rename(columns={"prob_1": "other"}))
    for columns in ({"prob_0": 1 - P}, {"utilization": P}, {"Churn": Y}, {"Churn_x": P, "Churn_y": Y}):
        save("new.csv", id=IDS, **columns)
        cli("apply", "cal.json", "new.csv", "-o", "out.csv", fails="--columns")
    save("new.csv", id=IDS, prediction=P)
    cli("apply", "cal.json", "new.csv", "-o", "out.csv")
    save("new.csv", id=IDS, prob_1=logit(P))
    cli("apply", "cal.json", "new.csv", "-o", "out.csv", fails="fitted on probabilities")


def test_cells_that_list_findings_or_say_unknown(cli):
    save("t.csv", p=P, findings=np.where(Y, np.where(IDS % 2, "Edema", "Mass|Edema"), "No Finding"))
    assert auc(cli(*ONE, "--positive", "Edema")) == AUC
    save("t.csv", p=P, churn=np.where(IDS % 9, np.where(Y, "Yes", "No"), "Unknown"))
    cli(*ONE, fails=["'Unknown' on line", "--missing"])
    assert auc(cli(*ONE, "--missing", "unknown")) == pytest.approx(roc_auc_score(Y[IDS % 9 > 0], P[IDS % 9 > 0]))


def test_ignore_index_is_a_value_of_the_table_and_not_a_position(cli):
    logits, labels = problem((ROWS, 3))
    known = IDS % 9 > 0
    save("t.csv", p1=logits[:, 0], p2=logits[:, 1], p3=logits[:, 2], grade=np.where(known, labels + 1, 0))
    found = cli("fit", "t.csv", "t.csv", "--ignore-index", "0", "--method", "ts", "-o", "cal.json", "--json").json
    assert found["nll_after"] == pytest.approx(
        cb.TemperatureScaling().fit(logits[known], labels[known]).result_.nll_after
    )
    assert cli(*ONE, "--calibrator", "cal.json").json["count"] == known.sum()


def test_a_percent_sign_is_needed_throughout(cli):
    save("t.csv", p=["45.1", *(f"{100 * p:.1f}%" for p in P[1:])], y=Y)
    cli(*ONE, fails="'45.1' on line 2")


def test_an_array_beside_a_table_follows_the_rules_for_arrays(cli):
    save("y.csv", y=Y)
    np.savez("z.npz", logits=9 * P)
    assert "as logits" in cli("evaluate", "z.npz", "y.csv").err
    np.save("hard.npy", np.uint8(P > 0.5))
    cli("evaluate", "hard.npy", "y.csv", fails="uint8")
