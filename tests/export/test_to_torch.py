"""`to_torch()` equals `transform`: in eager mode, through `torch.export`, and in onnxruntime."""

import copy
import functools
import io
import itertools

import numpy as np
import pytest
import torch
from export_helpers import create_onnx_session
from helpers import EVERY, labelled, problem, volumes
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.core.saving import plain as plain_json
from calibrant.fitted.estimator import document_of, fitted_map, from_document

LOGITS, LABELS = volumes((24, 28), 4, classes=4)
# The example that graphs are made from, and an input of another size in every axis but the classes'.
EXAMPLE, OTHER = LOGITS[:2], volumes((7, 40), 3, seed=9, classes=4)[0]


def as_scores(logits, input_type):
    # Rounding makes exact zeros and ones.
    probs = np.where(abs(logits) < 1, expit(logits), expit(logits).round(4))
    return {"logits": logits, "probs": probs, "scores": 1e6 + 1e3 * logits}[input_type]


def near_ties(seed=0):
    """Logits whose top two classes, and whose signs, differ by a few steps of float32 or not at all."""
    rng = np.random.default_rng(seed)
    logits = (rng.normal(size=(3, 4, 30, 50)) * rng.choice([1e-9, 3e-7, 0.01, 1, 30], (30, 50))).astype(np.float32)
    for row in rng.integers(4, size=2):
        logits[:, row] = np.where(rng.random((30, 50)) < 0.6, logits.max(axis=1), logits[:, row])
    logits[..., 0, :] = 0
    return np.where(rng.random(logits.shape) < 0.5, np.nextafter(logits, np.float32(0)), logits)


def softmax_case(kind, input_type="logits", **settings):
    def given(logits):
        return logits if input_type == "logits" else softmax(logits, axis=1)

    return kind(input_type=input_type, **settings), given, LABELS


def label_case(method, input_type, **settings):
    targets = LABELS[:, None] == np.arange(4)[:, None, None]
    calibrator = cb.PerLabelCalibration(method, input_type, **settings)
    return calibrator, functools.partial(as_scores, input_type=input_type), targets


CASES = {
    **{kind.__name__: softmax_case(kind) for kind in EVERY},
    "free spatial": softmax_case(cb.SpatialScaling, preserve=None),
    **{
        f"{kind.__name__} of probs": softmax_case(kind, "probs")
        for kind in (cb.EnsembleTemperatureScaling, cb.OrderPreservingMatrixScaling, cb.SpatialScaling)
    },
    "platt": label_case("platt", "logits"),
    "beta": label_case("beta", "probs"),
    "isotonic": label_case("isotonic", "probs"),
    "free isotonic of scores": label_case("isotonic", "scores"),
    "mixed maps": label_case("isotonic", "probs", preserve=None),
}


def with_a_map_of_each_kind(calibrator):
    document = plain_json(document_of(calibrator))
    saved = document["fitted"]
    saved["methods"], saved["curves"] = ["platt", "isotonic", "beta", "unchanged"], saved["curves"][1:2]
    saved["coefficients"] = [[0.5, 0.5, -1], [1, 1, 0], [0.4, 0.9, 0.3], [1, 1, 0]]
    return from_document(document, [cb.PerLabelCalibration], "cpu")


@functools.cache
def fitted(name):
    calibrator, given, targets = CASES[name]
    calibrator.fit(given(LOGITS), targets)
    return with_a_map_of_each_kind(calibrator) if name == "mixed maps" else calibrator, given


def dynamic(example):
    return ({axis: torch.export.Dim.DYNAMIC for axis in range(example.ndim) if axis != 1},)


def in_onnxruntime(module, example):
    # Loaders of volumes give one case at a time.
    example = example[:1]
    session = create_onnx_session(module, (example,), dynamic(example))
    return lambda values: torch.tensor(session.run(None, {session.get_inputs()[0].name: values.numpy()})[0])


def export_module(module, example):
    return torch.export.export(module, (example,), dynamic_shapes=dynamic(example))


@functools.cache
def export_case(name):
    calibrator, convert_logits = fitted(name)
    return export_module(calibrator.to_torch(), torch.tensor(convert_logits(EXAMPLE)))


ROUTES = {
    "eager": lambda module, example: module,
    "export": lambda module, example: export_module(module, example).module(),
    "onnx": in_onnxruntime,
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
every_case = pytest.mark.parametrize("name", CASES)


def check_keeps(calibrator, given, probs):
    fitted = fitted_map(calibrator)
    if fitted.keeps == "decision":
        np.testing.assert_array_equal(np.sign(probs - 0.5), np.sign(given - 0.5 * (fitted.input_type == "probs")))
    elif fitted.keeps:
        np.testing.assert_array_equal(probs.argmax(axis=1), given.argmax(axis=1))
    if fitted.keeps == "order":
        assert not ((given[:, :, None] > given[:, None]) & (probs[:, :, None] < probs[:, None])).any()


# Converting the spatial model to ONNX is slow. "SpatialScaling of probs", the manual and test_neural.py cover it.
SKIPPED_ROUTES = {(name, "onnx") for name in ("SpatialScaling", "free spatial", "AutoCalibrator", "NeuralScaling")}


@pytest.mark.parametrize(
    ("name", "route"), [pair for pair in itertools.product(CASES, ROUTES) if pair not in SKIPPED_ROUTES]
)
def test_it_equals_transform_on_other_inputs_and_keeps_near_ties(name, route):
    calibrator, given = fitted(name)
    if route == "export":
        run = export_case(name).module()
    else:
        run = ROUTES[route](calibrator.to_torch(), torch.tensor(given(EXAMPLE)))
    for values in map(given, (OTHER, OTHER[:1], 40 * OTHER, near_ties())):
        probs = run(torch.tensor(values)).numpy()
        assert probs.dtype == np.float32
        np.testing.assert_allclose(probs, calibrator.transform(values), atol=1e-5, rtol=0)
        check_keeps(calibrator, values, probs)


@pytest.mark.parametrize("route", ["eager", "export"])
def test_behind_a_network_in_3d_with_a_spacing(route):
    logits, labels = volumes((10, 20, 18))
    # The manual's example takes a 3-D calibrator through ONNX.
    calibrator = cb.SpatialScaling(preserve=None).fit(
        [cb.Case(*pair, spacing=(3, 1, 1)) for pair in zip(logits, labels, strict=True)]
    )
    torch.manual_seed(0)
    net, images = torch.nn.Conv3d(1, 3, 3, padding=1), 5 * torch.randn(1, 1, 5, 33, 12)
    run = ROUTES[route](torch.nn.Sequential(net, calibrator.to_torch((1, 2, 1))), torch.randn(2, 1, 8, 9, 10))
    expected = calibrator.transform(cb.Case(net(images)[0], spacing=(1, 2, 1)))
    torch.testing.assert_close(run(images)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("route", ROUTES)
def test_rows_of_a_classifier_and_of_one_label(route):
    (logits, labels), (probs, targets) = problem(), labelled(labels=1)
    jobs = [
        (cb.ClassConditionalMatrixScaling(), logits, labels),
        (cb.PerLabelCalibration(), probs[:, 0], targets[:, 0]),
    ]
    for calibrator, values, truth in jobs:
        run = ROUTES[route](calibrator.fit(values, truth).to_torch(), torch.tensor(values[:5]))
        np.testing.assert_allclose(run(torch.tensor(values)), calibrator.transform(values), atol=1e-5)


@pytest.mark.parametrize("name", ["EnsembleTemperatureScaling of probs", "free spatial", "mixed maps"])
def test_torch_compile_takes_it_as_one_graph(name):
    calibrator, given = fitted(name)
    compiled = torch.compile(calibrator.to_torch(), backend="eager", fullgraph=True)
    np.testing.assert_allclose(compiled(torch.tensor(given(OTHER))), calibrator.transform(given(OTHER)), atol=1e-5)


@every_case
def test_its_numbers_are_buffers(name):
    calibrator, given = fitted(name)
    module, values = calibrator.to_torch(), torch.tensor(given(OTHER))
    expected, state = module(values), copy.deepcopy(module.state_dict())
    assert not list(module.parameters())
    weight_keys = [key for key in state if key.startswith(("slope", "weights", "coefficients", "curves_y"))]
    assert weight_keys
    for key in weight_keys:
        module.load_state_dict(state | {key: state[key] / 2})
        is_unused = key == "coefficients" and "isotonic" in name
        assert is_unused or (module(values) - expected).abs().max() > 1e-4, key
    module.load_state_dict(state)
    torch.save(module, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(values), expected)
    # A tensor that is not a buffer would be exported as a constant, and would not follow module.to(device).
    assert not export_case(name).constants
    assert module.to("meta")(values.to("meta")).shape == values.shape


@every_case
def test_gradients_pass_through(name):
    calibrator, given = fitted(name)
    values = torch.tensor(given(np.concat([OTHER / 10, 20 * OTHER])), requires_grad=True)
    calibrator.to_torch()(values)[:, 1].sum().backward()
    assert values.grad.isfinite().all()
    assert values.grad.any()


@pytest.mark.parametrize("name", ["MatrixScaling", "SpatialScaling", "platt"])
def test_half_precision_around_it_changes_nothing(name):
    calibrator, _ = fitted(name)
    values = torch.tensor(OTHER).half()
    with torch.autocast("cpu"):
        for module in (
            calibrator.to_torch().half(),
            calibrator.to_torch().double(),
            export_module(calibrator.to_torch(), values).module(),
        ):
            torch.testing.assert_close(module(values), calibrator.transform(values), atol=1e-5, rtol=0)


def test_float_makes_a_module_without_float64():
    calibrator, given = fitted("beta")
    module = calibrator.to_torch().float()
    assert torch.float64 not in {buffer.dtype for buffer in module.buffers()}
    np.testing.assert_allclose(module(torch.tensor(given(OTHER))), calibrator.transform(given(OTHER)), atol=1e-5)


def test_logits_in_place_of_probabilities_are_never_given_a_number():
    calibrator, _ = fitted("beta")
    with pytest.raises(ValueError, match="must be probabilities"):
        calibrator.to_torch()(torch.tensor(OTHER))
    probs = export_case("beta").module()(torch.tensor(OTHER))
    assert probs[abs(OTHER - 0.5) > 0.51].isnan().all()


def get_error_message(function, values):
    with pytest.raises(ValueError) as raised:
        function(values)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("TemperatureScaling", softmax(OTHER, axis=1)),
        ("SpatialScaling", softmax(OTHER, axis=1).astype(np.float16)),
        ("MatrixScaling", softmax(problem()[0], axis=1).round(2)),
        ("platt", expit(OTHER)),
        ("EnsembleTemperatureScaling of probs", np.ones_like(OTHER)),
    ],
)
def test_wrong_input_type_raises_the_error_of_transform(name, values):
    calibrator, _ = fitted(name)
    expected = get_error_message(calibrator.transform, values)
    assert get_error_message(calibrator.to_torch(), torch.tensor(values)) == expected


def test_softmax_module_fitted_on_probabilities_rejects_logits():
    with pytest.raises(ValueError, match="must be probabilities"):
        fitted("SpatialScaling of probs")[0].to_torch()(torch.tensor(OTHER))


def test_zero_padding_neither_hides_probabilities_nor_invalidates_them():
    padded = torch.nn.functional.pad(torch.tensor(OTHER).softmax(1), (0, 5))
    with pytest.raises(ValueError, match="so they are probabilities"):
        fitted("TemperatureScaling")[0].to_torch()(padded)
    calibrator, _ = fitted("EnsembleTemperatureScaling of probs")
    expected = calibrator.transform(padded[..., :-5])
    torch.testing.assert_close(calibrator.to_torch()(padded)[..., :-5], expected, atol=1e-5, rtol=0)


def test_small_logits_and_vmap_pass_the_input_check():
    calibrator, _ = fitted("TemperatureScaling")
    module = calibrator.to_torch()
    for values in (np.zeros_like(OTHER), expit(OTHER)):
        np.testing.assert_allclose(module(torch.tensor(values)), calibrator.transform(values), atol=1e-5)
    np.testing.assert_allclose(torch.vmap(module)(torch.tensor(OTHER[None]))[0], calibrator.transform(OTHER), atol=1e-5)


@pytest.mark.parametrize(("name", "row_index"), [("MatrixScaling", slice(8)), ("platt", slice(0, 16, 2))])
def test_onnx_export_from_a_slice_of_a_column_major_tensor(name, row_index):
    calibrator, _ = fitted(name)
    logits, _ = problem()
    # This is the memory order of torch.tensor(frame.values).
    example = torch.tensor(np.asfortranarray(logits))[row_index]
    session = create_onnx_session(calibrator.to_torch(), (example,), dynamic(example))
    (probs,) = session.run(None, {session.get_inputs()[0].name: logits})
    np.testing.assert_allclose(probs, calibrator.transform(logits), atol=1e-5)


def test_transform_itself_is_refused_in_a_graph():
    class Wrapper(torch.nn.Module):
        def forward(self, logits):
            return fitted("TemperatureScaling")[0].transform(2 * logits)

    fitted("TemperatureScaling")
    with pytest.raises(ValueError, match="to_torch"):
        export_module(Wrapper(), torch.tensor(EXAMPLE))


@pytest.mark.parametrize(
    ("spacing", "values", "message"),
    [
        (None, OTHER[0], "batch axis first"),
        (None, OTHER[..., 0], "1-D.*fitted in 2-D"),
        ((1, 1, 1), OTHER, "2 spatial axes"),
        ((1, 0), OTHER, "spacing"),
        (2.0, OTHER, "each spatial axis"),
    ],
)
def test_errors_name_their_cause(spacing, values, message):
    with pytest.raises(ValueError, match=message):
        fitted("SpatialScaling")[0].to_torch(spacing)(torch.tensor(values))
