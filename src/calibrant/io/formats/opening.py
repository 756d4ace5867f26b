"""Open an array file of any format. Each format's library loads on first use."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from calibrant.core.errors import listing
from calibrant.io.formats import suffixes
from calibrant.io.formats.array_file import ArrayFile, reading
from calibrant.io.formats.numpy_files import open_numpy

PREDICTION_KEYS = ("logits", "probabilities", "probs", "softmax", "predictions", "scores")
LABEL_KEYS = ("labels", "label", "targets", "target", "seg", "segmentation", "mask")
MASK_KEYS = ("mask", *LABEL_KEYS)
IMAGE_KEYS = ("image", "img", "data", *MASK_KEYS)
_OPENERS = {
    suffixes.NIFTI: ("nifti", "open_nifti"),
    suffixes.ITK: ("itk", "open_itk"),
    suffixes.TIFF: ("pictures", "open_tiff"),
    suffixes.PICTURES: ("pictures", "open_picture"),
}


def open_array(
    path: Path, key: str | None = None, usual_keys: Sequence[str] = PREDICTION_KEYS, option: str = "key"
) -> ArrayFile:
    """Read the header. `key` comes from `option`, and names the array of an `.npz`."""
    suffix = suffixes.split_name(path)[1]
    if not suffix:
        raise ValueError(f"{path}: this is not an array file ({listing(suffixes.ARRAYS, 20)}).")
    path.stat()
    with reading(path):
        if key is not None and suffix != ".npz":
            raise ValueError(f"{option}={key} applies to .npz files only.")
        file: ArrayFile
        if suffix in suffixes.NUMPY:
            file = open_numpy(path, key, usual_keys, option)
        else:
            module, function = next(opener for endings, opener in _OPENERS.items() if suffix in endings)
            file = getattr(importlib.import_module(f"calibrant.io.formats.{module}"), function)(path)
        if file.dtype.hasobject:
            raise ValueError("it must hold real numbers. Pickled objects are never loaded.")
        if file.dtype.kind not in "biuf":
            raise ValueError(f"it must hold real numbers, but has dtype {file.dtype}.")
        if min(file.shape, default=0) <= 0:
            raise ValueError(f"it is empty or a single number: its shape is {file.shape}.")
    return file
