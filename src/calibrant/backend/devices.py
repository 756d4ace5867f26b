"""The device that work runs on."""

import functools
import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from calibrant.backend.arrays import Device, is_tensor
from calibrant.core.errors import import_extra
from calibrant.core.shared_context import SharedContext


def choose_device(setting: Any, data: Any = None) -> Device:
    """Settle the `device` setting. "cpu" is NumPy; "cpu:0" runs the tensor code on the CPU."""
    if setting is None:
        if is_tensor(data) and data.is_cuda:
            return data.device
        setting = "cuda" if _has_cuda() else "cpu"
    if str(setting) == "cpu":
        return None
    kind, _, index = str(setting).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise ValueError(f'device must be "cpu", "cuda", "cuda:N" or None, but is {setting!r}.')
    torch = import_extra("torch", "torch")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f'device is {setting!r}, but torch finds no such GPU. Pass device="cpu".')
    return torch.device(setting)


@functools.cache
def _has_cuda() -> bool:
    # Importing torch takes a second, so look for a driver first.
    driver = os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi")
    if not (driver and importlib.util.find_spec("torch")):
        return False
    torch = import_extra("torch", "torch")
    if not torch.cuda.is_available():
        return False
    # torch also calls a card available that it has no kernels for.
    try:
        return bool(torch.ones(1, device="cuda").add(1).item())
    except RuntimeError:
        return False


def device_memory(device: Device) -> int:
    """How much this package lets itself keep on a GPU."""
    import torch

    return int(torch.cuda.mem_get_info(device)[0] // 3)


@contextmanager
def _override_attribute(owner: Any, name: str, value: object) -> Iterator[None]:
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


def _has_reduced_precision(operation: Any) -> bool:
    return operation.fp32_precision not in ("ieee", "none")


def _read_stored_precisions(operations: list[Any]) -> list[str]:
    """Return each operation's own `fp32_precision`, which is "none" if it inherits that of its backend.

    torch's getters resolve the inheritance, so restoring their values would detach an operation from its backend.
    """
    backends = sys.modules["torch"].backends
    with (
        _override_attribute(backends, "fp32_precision", "none"),
        _override_attribute(backends.cudnn, "fp32_precision", "none"),
        backends.mkldnn.flags(enabled=None, deterministic=None, allow_tf32=None, fp32_precision="none"),
    ):
        return [operation.fp32_precision for operation in operations]


@contextmanager
def _force_ieee_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 matrix products and CPU convolutions. By default there is nothing to do."""
    torch = sys.modules["torch"]
    operations = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv]
    with ExitStack() as stack:
        if any(map(_has_reduced_precision, operations)):
            for operation, precision in zip(operations, _read_stored_precisions(operations), strict=True):
                stack.callback(setattr, operation, "fp32_precision", precision)
                operation.fp32_precision = "ieee"
            # The legacy setting must agree with these, or `allow_tf32` raises. Its getter cannot raise at this point.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def _force_exact_cudnn() -> Iterator[None]:
    backends = sys.modules["torch"].backends
    cudnn = backends.cudnn
    with ExitStack() as stack:
        # The initial `fp32_precision` of `cudnn.conv` cannot be assigned back, so override its ancestors first.
        # Below ancestors that are "ieee", any other value is a stored one.
        for level in (backends, cudnn, cudnn.conv):
            if _has_reduced_precision(cudnn.conv) and level.fp32_precision != "ieee":
                stack.enter_context(_override_attribute(level, "fp32_precision", "ieee"))
        stack.enter_context(_override_attribute(cudnn, "deterministic", True))
        stack.enter_context(_override_attribute(cudnn, "benchmark", False))
        yield


_ieee_precision = SharedContext(_force_ieee_precision)
_exact_cudnn = SharedContext(_force_exact_cudnn)


@contextmanager
def full_precision(device: Device) -> Iterator[None]:
    """Turn off autocast and TF32, with which Newton's method needs ten times the steps."""
    if device is None:
        yield
        return
    with _ieee_precision, sys.modules["torch"].autocast(device.type, enabled=False):
        yield


@contextmanager
def exact_convolutions(device: Device) -> Iterator[None]:
    """Make convolutions deterministic and IEEE float32. cuDNN's defaults round to TF32 and vary from run to run."""
    # `_ieee_precision` reads flags that `_exact_cudnn` overrides, so it must be the outer context.
    with _ieee_precision, _exact_cudnn if device.type == "cuda" else nullcontext():
        yield
