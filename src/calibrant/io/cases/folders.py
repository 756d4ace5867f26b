"""Find the files of each case in a folder, and pair them with those of another."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from calibrant.core.errors import listing, warn
from calibrant.io.formats import suffixes
from calibrant.io.formats.suffixes import split_name

# What MONAI, nnU-Net, Cityscapes and people add to a case's name.
_ENDING = re.compile(
    r"[_-](trans|seg|segmentation|preds?|probs?|logits|labels?|masks?|gt|image|img|0000"
    r"|leftImg8bit|gt(Fine|Coarse)_labelTrainIds)$",
    re.IGNORECASE,
)


def find_predictions(path: Path) -> dict[str, Path]:
    """The file of each case, by name."""
    if not path.is_dir():
        path.stat()
        return {split_name(path)[0]: path}
    lossless = tuple(suffix for suffix in suffixes.ARRAYS if suffix not in suffixes.JPEG)
    found = _files_by_name(path, _fold_folders(path), lossless)
    for name, paths in found.items():
        # An image beside an .npz of the same name is nnU-Net's segmentation of that case.
        if any(one.suffix == ".npz" for one in paths):
            found[name] = [one for one in paths if one.suffix in suffixes.NUMPY]
    return {name: _only_file(name, paths) for name, paths in found.items()}


def partners(cases: dict[str, Path], path: Path, what: str, *, may_lack: bool = False) -> dict[str, Path]:
    """For each case, its file among the "labels", "masks" or "images" in `path`. It `may_lack` some, but not all."""
    if not path.is_dir():
        path.stat()
        if len(cases) == 1:
            return dict.fromkeys(cases, path)
    endings: tuple[str, ...] = suffixes.ARRAYS
    # nnU-Net's segmentations can serve as images, and its arrays lie beside them.
    if what == "images" and path.is_dir() and not all(one.suffix in suffixes.NUMPY for one in _visible(path)):
        endings = suffixes.IMAGES
    found = _files_by_name(path, [path], endings) if path.is_dir() else {split_name(path)[0]: [path]}
    matched = _paired(cases, {name: paths[0] for name, paths in found.items()})
    if (missing := [name for name in cases if name not in matched]) and not (may_lack and matched):
        raise ValueError(f"{path} has no {what} for the cases {listing(missing)}. It has {listing(found, 3)}.")
    if shared := [name for name, count in Counter(matched.values()).items() if count > 1]:
        several = listing(name for name in matched if matched[name] == shared[0])
        raise ValueError(f"The cases {several} all match {shared[0]} in {path}. Keep one of them in the folder.")
    if what != "images" and (unused := _of_other_cases(set(found), set(matched.values()))):
        warn(f"{path} has {what} without predictions, which are left out: {listing(unused)}.")
    return {name: _only_file(name, found[partner]) for name, partner in matched.items()}


def member_files(cases: dict[str, Path], path: Path) -> dict[str, Path]:
    """For each case, its file among another member's predictions."""
    found = find_predictions(path)
    if len(cases) == 1 and not path.is_dir():
        return dict.fromkeys(cases, path)
    matched = _paired(cases, found)
    if missing := [name for name in cases if name not in matched]:
        raise ValueError(f"The member {path} lacks the cases {listing(missing)}. It has {listing(found, 3)}.")
    if len(set(matched.values())) < len(matched):
        raise ValueError(f"Several cases match one file in the member {path}. Give its files the cases' names.")
    return {name: found[other] for name, other in matched.items()}


def _files_by_name(path: Path, folders: list[Path], endings: tuple[str, ...]) -> dict[str, list[Path]]:
    """Files count in a subfolder if they start with its name, as those of a MONAI case or of a Cityscapes city do."""
    found = defaultdict(list)
    for entry in (entry for folder in folders for entry in _visible(folder)):
        if not entry.is_dir():
            if split_name(entry)[1] in endings:
                found[split_name(entry)[0]].append(entry)
            continue
        inner = [one for one in _visible(entry) if split_name(one)[1] in endings and one.name.startswith(entry.name)]
        for one in inner:
            found[entry.name if len(inner) == 1 else split_name(one)[0]].append(one)
    if not found:
        raise ValueError(f"{path} has no case: no file in it ends with {listing(endings, 20)}.")
    return found


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _only_file(name: str, paths: list[Path]) -> Path:
    # A photograph often lies beside its mask.
    paths = [path for path in paths if split_name(path)[1] not in suffixes.JPEG] or paths
    if len(paths) > 1:
        raise ValueError(f"The case {name!r} has several files: {listing(paths)}.")
    return paths[0]


def _fold_folders(path: Path) -> list[Path]:
    folds = [path] if path.name.startswith("fold_") else [one for one in _visible(path) if one.name.startswith("fold_")]
    folders = [fold / "validation" for fold in folds if (fold / "validation").is_dir()]
    return [folder for folder in folders if folder.parent.name != "fold_all"] or folders or [path]


def _spellings(name: str, path: Path) -> list[str]:
    """A file's name, then that with one known ending after another taken off, then its case's name."""
    spellings = [split_name(path)[0]]
    while (shorter := _ENDING.sub("", spellings[-1])) not in ("", spellings[-1]):
        spellings.append(shorter)
    return spellings if name in spellings else [*spellings, name]


def _paired(cases: dict[str, Path], others: dict[str, Path]) -> dict[str, str]:
    """Each case's partner is the one that shares the fullest spelling with it."""
    by_spelling: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name, path in others.items():
        for endings_removed, spelling in enumerate(_spellings(name, path)):
            by_spelling[spelling].append((endings_removed, name))
    matched = {}
    for name, path in cases.items():
        if found := next((by_spelling[one] for one in _spellings(name, path) if one in by_spelling), None):
            closest = [other for removed, other in found if removed == min(found)[0]]
            if len(closest) > 1:
                raise ValueError(f"The case {name!r} has several files: {listing(others[one] for one in closest)}.")
            matched[name] = closest[0]
    return matched


def _of_other_cases(names: set[str], used: set[str]) -> list[str]:
    """Cityscapes has further files for each case, which are not worth a warning."""
    cases = {name.partition("_gt")[0] for name in used if "_gt" in name}
    return sorted(name for name in names - used if name.partition("_gt")[0] not in cases)
