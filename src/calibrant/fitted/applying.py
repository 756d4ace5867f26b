"""Apply a fitted map to a batch, piece by piece."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array, as_rows, cast, device_of, is_tensor, move, namespace
from calibrant.backend.devices import choose_device
from calibrant.core.errors import about
from calibrant.core.progress import track
from calibrant.engine.dataset import on_device
from calibrant.engine.pieces import HALO_TILE_NUMBERS, Piece, cut
from calibrant.engine.stacking import runs_to_stack, stacked
from calibrant.engine.threads import add, run_all, sum_over
from calibrant.engine.tiles import Tile, read_mask
from calibrant.fitted.maps import TileFunction, TileMap
from calibrant.inputs.batches import Batch
from calibrant.inputs.checks import InputCheck, check_tile, counted_positions


def apply_to_batch(
    fitted: TileMap,
    batch: Batch,
    device: Any,
    function: TileFunction | None = None,
    dtype: str = "float32",
    *,
    in_place: bool = False,
) -> Array:
    """The map's probabilities, or what `function` gives in `dtype`. Masked voxels are zero."""
    if function is None:
        function, dtype = fitted.output_for(batch)
    with about(batch.name):
        fitted.check_classes(batch.classes, has_spatial_axes=len(batch.shape) > 1)
        out = batch.predictions if in_place else _empty_output(batch, dtype)
        # A table of labels in NumPy is not worth the trip to a GPU.
        stays = device is None and fitted.per_label and len(batch.shape) == 1 and not is_tensor(out)
        where = None if stays else choose_device(device, batch.predictions)
        tasks = cut([batch], where, fitted.halo_numbers or fitted.tile_numbers, compact=bool(fitted.halo_numbers))
        pieces, filler = [piece for task in tasks for piece in task], _Filler(fitted, function, out)
        with on_device(where) as threads:
            if in_place and fitted.halo_numbers:
                check = filler.fill_by_layers(pieces, threads)
            else:
                check = sum_over(track(pieces, "Calibrating", len(pieces)), filler.fill, threads) or InputCheck()
        check.finish(fitted.input_type, batch.noun, may_be_empty=True)
    return out


def apply_to_batches(
    fitted: TileMap, batches: Sequence[Batch], device: Any, function: TileFunction | None = None, dtype: str = "float32"
) -> list[Array]:
    """`apply_to_batch` for each. Tiny cases are stacked, and those too small to share go to a thread each."""
    of_batch = functools.partial(apply_to_batch, fitted, device=device, function=function, dtype=dtype)

    def of_run(run: Sequence[Batch]) -> list[Array]:
        if len(run) > 1:
            # If one is rejected, it is found and named below.
            with suppress(ValueError):
                return np.split(of_batch(stacked(run)), len(run))
        return list(map(of_batch, run))

    sizes = [batch.classes * math.prod(batch.shape) for batch in batches]
    are_small = max(sizes, default=0) <= HALO_TILE_NUMBERS and not any(is_tensor(one.predictions) for one in batches)
    runs = runs_to_stack(batches, [batch.shape for batch in batches])
    return list(itertools.chain.from_iterable(run_all(of_run, runs) if are_small else map(of_run, runs)))


@dataclass(frozen=True, eq=False)
class _Filler:
    fitted: TileMap
    function: TileFunction
    out: Array

    def fill(self, piece: Piece, context_of: Callable[[Piece], Array | None] | None = None) -> InputCheck:
        context_of = context_of or self.fitted.read_around(piece)
        parts = piece.split(self.fitted.tile_numbers) if self.fitted.halo_numbers else [piece]
        return sum((self._fill_tile(part, context_of(part)) for part in parts), InputCheck())

    def fill_by_layers(self, pieces: Sequence[Piece], threads: int) -> InputCheck:
        """For an `out` that is also the input: each layer of pieces waits until the next has read its halo from it."""
        layers = [list(layer) for _, layer in itertools.groupby(pieces, lambda piece: piece.index[:2])]
        check = InputCheck()
        waiting: Iterable[tuple[Piece, Any]] = ()
        for layer in track([*layers, []], "Calibrating", len(layers) + 1):
            contexts = run_all(self.fitted.read_around, layer, threads)
            check = add(check, sum_over(waiting, lambda pair: self.fill(*pair), threads))
            waiting = zip(layer, contexts, strict=True)
        return check

    def _fill_tile(self, piece: Piece, context: Array | None) -> InputCheck:
        place = _contiguous_place(self.out, piece)
        check, result = result_of_piece(self.fitted, self.function, piece, context, place)
        if result is not place:
            put_tile(self.out, piece, result)
        return check


def result_of_piece(
    fitted: TileMap, function: TileFunction, piece: Piece, context: Array | None, place: Array | None = None
) -> tuple[InputCheck, Array]:
    """The tile that `function` gives, with zeros for masked voxels. It may be `place`."""
    mask = read_mask(piece)
    kept = None if mask is None else counted_positions(mask.reshape(-1), None)
    tile = Tile(piece.flat(piece.batch.predictions), context=context)
    voxels = tile.size
    if kept is not None:
        tile, place = tile.take(kept), None
    # Maps of labels work on a tile as it lies in memory. A softmax needs each class in a row.
    values = tile.values if fitted.per_label else as_rows(tile.values)
    check = check_tile(values, fitted.input_type, piece.batch.noun, per_label=fitted.per_label)
    result = function(values, tile.context, place) if tile.size else cast(values, "float32")
    if kept is None:
        return check, result
    full = namespace(result).zeros((fitted.classes, voxels), dtype=result.dtype, device=result.device)
    full[:, kept] = result
    return check, full


def put_tile(out: Array, piece: Piece, tile: Array) -> None:
    """Into the piece's part of a (B, channels, *spatial) array."""
    out[piece.key] = move(tile.reshape(-1, *piece.shape).swapaxes(0, 1), device_of(out))


def _contiguous_place(out: Array, piece: Piece) -> Array | None:
    """The piece's part of `out` as a tile, where that needs no copy."""
    if piece.device is not None or is_tensor(out) or piece.shape[0] > 1:
        return None
    part = out[piece.key][0]
    return part.reshape(len(part), -1) if part[0].flags.c_contiguous else None


def _empty_output(batch: Batch, dtype: str) -> Array:
    shape = (batch.shape[0], batch.classes, *batch.shape[1:])
    if is_tensor(batch.predictions):
        return batch.predictions.new_empty(shape, dtype=getattr(namespace(batch.predictions), dtype))
    return np.empty(shape, dtype)
