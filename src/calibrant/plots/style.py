"""What all pictures share: a colour and a marker for each method, axes, and a legend that covers nothing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from calibrant.evaluation.comparing.comparison import Comparison
from calibrant.evaluation.result import Evaluation

# Okabe and Ito's colours lie apart for colour-blind readers, and the markers tell them apart in grey print.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "so^Dv<>PX*"
GREY = "#777777"
LONGEST_NAME, LONGEST_TITLE = 28, 50
# A legend's row has room for about this many letters, and each entry's marker takes some.
_LETTERS_IN_A_ROW, _LETTERS_OF_A_MARKER = 50, 7
_POINTS_FOR_A_ROW = 14


class Series(NamedTuple):
    """One line of a picture."""

    name: str
    result: Evaluation
    stage: str
    style: dict[str, str]


def series_of(result: Evaluation | Comparison) -> list[Series]:
    """Before and after, or each method. Raw scores have no probabilities to draw."""
    if isinstance(result, Evaluation):
        return [Series(stage, result, stage, style_of(stage == "after")) for stage in result.bins]
    numbered = enumerate(result.evaluations.items())
    return [Series(name, own, own.last_stage, style_of(number)) for number, (name, own) in numbered if own.bins]


def style_of(number: int) -> dict[str, str]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": _MARKERS[number % len(_MARKERS)]}


def as_text(name: str, longest: int = LONGEST_NAME) -> str:
    """A user's name as plain text: matplotlib would read the part between two dollar signs as a formula."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    short = name if len(name) <= longest else f"{name[: longest // 2]}…{name[-longest // 2 + 1 :]}"
    return short.replace("$", r"\$")


def axes(ax: Any, size: tuple[float, float]) -> Any:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def legend_rows(names: Sequence[str]) -> int:
    return 0 if len(names) < 2 else math.ceil(len(names) / _legend_columns(names))


def with_heading(ax: Any, title: str | None, lines: Sequence[Any], names: Sequence[str]) -> Any:
    """The legend goes between the title and the axes."""
    if rows := legend_rows(names):
        spacing = {"borderpad": 0, "borderaxespad": 0.3, "columnspacing": 1.2, "handlelength": 1.5, "labelspacing": 0.3}
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": _legend_columns(names)}
        ax.legend(lines, list(map(as_text, names)), frameon=False, fontsize="small", **place, **spacing)
    if title:
        ax.set_title(title, loc="left", pad=6 + _POINTS_FOR_A_ROW * rows)
    return ax


def _legend_columns(names: Sequence[str]) -> int:
    longest = min(max(map(len, names)), LONGEST_NAME)
    return max(_LETTERS_IN_A_ROW // (longest + _LETTERS_OF_A_MARKER), 1)
