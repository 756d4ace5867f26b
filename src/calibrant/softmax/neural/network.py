"""The network: a U-Net of three levels, as a function of its weights."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from calibrant.backend.arrays import Array, is_in_graph
from calibrant.core.errors import check_number, import_extra
from calibrant.core.saving import Json, read_float32

# A block gives the same result as the whole if it starts at a multiple of the stride, and has this halo.
STRIDE, HALO = 4, 16
# By the number of axes. Like the layers, they are part of the saved format.
_WIDTHS = {2: 24, 3: 16}
# Logs of probabilities are cut off here, and the standardised image at that many deviations.
_LOWEST_LOG, _FARTHEST = -7.0, 5.0
# Weights are rounded to so many decimals, which keeps the saved file small.
_DECIMALS = 5


def load_torch() -> Any:
    return import_extra("torch", "torch")


def input_channels(logs: Array, image: Array | None) -> Array:
    """From tensors of tempered log-probabilities and of the standardised image, each (B, channels, *spatial)."""
    channels = [logs.exp(), 1 - 2 * logs.clamp(min=_LOWEST_LOG) / _LOWEST_LOG]
    return sys.modules["torch"].cat(
        channels if image is None else [*channels, image.clamp(-_FARTHEST, _FARTHEST)], dim=1
    )


class LayerShape(NamedTuple):
    """The channels fall into `groups`, which are convolved apart."""

    outputs: int
    inputs: int
    side: int
    groups: int = 1


@dataclass(frozen=True)
class Size:
    """Several `members` lie side by side in one network, which gives the mean of their outputs."""

    classes: int
    image_channels: int
    dimensions: int
    members: int = 1

    def layers(self) -> dict[str, LayerShape]:
        inputs, members = 2 * self.classes + self.image_channels, self.members
        width = _WIDTHS[self.dimensions] * members
        first = {"full": LayerShape(width, inputs, 3)}
        if inputs > 2 * _WIDTHS[self.dimensions]:
            first = {"narrow": LayerShape(width, inputs, 1), "full": LayerShape(width, width, 3, members)}
        return first | {
            "half": LayerShape(width, width, 3, members),
            "quarter": LayerShape(2 * width, width, 3, members),
            "deep": LayerShape(2 * width, 2 * width, 3, members),
            "lift": LayerShape(width, 2 * width, 1, members),
            "merge": LayerShape(width, width, 3, members),
            "mix": LayerShape(width, width, 1, members),
            "out": LayerShape(self.classes, width, 1),
        }

    def of_weight(self, layer: LayerShape) -> tuple[int, ...]:
        return layer.outputs, layer.inputs // layer.groups, *[layer.side] * self.dimensions


@dataclass(frozen=True, eq=False)
class Layer:
    shape: LayerShape
    weight: Array
    bias: Array

    BUFFERS = ("weight", "bias")

    def __call__(self, values: Array) -> Array:
        torch, ones = sys.modules["torch"], [1] * (values.ndim - 2)
        padding, groups = [self.shape.side // 2] * len(ones), self.shape.groups
        if _can_use_onednn(values):
            return torch.mkldnn_convolution(values, self.weight, self.bias, padding, ones, ones, groups)
        convolve = torch.nn.functional.conv2d if len(ones) == 2 else torch.nn.functional.conv3d
        return convolve(values, self.weight, self.bias, ones, padding, ones, groups)


@dataclass(frozen=True, eq=False)
class Network:
    """From `input_channels` to a change of each class's logit.

    Attributes:
        narrow: With many classes, this first mixes each voxel's channels into a few, so that they cost little.
    """

    size: Size
    full: Layer
    half: Layer
    quarter: Layer
    deep: Layer
    lift: Layer
    merge: Layer
    mix: Layer
    out: Layer
    narrow: Layer | None = None

    BUFFERS = ("narrow", "full", "half", "quarter", "deep", "lift", "merge", "mix", "out")

    def __call__(self, channels: Array) -> Array:
        """For a network of tensors."""
        full = self.full(channels if self.narrow is None else self.narrow(channels)).relu_()
        half = self.half(_pooled(full)).relu_()
        quarter = self.quarter(_pooled(half)).relu_()
        quarter = quarter + self.deep(quarter).relu_()
        half = self.merge(_enlarged(self.lift(quarter), half).add_(half)).relu_()
        return self.out(self.mix(_enlarged(half, full).add_(full)).relu_())

    @classmethod
    def of(cls, size: Size, numbers_of: Callable[[str, tuple[int, ...]], tuple[Array, Array]]) -> Network:
        """`numbers_of` gives a layer's weight and bias, from its name and the weight's shape."""
        shapes = size.layers().items()
        return cls(size, **{name: Layer(shape, *numbers_of(name, size.of_weight(shape))) for name, shape in shapes})

    @classmethod
    def untrained(cls, size: Size, rng: np.random.Generator) -> Network:
        """Its output is zero, so training starts from the base."""

        def drawn(name: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
            spread = 0 if name == "out" else math.prod(shape[1:]) ** -0.5
            return rng.normal(0, spread, shape).astype(np.float32), np.zeros(shape[0], np.float32)

        return cls.of(size, drawn)

    @classmethod
    def joined(cls, members: Sequence[Network]) -> Network:
        def side_by_side(name: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
            weights, biases = zip(*(member.numbers_of(name) for member in members), strict=True)
            if name == "out":
                return np.concat(weights, axis=1) / len(members), np.mean(biases, axis=0)
            return np.concat(weights), np.concat(biases)

        network = cls.of(replace(members[0].size, members=len(members)), side_by_side)
        return network.changed(lambda array: _rounded(array).astype(np.float32))

    def numbers_of(self, name: str) -> tuple[Array, Array]:
        return getattr(self, name).weight, getattr(self, name).bias

    def numbers(self) -> list[Array]:
        return [array for name in self.size.layers() for array in self.numbers_of(name)]

    def changed(self, change: Callable[[Array], Array]) -> Network:
        """With `change` applied to each of its arrays."""
        return self.of(self.size, lambda name, _: (change(self.numbers_of(name)[0]), change(self.numbers_of(name)[1])))

    def on(self, device: Any) -> Network:
        """As tensors."""
        return self.changed(lambda array: channels_last(load_torch().tensor(array, device=device)))

    def saved(self) -> Json:
        rounded = self.changed(_rounded)
        layers = {
            name: dict(zip(("weight", "bias"), rounded.numbers_of(name), strict=True)) for name in self.size.layers()
        }
        return {**asdict(self.size), **layers}

    @classmethod
    def restore(cls, saved: Json, classes: int) -> Network:
        check_number("dimensions", saved["dimensions"], min(_WIDTHS), max(_WIDTHS), whole=True)
        check_number("image_channels", saved["image_channels"], whole=True)
        check_number("members", saved["members"], 1, whole=True)

        def read(name: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
            return read_float32(saved[name], "weight", shape), read_float32(saved[name], "bias", shape[:1])

        return cls.of(Size(classes, saved["image_channels"], saved["dimensions"], saved["members"]), read)


def channels_last(tensor: Array) -> Array:
    """Convolutions on a CPU are twice as fast in this order."""
    torch = sys.modules["torch"]
    order = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.ndim, torch.contiguous_format)
    return tensor.contiguous(memory_format=order)


def _can_use_onednn(values: Array) -> bool:
    """For one small volume, torch would choose a convolution that is four times slower. A graph needs the usual one."""
    torch = sys.modules["torch"]
    is_eager = not (is_in_graph(values) or torch.compiler.is_compiling())
    return (
        is_eager
        and values.device.type == "cpu"
        and values.dtype == torch.float32
        and bool(torch.backends.mkldnn.is_available())
    )


def _rounded(array: Array) -> Array:
    return array.astype(np.float64).round(_DECIMALS)


def _pooled(values: Array) -> Array:
    """A last voxel without a partner is paired with zero."""
    functional, axes = sys.modules["torch"].nn.functional, values.ndim - 2
    pool = functional.avg_pool2d if axes == 2 else functional.avg_pool3d
    return pool(functional.pad(values, (0, 1) * axes), 2)


def _enlarged(values: Array, like: Array) -> Array:
    torch = sys.modules["torch"]
    if torch.compiler.is_exporting():
        # A narrowed view would tie the graph to whether the example's sizes are multiples of 4.
        for axis in range(2, like.ndim):
            values = values.index_select(axis, torch.arange(like.shape[axis], device=like.device) // 2)
        return values
    enlarged = torch.nn.functional.interpolate(values, scale_factor=2.0)
    for axis in range(2, like.ndim):
        enlarged = enlarged.narrow(axis, 0, like.shape[axis])
    return enlarged
