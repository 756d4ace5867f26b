"""Faults of GPUs, as far as a CPU can show them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from calibrant.backend import arrays, devices
from calibrant.backend.operations import tally
from calibrant.engine import spool
from calibrant.engine.dataset import on_device


def test_a_stream_keeps_to_one_budget_on_the_card(monkeypatch):
    monkeypatch.setattr(spool, "device_memory", lambda device: 100)
    kept, tensor = spool.Spool(0), SimpleNamespace(nbytes=40, device="cuda")
    assert [kept._fits_on_device(tensor) for _ in range(4)] == [True, True, False, False]


def test_weighted_counts_need_no_bincount_when_deterministic(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr("array_api_compat.torch.bincount", None)
    assert tally(torch.tensor([2, 0, 2]), 4, torch.tensor([0.5, 1, 2])).tolist() == [1, 0, 2.5, 0]


def test_a_card_that_torch_cannot_run_is_passed_over(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert not devices._has_cuda.__wrapped__()


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_tf32_is_off_during_a_pass_and_back_after_it(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with on_device(torch.device("cpu:0")):
            assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


def test_nothing_goes_to_an_apple_gpu_in_float64(monkeypatch):
    to = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, where: tensor if where == mps else to(tensor, where))
    mps = torch.device("mps")
    assert arrays.move(np.ones(3), mps).dtype == torch.float32
    assert arrays.move(np.ones(3), torch.device("cpu")).dtype == torch.float64


def test_uint16_labels_on_a_card_become_signed(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert arrays.as_array(torch.tensor([3, 60_000], dtype=torch.uint16), "targets").max() == 60_000
