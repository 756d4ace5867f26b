"""A plot as a picture for the page."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure

from calibrant.plots.rows import rows_height
from calibrant.plots.style import LONGEST_NAME, legend_rows

# In inches.
TITLE_HEIGHT, _LEGEND_ROW, _LETTER = 0.35, 0.2, 0.075
_WIDE_FROM = 6


@dataclass(frozen=True)
class Picture:
    caption: str
    source: str
    wide: bool


def picture(
    caption: str,
    draw: Callable[..., Any],
    legend: Sequence[str] = (),
    size: tuple[float, float] = (4.4, 4.5),
    margins: tuple[float, float, float] = (0.8, 0.75, 0.2),
) -> Picture:
    """`margins` are inches at the left, bottom and right. Automatic layout would draw everything twice."""
    (left, bottom, right), top = margins, TITLE_HEIGHT + _LEGEND_ROW * legend_rows(legend)
    width, height = size[0], size[1] + top - TITLE_HEIGHT
    figure, text = Figure(figsize=(width, height)), io.BytesIO()
    draw(ax=figure.add_axes((left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)))
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return Picture(
        caption, "data:image/svg+xml;base64," + base64.b64encode(text.getvalue()).decode(), width > _WIDE_FROM
    )


def picture_of_rows(
    caption: str, draw: Callable[..., Any], names: Sequence[str], legend: Sequence[str] = ()
) -> Picture:
    room = 0.3 + _LETTER * min(max(map(len, names)), LONGEST_NAME)
    return picture(caption, draw, legend, (4.8, rows_height(len(names))), (room, 0.55, 0.3))
