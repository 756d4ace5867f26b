"""Blends on untidy input: masks, outliers, absent classes, few, easy and duplicate rows, and edited files."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from helpers import binary_nll, draw, nll
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import calibrant as cb

NOISE_SCALES = {"a": 0.7, "b": 1.0, "c": 1.3}
MASK_VALUES = [-np.inf, -1e4, np.finfo(np.float64).min]
for_both_blends = pytest.mark.parametrize("blend_class", [cb.Blend, cb.RankBlend])
for_both_tasks = pytest.mark.parametrize("class_count", [1, 4], ids=["binary", "multiclass"])
ignore_rare_labels = pytest.mark.filterwarnings("ignore::calibrant.core.errors.RareLabelWarning")


def make_logits(row_count, class_count, seed):
    """Return three models' logits and the targets. A `class_count` of 1 means one binary label."""
    rng = np.random.default_rng(seed)
    true_logits = 2.5 * rng.standard_normal((row_count, class_count))
    if class_count == 1:
        true_logits = true_logits[:, 0] - 1
        targets = (rng.random(row_count) < expit(true_logits)).astype(int)
    else:
        targets = draw(true_logits, rng)
    noise = {name: scale * rng.standard_normal(true_logits.shape) for name, scale in NOISE_SCALES.items()}
    return {name: true_logits + values for name, values in noise.items()}, targets


def to_probabilities(models):
    return {name: softmax(logits, axis=1) if logits.ndim > 1 else expit(logits) for name, logits in models.items()}


def compute_plain_mean(models):
    return np.mean(list(to_probabilities(models).values()), axis=0)


def compute_nll(probs, targets):
    return nll(probs, targets) if probs.ndim > 1 else binary_nll(probs, targets)


def select_rows(models, rows):
    return {name: scores[rows] for name, scores in models.items()}


def draw_wrong_cells(targets, class_count, fraction):
    is_wrong = targets == 0 if class_count == 1 else targets[:, None] != np.arange(class_count)
    return is_wrong & (np.random.default_rng(0).random(is_wrong.shape) < fraction)


def mask_cells(models, is_masked, value):
    return {name: np.where(is_masked, value, logits) for name, logits in models.items()}


def make_separable_scores(row_count, class_count, mean, standard_deviation, seed):
    """Return two models' scores, which lie around `mean` for a true label and around `-mean` otherwise."""
    rng = np.random.default_rng(seed)
    targets = rng.integers(0, max(class_count, 2), row_count)
    signs = 2 * (targets if class_count == 1 else np.eye(class_count)[targets]) - 1
    return {name: rng.normal(mean * signs, standard_deviation) for name in "ab"}, targets


def save_and_load(blend, tmp_path):
    blend.save(tmp_path / "blend.json")
    return cb.load_calibrator(tmp_path / "blend.json")


@for_both_blends
@for_both_tasks
def test_all_mask_values_give_the_same_fit_and_probability_zero(blend_class, class_count, tmp_path):
    models, targets = make_logits(3000, class_count, 0)
    is_masked = draw_wrong_cells(targets, class_count, 0.3)
    outputs = []
    for value in MASK_VALUES:
        masked_models = mask_cells(models, is_masked, value)
        blend = blend_class().fit(select_rows(masked_models, slice(500)), targets[:500])
        outputs.append(save_and_load(blend, tmp_path).transform(masked_models))
    raw_nll = compute_nll(compute_plain_mean(mask_cells(models, is_masked, -np.inf)), targets)
    for probs in outputs:
        assert not probs[is_masked].any()
        assert compute_nll(probs, targets) < 1.02 * raw_nll
        np.testing.assert_allclose(probs, outputs[0], atol=2e-3)


@for_both_blends
@pytest.mark.parametrize("value", [-np.inf, -1e4])
def test_masks_that_the_fit_never_saw_do_no_harm(blend_class, value):
    blend = blend_class().fit(*make_logits(500, 4, 0))
    models, targets = make_logits(3000, 4, 1)
    is_masked = draw_wrong_cells(targets, 4, 0.8)
    masked_models = mask_cells(models, is_masked, value)
    probs = blend.transform(masked_models)
    assert not probs[is_masked].any()
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert nll(probs, targets) < 1.03 * nll(compute_plain_mean(masked_models), targets)
    assert blend.transform(models | {"a": masked_models["a"]}).all()


@for_both_blends
def test_zeros_of_probability_models_are_not_masks(blend_class):
    models, targets = make_logits(500, 4, 0)
    blend = blend_class().fit(to_probabilities(models), targets)
    assert blend.transform(dict.fromkeys(models, np.eye(4))).all()


@pytest.mark.parametrize("method", ["rank", "mean", "stack"])
def test_output_is_bounded_beyond_the_fitted_range(method, tmp_path):
    models, targets = make_logits(500, 1, 0)
    blend = save_and_load(cb.Blend(method).fit(models, targets), tmp_path)
    fitted_probs = blend.transform(models)
    low, high = blend.transform(dict.fromkeys(models, np.array([-1e3, 1e12])))
    assert fitted_probs.min() / 100 < low <= fitted_probs.min()
    assert (1 - fitted_probs.max()) / 100 < 1 - high <= 1 - fitted_probs.max()


@pytest.mark.filterwarnings("ignore:The fit and all figures of the verdict exclude 1 true label")
@for_both_blends
@for_both_tasks
@pytest.mark.parametrize(("value", "names"), [(-np.inf, "a"), (-1e4, "abc"), (-300, "abc")])
def test_one_outlier_row_does_not_decide_the_fit(blend_class, class_count, value, names):
    models, targets = make_logits(400, class_count, 0)
    test_models, test_targets = make_logits(4000, class_count, 1)
    corrupt_models = copy.deepcopy(models)
    row = np.argmax(targets == 1)
    for name in names:
        corrupt_models[name][row if class_count == 1 else (row, 1)] = value
    clean_nll, corrupt_nll = (
        compute_nll(blend_class().fit(fit_models, targets).transform(test_models), test_targets)
        for fit_models in (models, corrupt_models)
    )
    assert corrupt_nll < 1.02 * clean_nll


@ignore_rare_labels
@for_both_blends
def test_a_class_without_fitting_rows_keeps_its_probability(blend_class, tmp_path):
    models, targets = make_logits(800, 4, 0)
    test_models, test_targets = make_logits(4000, 4, 1)
    blend = save_and_load(blend_class().fit(select_rows(models, targets != 2), targets[targets != 2]), tmp_path)
    probs = blend.transform(test_models)
    plain_mean = compute_plain_mean(test_models)
    np.testing.assert_allclose(probs[:, 2], plain_mean[:, 2], atol=1e-8)
    np.testing.assert_allclose(probs.sum(axis=1), 1)
    assert nll(probs, test_targets) < 1.01 * nll(plain_mean, test_targets)
    assert "keep the models' mean probability: label_2" in str(blend.verdict_)


@ignore_rare_labels
@for_both_blends
@pytest.mark.parametrize("replacement", [0, np.nan], ids=["no positive", "no target"])
def test_a_label_without_positives_keeps_its_probability(blend_class, replacement):
    labels = [make_logits(600, 1, seed) for seed in range(3)]
    models = {name: expit(np.stack([logits[name] for logits, _ in labels], axis=1)) for name in NOISE_SCALES}
    targets = np.stack([label_targets for _, label_targets in labels], axis=1).astype(float)
    targets[:, 1] = replacement
    probs = blend_class().fit_transform(models, targets)
    np.testing.assert_allclose(probs[:, 1], np.mean(list(models.values()), axis=0)[:, 1], atol=1e-8)


@for_both_blends
@for_both_tasks
def test_rows_without_errors_do_not_make_the_blend_overconfident(blend_class, class_count):
    models, targets = make_logits(3000, class_count, 0)
    plain_mean = compute_plain_mean(models)
    is_correct = (plain_mean > 0.5 if class_count == 1 else plain_mean.argmax(axis=1)) == targets
    rows = np.flatnonzero(is_correct)[:500]
    blend = blend_class().fit(select_rows(models, rows), targets[rows])
    assert compute_nll(blend.transform(models), targets) < 1.03 * compute_nll(plain_mean, targets)
    assert "100% of the output is the models' uncalibrated probability" in str(blend.verdict_)


@for_both_blends
@for_both_tasks
@pytest.mark.parametrize(("row_count", "mean"), [(40, 0.3), (600, 0.3), (600, 1.2)])
def test_separable_similarities_and_margins_are_not_read_as_logits(blend_class, class_count, row_count, mean):
    models, targets = make_separable_scores(row_count, class_count, mean, mean / 4, 0)
    test_models, test_targets = make_separable_scores(2000, class_count, mean, mean / 4, 1)
    blend = blend_class().fit(models, targets)
    probs = blend.transform(test_models)
    assert blend.verdict_.raw_weight == 0
    assert compute_nll(probs, test_targets) < compute_nll(compute_plain_mean(test_models), test_targets) / 2
    assert probs.min() > 1e-9


@pytest.mark.parametrize(("blend_class", "max_nll"), [(cb.Blend, 0.01), (cb.RankBlend, 0.04)])
def test_a_few_errors_where_hundreds_are_expected_sharpen_probabilities(blend_class, max_nll):
    models, targets = make_separable_scores(6000, 1, 0.8, 0.2, 0)
    models = to_probabilities(models)
    targets[:2] = 1 - targets[:2]
    probs = blend_class().fit(select_rows(models, slice(3000)), targets[:3000]).transform(models)
    assert binary_nll(probs[3000:], targets[3000:]) < max_nll


@pytest.mark.parametrize("weight", [0, 0.1])
def test_the_fallback_uses_fixed_weights(weight, tmp_path):
    models, targets = make_separable_scores(300, 1, 3, 0.8, 0)
    blend = cb.RankBlend(weights={"a": 1 - weight, "b": weight}).fit(to_probabilities(models), targets)
    new_models = {"a": np.array([0.9, 0.9]), "b": np.array([0.01, 0.99])}
    expected = (1 - weight) * new_models["a"] + weight * new_models["b"]
    np.testing.assert_allclose(save_and_load(blend, tmp_path).transform(new_models), expected, atol=0.005)


@for_both_blends
@for_both_tasks
def test_masked_true_labels_are_reported(blend_class, class_count, tmp_path):
    models, targets = make_logits(400, class_count, 0)
    is_masked = models["a"] < np.minimum(models["a"].max(axis=-1, keepdims=True), -1)
    masked_count = (is_masked & (targets == 1 if class_count == 1 else np.eye(class_count, dtype=bool)[targets])).sum()
    message = f"exclude {masked_count} true labels that every model masks"
    with pytest.warns(cb.CalibrationWarning, match=message):
        blend = blend_class().fit(mask_cells(models, is_masked, -np.inf), targets)
    verdict = save_and_load(blend, tmp_path).verdict_
    assert verdict.to_dict()["excluded_count"] == masked_count
    assert message in verdict.sentence


@for_both_blends
@pytest.mark.parametrize("floor", [np.log(1e-15), -1e4])
@pytest.mark.parametrize("is_binary", [True, False])
def test_a_finite_floor_with_many_true_labels_is_data(blend_class, floor, is_binary, tmp_path):
    features, targets = make_logits(2000, 4, 0)
    if is_binary:
        targets = (targets == 0).astype(int)
    models = {}
    for name in "ab":
        classifier = KNeighborsClassifier(3).fit(features[name][:500], targets[:500])
        probs = classifier.predict_proba(features[name][500:])
        log_probs = np.log(probs, where=probs > 0, out=np.full_like(probs, floor))
        models[name] = log_probs[:, 1] if is_binary else log_probs
    targets = targets[500:]
    blend = save_and_load(blend_class().fit(select_rows(models, slice(500)), targets[:500]), tmp_path)
    probs = blend.transform(models)
    base_rates = np.bincount(targets) / len(targets)
    assert blend.verdict_.excluded_count == 0
    assert probs.min() > 1e-4
    assert compute_nll(probs[500:], targets[500:]) < -0.9 * base_rates @ np.log(base_rates)


@pytest.mark.filterwarnings("ignore:These models have an AUC below")
@for_both_blends
def test_a_model_without_errors_is_not_diluted_by_noise(blend_class):
    rng = np.random.default_rng(0)
    targets = rng.integers(0, 2, 400)
    scores = np.c_[expit(12 * targets - 6 + rng.standard_normal(400)), rng.random((400, 4))]
    assert binary_nll(blend_class().fit_transform(scores, targets), targets) < 0.01


@ignore_rare_labels
@for_both_blends
@pytest.mark.parametrize("logit_scale", [1, 3], ids=["calibrated", "overconfident"])
def test_forty_rows_are_close_to_the_plain_mean_or_its_temperature_scaling(blend_class, logit_scale):
    def make_scaled_logits(row_count, seed):
        models, targets = make_logits(row_count, 1, seed)
        return {name: logit_scale * logits for name, logits in models.items()}, targets

    test_models, test_targets = make_scaled_logits(4000, 100)
    test_mean = compute_plain_mean(test_models)
    losses = []
    for seed in range(6):
        models, targets = make_scaled_logits(40, seed)
        probs = blend_class().fit(to_probabilities(models), targets).transform(to_probabilities(test_models))
        scaling = LogisticRegression(fit_intercept=False).fit(logit(compute_plain_mean(models))[:, None], targets)
        scaled_probs = expit(scaling.coef_.item() * logit(test_mean))
        losses.append([binary_nll(output, test_targets) for output in (probs, scaled_probs)])
    blend_loss, scaled_loss = np.mean(losses, axis=0)
    assert blend_loss < 1.03 * binary_nll(test_mean, test_targets)
    assert blend_loss < 1.10 * scaled_loss


@for_both_blends
def test_duplicate_rows_are_grouped(blend_class):
    models, targets = make_logits(300, 1, 0)
    rows = np.arange(1500) % 300
    inferred = blend_class().fit(select_rows(models, rows), targets[rows])
    explicit = blend_class().fit(select_rows(models, rows), targets[rows], groups=rows)
    assert inferred.verdict_.to_dict() == explicit.verdict_.to_dict()


def test_the_command_line_reads_negative_infinity(cli, caplog):
    models, targets = make_logits(300, 1, 0)
    is_masked = draw_wrong_cells(targets, 1, 0.3)
    for name, logits in mask_cells(models, is_masked, -np.inf).items():
        pd.DataFrame({"logit": logits}).to_csv(f"{name}.csv", index_label="id")
    pd.DataFrame({"sold": np.where(targets, "Yes", "No")}).to_csv("train.csv", index_label="id")
    cli("blend", "a.csv", "b.csv", "c.csv", "--labels", "train.csv", "-o", "out.csv")
    assert "as logits" in caplog.text
    np.testing.assert_array_equal(pd.read_csv("out.csv")["sold"] == 0, is_masked)


def iterate_paths(value, path=()):
    """Yield the path of `value` and of every entry in it. Of a list, only the first and last entries are visited."""
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from iterate_paths(item, (*path, key))
    elif isinstance(value, list) and value:
        for index in (0, -1):
            yield from iterate_paths(value[index], (*path, index))


@ignore_rare_labels
@for_both_blends
def test_an_edited_file_is_rejected_at_load_or_works(blend_class, tmp_path):
    models, targets = make_logits(24, 1, 0)
    path = tmp_path / "blend.json"
    blend_class().fit(models, targets).save(path)
    text = path.read_text()
    fitted = json.loads(text)["fitted"]
    key_paths = [keys for part in ("verdict", "fallback") for keys in iterate_paths(fitted[part], (part,))]
    rejected_count = 0
    for *parent_keys, key in key_paths:
        for replacement in (..., "other", None, []):
            document = json.loads(text)
            parent = document["fitted"]
            for parent_key in parent_keys:
                parent = parent[parent_key]
            if replacement is ...:
                del parent[key]
            else:
                parent[key] = replacement
            path.write_text(json.dumps(document))
            try:
                blend = cb.load_calibrator(path)
            except ValueError:
                rejected_count += 1
                continue
            assert np.isfinite(blend.transform(models)).all()
            if blend.verdict_ is not None:
                assert blend.verdict_.best in str(blend.verdict_)
                blend.save(path)
    assert rejected_count > 2.5 * len(key_paths)
