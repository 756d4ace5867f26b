"""Tables as people save them, through the command line."""

import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import files_under, labelled, problem
from scipy.special import softmax

import calibrant as cb
from calibrant.demo.synthetic import models

NAMES = ["Œdème", "pleural effusion", "AF"]
PROBS, TARGETS = labelled(400, 3)
IDS = pd.Index([f"{row:04}" for row in range(400)], name="id")
SCORES, TRUTH = pd.DataFrame(PROBS, IDS, NAMES), pd.DataFrame(TARGETS, IDS, NAMES)
EXPECTED = cb.PerLabelCalibration().fit(SCORES, TRUTH)
FIT = ("fit", "oof.csv", "labels.csv", "--method", "platt", "-o", "cal.json", "--json")


@pytest.fixture
def clean(cli):
    SCORES.to_csv("oof.csv")
    TRUTH.sample(frac=1, random_state=0).to_csv("labels.csv")


def read(path, **options):
    return pd.read_csv(path, dtype={"id": str}, **options)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("cp1252"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: "".join(
            f"{n};" * (n > 0) + f"{line.replace(',', ';')}\n" for n, line in enumerate(text.splitlines())
        ).encode(),
        lambda text: f"Results, March\n\n{text}\n\n".encode(),
        lambda text: f"Results,,,\n,,,\n{text},,,\n".encode(),
        lambda text: text.replace("\n0007", "\n\n  \n0007").replace(",", " , ").encode(),
        lambda text: re.sub(r"[^,\n]+", lambda cell: f'"{cell[0]}"', text).encode(),
        lambda text: "".join(
            f"{index - 1 if index else ''},{line}\n" for index, line in enumerate(text.splitlines())
        ).encode(),
        lambda text: re.sub(r"(?m),1(?=,|$)", ",Yes", re.sub(r"(?m),0(?=,|$)", ",FALSE", text)).encode(),
    ],
)
def test_files_as_people_save_them(cli, clean, resave):
    for path in map(Path, ("oof.csv", "labels.csv")):
        path.write_bytes(resave(path.read_text()))
    assert cli(*FIT).json["thresholds"] == pytest.approx(EXPECTED.thresholds_, rel=1e-9)


@pytest.mark.parametrize("name", ["a [1] it's *.tsv", "b.csv.gz", "c.parquet"])
def test_apply_keeps_format_ids_order_and_other_columns(cli, clean, name):
    cli(*FIT)
    table = SCORES[::-1].add_prefix("pred_").reset_index().assign(fold=3, **{'a "b"; --': "x, y"}, AF=TARGETS[::-1, 2])
    separator = "\t" if "tsv" in name else ","
    table.to_parquet(name) if "parquet" in name else table.to_csv(name, sep=separator, index=False)
    for options, expected in (([], EXPECTED.transform(PROBS)), (["--decisions"], EXPECTED.predict(PROBS))):
        cli("apply", "cal.json", name, "-o", "out", *options)
        written = pd.read_parquet(f"out/{name}") if "parquet" in name else read(f"out/{name}", sep=separator)
        table.iloc[:, 1:4] = expected[::-1]
        pd.testing.assert_frame_equal(written, table, check_dtype=False, rtol=1e-9)
    assert "gz" not in name or gzip.decompress(Path("out", name).read_bytes()).count(b"\n") == 401


def test_affixes_folds_copies_extra_rows_and_groups(cli):
    scores = SCORES.rename(columns=lambda name: f" {name.upper().replace(' ', '_')}_oof").assign(
        fold=np.arange(400) % 5, AF=TRUTH.AF
    )
    scores.assign(age=np.arange(400) / 3).to_csv("oof.csv")
    pd.concat([TRUTH, TRUTH.rename(index="x{}".format)]).assign(sex=1, patient=np.arange(800) // 4, other=0).to_csv(
        "labels.csv"
    )
    assert cli(*FIT).json["thresholds"] == pytest.approx(EXPECTED.thresholds_)
    found = cli("evaluate", "oof.csv", "labels.csv", "--groups", "patient", "--calibrator", "cal.json", "--json")
    assert (found.json["units"], found.json["self_graded"]) == (100, True)
    assert "--cross-fit" in found.err


def test_scores_and_targets_in_one_file_and_no_ids(cli):
    pd.concat([SCORES.add_prefix("prob_"), TRUTH], axis=1).to_csv("oof.csv", index=False)
    TRUTH.to_csv("labels.csv", index=False)
    for labels in ("oof.csv", "labels.csv"):
        assert cli(*FIT[:2], labels, *FIT[3:]).json["thresholds"] == pytest.approx(EXPECTED.thresholds_)


def test_empty_and_uncertain_targets(cli, clean):
    holed = TRUTH.astype(float)
    holed.iloc[::5, 0], holed.iloc[3, 1] = np.nan, -1
    holed.to_csv("labels.csv")
    cli(*FIT, fails=["'pleural effusion' has -1", "--ignore-index -1"])
    assert cli(*FIT, "--ignore-index", "-1").json["thresholds"] == pytest.approx(
        cb.PerLabelCalibration(ignore_index=-1).fit(SCORES, holed).thresholds_
    )


@pytest.mark.parametrize(
    ("classes", "prefix"),
    [
        (["cat", "dog", "eel"], "prob_"),
        ([0, 1, 2], "class_"),
        ([3, 1, 2], ""),
        (["No", "Yes"], ".pred_"),
        (["Low", "Very_Low"], "Status_"),
    ],
)
def test_one_of_k(cli, classes, prefix):
    logits, labels = problem((400, len(classes)))
    probs = softmax(logits, axis=1)
    pd.DataFrame(probs, IDS, [f"{prefix}{name}" for name in classes]).to_csv("oof.csv")
    pd.DataFrame({"species": np.array(classes)[labels], "weight": PROBS[:, 0]}, IDS)[::-1].to_csv("labels.csv")
    cli("fit", "oof.csv", "labels.csv", "--method", "dc", "-o", "cal.json")
    cli("apply", "cal.json", "oof.csv", "-o", "out.csv")
    np.testing.assert_allclose(
        read("out.csv").iloc[:, 1:], cb.DirichletCalibration(input_type="probs").fit_transform(probs, labels), atol=1e-5
    )
    assert cli("evaluate", "oof.csv", "labels.csv", "--calibrator", "cal.json", "--json").json["verdict"] == "better"


def test_a_lone_score_never_takes_a_feature_for_its_target(cli):
    SCORES["AF"].to_csv("oof.csv", header=["pred"])
    pd.DataFrame({"sex": TARGETS[:, 0], "disease": np.where(TARGETS[:, 2], "Presence", "Absence")}, IDS).to_csv(
        "labels.csv"
    )
    cli(*FIT, fails="sex, disease?")
    cli(*FIT, "--target", "disease", fails="--positive VALUE")
    threshold = cli(*FIT, "--target", "disease", "--positive", "Presence").json["thresholds"]["disease"]
    assert threshold == pytest.approx(cb.PerLabelCalibration().fit(PROBS[:, 2], TARGETS[:, 2]).thresholds_["label_0"])
    assert cli(
        "evaluate", "oof.csv", "labels.csv", "--calibrator", "cal.json", "--positive", "Presence", "--json"
    ).json["self_graded"]


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"image": IDS[::-1] + ".jpg"}, {"image_name": "x" + IDS}),
        (
            {"user": np.arange(400)[::-1] // 20, "item": np.arange(400) % 20},
            {"user": np.arange(400) // 20, "item": np.arange(400) % 20},
        ),
        ({"": np.arange(400)}, {"id": np.arange(400)[::-1]}),
    ],
)
def test_rows_with_an_identity_are_never_paired_by_position(cli, own, other):
    SCORES.assign(**own).to_csv("oof.csv", index=False)
    TRUTH.assign(**other).to_csv("labels.csv", index=False)
    cli(*FIT, fails="--id none")
    assert cli(*FIT, "--id", "none").json["thresholds"] == pytest.approx(EXPECTED.thresholds_)


def test_logits_in_tables(cli, clean):
    np.log(SCORES / (1 - SCORES)).to_csv("logits.csv")
    cli("fit", "logits.csv", "labels.csv", "-o", "cal.json")
    cli("apply", "cal.json", "oof.csv", "-o", "out.csv", fails="probabilities")
    cli("evaluate", "oof.csv", "labels.csv", "--calibrator", "cal.json", fails="probabilities")
    Path("logits.csv").write_text(Path("logits.csv").read_text().replace("AF", "FA"))
    cli("fit", "logits.csv", "labels.csv", "-o", "cal.json", fails="FA")


def test_one_hot_columns_are_one_class_of_several(cli):
    logits, labels = problem((400, 3))
    pd.DataFrame(softmax(logits, axis=1), IDS, NAMES).to_csv("oof.csv")
    pd.DataFrame(np.eye(3, dtype=int)[labels], IDS, NAMES).to_csv("labels.csv")
    cli("fit", "oof.csv", "labels.csv", "-o", "cal.json")
    cli("apply", "cal.json", "oof.csv", "-o", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv")[NAMES].sum(axis=1), 1, atol=1e-6)
    pd.DataFrame(logits, IDS, NAMES).to_csv("logits.csv")
    pd.DataFrame(1 / (1 + np.exp(-logits)), IDS, NAMES).to_csv("sigmoids.csv")
    assert not cb.read_scores("logits.csv", "labels.csv").per_label
    assert cb.read_scores("sigmoids.csv", "labels.csv").per_label
    assert cb.read_scores("oof.csv", "labels.csv", per_label=True).per_label
    found = cli("fit", "oof.csv", "labels.csv", "--method", "ts", "-o", "cal.json", "--json").json
    assert found["nll_after"] == pytest.approx(cb.TemperatureScaling().fit(logits, labels).result_.nll_after, rel=1e-4)


def edit_line(number, change):
    return lambda text: "\n".join(
        change(line) if index == number else line for index, line in enumerate(text.split("\n"), 1)
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (edit_line(5, lambda line: line + ",0.5"), ["line 5"]),
        (edit_line(2, lambda line: line[:10]), ["line 2"]),
        (lambda text: "Title\n\n" + edit_line(399, lambda line: line[:10])(text), ["line 401"]),
        (lambda text: text.replace("\n", ",1\n").replace(",1\n", "\n", 3), ["line 4"]),
        (edit_line(9, lambda line: "\n" + line.replace("0.", "oops", 1)), ["oops", "line 10", "Œdème"]),
        (edit_line(9, lambda line: "0007,,0.1,0.1"), ["empty cell", "line 9"]),
        (edit_line(9, lambda line: "0001" + line[4:]), ["duplicate ids", "0001"]),
        (edit_line(9, lambda line: "7" + line[4:]), ["are not in labels.csv: 7"]),
        (edit_line(9, lambda line: "0007,1.5,0.1,0.1"), ["1.5"]),
        (lambda text: re.sub(r"(?m),0[^,]*$", ",", text), ["'AF'", "empty cell"]),
        (lambda text: text.replace("AF", "FA"), ["FA"]),
        (lambda text: text.replace("AF", "Œdème"), ["more than one column"]),
        (lambda text: text.split("\n", 1)[1], ["no header"]),
        (lambda text: text.split("\n")[0], ["no row"]),
        (lambda text: "", ["empty"]),
        (lambda text: "PK\3\4\0\0\0\1" * 9, ["not text"]),
        (lambda text: re.sub(r"(?m)^[^,]*,", "", text), ["id column", "--id none"]),
    ],
)
def test_a_broken_file_gets_its_cause_and_no_output(cli, clean, change, words):
    Path("oof.csv").write_text(change(Path("oof.csv").read_text()))
    cli(*FIT, fails=words)
    assert files_under(".") == ["labels.csv", "oof.csv"]


@pytest.fixture
def competition(cli):
    scores, targets = models(3000, 3, 0)
    frame = pd.DataFrame(scores, pd.Index(np.arange(3000) + 10, name="id"), ["gbm", "gbm_2", "mlp"])
    pd.DataFrame({"income": scores[:, 0] * 9, "default": targets}, frame.index)[:2000].to_csv("train.csv")
    for seed, name in enumerate(frame):
        frame[name][:2000].sample(frac=1, random_state=seed).to_csv(f"oof_{name}.csv", header=["pred"])
        frame[name][2000:].sample(frac=1, random_state=seed).to_csv(f"{name}_test.csv", header=["pred"])
    return frame, targets


OOF, TEST = ["oof_gbm.csv", "oof_gbm_2.csv", "oof_mlp.csv"], ["mlp_test.csv", "gbm_test.csv", "gbm_2_test.csv"]


def test_blend_pairs_models_by_name_and_rows_by_id(cli, competition):
    frame, targets = competition
    found = cli(
        "blend", *OOF, "--labels", "train.csv", "--test", *TEST, "-o", "sub.csv", "--save", "blend.json", "--json"
    ).json
    # Folds follow the row order, which is that of the first file.
    rows = frame.index.get_indexer(pd.read_csv(OOF[0])["id"])
    expected = cb.Blend().fit(frame.iloc[rows], targets[rows])
    written = pd.read_csv("sub.csv", index_col="id")
    assert found["weights"] == pytest.approx(expected.weights_, abs=1e-6)
    assert list(written) == ["default"]
    np.testing.assert_allclose(
        written["default"], cb.load_calibrator("blend.json").transform(frame.loc[written.index]), rtol=1e-9
    )
    cli("apply", "blend.json", *TEST, "-o", "again.csv")
    assert Path("again.csv").read_text() == Path("sub.csv").read_text()
    pd.read_csv(OOF[1]).merge(pd.read_csv("train.csv")[["id", "default"]]).to_csv(OOF[1], index=False)
    for options in (["--labels", OOF[1]], ["--target", "default"]):
        assert cli("blend", *OOF, *options, "--json").json["weights"] == found["weights"]


def test_one_table_with_a_column_for_each_model(cli, competition):
    frame, targets = competition
    frame[:2000].to_csv("oof.csv")
    frame[2000:].iloc[:, ::-1].to_csv("test.csv")
    cli("blend", "oof.csv", "--labels", "train.csv", "--test", "test.csv", "-o", "sub.csv")
    expected = cb.Blend().fit(frame[:2000], targets[:2000]).transform(frame[2000:])
    np.testing.assert_allclose(pd.read_csv("sub.csv")["default"], expected, rtol=1e-9)


def test_blend_without_labels(cli, competition):
    cli("blend", *TEST[:2], "--weights", "0.99,0.01", "--reference", "gbm", "--bins", "50", "-o", "sub.csv")
    expected = cb.RankBlend([0.99, 0.01], reference="gbm", n_bins=50).fit_transform(
        competition[0][2000:][["mlp", "gbm"]]
    )
    np.testing.assert_allclose(pd.read_csv("sub.csv", index_col="id")["pred"].sort_index(), expected, rtol=1e-9)


def test_a_model_or_an_id_on_one_side_only(cli, competition):
    command = ("blend", *OOF, "--labels", "train.csv", "-o", "sub.csv", "--save", "blend.json", "--test")
    cli(*command, *TEST[:2], fails=["no file for the model gbm_2", "mlp, gbm"])
    Path(TEST[1]).write_text(Path(TEST[1]).read_text() + "99999,0.5\n")
    cli(*command, *TEST, fails="99999")
    assert not Path("sub.csv").exists()
    assert not Path("blend.json").exists()
