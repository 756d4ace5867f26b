"""torch's process-wide flags are overridden during a computation, and restored exactly after it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import problem

import calibrant as cb
from calibrant.backend.devices import exact_convolutions, full_precision

BACKENDS = torch.backends
FLAG_OWNERS = {
    "generic": BACKENDS,
    "cudnn": BACKENDS.cudnn,
    "cudnn.conv": BACKENDS.cudnn.conv,
    "cudnn.rnn": BACKENDS.cudnn.rnn,
    "cuda.matmul": BACKENDS.cuda.matmul,
    "mkldnn.matmul": BACKENDS.mkldnn.matmul,
    "mkldnn.conv": BACKENDS.mkldnn.conv,
}
# Applied in order. "legacy" is torch.set_float32_matmul_precision.
USER_SETTINGS = [
    {},
    {"legacy": "high"},
    {"legacy": "medium"},
    {"generic": "tf32"},
    {"generic": "bf16"},
    {"cudnn": "tf32"},
    {"cuda.matmul": "tf32"},
    {"cuda.matmul": "ieee", "mkldnn.matmul": "bf16"},
    {"cuda.matmul": "tf32", "mkldnn.matmul": "ieee"},
    {"generic": "tf32", "cuda.matmul": "ieee"},
    {"generic": "tf32", "cudnn": "tf32", "cuda.matmul": "tf32"},
    {"generic": "ieee", "mkldnn.conv": "bf16"},
    {"legacy": "high", "cuda.matmul": "ieee"},
    {"legacy": "medium", "mkldnn.matmul": "none"},
]
TIMEOUT_SECONDS = 60
LOGITS, LABELS = problem()


def apply_settings(settings):
    for name, precision in settings.items():
        if name == "legacy":
            torch.set_float32_matmul_precision(precision)
        else:
            FLAG_OWNERS[name].fp32_precision = precision


@pytest.fixture(autouse=True)
def reset_flags(monkeypatch):
    monkeypatch.setattr(BACKENDS.cudnn, "benchmark", True)
    yield
    torch.set_float32_matmul_precision("highest")
    apply_settings(dict.fromkeys(["generic", "cudnn", "cuda.matmul", "mkldnn.matmul", "mkldnn.conv"], "none"))


def read_effective_flags():
    flags = {name: owner.fp32_precision for name, owner in FLAG_OWNERS.items()}
    try:
        flags["legacy"] = torch.get_float32_matmul_precision()
    except RuntimeError:
        flags["legacy"] = "inconsistent"
    return flags | {"benchmark": BACKENDS.cudnn.benchmark, "deterministic": BACKENDS.cudnn.deterministic}


def read_flags():
    """Also read the flags under other generic precisions, which shows whether each one is stored or inherited."""
    generic_precision = BACKENDS.fp32_precision
    snapshots = []
    for precision in ("none", "ieee", "tf32", generic_precision):
        BACKENDS.fp32_precision = precision
        snapshots.append(read_effective_flags())
    return snapshots


def assert_ieee_matmul():
    assert not BACKENDS.cuda.matmul.allow_tf32
    assert {BACKENDS.mkldnn.matmul.fp32_precision, BACKENDS.mkldnn.conv.fp32_precision} <= {"none", "ieee"}


@pytest.mark.parametrize("settings", USER_SETTINGS, ids=str)
def test_fit_and_transform_restore_flags(settings):
    apply_settings(settings)
    expected = read_flags()
    cb.TemperatureScaling(device="cpu:0").fit(LOGITS, LABELS).transform(LOGITS)
    assert read_flags() == expected


@pytest.mark.parametrize("settings", USER_SETTINGS, ids=str)
def test_exact_convolutions_restores_flags_after_an_error(settings):
    apply_settings(settings)
    expected = read_flags()
    with pytest.raises(KeyboardInterrupt), exact_convolutions(torch.device("cuda")):
        flags = read_effective_flags()
        assert flags["cudnn.conv"] in ("none", "ieee")
        assert (flags["deterministic"], flags["benchmark"]) == (True, False)
        raise KeyboardInterrupt
    assert read_flags() == expected


@pytest.mark.parametrize("settings", [{"legacy": "high"}, {"generic": "tf32"}], ids=str)
@pytest.mark.parametrize(
    "create_context", [lambda: full_precision(torch.device("cpu")), lambda: exact_convolutions(torch.device("cuda"))]
)
def test_flags_stay_overridden_until_the_last_thread_exits(settings, create_context):
    apply_settings(settings)
    expected = read_flags()
    second_entered = threading.Event()
    first_exited = threading.Event()

    def run_second_thread():
        with full_precision(torch.device("cpu")):
            second_entered.set()
            assert first_exited.wait(TIMEOUT_SECONDS)
            assert_ieee_matmul()

    with ThreadPoolExecutor(1) as executor:
        with create_context():
            future = executor.submit(run_second_thread)
            assert second_entered.wait(TIMEOUT_SECONDS)
        first_exited.set()
        future.result()
    assert read_flags() == expected


def test_a_generator_runs_with_the_callers_autocast_and_precision(monkeypatch):
    monkeypatch.setattr("calibrant.engine.opening.choose_device", lambda *_: torch.device("cpu:0"))
    torch.set_float32_matmul_precision("high")
    observed = set()

    def generate_batches():
        for _ in range(3):
            observed.add((torch.is_autocast_enabled("cpu"), torch.get_float32_matmul_precision()))
            yield torch.tensor(LOGITS).softmax(1), LABELS

    with torch.autocast("cpu"):
        cb.negative_log_likelihood(generate_batches())
    assert observed == {(True, "high")}
