"""`review`."""

from dataclasses import replace
from pathlib import Path

import calibrant as cb
from calibrant.cli.console import in_option_words, remark, result
from calibrant.cli.options import (
    ArrayOptions,
    AsJson,
    Background,
    Flag,
    InputType,
    Output,
    RunOptions,
    background_class,
    numbers,
    refuse,
)
from calibrant.fitted.estimator import is_per_label
from calibrant.io.labelled import is_array_input

_ARRAYS, _RUN = ArrayOptions(), RunOptions()


def review(
    calibrator: Path,
    /,
    *predictions: Path,
    output: Output,
    images: Path | None = None,
    level: float = 0.9,
    sensitivity: float = 0.9,
    background: Background = None,
    overwrite: Flag = None,
    upsample: int | None = None,
    spacing: str | None = None,
    input_type: InputType = None,
    as_json: AsJson = False,
    arrays: ArrayOptions = _ARRAYS,
    run: RunOptions = _RUN,
) -> None:
    """For cases without labels: which to check first, volumes with intervals, and masks that miss little.

    Example: calibrant review cal.json new/logits --images new/images -o review/

    Args:
        calibrator: A file from fit --review.
        predictions: Files or folders of cases.
        output: A folder, for review.html, cases.csv, structures.csv and maps/.
        images: A file or folder. They give the spacing, the maps' format and geometry, and the page's pictures.
        level: The share of cases in which each interval, bound and mask should hold.
        sensitivity: The share of a structure that its sensitive mask should hold.
        background: The class that is no structure, or -1 for none. Unset, 0.
        overwrite: Also replace files in the folder that calibrant has no record of writing.
        upsample: Enlarge logits by this factor first. Unset, as at the fit.
        spacing: The voxel size in mm along the predictions' axes, such as 5,0.8,0.8. Unset, that of the files.
    """
    if not predictions:
        raise ValueError("Name the predictions to review, after the calibrator.")
    if not all(map(is_array_input, predictions)):
        raise ValueError("A review is of segmentations, so the predictions must be array files or folders of them.")
    reviewer = cb.load_calibrator(calibrator, map_location=run.device)
    if is_per_label(reviewer):
        refuse({"background": background}, "yes/no labels")
    with run.client() as client:
        found = cb.review_cases(
            reviewer,
            predictions,
            output,
            images=images,
            level=level,
            sensitivity=sensitivity,
            background=background_class(background),
            input_type=input_type,
            upsample=upsample,
            spacing=numbers(spacing, "--spacing"),
            overwrite=bool(overwrite),
            client=client,
            **arrays.keywords(),
        )
    found = replace(found, remarks=list(map(in_option_words, found.remarks)))
    result(found, found.to_dict(), as_json=as_json)
    remark(f"Wrote {output / 'review.html'}, with the tables and maps beside it.")
