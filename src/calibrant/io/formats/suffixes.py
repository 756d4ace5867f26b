"""What a file's name says that it is. Nothing slow is imported here."""

import re
from pathlib import Path

from calibrant.core.atomic import StrPath

NUMPY = (".npy", ".npz")
NIFTI = (".nii.gz", ".nii")
ITK = (".nrrd", ".mha", ".gipl")
TIFF = (".tif", ".tiff")
JPEG = (".jpg", ".jpeg")
PICTURES = (".png", ".bmp", ".gif", *JPEG)
IMAGES = (*NIFTI, *ITK, *TIFF, *PICTURES)
ARRAYS = (*NUMPY, *IMAGES)
_TABLE = re.compile(r"\.(parquet|pq|xlsx|(csv|tsv|txt)(\.gz)?)$", re.IGNORECASE)


def split_name(path: Path) -> tuple[str, str]:
    """The name without its extensions, and those if they are of an array file."""
    suffix = next((suffix for suffix in ARRAYS if path.name.lower().endswith(suffix)), "")
    return path.name[: len(path.name) - len(suffix)], suffix


def is_table(path: StrPath) -> bool:
    return bool(_TABLE.search(str(path))) and not Path(path).is_dir()


def is_parquet(path: StrPath) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def is_workbook(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".xlsx"


def is_text(path: StrPath) -> bool:
    return is_table(path) and not (is_parquet(path) or is_workbook(path))


def table_name(path: StrPath) -> str:
    return _TABLE.sub("", Path(path).name)


def check_table_output(path: StrPath) -> None:
    if not is_table(path) or is_workbook(path):
        raise ValueError(f"{path}: a table is written as .csv or .tsv (perhaps with .gz), or as .parquet.")
