"""NeuralScaling, on data whose image shows what the logits do not."""

import copy
import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from case_sets import FIT, write, write_set
from export_helpers import create_onnx_session
from helpers import nll, problem, volumes

import calibrant as cb
from calibrant.backend.devices import exact_convolutions
from calibrant.demo import synthetic
from calibrant.softmax.neural import blocks, method
from calibrant.softmax.neural.network import Network, Size

STEPS = 80
both_dimensions = pytest.mark.parametrize("shape", [(30, 27), (14, 13, 11)])


def scans(shape, count=10, seed=0, classes=3):
    """Logits, labels and images of two channels, of which the second tells nothing."""
    logits, labels = volumes(shape, count, seed, classes)
    noise = np.random.default_rng(seed).standard_normal((count, 2, *shape), np.float32)
    return logits, labels, 1000 + 10 * noise + 50 * np.stack([labels > 0, 0 * labels], axis=1, dtype=np.float32)


@functools.cache
def fitted(shape, preserve="argmax", classes=3):
    logits, labels, images = scans(shape, classes=classes)
    return cb.NeuralScaling(preserve=preserve, steps=STEPS).fit(logits, labels, images=images)


@both_dimensions
@pytest.mark.parametrize("preserve", ["argmax", None])
def test_the_image_helps_and_the_top_class_is_kept_if_asked(shape, preserve):
    logits, labels, images = scans(shape, 6, seed=50)
    probs = fitted(shape, preserve).transform(logits, images=images)
    base = cb.SpatialScaling(preserve=preserve).fit(*scans(shape)[:2]).transform(logits)
    assert nll(probs, labels) < 0.9 * nll(base, labels)
    assert (probs.argmax(1) == logits.argmax(1)).all() == (preserve == "argmax")
    np.testing.assert_allclose(probs.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(fitted(shape, preserve).transform(logits, images=3 * images - 70), probs, atol=1e-4)


def test_many_classes():
    logits, labels, images = scans((30, 27), 6, seed=50, classes=30)
    probs = fitted((30, 27), None, 30).transform(logits, images=images)
    base = cb.SpatialScaling(preserve=None).fit(*scans((30, 27), classes=30)[:2]).transform(logits)
    assert nll(probs, labels) < 0.99 * nll(base, labels)


@pytest.mark.parametrize(("small", "large"), [((30, 27), (150, 131)), ((14, 13, 11), (75, 70, 9))])
def test_blocks_equal_the_whole_in_any_memory_order_and_on_tensors(small, large, monkeypatch):
    calibrator, (logits, _, images) = fitted(small), scans(large, 1, seed=70)
    whole = calibrator.to_torch()(torch.tensor(logits), torch.tensor(images)).numpy()
    monkeypatch.setattr("calibrant.softmax.spatial.neighbourhood._PIECE_VOXELS", 1100)
    turned = [np.asfortranarray(array[0]) for array in (logits, images)]
    results = [
        calibrator.transform(logits, images=images),
        calibrator.transform(cb.Case(turned[0], image=turned[1]))[None],
        copy.copy(calibrator).set_params(device="cpu:0").transform(logits, images=images),
    ]
    for result in results:
        np.testing.assert_allclose(result, whole, atol=1e-5)


def test_joined_members_give_the_mean_of_their_outputs():
    rng = np.random.default_rng(0)
    for size in (Size(3, 1, 3), Size(40, 0, 2)):
        members = [
            Network.untrained(size, rng).changed(lambda a: rng.normal(0, 0.1, a.shape).astype("f4")) for _ in "ab"
        ]
        channels = torch.randn(1, 2 * size.classes + size.image_channels, *[9] * size.dimensions)
        mean = sum(member.on("cpu")(channels) for member in members) / 2
        torch.testing.assert_close(Network.joined(members).on("cpu")(channels), mean, atol=2e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@both_dimensions
def test_exported_module_matches_transform_with_images(shape):
    calibrator = fitted(shape)
    module, (logits, _, images) = calibrator.to_torch().eval(), scans(tuple(size + 5 for size in shape), 2, seed=60)
    example = tuple(torch.tensor(array[:2]) for array in scans(shape)[::2])
    expected = calibrator.transform(logits, images=images)
    dynamic_axes = {axis: torch.export.Dim.DYNAMIC for axis in range(logits.ndim) if axis != 1}
    exported = torch.export.export(module, example, dynamic_shapes=(dynamic_axes, dynamic_axes)).module()
    np.testing.assert_allclose(exported(torch.tensor(logits), torch.tensor(images)), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_module_runs_in_onnxruntime_on_other_sizes():
    calibrator, (logits, _, images) = fitted((30, 27)), scans((33, 18), 3, seed=60)
    module, expected = calibrator.to_torch().eval(), calibrator.transform(logits, images=images)
    example = tuple(torch.tensor(array[:2]) for array in scans((30, 27))[::2])
    dynamic = {axis: torch.export.Dim.DYNAMIC for axis in range(logits.ndim) if axis != 1}
    session = create_onnx_session(module, example, (dynamic, dynamic))
    inputs = dict(zip((one.name for one in session.get_inputs()), (logits, images), strict=True))
    np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-5)


def test_it_repeats_with_its_seed_from_any_source_and_leaves_torch_alone(request):
    # With two threads, the networks are trained side by side.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    logits, labels, images = scans((30, 27))
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    cases = [cb.Case(z, y, image=x) for z, y, x in zip(logits, labels, images, strict=True)]
    with torch.inference_mode():
        same, other = (cb.NeuralScaling(steps=STEPS, seed=seed).fit(iter(cases), memory=0) for seed in (0, 1))
    expected = fitted((30, 27)).transform(cases[0])
    np.testing.assert_allclose(same.transform(cases[0]), expected, atol=1e-4)
    assert abs(other.transform(cases[0]) - expected).max() > 0.01
    assert (torch.get_rng_state() == state).all()
    assert torch.get_num_threads() == threads


def test_cudnns_settings_come_back():
    def settings():
        return torch.backends.cudnn.deterministic, torch.backends.cudnn.conv.fp32_precision

    before = settings()
    with exact_convolutions(torch.device("cuda")):
        assert settings() == (True, "ieee")
    assert settings() == before


def test_masked_predictions_have_no_say():
    logits, _, images = scans((30, 27), 2, seed=50)
    mask = np.broadcast_to(np.arange(27) > 5, (2, 30, 27))
    spoiled = np.where(mask[:, None], logits, np.nan)
    results = [fitted((30, 27)).transform(one, mask, images=images) for one in (logits, spoiled)]
    np.testing.assert_array_equal(*results)


def test_a_spacing_that_it_has_not_seen_gets_the_base():
    logits, labels, images = scans((1, 30, 27))
    cases = [cb.Case(z, y, spacing=(5, 1, 1), image=x) for z, y, x in zip(logits, labels, images, strict=True)]
    neural, base = cb.NeuralScaling(steps=STEPS).fit(cases), cb.SpatialScaling().fit(cases)
    near, far = (cb.Case(logits[0], spacing=(1, step, step), image=images[0]) for step in (1.2, 3))
    assert abs(neural.transform(near) - base.transform(near)).max() > 0.1
    with pytest.warns(cb.CalibrationWarning, match="spacing of about 1, 1"):
        np.testing.assert_array_equal(neural.transform(far), base.transform(far))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (problem((14, 3, 30, 30)), "did not clearly beat"),
        (volumes((20, 20), 5), "at least 8"),
        (volumes((99,), 9), "2-D"),
    ],
)
def test_it_falls_back_to_its_base_and_says_so(data, reason):
    with pytest.warns(cb.CalibrationWarning, match=reason):
        neural = cb.NeuralScaling(steps=STEPS).fit(*data)
    assert not neural.has_network_
    np.testing.assert_array_equal(neural.transform(data[0]), cb.SpatialScaling().fit(*data).transform(data[0]))


def test_large_data_is_trained_on_a_bounded_draw_of_blocks(monkeypatch):
    drawn = []
    monkeypatch.setattr(blocks, "_MOST_BLOCKS", 30)
    monkeypatch.setattr(blocks, "_BLOCK_VOXELS", (1024, 1024))
    monkeypatch.setattr(method, "draw_blocks", lambda *given: drawn.extend(blocks.draw_blocks(*given)) or drawn)
    logits, labels, images = scans((128, 128), 12)
    assert cb.NeuralScaling(steps=STEPS).fit(logits, labels, images=images).has_network_
    assert 15 < len(drawn) < 45
    case, number = drawn[0].place
    box = tuple(slice(32 * at, 32 * at + 32) for at in divmod(number, 4))
    np.testing.assert_array_equal(drawn[0].targets[0], labels[case][box])


def test_a_reviewers_folds_are_like_the_whole_fit():
    logits, labels, images = scans((30, 27), 90)
    reviewer = cb.Reviewer(cb.NeuralScaling(steps=STEPS)).fit(logits[:30], labels[:30], images=images[:30])
    assert sum(row["unusual"] for row in reviewer.review(logits[30:], images=images[30:]).rows()) <= 9
    assert "no violation is significant" in cb.evaluate(logits[30:], labels[30:], reviewer, images=images[30:]).promises


def test_the_default_tries_it_with_images_and_only_then(tmp_path):
    logits, labels, images = scans((30, 27))
    auto = cb.AutoCalibrator().fit(logits, labels, images=images)
    assert isinstance(auto.best_, cb.NeuralScaling)
    assert "neural was chosen" in auto.summary()
    assert "neural" not in cb.AutoCalibrator().fit(logits, labels).summary()
    assert "left out: a network needs" in cb.AutoCalibrator().fit(logits[:4], labels[:4], images=images[:4]).summary()
    auto.save(tmp_path / "cal.json")
    loaded = cb.load_calibrator(tmp_path / "cal.json")
    np.testing.assert_array_equal(loaded.transform(logits, images=images), auto.transform(logits, images=images))
    document = json.loads((tmp_path / "cal.json").read_text())
    document["fitted"]["best"]["fitted"]["network"]["image_channels"] = 1
    (tmp_path / "cal.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"damaged.*shape"):
        cb.load_calibrator(tmp_path / "cal.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images: None, "fitted with images"),
        (lambda images: images[:, :1], "1 channels.*fitted with 2"),
        (lambda images: images[..., 1:], "image has shape"),
        (lambda images: images * np.nan, "image has NaN"),
    ],
)
def test_a_missing_or_bad_image_is_named(change, message):
    logits, _, images = scans((30, 27), 2)
    with pytest.raises(ValueError, match=message):
        fitted((30, 27)).transform(logits, images=change(images))


def test_all_cases_have_images_or_none():
    logits, labels, images = scans((30, 27), 2)
    with pytest.raises(ValueError, match="Every case must have an image"):
        cb.AutoCalibrator().fit([cb.Case(logits[0], labels[0], image=images[0]), cb.Case(logits[1], labels[1])])


def test_the_commands_with_nnunets_channels(cli):
    logits, labels, images = scans((14, 13, 11), 12)
    write_set(zip(logits, labels, strict=True))
    for case, channel in np.ndindex(12, 2):
        write(f"images/c{case}_{channel:04}.nii.gz", images[case, channel])
    assert cli(*FIT, "--images", "images", "--review", "--json").json["method"] == "neural"
    cli("apply", "cal.json", "pred", "-o", "out", fails="--images")
    cli("apply", "cal.json", "pred", "--images", "images", "-o", "out")
    expected = cb.load_calibrator("cal.json").transform(logits, images=images)
    np.testing.assert_allclose(np.load("out/c3.npy"), expected[3], atol=1e-5)
    with pytest.warns(cb.CalibrationWarning, match="flatter"):
        found = cb.evaluate(logits, labels, cb.load_calibrator("cal.json"), images=images)
    of_files = cli("evaluate", "pred", "labels", "--calibrator", "cal.json", "--images", "images", "--json").json
    assert of_files["after"]["nll"] == pytest.approx(nll(expected, labels), rel=1e-4)
    assert found.after["nll"] == pytest.approx(nll(expected, labels), rel=1e-4)
    cli("review", "cal.json", "pred", "--images", "images", "-o", "review")
    cli(*FIT, "--images", "images", "--method", "ts", fails="does not read them")
    write("images/c5_0001.nii.gz", synthetic.scan(labels[5], 0), affine=np.diag([2, 2, 2, 1]))
    cli(*FIT, "--images", "images", fails=["c5_0001", "affine"])


def test_a_new_process_applies_it_on_threads_that_import_torch(tmp_path):
    fitted((30, 27)).save(tmp_path / "cal.json")
    logits, _, images = scans((120, 120), 6)
    for case in range(6):
        write(tmp_path / f"pred/c{case}.npy", logits[case])
        write(tmp_path / f"images/c{case}.npy", images[case])
    command = [sys.executable, "-m", "calibrant", "apply", "cal.json", "pred", "--images", "images", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = fitted((30, 27)).transform(logits[5:], images=images[5:])[0]
    np.testing.assert_allclose(np.load(tmp_path / "out/c5.npy"), expected, atol=1e-5)


def test_without_torch_it_says_how_to_install_it(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from calibrant.cli.main import run; sys.exit(run(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "fit", "a", "b", "--images", "c", "-o", "cal.json"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert found.returncode == 1
    assert 'pip install ".[torch]"' in found.stderr
