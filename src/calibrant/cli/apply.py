"""`apply`."""

from pathlib import Path
from typing import Any, Literal

import calibrant as cb
from calibrant.cli.adjusting import Adjustments
from calibrant.cli.console import result
from calibrant.cli.options import (
    ArrayOptions,
    AsJson,
    Flag,
    InputType,
    Output,
    RunOptions,
    TableOptions,
    given,
    numbers,
    refuse,
)
from calibrant.fitted.estimator import fitted_map
from calibrant.io.labelled import is_array_input
from calibrant.io.writing.outputs import check_outputs

_TABLES, _ARRAYS, _RUN, _ADJUSTMENTS = TableOptions(), ArrayOptions(), RunOptions(), Adjustments()


def apply(
    calibrator: Path,
    /,
    *predictions: Path,
    output: Output,
    like: Path | None = None,
    images: Path | None = None,
    decisions: Flag = None,
    resume: Flag = None,
    overwrite: Flag = None,
    dtype: Literal["float32", "float16"] | None = None,
    upsample: int | None = None,
    spacing: str | None = None,
    input_type: InputType = None,
    as_json: AsJson = False,
    adjustments: Adjustments = _ADJUSTMENTS,
    tables: TableOptions = _TABLES,
    arrays: ArrayOptions = _ARRAYS,
    run: RunOptions = _RUN,
) -> None:
    """Write calibrated probabilities, in the format and with the names that came in.

    Example: calibrant apply cal.json test/logits -o calibrated/

    Args:
        calibrator: A file from fit, or from blend --save.
        predictions: Files or folders. For a blend, one table for each model.
        output: A folder or, for one result, a file.
        like: A file or folder of images, whose size, geometry and format the outputs take.
        images: A file or folder of what the network saw, for a calibrator that was fitted with them.
        decisions: Write 0 and 1 by the calibrator's thresholds.
        resume: Keep the outputs that came from this calibrator, these options and the same inputs.
        overwrite: Also replace files in the folder that calibrant has no record of writing.
        dtype: Of the arrays that are written. Unset, float32.
        upsample: Enlarge logits by this factor first. Unset, as at the fit.
        spacing: The voxel size in mm along the predictions' axes, such as 5,0.8,0.8. Unset, that of the files.
    """
    if not predictions:
        raise ValueError("Name the predictions to calibrate, after the calibrator.")
    if not decisions:
        refuse({"thresholds": adjustments.thresholds}, "probabilities. Add --decisions")
    fitted = adjustments.applied_to(cb.load_calibrator(calibrator, map_location=run.device))
    if input_type is not None and fitted.input_type_ not in (None, input_type):
        raise ValueError(f"{calibrator} was fitted on {fitted.input_type_}, so it cannot take {input_type}.")
    if not output.is_dir():
        check_outputs([output], [calibrator])
    writing = {"decisions": decisions, "resume": resume, "overwrite": overwrite}
    of_arrays = {
        "like": like,
        "images": images,
        "dtype": dtype,
        "upsample": upsample,
        "spacing": numbers(spacing, "--spacing"),
    }
    if all(map(is_array_input, predictions)):
        refuse(vars(tables), "array files")
        options: dict[str, Any] = given(writing | of_arrays) | arrays.keywords()
        with run.client() as client:
            written = cb.apply_cases(fitted, predictions, output, input_type=input_type, client=client, **options)
    elif any(map(is_array_input, predictions)):
        raise ValueError("The predictions must all be tables, or all array files and folders.")
    elif fitted_map(fitted).models:
        unused = vars(arrays) | of_arrays | writing | vars(run) | {"input_type": input_type, "decisions": None}
        refuse(unused, "a blend")
        cb.write_blend(fitted, predictions, output, decisions=bool(decisions), **tables.keywords())
        written = [output]
    else:
        refuse(vars(arrays) | of_arrays | {"scheduler": run.scheduler}, "tables")
        refuse({"id": tables.id}, "a calibrator, which keeps every row and column as it is")
        written = cb.apply_table(fitted, predictions, output, **given(writing), **tables.keywords())
    text = f"Wrote {written[0]}." if len(written) == 1 else f"Wrote {len(written):,} files to {output}."
    result(text, {"written": list(map(str, written))}, as_json=as_json)
