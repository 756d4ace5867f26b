"""NumPy arrays and torch tensors behind one interface."""

import functools
import sys
from typing import Any

import array_api_compat
import numpy as np

Array = Any
# None stands for NumPy; anything else is a torch device.
Device = Any
_MOST_LOOKED_UP = 1 << 22


def is_tensor(value: object) -> bool:
    # Another thread may be half way through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_in_graph(value: object) -> bool:
    """Whether `value` is a tensor that is being traced or exported."""
    return is_tensor(value) and (sys.modules["torch"].jit.is_tracing() or is_exported(value))


def is_exported(tensor: object) -> bool:
    """`torch.export` runs the code on tensors that have no values."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def namespace(array: Array) -> Any:
    """The array API module for `array`. NumPy 2 is its own, which saves a wrapper on every call."""
    return np if isinstance(array, (np.ndarray, np.generic)) else array_api_compat.array_namespace(array)


def as_array(value: Any, name: str) -> Array:
    """View the caller's numbers as an array or a detached tensor, without copying them."""
    if is_in_graph(value):
        raise ValueError(
            "This call cannot be traced or exported: the graph would give one example's output for every input. "
            "In place of a calibrator's transform, use the module that its to_torch() returns."
        )
    if is_tensor(value):
        if value.is_complex():
            raise ValueError(f"{name} must hold real numbers, but has dtype {value.dtype}.")
        return _computable(value.detach().as_subclass(sys.modules["torch"].Tensor))
    if getattr(value, "mask", None) is not None and isinstance(value, np.ndarray) and np.any(value.mask):  # type: ignore[attr-defined]
        raise ValueError(f"{name} is a masked array. Pass a plain one, with mask= or with NaN for missing targets.")
    # pandas' nullable types turn into objects unless they are asked for NaN.
    if hasattr(value, "iloc") and getattr(value, "dtype", None) == "boolean":
        value = value.astype("Float64")
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
        if array.dtype == object and array.ndim:
            array = array.astype(np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        kind = f"has dtype {array.dtype}" if array.ndim else f"is of type {type(value).__name__}"
        raise ValueError(f"{name} must be an array of real numbers, but {kind}.")
    return array


def _computable(tensor: Any) -> Array:
    """Only CUDA tensors are worked on where they are."""
    torch = sys.modules["torch"]
    if not tensor.is_cuda:
        return tensor.cpu() if tensor.dtype == torch.bfloat16 else tensor.cpu().numpy()
    # torch has no arithmetic on wide unsigned integers.
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def to_numpy(array: Array) -> Any:
    if not is_tensor(array):
        return np.asarray(array)
    return (array.float() if array.dtype == sys.modules["torch"].bfloat16 else array).detach().cpu().numpy()


def move(array: Array, device: Device) -> Array:
    if device is None:
        return to_numpy(array)
    if not is_tensor(array):
        # torch has no arithmetic on wide unsigned integers, and takes no read-only or byte-swapped array.
        wide = array.dtype.kind == "u" and array.itemsize > 1
        dtype = np.int64 if wide else array.dtype.newbyteorder("=")
        array = sys.modules["torch"].from_numpy(np.array(array, dtype=dtype, order="C"))
    if array.dtype == sys.modules["torch"].float64:
        array = array.to(getattr(sys.modules["torch"], widest_float(device)))
    return array.to(device)


def widest_float(device: Device) -> str:
    """Apple's GPUs have no float64."""
    return "float32" if device is not None and device.type == "mps" else "float64"


def device_of(array: Array) -> Device:
    return array.device if is_tensor(array) else None


def beside(values: Any, other: Array, dtype: Any = None) -> Array:
    """Put small NumPy values where `other` is. A tensor, such as a module's buffer, is there already."""
    return values if is_tensor(values) else move(np.asarray(values, dtype=dtype), device_of(other))


def cast(array: Array, dtype: str) -> Array:
    """A C-contiguous array of the named dtype, which is `array` itself if that is one already."""
    if is_tensor(array):
        return array.to(getattr(sys.modules["torch"], dtype)).contiguous()
    # The lookup makes an index of four times the array's size.
    if array.dtype == np.float16 and dtype == "float32" and array.size <= _MOST_LOOKED_UP:
        return _half_floats().take(np.asarray(array).view(np.uint16), mode="wrap")
    return np.asarray(array, dtype=dtype, order="C")


@functools.cache
def _half_floats() -> Array:
    """Every float16 as a float32. Looking them up is two to seven times as fast as NumPy's conversion."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def contiguous(array: Array) -> Array:
    return array.contiguous() if is_tensor(array) else np.ascontiguousarray(array)


def is_float(array: Array) -> bool:
    return bool(array.is_floating_point() if is_tensor(array) else array.dtype.kind == "f")


def exact_float(array: Array) -> str:
    """The narrower of float32 and float64 that makes no ties among the values."""
    return "float32" if array.dtype.itemsize <= (4 if is_float(array) else 2) else "float64"


def as_rows(array: Array) -> Array:
    """A float array whose rows are each contiguous, which is `array` itself if that is one already."""
    dtype = exact_float(array)
    if isinstance(array, np.ndarray) and array.dtype == dtype and array.strides[-1] == array.itemsize:
        return array
    return cast(array, dtype)
