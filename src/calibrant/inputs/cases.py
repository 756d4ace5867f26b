"""Cases: images or volumes with all that belongs to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Case:
    """One image or volume, without a batch axis.

    Attributes:
        predictions: `(C, *spatial)`.
        targets: `(*spatial)` class indices, or `(L, *spatial)` zeros and ones for independent labels; or
            `Raters` or `Shares`.
        mask: `(*spatial)`; voxels where it is false are left out.
        weight: One number, or one for each voxel.
        spacing: The voxel size along each spatial axis. Unset, that of a MONAI `MetaTensor`'s affine.
        name: Shown in messages and reports.
        group: Cases of one group (a patient, say) stay together in folds and in intervals.
        size: A larger spatial shape that predictions are upsampled to, bilinearly, as they are read.
        ignore_index: A label that marks unlabelled voxels in this case, beside the calibrator's own.
        spacing_unit: How many millimetres one unit of `spacing` is.
        image: `(channels, *spatial)` or `(*spatial)`: what the network saw. Only `NeuralScaling` reads it.
        outside_counts: `(C,)`: the labelled voxels of each class outside the crop that the arrays hold. Dice and
            volumes count them as false negatives. `read_cases` sets it.
    """

    predictions: Any
    targets: Any = None
    mask: Any = None
    weight: Any = None
    spacing: Sequence[float] | None = None
    name: str | None = None
    group: Any = None
    size: Sequence[int] | None = None
    ignore_index: int | None = None
    spacing_unit: float = 1.0
    image: Any = None
    outside_counts: Any = None


class StackedCases(Case):
    """Rows or cases of one shape: the same fields, but each array has a batch axis."""


class LazyCases(Sequence[Case]):
    """Cases that are read on demand, by any thread or process that holds this small object."""

    largest_bytes: int = 0
    batched: bool = False  # whether the items are `StackedCases`
    # What the source knows about itself, where the caller does not say.
    input_type: str | None = None
    class_names: tuple[str, ...] | None = None
    per_label: bool = False
    groups: Sequence[str] | None = None  # each case's

    @property
    def hints(self) -> Mapping[str, Any]:
        """Saved with a calibrator, so that files of the same kind are later read in the same way."""
        return {}

    def read(self, index: int) -> Case:
        raise NotImplementedError

    def ignoring(self, ignore_index: int | None) -> LazyCases:
        """These cases for a caller to whom `ignore_index` is unlabelled, so that it is not recoded as a class."""
        return self

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return self.read(chosen) if isinstance(chosen, int) else [self.read(one) for one in chosen]
