"""The figures that the product promises on real model outputs."""

import runpy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import POINTWISE, SHARED, binary_nll, hippocampus, needs_shared, nll, raw_nll
from scipy.ndimage import gaussian_filter
from sklearn.metrics import f1_score

import calibrant as cb

pytestmark = needs_shared
# Held-out NLL: probmetrics' SMS, and the best of the peers.
CLASSIFIERS = {
    "agnews_gpt2": (0.7038, 0.6948),
    "iemocap_wav2vec_pt": (0.8312, 0.8308),
    "pathmnist_resnet50": (0.1297, 0.1184),
    "cifar10_resnet-20": (0.2412, 0.2412),
    "cifar100_resnet-20": (1.1327, 1.1317),
}


def test_hippocampus_from_the_command_line(cli):
    folder = SHARED / "hippocampus"
    cli("fit", folder / "calibration/logits", folder / "calibration/labels", "--method", "cmsap", "-o", "cal.json")
    cli("apply", "cal.json", folder / "test/logits", "-o", "out")
    found = cli("evaluate", folder / "test/logits", folder / "test/labels", "--calibrator", "cal.json", "--json").json
    assert found["before"]["nll"] == pytest.approx(0.06101, abs=1e-5)
    assert found["after"]["nll"] <= 0.0458
    assert found["changed"] == 0
    assert cli("evaluate", "out", folder / "test/labels", "--json").json["before"] == pytest.approx(found["after"])


def test_spatial_scaling_on_the_hippocampus():
    auto = cb.AutoCalibrator().fit(hippocampus("calibration"))
    assert isinstance(auto.best_, cb.SpatialScaling)
    for calibrator in (auto, cb.SpatialScaling().fit(hippocampus("calibration"))):
        kept = cb.evaluate(hippocampus("test"), calibrator=calibrator)
        assert kept.after["nll"] <= 0.0385
        assert kept.after["ece"] <= 0.0024
        assert kept.changed == 0
    free = cb.evaluate(
        hippocampus("test"), calibrator=cb.SpatialScaling(preserve=None).fit(hippocampus("calibration"))
    ).after
    assert free["nll"] <= 0.0360
    assert free["ece"] <= 0.001
    assert free["dice"] >= 0.845


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers(name):
    logits, labels = (np.load(SHARED / "classifiers" / f"{name}.npz")[key] for key in ("logits", "labels"))

    def held_out(calibrator):
        return nll(calibrator.fit(logits[::2], labels[::2]).transform(logits[1::2]), labels[1::2])

    assert all(held_out(method()) < raw_nll(logits[1::2], labels[1::2]) for method in POINTWISE)
    assert held_out(cb.MatrixScaling()) < 1.01 * CLASSIFIERS[name][0]
    assert held_out(cb.AutoCalibrator(preserve=None)) < 1.01 * CLASSIFIERS[name][1]


def load_classifier(name):
    """Return the fitting rows and the test rows, each as logits and labels."""
    data = np.load(SHARED / "classifiers" / f"{name}.npz")
    logits = data["logits"].astype(np.float32)
    return (logits[::2], data["labels"][::2]), (logits[1::2], data["labels"][1::2])


@pytest.mark.parametrize(
    ("name", "max_nll", "preserves_argmax"),
    [("agnews_gpt2", 0.69, False), ("pathmnist_resnet50", 0.115, False), ("iemocap_wav2vec_pt", 0.84, True)],
)
def test_default_on_classifiers_with_and_without_a_masked_class(name, max_nll, preserves_argmax):
    train, (logits, labels) = load_classifier(name)
    calibrator = cb.AutoCalibrator().fit(*train)
    assert nll(calibrator.transform(logits), labels) <= max_nll
    assert (calibrator.predict(logits) == logits.argmax(axis=1)).all() == preserves_argmax
    logits[:, 3] = -1e4
    is_present = labels != 3
    probs = calibrator.transform(logits[is_present])
    assert not probs[:, 3].any()
    assert nll(probs, labels[is_present]) <= raw_nll(logits[is_present], labels[is_present])


@pytest.mark.filterwarnings("ignore:No target has class")
def test_default_on_few_easy_and_duplicated_cifar_rows():
    (logits, labels), test = load_classifier("cifar10_resnet-20")

    def compute_test_nll(calibrator, rows):
        return nll(calibrator.fit(logits[rows], labels[rows]).transform(test[0]), test[1])

    easy_rows = np.flatnonzero(logits.argmax(axis=1) == labels)[:500]
    for calibrator in (cb.TemperatureScaling(), cb.AutoCalibrator()):
        assert compute_test_nll(calibrator, easy_rows) <= 1.03 * raw_nll(*test)
    for rows in (np.arange(300).repeat(5), *np.arange(800).reshape(8, 100)):
        assert compute_test_nll(cb.AutoCalibrator(), rows) <= 1.03 * compute_test_nll(cb.TemperatureScaling(), rows)


@pytest.mark.filterwarnings("ignore:The scores of these labels")
@pytest.mark.parametrize("method", ["platt", "auto"])
def test_ecg_labels(method):
    data = np.load(SHARED / "ptbxl.npz")
    probs, labels = (
        pd.read_csv(SHARED / "ecg" / name, index_col=0).to_numpy() for name in ("model_1.csv", "labels.csv")
    )
    sets = [
        (*(data[key] for key in ("val_probs", "val_labels", "test_probs", "test_labels")), 0.0570),
        (probs[::2], labels[::2], probs[1::2], labels[1::2], 0.0185),
    ]
    for train, train_labels, test, test_labels, most in sets:
        result = cb.PerLabelCalibration(method).fit(train, train_labels).transform(test)
        assert binary_nll(result, test_labels) <= most
        assert cb.multilabel_auc(test_labels, result) == cb.multilabel_auc(test_labels, test)


def test_the_verdict_owns_up_on_the_retina_and_under_noise(tmp_path):
    folder = SHARED / "retina"
    cases = cb.read_cases(folder / "maps", folder / "rater_1", folder / "masks")
    found = cb.evaluate(cases[1::2], calibrator=cb.AutoCalibrator(input_type="probs").fit(cases[::2]))
    assert (found.verdict, "ece" in found.worse) == ("better", True)
    predict, rng = SimpleNamespace(**runpy.run_path(SHARED / "networks/predict.py")), np.random.default_rng(0)
    net, scans = predict.network("hippocampus"), predict.splits("hippocampus")["test"][:20]
    predict.write(net, "hippocampus", scans, tmp_path, lambda scan: scan + rng.standard_normal(scan.shape))
    noisy = cb.read_cases(tmp_path / "logits", tmp_path / "labels")
    calibrator = cb.AutoCalibrator().fit(hippocampus("calibration"))
    assert "still miscalibrated: they are over-confident" in cb.evaluate(noisy, calibrator=calibrator).sentence
    assert not cb.evaluate(hippocampus("test"), calibrator=calibrator).miscalibration


def test_default_is_near_temperature_scaling_under_strong_blur(tmp_path):
    predict = SimpleNamespace(**runpy.run_path(SHARED / "networks/predict.py"))
    scans = predict.splits("hippocampus")["test"][:8]
    predict.write(predict.network("hippocampus"), "hippocampus", scans, tmp_path, lambda x: gaussian_filter(x, 1.5))
    blurred = cb.read_cases(tmp_path / "logits", tmp_path / "labels")
    default_nll, temperature_nll = (
        cb.evaluate(blurred, calibrator=calibrator).after["nll"]
        for calibrator in (
            cb.AutoCalibrator().fit(hippocampus("calibration")),
            cb.TemperatureScaling().fit(hippocampus("calibration")),
        )
    )
    assert default_nll <= 1.1 * temperature_nll


@pytest.fixture(scope="module")
def stroke_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    runpy.run_path(SHARED / "networks/predict.py")["write_stroke"](directory)
    return directory / "stroke"


@pytest.mark.parametrize(("network", "reference_nll"), [("logits", 0.02388), ("weak_logits", 0.03213)])
def test_stroke_commands_without_options(network, reference_nll, stroke_directory, cli):
    calibration = stroke_directory / "calibration"
    test = stroke_directory / "test"
    cli("fit", calibration / network, calibration / "labels", "-o", "cal.json")
    result = cli("evaluate", test / network, test / "labels", "--calibrator", "cal.json", "--json").json
    assert result["after"]["nll"] <= 1.01 * reference_nll
    assert result["verdict"] == "better"
    assert result["changed"] == 0


def test_loan_blends(cli):
    def blended(*names):
        oof, test = ([SHARED / "loan" / f"{part}_{name}.csv" for name in names] for part in ("oof", "test"))
        said = cli(
            "blend", *oof, "--labels", SHARED / "loan/train_labels.csv", "--test", *test[::-1], "-o", "sub.csv"
        ).out
        both = pd.read_csv("sub.csv").merge(pd.read_csv(SHARED / "loan/test_labels.csv"), on="id")
        return said, both["loan_status_x"].to_numpy(), both["loan_status_y"].to_numpy()

    said, probs, labels = blended("gbm", "gbm_balanced", "linear", "mlp", "trees")
    assert cb.multilabel_auc(labels, probs)[0] >= 0.950
    assert binary_nll(probs, labels) <= 0.158
    assert "best single model, gbm " in said
    assert "within noise" in said
    _, probs, labels = blended("gbm_balanced", "mlp", "trees")
    assert cb.expected_calibration_error(np.c_[1 - probs, probs], labels) < 0.01
    assert cb.evaluate(probs, labels).before["ece"] < 0.01


@pytest.mark.filterwarnings("ignore:The scores of these labels")
@pytest.mark.parametrize(
    ("fitted", "scored", "least"), [("val", "test", (0.365, 0.675)), ("test", "val", (0.356, 0.63))]
)
def test_ecg_decisions(fitted, scored, least):
    data = np.load(SHARED / "ptbxl.npz")
    calibrator = cb.PerLabelCalibration().fit(data[f"{fitted}_probs"], data[f"{fitted}_labels"])
    chosen = calibrator.predict(data[f"{scored}_probs"])
    assert f1_score(data[f"{scored}_labels"], chosen, average="macro") >= least[0]
    assert f1_score(data[f"{scored}_labels"], chosen, average="micro") >= least[1]


@pytest.mark.parametrize("metric", ["nll", "auc"])
def test_blends_are_as_good_as_the_best_simple_kind(metric):
    probs, labels = (np.load(SHARED / "automl.npz")[key] for key in ("probs", "labels"))
    blended = cb.Blend(metric=metric).fit(probs[::2], labels[::2]).transform(probs[1::2])
    assert binary_nll(blended, labels[1::2]) <= 1.002 * 0.2765
    assert cb.multilabel_auc(labels[1::2], blended)[0] >= 0.9282 - 0.0002
    seeds = {seed: pd.read_csv(SHARED / f"ecg/model_{seed}.csv", index_col=0) for seed in range(1, 6)}
    labels = pd.read_csv(SHARED / "ecg/labels.csv", index_col=0)
    blend = cb.Blend(metric=metric).fit({seed: own[::2] for seed, own in seeds.items()}, labels[::2])
    blended = blend.transform({seed: own[1::2] for seed, own in seeds.items()})
    assert binary_nll(blended, labels[1::2].to_numpy()) <= 1.002 * 0.0179
