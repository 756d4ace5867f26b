"""The slice with the most errors: its labels and errors over the image, and the confidence."""

from typing import Any

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.evaluation.result import Evaluation, Snapshot
from calibrant.plots.style import as_text, axes

_ERROR = (0.84, 0.1, 0.1)
_UNNAMED = np.full(3, 0.3)
_WITHOUT_IMAGE = 0.92
_WINDOW_PERCENTILES = (0.5, 99.5)
_OPACITY = 0.55
_BETWEEN_PANELS = 0.04
_KEY_COLUMNS = 6
# Where the scale of the confidence starts: with few classes, and with many.
_FEW_CLASSES, _LEAST_OF_FEW, _LEAST_OF_MANY = 5, 0.5, 0.3
# Of matplotlib's "tab20": the strong colours first, and neither the reds nor the greys.
_KEY_COLOURS = (0, 4, 2, 8, 18, 16, 12, 10, 1, 5, 3, 9, 19, 17, 13, 11)


def confidence_slice(result: Evaluation, *, ax: Any = None) -> Any:
    """The slice with the most errors. The labels and the errors lie over the image, if `evaluate` was given one."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.patches import Patch

    if (shot := result.snapshot) is None:
        raise ValueError("This evaluation has no slice to show: it needs a segmentation with two or more axes.")
    ax, ground, colours = axes(ax, (9.0, 3.6)), _ground(shot), _colours(shot, result.background)
    labelled, errors = ground.copy(), ground.copy()
    opacity = 1 if shot.image is None else _OPACITY
    for label, colour in colours.items():
        labelled[shot.labels == label] += opacity * (colour - ground[shot.labels == label])
    errors[shot.wrong == 1] = _ERROR
    shades = ScalarMappable(
        Normalize(_LEAST_OF_FEW if len(result.names) < _FEW_CLASSES else _LEAST_OF_MANY, 1), "viridis"
    )
    panels = {"Labels": labelled, "Errors": errors}
    for stage, values in shot.confidence.items():
        panels[f"Confidence\n{stage}" if len(shot.confidence) > 1 else "Confidence"] = shades.to_rgba(values)

    height, width = shot.labels.shape
    step = width * (1 + _BETWEEN_PANELS)
    for index, picture in enumerate(panels.values()):
        ax.imshow(picture, extent=(index * step, index * step + width, height, 0), interpolation="nearest")
    ax.set(xlim=(0, (len(panels) - 1) * step + width), yticks=[], frame_on=False)
    ax.set_title(as_text(shot.name), loc="left")
    ax.set_xticks([index * step + width / 2 for index in range(len(panels))], list(panels))
    ax.tick_params(length=0)
    ax.figure.colorbar(shades, cax=ax.inset_axes((1.02, 0, 0.018, 1)), label="Top-class probability", extend="min")
    named = list(colours)[: len(_KEY_COLOURS)]
    patches = [Patch(color=colour) for colour in (*(colours[label] for label in named), _ERROR)]
    names = [as_text(result.called(result.names[label])) for label in named]
    place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "ncols": _KEY_COLUMNS, "borderaxespad": 0, "borderpad": 0}
    # The empty title leaves room for the panels' names.
    ax.legend(patches, [*names, "error"], title=" ", title_fontsize=26, frameon=False, fontsize="small", **place)
    return ax


def _ground(shot: Snapshot) -> Array:
    """(rows, columns, 3), from 0 to 1."""
    if shot.image is None:
        grey = np.where(np.isnan(shot.labels), 1, _WITHOUT_IMAGE)
    else:
        low, high = np.percentile(shot.image, _WINDOW_PERCENTILES)
        grey = ((shot.image - low) / (high - low or 1)).clip(0, 1)
    return np.repeat(grey[..., None], 3, axis=2).astype(np.float64)


def _colours(shot: Snapshot, background: int | None) -> dict[int, Array]:
    """For the classes in the slice, from the largest. Those past the key are all dark grey."""
    from matplotlib import colormaps

    labels, counts = np.unique(shot.labels[np.isfinite(shot.labels)].astype(int), return_counts=True)
    shown = [label for label in labels[np.argsort(-counts, kind="stable")].tolist() if label != background]
    palette = np.array(colormaps["tab20"](_KEY_COLOURS))[:, :3]
    return {label: palette[place] if place < len(palette) else _UNNAMED for place, label in enumerate(shown)}
