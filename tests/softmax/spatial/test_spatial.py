"""SpatialScaling."""

import math

import numpy as np
import pytest
import torch
from helpers import draw, nll, problem, raw_nll, volumes
from scipy import ndimage
from scipy.special import softmax

import calibrant as cb
from calibrant.demo import synthetic
from calibrant.engine.pieces import Piece
from calibrant.inputs.batches import BatchReader
from calibrant.softmax.model.encoding import Encoding
from calibrant.softmax.spatial.maps import pooled_with_top
from calibrant.softmax.spatial.neighbourhood import Neighbourhood

both = pytest.mark.parametrize("preserve", ["argmax", None])


def test_the_means_are_box_means_of_floored_probabilities():
    logits = 3 * problem((1, 3, 70, 74))[0]
    # One class is present only in a corner, and must be skipped elsewhere without a trace.
    logits[:, 2, 25:] = logits[:, 2, :, 25:] = -60
    piece = Piece(BatchReader(labelled=False).batch(logits), (slice(0, 1), slice(14, 56), slice(14, 60)), None)
    top, of_classes = Neighbourhood(Encoding(), 2.0, np.log(1e-7), None, None).of_piece(piece)
    found = np.zeros((3, 6, *piece.shape))
    for row, box, means in of_classes:
        found[(row, slice(None), *box)] = means
        assert row < 2 or box[1:] == (slice(0, 24), slice(0, 24))
    probs = np.maximum(softmax(logits[0].astype(float) / 2, axis=0) / 1e-7, 1)
    widths = [(1, width, width) for width in (3, 9, 27)]
    expected = [np.log(ndimage.uniform_filter(probs, width)) for width in widths]
    expected += [ndimage.uniform_filter(np.log(probs), width) for width in widths]
    np.testing.assert_allclose(found[:, :, 0], np.stack(expected, axis=1)[..., 14:56, 14:60], atol=2e-5)
    np.testing.assert_array_equal(top, logits.argmax(axis=1)[:, 14:56, 14:60])


def organs(classes, count, seed=0):
    """Each class is a blob in a cell of its own, and far below the top everywhere else."""
    rng, side = np.random.default_rng(seed), math.ceil(math.sqrt(classes))
    logits = rng.normal(-14, 1, (count, classes, 20 * side, 20 * side)).astype(np.float32)
    logits[:, 0], labels = 0, np.zeros((count, 20 * side, 20 * side), np.uint8)
    for case, organ in np.ndindex(count, classes - 1):
        small, truth = synthetic.segmentation(2, (20, 20), rng.integers(10**6))
        cell = tuple(slice(20 * at, 20 * at + 20) for at in divmod(organ, side))
        logits[case, organ + 1][cell], labels[case][cell] = small[1] - small[0], truth * (organ + 1)
    return logits, labels


def test_the_default_reads_neighbours_with_any_number_of_classes():
    train, (fresh, labels) = organs(60, 6), organs(60, 2, seed=1)
    calibrator = cb.AutoCalibrator().fit(*train)
    probs = calibrator.transform(fresh)
    assert isinstance(calibrator.best_, cb.SpatialScaling)
    assert calibrator.result_.passes == 2
    assert nll(probs, labels) < 0.9 * nll(cb.TemperatureScaling().fit(*train).transform(fresh), labels)
    # From a sample of the voxels, and of their rivals.
    assert calibrator.result_.nll_after == pytest.approx(nll(calibrator.transform(train[0]), train[1]), rel=0.03)
    # The module skips no class.
    np.testing.assert_allclose(calibrator.to_torch()(torch.tensor(fresh)), probs, atol=1e-5)


def test_keeping_the_top_class_gives_it_and_its_rival_the_mean_of_their_probabilities():
    logits, labels = volumes((40, 40), 20, classes=2)
    logits[:, 1] += 3
    kept, free = (
        cb.SpatialScaling(preserve=one, lambda_reg=0).fit_transform(logits, labels) for one in ("argmax", None)
    )
    has_changed = np.stack([free.argmax(axis=1) != logits.argmax(axis=1)] * 2, axis=1)
    assert has_changed.mean() > 0.02
    np.testing.assert_allclose(kept, np.where(has_changed, 0.5, free), atol=1e-6)
    three = np.log([[0.2], [0.5], [0.3 / 3]], dtype=np.float32) - np.float32(np.log(0.2))
    np.testing.assert_allclose(softmax(pooled_with_top(three, np.zeros(1, int))), [[0.4375], [0.4375], [0.125]], 1e-6)


def test_when_the_network_misses_an_organ_the_hedge_bounds_the_loss():
    logits, labels = volumes((48, 48), 25)
    missed = logits[:4] + np.float32([25, 0, 0])[:, None, None]
    hedged, temperature = (one.fit(logits, labels) for one in (cb.SpatialScaling(), cb.TemperatureScaling()))
    assert (hedged.transform(missed) >= 0.03 * temperature.transform(missed) ** 1.1).all()


@both
def test_the_hedge_does_not_bring_back_a_networks_bias(preserve, tmp_path):
    (train, truth), (fresh, labels) = volumes((40, 40), 10), volumes((40, 40), 4, seed=20)
    train[:, 1:], fresh[:, 1:] = train[:, 1:] + 9, fresh[:, 1:] + 9
    cb.SpatialScaling(preserve=preserve).fit(train, truth).save(tmp_path / "cal.json")
    calibrator = cb.load_calibrator(tmp_path / "cal.json")
    probs, unhedged = calibrator.transform(fresh), cb.SpatialScaling(preserve=preserve, lambda_reg=0).fit(train, truth)
    assert nll(probs, labels) < 1.02 * nll(unhedged.transform(fresh), labels)
    assert (probs.argmax(1) == fresh.argmax(1)).all() == (preserve == "argmax")
    np.testing.assert_allclose(calibrator.to_torch()(torch.tensor(fresh)), probs, atol=1e-5)
    assert calibrator.result_.nll_after == pytest.approx(nll(calibrator.transform(train), truth), rel=1e-4)
    assert "hedge_factors" in (tmp_path / "cal.json").read_text()


def test_one_odd_case_does_little_harm():
    """Its labels favour one class, which the others' do not."""
    rng = np.random.default_rng(0)
    logits = volumes((96, 96), 5)[0] / 8
    labels, odd = draw(logits, rng), draw(logits[:1] / 1.5 + np.float32([0, 1, 0])[:, None, None], rng)
    calibrator = cb.AutoCalibrator().fit(logits[:1], odd)
    assert "only 1 case" in calibrator.summary()
    assert nll(calibrator.transform(logits[1:]), labels[1:]) < 1.05 * raw_nll(logits[1:], labels[1:])
    assert nll(cb.MatrixScaling().fit(logits[:1], odd).transform(logits[1:]), labels[1:]) > 1.1 * raw_nll(
        logits, labels
    )


@pytest.mark.filterwarnings("ignore:.*short of its optimum")
def test_adam_watches_validation_data():
    train, validation = volumes((24, 24), 2), volumes((48, 48), 3, seed=7)
    calibrator = cb.SpatialScaling(patience=3, lambda_reg=0, lr=0.1)
    calibrator.fit(*train, val_predictions=validation[0], val_targets=validation[1])
    unwatched = cb.SpatialScaling(lambda_reg=0, lr=0.1).fit(*train)
    assert calibrator.result_.stopped_early
    assert nll(calibrator.transform(validation[0]), validation[1]) < nll(
        unwatched.transform(validation[0]), validation[1]
    )


@both
@pytest.mark.parametrize("shape", [(4000,), (96, 96), (24, 30, 28), (8, 12, 12, 12)])
def test_neighbourhoods_help_in_any_number_of_axes(shape, preserve):
    train, (fresh, labels) = volumes(shape, 5), volumes(shape, 5, seed=9)
    spatial, pointwise = (
        method.fit(*train).transform(fresh)
        for method in (cb.SpatialScaling(preserve=preserve), cb.ArgmaxPreservingMatrixScaling())
    )
    assert nll(spatial, labels) < 0.97 * nll(pointwise, labels)


@both
def test_where_neighbourhoods_tell_nothing_it_equals_cmsap(preserve):
    train, (fresh, labels) = problem((25, 4, 32, 32)), problem((8, 4, 80, 80), seed=1)
    spatial, pointwise = (
        method.fit(*train).transform(fresh)
        for method in (cb.SpatialScaling(preserve=preserve), cb.ArgmaxPreservingMatrixScaling())
    )
    assert nll(spatial, labels) < (1.001 if preserve else 1.004) * nll(pointwise, labels)


@both
def test_blocks_with_a_halo_equal_one_piece_in_either_memory_order(preserve, monkeypatch):
    logits, labels = volumes((40, 70, 45), 1)
    case = cb.Case(logits[0], labels[0], np.random.default_rng(0).random(labels.shape[1:]) > 0.1, spacing=(3, 1, 1.5))
    calibrator = cb.SpatialScaling(preserve=preserve).fit([case])
    whole = calibrator.transform(case)
    monkeypatch.setattr("calibrant.softmax.spatial.neighbourhood._PIECE_NUMBERS", 3000)
    for predictions in (logits[0], np.asfortranarray(logits[0])):
        other = cb.Case(predictions, case.targets, case.mask, spacing=case.spacing)
        np.testing.assert_allclose(calibrator.transform(other), whole, atol=2e-5)
        assert cb.SpatialScaling(preserve=preserve).fit([other]).result_.nll_after == pytest.approx(
            calibrator.result_.nll_after, rel=2e-5
        )


def test_a_mask_is_like_a_crop_and_labels_never_shape_a_neighbourhood():
    logits, labels = volumes((64, 64))
    mask = np.zeros(labels.shape, bool)
    mask[:, 10:50, 5:60] = True
    calibrator = cb.SpatialScaling().fit(logits, np.where(mask, labels.astype(int), -100))
    np.testing.assert_allclose(
        calibrator.transform(logits, mask)[..., 10:50, 5:60], calibrator.transform(logits[..., 10:50, 5:60]), atol=1e-5
    )
    assert calibrator.result_.nll_after == pytest.approx(
        cb.negative_log_likelihood(calibrator.transform(logits), labels, mask), rel=1e-5
    )


def test_thick_slices_are_not_neighbours():
    logits, labels = volumes((6, 48, 48), 2)
    calibrator = cb.SpatialScaling().fit(
        [cb.Case(*pair, spacing=(25, 1, 1)) for pair in zip(logits, labels, strict=True)]
    )
    order = [5, 0, 3, 2, 4, 1]
    np.testing.assert_allclose(
        calibrator.transform(logits)[:, :, order], calibrator.transform(logits[:, :, order]), atol=1e-6
    )
    assert not np.allclose(
        calibrator.transform(cb.Case(logits[0], spacing=(1, 1, 1))), calibrator.transform(logits[:1])[0], atol=0.01
    )


@pytest.mark.parametrize("factor", [0.001, 0.1, 10, 1000])
def test_a_spacing_in_the_wrong_unit_does_no_harm(factor):
    (train, truth), (fresh, labels) = volumes((24, 24, 24), 6), volumes((24, 24, 24), 2, seed=9)
    calibrator = cb.SpatialScaling().fit([cb.Case(*case, spacing=(1, 1, 1)) for case in zip(train, truth, strict=True)])
    probs = calibrator.transform([cb.Case(logits, spacing=(factor,) * 3) for logits in fresh])
    assert nll(np.stack(probs), labels) < raw_nll(fresh, labels)


def test_tiny_cases_are_stacked_without_a_trace():
    logits, labels = volumes((16, 16), 40)
    calibrator = cb.SpatialScaling().fit(logits, labels)
    cases = [cb.Case(one, name=f"c{index}") for index, one in enumerate(logits)]
    np.testing.assert_allclose(calibrator.transform(cases), list(calibrator.transform(iter(cases))), atol=1e-6)
    logits[7, 0, 0, 0] = np.nan
    with pytest.raises(ValueError, match=r"c7: .*NaN"):
        calibrator.transform(cases)


def test_spatial_needs_spatial_axes():
    with pytest.raises(ValueError, match="spatial axes"):
        cb.SpatialScaling().fit(*problem())


@pytest.mark.parametrize("kind", [cb.SpatialScaling, cb.AutoCalibrator])
def test_cases_without_labels_are_no_evidence(kind):
    logits, labels = volumes((48, 48), 6)
    labels = np.where(np.arange(6)[:, None, None] == 0, labels.astype(int), -100)
    alone, among_others = (kind().fit(logits[:count], labels[:count]).transform(logits) for count in (1, 6))
    np.testing.assert_allclose(among_others, alone, atol=1e-3)


def test_a_class_that_no_target_has_is_not_suppressed():
    (logits, labels), (fresh, truth) = volumes((48, 48), 25), volumes((48, 48), 5, seed=50)
    with pytest.warns(cb.CalibrationWarning, match="class 2"):
        calibrator = cb.SpatialScaling(preserve=None).fit(logits, np.where(labels == 2, -100, labels.astype(int)))
    assert calibrator.transform(fresh)[:, 2][truth == 2].mean() > 0.6


@pytest.mark.filterwarnings("ignore:No target has class")
def test_a_class_that_is_switched_off_by_a_vast_logit():
    logits, labels = volumes((48, 48), 8)
    padded = np.concat([logits, np.full_like(logits[:, :1], np.finfo(np.float32).min)], axis=1)
    without, with_it = (nll(cb.AutoCalibrator().fit_transform(values, labels), labels) for values in (logits, padded))
    assert with_it == pytest.approx(without, rel=0.02)


def test_cases_without_a_mistake_do_not_make_it_surer():
    logits = volumes((48, 48), 20)[0] / 8
    probs = cb.AutoCalibrator().fit_transform(logits, logits.argmax(axis=1))
    np.testing.assert_allclose(probs, softmax(logits, axis=1), atol=1e-6)
