"""The module holds a fitted map's numbers as buffers, and runs the map's own `forward` on them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch

from calibrant.backend.arrays import cast, exact_float, is_exported
from calibrant.core.errors import ignore_library_warnings
from calibrant.fitted.maps import TileMap
from calibrant.inputs.checks import check_tile, check_unit_range, is_unit_range, noun_for
from calibrant.inputs.images import check_image_channels, standardised


class CalibrationModule(torch.nn.Module):  # type: ignore[misc]
    """Takes `(B, C, *spatial)` predictions of the calibrator's input type, and gives float32 probabilities.

    A calibrator that was fitted with images also takes those, as `(B, channels, *spatial)`.
    """

    def __init__(self, fitted: TileMap, spacing: tuple[float, ...] | None) -> None:
        super().__init__()
        self._fitted, self._spacing = replace(fitted, fingerprint=(), hints={}), spacing
        for name, values in _numbers_of(fitted):
            # Arrays keep their dtype, and plain numbers become float32.
            self.register_buffer(name, torch.tensor(values))

    def forward(self, predictions: torch.Tensor, image: torch.Tensor | None = None) -> torch.Tensor:
        if not isinstance(predictions, torch.Tensor):
            raise ValueError(f"predictions must be one tensor, but is a {type(predictions).__name__}.")
        predictions = _normalize_strides(predictions)
        is_one_label = self._fitted.per_label and predictions.ndim == 1
        batch = predictions[:, None] if is_one_label else predictions
        # The example is only checked, so the tracer's warnings that it does not record these steps do not apply.
        with ignore_library_warnings() if torch.jit.is_tracing() else contextlib.nullcontext():
            self._check(batch)
            image = self._checked_image(image, batch)
        values = cast(batch.transpose(0, 1), exact_float(batch))
        images = () if image is None else (standardised(image),)
        probs = _with_buffers(self._fitted, self).forward(values, self._spacing, *images).float()
        if self._fitted.input_type == "probs":
            # A graph cannot raise an error, so logits in place of probabilities give NaN there.
            probs = probs.masked_fill(~is_unit_range(values, values), math.nan)
        return probs[0] if is_one_label else probs.transpose(0, 1).contiguous()

    def extra_repr(self) -> str:
        fitted = self._fitted
        return f"{fitted.classes}, input_type={fitted.input_type}, keeps={fitted.keeps}, spacing={self._spacing}"

    def _check(self, batch: torch.Tensor) -> None:
        if batch.ndim < 2:
            raise ValueError(f"predictions must have shape (B, C, *spatial), but has {tuple(batch.shape)}.")
        if self._spacing is not None and len(self._spacing) != batch.ndim - 2:
            raise ValueError(f"spacing is {self._spacing}, but predictions has {batch.ndim - 2} spatial axes.")
        fitted = self._fitted
        if batch.shape[1] != fitted.classes:
            is_binary = batch.shape[1] == 1 and not fitted.per_label
            raise ValueError(
                f"predictions has shape {tuple(batch.shape)}, but needs a batch axis first and then the "
                f"calibrator's {fitted.classes} {'labels' if fitted.per_label else 'classes'}."
                + (" Make two channels of a binary model's one with two_channel_from_binary." if is_binary else "")
            )
        fitted.check_dimensions(batch.shape[2:])
        if _has_readable_values(batch):
            self._check_input_type(batch.detach().as_subclass(torch.Tensor))

    def _check_input_type(self, batch: torch.Tensor) -> None:
        """Reject probabilities in place of logits, and the reverse, by the rules of `transform`."""
        fitted = self._fitted
        low, high = map(float, batch.aminmax())
        if fitted.input_type == "probs":
            check_unit_range(low, high)
        if not is_unit_range(low, high):
            return
        values = cast(batch.transpose(0, 1), exact_float(batch)).flatten(1)
        if low == 0 and not fitted.per_label:
            # The module takes no mask, so voxels that are zero in every class count as padding.
            values = values[:, values.any(dim=0)]
        noun = noun_for(batch.ndim - 2)
        input_check = check_tile(values, fitted.input_type, noun, per_label=fitted.per_label)
        input_check.finish(fitted.input_type, noun, may_be_empty=True)

    def _checked_image(self, image: torch.Tensor | None, batch: torch.Tensor) -> torch.Tensor | None:
        if not self._fitted.image_channels:
            return None
        if image is None:
            raise ValueError("The calibrator was fitted with images, so the module takes them as its second argument.")
        image = _normalize_strides(image)
        image = image[:, None] if image.ndim == batch.ndim - 1 else image
        check_image_channels(image, self._fitted.image_channels)
        if (image.shape[0], *image.shape[2:]) != (batch.shape[0], *batch.shape[2:]):
            raise ValueError(f"image has shape {tuple(image.shape)}, but predictions has {tuple(batch.shape)}.")
        return image

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`.half()` on a whole network must not round the calibrator's numbers, so then they only move."""

        def at_least_float32(buffer: torch.Tensor) -> torch.Tensor:
            changed = function(buffer)
            return buffer.to(changed.device) if changed.dtype.itemsize < torch.float32.itemsize else changed

        super()._apply(at_least_float32, recurse)
        return self


def _normalize_strides(tensor: torch.Tensor) -> torch.Tensor:
    """During export, copy `tensor` to row-major order.

    A slice of a column-major example has a symbolic stride. Views and `contiguous()` would read it through
    `aten.sym_stride`, which ONNX lacks.
    """
    return tensor.clone(memory_format=torch.contiguous_format) if torch.compiler.is_exporting() else tensor


def _has_readable_values(tensor: torch.Tensor) -> bool:
    """Whether Python can read values of `tensor`: not while compiling, exporting, in `vmap` or in a CUDA graph."""
    if torch.compiler.is_compiling() or is_exported(tensor) or tensor.is_meta or tensor.numel() == 0:
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return torch.func.debug_unwrap(tensor) is tensor


def _numbers_of(part: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name in part.BUFFERS:
        value = getattr(part, name)
        if hasattr(value, "BUFFERS"):
            yield from _numbers_of(value, f"{prefix}{name}_")
        elif value is not None:
            yield prefix + name, value


def _with_buffers(part: Any, module: torch.nn.Module, prefix: str = "") -> Any:
    """A copy of a fitted map, or of a part of one, in which the module's buffers stand for its numbers."""
    changed = object.__new__(type(part))
    for name, value in vars(part).items():
        if name in part.BUFFERS and hasattr(module, prefix + name):
            value = getattr(module, prefix + name)
        elif name in part.BUFFERS and value is not None:
            value = _with_buffers(value, module, f"{prefix}{name}_")
        object.__setattr__(changed, name, value)
    return changed
