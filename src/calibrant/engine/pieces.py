"""Cut batches into pieces that fit a cache, and read them channel-first."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from calibrant.backend.arrays import Array, Device, as_rows, beside, cast, device_of, exact_float, move, namespace
from calibrant.core.progress import track
from calibrant.inputs.batches import Batch

# Smaller tiles would suit the cache, but threads then spend their time waiting for the interpreter lock.
TILE_NUMBERS = 1 << 20
SMALL_TILE_NUMBERS = 1 << 18
# A halo costs less on a larger piece.
HALO_TILE_NUMBERS = 1 << 21
# A GPU needs far more work for each kernel launch.
_GPU_TILE_NUMBERS = 1 << 25
_FEWEST_VOXELS = 256
_SHORTEST_SIDE = 32
_SHORTEST_RUN = 1024
MIN_INTERPOLATED_LOGIT = -1e37

Index = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Piece:
    """A block of a batch, over the axes (B, *spatial), and the device that it is read to."""

    batch: Batch
    index: Index
    device: Device

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.index)

    @property
    def key(self) -> Index:
        """The block's index into an array that has a channel axis."""
        return (self.index[0], slice(None), *self.index[1:])

    def read(self, array: Array) -> Array:
        """This block of one of the batch's arrays, as (channels, B, *spatial)."""
        small = tuple(array.shape[2:])
        if small == self.batch.shape[1:]:
            return move(array[self.key], self.device).swapaxes(0, 1)
        return self._upsample(array, small).swapaxes(0, 1)

    def flat(self, array: Array) -> Array:
        """This block as (channels, voxels)."""
        return self.read(array).reshape(array.shape[1], -1)

    def rows(self) -> Array:
        """The predictions as floats, (classes, voxels), with each class contiguous."""
        block = self.read(self.batch.predictions)
        # Converting first saves a copy.
        block = block if block.dtype.itemsize >= 4 else cast(block, exact_float(block))
        return as_rows(block.reshape(self.batch.classes, -1))

    def split(self, numbers: int, *, compact: bool = False) -> list[Piece]:
        """Smaller pieces of about `numbers` predictions."""
        voxels = max(tile_numbers(self.device, numbers) // self.batch.classes, _FEWEST_VOXELS)
        return [
            replace(self, index=moved(index, [part.start for part in self.index]))
            for index in blocks(self.shape, voxels, compact=compact)
        ]

    def within(self, outer: Piece) -> Index:
        """Where this piece lies in a larger one."""
        return relative(self.index, outer.index)

    def grown(self, halo: Sequence[int]) -> Piece:
        """The block with a margin on each spatial axis."""
        outer = tuple(
            slice(max(part.start - reach, 0), min(part.stop + reach, length))
            for part, reach, length in zip(self.index, (0, *halo), self.batch.shape, strict=True)
        )
        return replace(self, index=outer)

    def _upsample(self, array: Array, small: tuple[int, ...]) -> Array:
        """Linear interpolation between pixel centres, as torch's `align_corners=False`."""
        sources = [
            np.clip((np.arange(part.start, part.stop) + 0.5) * (have / want) - 0.5, 0, have - 1)
            for part, have, want in zip(self.index[1:], small, self.batch.shape[1:], strict=True)
        ]
        window = tuple(slice(int(source[0]), int(source[-1]) + 2) for source in sources)
        block = cast(move(array[(self.index[0], slice(None), *window)], self.device), "float32")
        # A difference of two logits of -inf would be NaN.
        block = block.clip(MIN_INTERPOLATED_LOGIT, None)
        xp = namespace(block)
        for axis, source in reversed(list(enumerate(sources, 2))):
            below = source.astype(np.int64) - int(source[0])
            low = xp.take(block, beside(below, block), axis=axis)
            block = xp.take(block, beside(np.minimum(below + 1, block.shape[axis] - 1), block), axis=axis)
            block -= low
            block *= beside((source % 1).reshape((-1,) + (1,) * (block.ndim - axis - 1)), block, np.float32)
            block += low
        return block


def moved(index: Index, offsets: Sequence[int]) -> Index:
    return tuple(slice(part.start + offset, part.stop + offset) for part, offset in zip(index, offsets, strict=True))


def relative(index: Index, outer: Index) -> Index:
    """`index`, counted from the start of `outer`."""
    return moved(index, [-part.start for part in outer])


def overlap(first: Index, second: Index) -> Index | None:
    index = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return index if all(part.start < part.stop for part in index) else None


def tile_numbers(device: Device, on_cpu: int = TILE_NUMBERS) -> int:
    return max(_GPU_TILE_NUMBERS, on_cpu) if device is not None and device.type == "cuda" else on_cpu


def run_length(like: Array, numbers_each: int) -> int:
    """How many voxels of so many numbers make a tile, where `like` is."""
    return max(tile_numbers(device_of(like)) // numbers_each, _SHORTEST_RUN)


def blocks(shape: Sequence[int], voxels: int, *, compact: bool = False) -> Iterator[Index]:
    """Cover `shape` with even blocks of at most about `voxels`. They are contiguous in C order or,
    if `compact`, close to cubes, which need the smallest halo."""
    if 0 in shape:
        return iter(())
    sides, room = list(shape), float(voxels)
    axes = sorted(range(1, len(shape)), key=lambda axis: shape[axis]) if compact else range(len(shape) - 1, 0, -1)
    for done, axis in enumerate([*axes, 0]):
        left = len(shape) - 1 - done
        longest = max(room ** (1 / left), _SHORTEST_SIDE if left <= 3 else 1) if compact and axis else max(room, 1)
        sides[axis] = math.ceil(shape[axis] / math.ceil(shape[axis] / int(longest)))
        room = room / sides[axis] if sides[axis] == shape[axis] or (compact and left > 1) else 1
    cuts = (
        [slice(at, min(at + side, size)) for at in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    )
    return itertools.product(*cuts)


def _split_batch(batch: Batch, device: Device, voxel_count: int, *, compact: bool) -> list[Piece]:
    """Return pieces of about `voxel_count` voxels. In each, `batch.spacing` holds for all its cases."""
    if batch.case_spacings is None:
        return [Piece(batch, index, device) for index in blocks(batch.shape, voxel_count, compact=compact)]
    case_blocks = list(blocks((1, *batch.shape[1:]), voxel_count, compact=compact))
    case_batches = [replace(batch, spacing=spacing) for spacing in batch.case_spacings]
    return [
        Piece(case_batch, (slice(case_index, case_index + 1), *index[1:]), device)
        for case_index, case_batch in enumerate(case_batches)
        for index in case_blocks
    ]


def cut(batches: Iterable[Batch], device: Device, numbers: int, *, compact: bool = False) -> Iterator[list[Piece]]:
    """Group pieces into tasks of about `numbers` predictions, so that small batches share a tile."""
    numbers = tile_numbers(device, numbers)
    task: list[Piece] = []
    filled = 0
    for batch in batches:
        # A batch of a few tiles is cut finer, so that it keeps several threads busy.
        share = max(math.ceil(math.prod(batch.shape) / 4), numbers // (4 * batch.classes))
        # With shares, a voxel can come once for each class.
        numbers_each = batch.classes ** (2 if batch.has_shares else 1)
        voxels = max(min(numbers // numbers_each, share if device is None else numbers), _FEWEST_VOXELS)
        pieces = _split_batch(batch, device, voxels, compact=compact)
        # In a stream, nothing else shows the progress through one large case.
        for piece in track(pieces, batch.name or "Case", len(pieces)):
            if task and filled + math.prod(piece.shape) > voxels:
                yield task
                task, filled = [], 0
            task.append(piece)
            filled += math.prod(piece.shape)
    if task:
        yield task
