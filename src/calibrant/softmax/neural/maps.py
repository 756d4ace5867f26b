"""The fitted map: the spatial one, with a network's changes added to its logits."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from calibrant.backend.arrays import Array, cast, device_of, move, namespace
from calibrant.backend.devices import exact_convolutions
from calibrant.backend.operations import at_rows, top_class
from calibrant.backend.softmax import log_softmax
from calibrant.core.errors import listing, warn
from calibrant.core.saving import Json
from calibrant.engine.pieces import Piece
from calibrant.inputs.batches import Batch, count_dimensions
from calibrant.inputs.images import check_image_channels
from calibrant.inputs.spacing.units import match_length_unit
from calibrant.softmax.neural.network import (
    HALO,
    STRIDE,
    Network,
    channels_last,
    input_channels,
    load_torch,
)
from calibrant.softmax.spatial.maps import SpatialMap
from calibrant.softmax.spatial.neighbourhood import Neighbourhood

# The network has learnt sizes in voxels, so it is left out for a spacing that is this far from all that it has seen.
_OTHER_SPACING = 1.5
# A block's activations can take 700 MB, and torch uses every core by itself, so only two threads run it at once.
_running = threading.BoundedSemaphore(2)


@dataclass(frozen=True, eq=False, kw_only=True)
class NeuralMap(SpatialMap):
    """Without a network, it is its base.

    Attributes:
        spacings: (2, axes): the finest and the coarsest of the fitting cases on each of the network's axes, if known.
        held_out_ratio: Its NLL over that of its base, on the held-out cases.
        verdict: Why it has a network, or why not.
    """

    network: Network | None = None
    spacings: Array | None = None
    held_out_ratio: float = 1.0
    verdict: str = ""

    BUFFERS = (*SpatialMap.BUFFERS, "network")

    @property
    def image_channels(self) -> int:
        return self.network.size.image_channels if self.network else 0

    def read_around(self, piece: Piece) -> Callable[[Piece], Array]:
        check_image_channels(piece.batch.image, self.image_channels)
        context_of, batch = super().read_around(piece), piece.batch
        if self.network is None or not self._knows(batch.spacing, given_shape(batch)):
            return context_of
        outer = _aligned(piece.grown([HALO] * (len(piece.shape) - 1)))
        changes = _changes(self.network, self.neighbourhood, outer)[(slice(None), *piece.within(outer))]
        return functools.partial(_context_with_changes, context_of, piece, move(changes, piece.device))

    def forward(self, predictions: Array, spacing: Sequence[float] | None, image: Array | None = None) -> Array:
        if self.network is None or not self._knows(spacing, predictions.shape[2:]):
            return super().forward(predictions, spacing)
        values, context = predictions.reshape(self.classes, -1), self._context_in_graph(predictions, spacing)
        logs = log_softmax(self.neighbourhood.gaps(predictions)).transpose(0, 1)
        channels = input_channels(logs, image if self.image_channels else None)
        has_flat_axes = channels.ndim - 2 > self.network.size.dimensions
        changes = self.network(channels.squeeze(list(range(2, channels.ndim))) if has_flat_axes else channels)
        changes = changes.transpose(0, 1).reshape(self.classes, -1)
        near = context[: self.classes] + changes - changes.gather(0, top_class(values)[None])
        context = namespace(values).concat([near, context[self.classes :]], axis=0)
        return self._mixed(values, context, self._sums_in_graph, None).reshape(predictions.shape)

    def saved(self) -> Json:
        own = {"spacings": self.spacings, "held_out_ratio": self.held_out_ratio, "verdict": self.verdict}
        return {**super().saved(), **own, "network": self.network and self.network.saved()}

    def _knows(self, spacing: Sequence[float] | None, shape: Sequence[int]) -> bool:
        # The network has seen no single-slice scan, so the base model calibrates those.
        if self.network and count_dimensions(shape) < self.network.size.dimensions:
            return False
        if spacing is None or self.spacings is None:
            return True
        if len(spacing) > self.spacings.shape[1]:
            spacing = [step for step, size in zip(spacing, shape, strict=True) if size > 1]
        ranges = zip(match_length_unit(spacing, self.spacings[0].tolist()), *self.spacings.tolist(), strict=True)
        if all(finest / _OTHER_SPACING <= step <= coarsest * _OTHER_SPACING for step, finest, coarsest in ranges):
            return True
        usual = listing(f"{step:g}" for step in self.spacings.mean(axis=0))
        warn(
            f"The network was fitted at a spacing of about {usual}, and is left out for cases that are far from that. "
            "Are their axes in the same order?"
        )
        return False


def given_shape(batch: Batch) -> tuple[int, ...]:
    """The spatial one, in the caller's order of axes."""
    return batch.shape[:0:-1] if batch.turned else batch.shape[1:]


def as_network_sees(batch: Batch, block: Array) -> Array:
    """A (channels, B, *spatial) block as (B, channels, *axes): in the caller's order, and without flat axes."""
    block = batch.as_given(block.swapaxes(0, 1))
    sizes = [size for size, whole in zip(block.shape[2:], given_shape(batch), strict=True) if whole > 1]
    return block.reshape(*block.shape[:2], *sizes)


def read_logs(around: Neighbourhood, piece: Piece) -> tuple[Array, Array, Array | None]:
    """The piece's predictions, their tempered log-probabilities, and which voxels count, unless all do."""
    values, is_usable = around.usable_values(piece)
    return values, log_softmax(around.gaps(values)), is_usable


def _aligned(piece: Piece) -> Piece:
    """Grown so that pooling pairs the same voxels as in the whole case."""
    spatial = (
        slice(part.start // STRIDE * STRIDE, min(-(-part.stop // STRIDE) * STRIDE, size))
        for part, size in zip(piece.index[1:], piece.batch.shape[1:], strict=True)
    )
    return replace(piece, index=(piece.index[0], *spatial))


def _changes(network: Network, around: Neighbourhood, piece: Piece) -> Array:
    """A (classes, B, *spatial) tensor, which is zero for each voxel's top class."""
    torch, batch = load_torch(), piece.batch
    device = piece.device or torch.device("cpu")

    def as_tensor(tile: Array) -> Array:
        return move(as_network_sees(batch, tile.reshape(-1, *piece.shape)), device)

    values, logs, is_usable = read_logs(around, piece)
    with _running, torch.no_grad(), exact_convolutions(device), torch.autocast(device.type, enabled=False):
        image = as_tensor(piece.read(batch.image)) if network.size.image_channels else None
        channels = input_channels(as_tensor(logs), image)
        if is_usable is not None:
            channels *= as_tensor(is_usable)
        changes = network.on(device)(channels_last(channels))
    given = (*changes.shape[:2], *(piece.shape[:0:-1] if batch.turned else piece.shape[1:]))
    changes = cast(batch.as_given(move(changes, device_of(values)).reshape(given)).swapaxes(0, 1), "float32")
    tile = changes.reshape(len(changes), -1)
    tile -= at_rows(tile, top_class(values))
    return changes


def _context_with_changes(context_of: Callable[[Piece], Array], piece: Piece, changes: Array, part: Piece) -> Array:
    """The first rows of a spatial context are added to the rivals' logits as they are."""
    context = context_of(part)
    context[: len(changes)] += changes[(slice(None), *part.within(piece))].reshape(len(changes), -1)
    return context
