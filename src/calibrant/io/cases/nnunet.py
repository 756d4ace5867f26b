"""What nnU-Net writes beside its probabilities, and the order in which it sees an image's axes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.operations import top_class
from calibrant.core.errors import about
from calibrant.engine.pieces import TILE_NUMBERS, blocks
from calibrant.io.formats import suffixes
from calibrant.io.formats.array_file import ArrayFile

_DESCRIPTIONS = ("dataset.json", "plans.json", "predict_from_raw_data_args.json")


@dataclass(frozen=True)
class NnUNet:
    """What `dataset.json` and `plans.json` say."""

    names: tuple[str, ...] | None = None
    ignore: int | None = None
    regions: tuple[tuple[int, ...], ...] | None = None
    region_labels: tuple[int, ...] = ()
    reoriented: bool = False
    # Whether exact zeros are its filling. In float16 they can be a network's own, unless a .pkl shows whose file it is.
    fills: bool = True

    @classmethod
    def beside(cls, file: ArrayFile) -> NnUNet | None:
        """None if the file is not nnU-Net's. Its key alone does not show that."""
        path = file.path
        if file.key not in ("probabilities", "softmax"):
            return None
        if not (path.with_suffix(".pkl").exists() or segmentation_beside(path)):
            return None
        dataset, plans = (_read_json(_nearest(path.parent, name)) for name in _DESCRIPTIONS[:2])
        try:
            reader = plans.get("image_reader_writer") or dataset.get("overwrite_image_reader_writer", "")
            labels = dict(dataset.get("labels", {}))
            if all(key.isdigit() and isinstance(value, str) for key, value in labels.items()):
                labels = {name: int(key) for key, name in labels.items()}  # the first version's way round
            ignore, reoriented = labels.pop("ignore", None), "WithReorient" in reader
            values = {name: tuple(map(int, v)) if isinstance(v, list) else (int(v),) for name, v in labels.items()}
            fills = file.dtype.itemsize > 2 or path.with_suffix(".pkl").exists()
            if all(len(value) == 1 for value in values.values()):
                names = tuple(sorted(values, key=lambda name: values[name])) or None
                return cls(names, ignore, reoriented=reoriented, fills=fills)
            regions = {name: value for name, value in values.items() if set(value) != {0}}
            order = tuple(dataset["regions_class_order"])
            return cls(tuple(regions), ignore, tuple(regions.values()), order, reoriented, fills)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"its dataset.json or plans.json is not as nnU-Net writes it: {error!r}.") from error

    def turn(self, image: ArrayFile) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes of an image that nnU-Net flips, and the order in which it then takes them all.

        It reverses the axes of images that start with x, after turning them to RAS if its reader does that.
        """
        axes = tuple(range(len(image.shape)))
        if not image.x_first:
            return (), axes
        if not self.reoriented or len(axes) != 3:
            return (), axes[::-1]
        from nibabel.orientations import io_orientation

        places, signs = io_orientation(image.affine).T.astype(int)
        return tuple(np.flatnonzero(signs < 0).tolist()), tuple(np.argsort(places)[::-1].tolist())

    def predicted_box(self, probs: Array) -> tuple[slice, ...]:
        """The box of (C, *spatial) that the network saw. Outside it, nnU-Net fills in background with certainty."""
        foreground = probs if self.regions else probs[1:]
        whole = tuple(slice(0, size) for size in probs.shape[1:])
        if not self.fills:
            return whole
        corners = (foreground[(slice(None), *[end] * len(whole))] for end in (0, -1))
        if all(corner.any() for corner in corners) or not (seen := foreground.any(axis=0)).any():
            return whole
        axes = range(seen.ndim)
        filled = (np.flatnonzero(seen.any(axis=tuple(other for other in axes if other != axis))) for axis in axes)
        return tuple(slice(int(places[0]), int(places[-1]) + 1) for places in filled)

    def segmentation(self, channels: Array) -> Array:
        """Flat labels from the probabilities of classes, or from the decisions on regions."""
        flat = channels.reshape(len(channels), -1)
        labels = np.zeros(flat.shape[1], np.min_scalar_type(max((len(flat), *self.region_labels))))
        if self.regions:
            for chosen, label in zip(flat, self.region_labels, strict=True):
                labels[chosen != 0] = label
            return labels
        for (part,) in blocks(labels.shape, TILE_NUMBERS // len(flat)):
            labels[part] = top_class(flat[:, part])
        return labels


def segmentation_beside(path: Path) -> Path | None:
    """The segmentation that nnU-Net wrote with a case's probabilities."""
    others = (path.with_suffix(suffix) for suffix in suffixes.IMAGES if suffix not in (*suffixes.JPEG, ".gif"))
    return next(filter(Path.exists, others), None)


def sidecars(source: Path, target: Path) -> dict[Path, Path]:
    """A case's other files, as copy beside `target` -> original. The JSON file holds a TIFF's spacing."""
    others = (source.with_suffix(".pkl"), source.with_suffix(".json"), segmentation_beside(source))
    found = (other for other in others if other and other.exists() and other.name not in _DESCRIPTIONS)
    return {target.with_name(target.stem + other.name[len(source.stem) :]): other for other in found}


def descriptions(source_folder: Path, target_folder: Path) -> dict[Path, Path]:
    """The same for the files that nnU-Net's ensembling and postprocessing expect, unless they are there already."""
    found = {target_folder / name: path for name in _DESCRIPTIONS if (path := _nearest(source_folder, name))}
    return {
        copy: path for copy, path in found.items() if not (copy.is_file() and copy.read_bytes() == path.read_bytes())
    }


def _nearest(folder: Path, name: str) -> Path | None:
    """A description lies beside predictions, and two folders above a fold's validation cases."""
    return next((above / name for above in (folder, *folder.parents[:2]) if (above / name).exists()), None)


def _read_json(path: Path | None) -> Any:
    with about(path):
        return {} if path is None else json.loads(path.read_bytes())
