"""Calibrate one case, and write it in the format that it came in or in that of its image."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.fitted.applying import apply_to_batch, apply_to_batches
from calibrant.fitted.maps import TileMap
from calibrant.inputs.batches import Batch
from calibrant.io.cases import nnunet
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.unlabelled import LoadedCase, NewCase
from calibrant.io.formats.array_file import ArrayFile
from calibrant.io.formats.opening import open_array
from calibrant.io.formats.suffixes import split_name
from calibrant.io.writing.record import Record
from calibrant.io.writing.rounding import as_stored
from calibrant.review.promises import Promises
from calibrant.review.sums import Summer


@dataclass(frozen=True)
class Output:
    """What goes into one file. With a `template`, it takes that one's format and geometry."""

    case: NewCase
    template: ArrayFile | None
    target: Path
    keeps_format: bool  # whether it goes out as it came in, with nnU-Net's other files


def as_template(image: ArrayFile | None, layout: FileLayout) -> tuple[ArrayFile, str] | None:
    """A file that writes probabilities in the image's format, with its extension; None if that cannot hold them."""
    if image is None:
        return None
    suffix = split_name(image.path)[1]
    if (image.class_axis is None or suffix == ".gipl") and layout.channels > 1:
        return None
    if image.class_axis is None:
        return replace(image, dtype=np.dtype(np.uint16)), ".png"
    return replace(image, dtype=np.dtype(np.float32)), suffix


@dataclass(frozen=True, eq=False)
class CaseWriter:
    fitted: TileMap
    device: Any
    dtype: str
    decisions: bool
    record: Record
    promises: Promises | None

    def files_of(self, output: Output) -> list[Path]:
        return [output.target, *_sidecars(output)]

    def inputs_of(self, output: Output) -> list[Path]:
        return [*output.case.paths, *_sidecars(output).values()]

    def is_finished(self, output: Output) -> bool:
        return all(self.record.is_finished(path, self.inputs_of(output)) for path in self.files_of(output))

    def write(self, outputs: Sequence[Output]) -> list[tuple[str, str]]:
        """One case, or several tiny ones. Gives those that a reviewer finds unusual, each with the reason."""
        cases, position = [], 0
        for output in outputs:
            cases.append(output.case.load(position, self._dtype_to_load(output.case)))
            position += cases[-1].batch.shape[0]
        batches = [case.batch for case in cases]
        # Decisions do not show the probabilities, and may overwrite the predictions.
        unusual = self._unusual(outputs, batches, are_calibrated=False) if self.decisions else []
        results = self._calibrated(batches, in_place=len(cases) == 1 and self._is_spare(outputs[0].case, batches[0]))
        if not self.decisions:
            calibrated = [replace(batch, predictions=result) for batch, result in zip(batches, results, strict=True)]
            unusual = self._unusual(outputs, calibrated, are_calibrated=True)
        for output, case, result in zip(outputs, cases, results, strict=True):
            self._write(output, self._on_grid(case, result))
        return unusual

    def _dtype_to_load(self, case: NewCase) -> Any:
        dtype = _working_dtype(case)
        # In place, a map that reads neighbours must hold two layers of its pieces. A mapped file spares it that.
        return None if self.fitted.halo_numbers and case.predictions.dtype == dtype else dtype

    def _is_spare(self, case: NewCase, batch: Batch) -> bool:
        """Whether the result may take the place of the predictions."""
        scores = batch.predictions
        is_own = isinstance(scores, np.ndarray) and scores.flags.writeable
        return is_own and scores.dtype == _working_dtype(case) and not case.placement.is_resized

    def _calibrated(self, batches: Sequence[Batch], *, in_place: bool) -> list[Array]:
        function, dtype = (self.fitted.predict, "int8") if self.decisions else (None, "float32")
        if in_place:
            return [apply_to_batch(self.fitted, batches[0], self.device, function, dtype, in_place=True)]
        return apply_to_batches(self.fitted, batches, self.device, function, dtype)

    def _unusual(
        self, outputs: Sequence[Output], batches: Sequence[Batch], *, are_calibrated: bool
    ) -> list[tuple[str, str]]:
        if self.promises is None or len(batches[0].shape) == 1:
            return []
        table = Summer([self.fitted], are_calibrated=are_calibrated).of_batches(batches, self.device)
        names = (name for output in outputs for name in output.case.names())
        reasons = self.promises.reasons(table, self.fitted.names)
        return [(name, reason) for name, reason in zip(names, reasons, strict=True) if reason]

    def _on_grid(self, case: LoadedCase, calibrated: Array) -> Array:
        """(B, classes, *grid). What lies outside the predictions is background."""
        values, inside = case.on_grid(calibrated), (..., *case.placement.target)
        if case.placement.size != case.placement.grid and not self.fitted.per_label:
            values[:, 0] = 1 if case.mask is None else case.mask != 0
            values[:, 0][inside] = case.batch.as_given(calibrated)[:, 0]
        return values

    def _write(self, output: Output, values: Array) -> None:
        self._write_sidecars(output, values[0])
        case = output.case
        file, placement, layout = case.predictions, case.placement, case.layout
        stored = values.astype(np.uint8) if self.decisions else as_stored(values, layout, self.dtype)
        with self.record.writing(output.target, self.inputs_of(output)) as partial:
            if output.template:
                output.template.write(partial, case.as_image(stored[0], output.template))
            elif placement.is_resized and file.affine is not None:
                file.write(partial, layout.restore(stored), placement.resized_affine(file.affine))
            else:
                file.write(partial, layout.restore(stored))

    def _write_sidecars(self, output: Output, values: Array) -> None:
        """nnU-Net's segmentation is copied, unless the calibrator, a mask or pooling may have changed it."""
        case, layout = output.case, output.case.layout
        is_unchanged = self.fitted.keeps and case.mask is None and not case.members
        for copy, original in _sidecars(output).items():
            with self.record.writing(copy, self.inputs_of(output)) as partial:
                if layout.nnunet is None or not split_name(original)[1] or is_unchanged:
                    shutil.copyfile(original, partial)
                    continue
                is_decided = self.decisions or not layout.per_label
                choices = values if is_decided else self.fitted.decisions(values.reshape(len(values), -1))
                image = open_array(original)
                image.write(partial, case.as_image(layout.nnunet.segmentation(choices)[None], image))


def _working_dtype(case: NewCase) -> Any:
    is_table = case.layout.per_label and not case.placement.grid
    return np.float64 if is_table or case.predictions.dtype.itemsize > 4 else np.float32


def _sidecars(output: Output) -> dict[Path, Path]:
    case = output.case
    return nnunet.sidecars(case.predictions.path, output.target) if case.layout.nnunet and output.keeps_format else {}
