"""What every fit leaves behind. Code outside a family knows a calibrator only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from calibrant.backend.arrays import Array
from calibrant.core.saving import Json
from calibrant.engine.pieces import TILE_NUMBERS, Piece
from calibrant.inputs import frames
from calibrant.inputs.batches import Batch

# Takes a tile's values, its context, and an array that the result may be put in.
TileFunction = Callable[[Array, Array | None, Array | None], Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedMap(ABC):
    """A fitted function from predictions to probabilities, and what is known of the data that it was fitted on.

    Attributes:
        classes: How many classes or labels it has.
        names: Their names, if the user gave any.
        keeps: What it never changes: "order", "argmax", "decision" (the side of 0.5), or None.
        models: For a blend, the models that it combines.
        fingerprint: Hashes by which the fitting data is known again.
        hints: How the fitting files were read, so that others like them are read alike.
    """

    classes: int
    names: tuple[str, ...] | None = None
    keeps: str | None = None
    models: tuple[str, ...] = ()
    fingerprint: tuple[str, ...] = ()
    hints: Json = field(default_factory=dict)

    @property
    @abstractmethod
    def input_type(self) -> str | None: ...

    @abstractmethod
    def saved(self) -> Json:
        """Its numbers, for the JSON file."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TileMap(FittedMap):
    """The fitted map of one model's predictions, which can be applied to them tile by tile.

    `values` is always a (classes, voxels) tile, and `context` what the map read around each of those voxels.
    """

    # Whether its classes are independent yes/no labels.
    per_label: ClassVar[bool]
    # The attributes that hold its numbers, or parts that list their own. `to_torch` makes buffers of them.
    BUFFERS: ClassVar[tuple[str, ...]]

    # The share of each class, or of each label's positives, for which it is calibrated. Version 1 did not save it.
    prevalence: Array | None = None

    @property
    @abstractmethod
    def input_type(self) -> str: ...

    @abstractmethod
    def forward(self, predictions: Array, spacing: Sequence[float] | None) -> Array:
        """float32 probabilities for whole (classes, B, *spatial) predictions, by steps that a torch graph can hold."""

    @abstractmethod
    def probabilities(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        """The same for a tile, with every shortcut. The result may be `out`, which may be `values`."""

    @abstractmethod
    def decisions(self, probs: Array) -> Array:
        """For each class and voxel, whether it is chosen."""

    def predict(self, values: Array, context: Array | None, out: Array | None = None) -> Array:
        """The `decisions` of a tile of predictions."""
        return self.decisions(self.probabilities(values, context))

    @property
    def image_channels(self) -> int:
        """How many it reads. If any, `forward` takes the standardised image as well."""
        return 0

    @property
    def halo_numbers(self) -> int | None:
        """For a map that reads neighbours, how many predictions to give to `read_around` at once."""
        return None

    def read_around(self, piece: Piece) -> Callable[[Piece], Array | None]:
        """Read a piece with its halo, and give a function for the context of any part of it."""
        return _no_context

    @property
    def tile_numbers(self) -> int:
        """How many predictions a tile should hold."""
        return TILE_NUMBERS

    @property
    def shown_names(self) -> tuple[str, ...]:
        """`names`, or what stands in for them."""
        return self.names or tuple(map(str, range(self.classes)))

    def details(self) -> dict[str, Any]:
        """Further columns for a table with a row for each class or label."""
        return {}

    def output_for(self, batch: Batch) -> tuple[TileFunction, str]:
        """What gives this batch's probabilities, and their dtype."""
        return self.probabilities, "float32"

    def columns_in(self, frame: Any) -> Sequence[str]:
        """The columns of a data frame that hold its classes or labels."""
        return frames.score_columns(frame, self.names, remembered=self.hints.get("columns", ()))

    def check_classes(self, count: int, *, has_spatial_axes: bool = False) -> None:
        check_class_count(count, self.classes, per_label=self.per_label, has_spatial_axes=has_spatial_axes)

    def check_dimensions(self, spatial_shape: Sequence[int]) -> None:
        """Raise ValueError if the model does not support predictions of `spatial_shape`."""
        return


def check_class_count(given: int, fitted: int, *, per_label: bool = False, has_spatial_axes: bool = False) -> None:
    if given != fitted:
        advice = " For one case without a batch axis, pass Case(predictions)." if has_spatial_axes else ""
        kind = "labels" if per_label else "classes on its class axis"
        raise ValueError(f"predictions has {given} {kind}, but the calibrator has {fitted}.{advice}")


def _no_context(piece: Piece) -> None:
    return None
