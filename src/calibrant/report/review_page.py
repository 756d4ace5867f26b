"""The page for the person who must check the cases."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.core.saving import Json
from calibrant.engine.threads import run_all
from calibrant.report.slices import DOUBT_COLOUR, Slice, colour_of, pictures
from calibrant.report.templates import render
from calibrant.review.result import Review

MOST_SHOWN = 12
_MOST_QUEUED, _MOST_STRUCTURES = 1000, 6


@dataclass(frozen=True, eq=False)
class ShownCase:
    name: str
    dice: float
    is_unusual: bool
    slice: Slice


def review_page(review: Review, shown: Sequence[ShownCase], names: Sequence[str], sensitivity: float | None) -> str:
    """`sensitivity` is None where no mask was written."""
    queue = {row["case"]: {**row, "place": place} for place, row in enumerate(review.rows(), 1)}
    structures = defaultdict(list)
    for row in review.rows("per_structure"):
        name = row["class"] if isinstance(row["class"], str) else names[row["class"]]
        structures[row["case"]].append({**row, "name": name, "sizes": _sizes(row)})

    def card(case: ShownCase) -> Json:
        numbers = np.unique(case.slice.classes[case.slice.classes > 0]).tolist()
        return {
            **queue[case.name],
            "pictures": pictures(case.slice),
            "where": case.slice.place,
            "key": [(names[number - 1], _css(colour_of(number))) for number in numbers],
            "structures": structures[case.name][:_MOST_STRUCTURES],
            "others": max(len(structures[case.name]) - _MOST_STRUCTURES, 0),
        }

    content = {
        "title": "Cases to review",
        "review": review,
        "sensitivity": sensitivity,
        "cards": sorted(run_all(card, shown, threads=2), key=lambda one: (not one["unusual"], one["place"])),
        "shown": {case.name for case in shown},
        "has_images": any(case.slice.image for case in shown),
        "queue": [{**row, "worst": structures[name][0]} for name, row in list(queue.items())[:_MOST_QUEUED]],
        "unlisted": max(len(queue) - _MOST_QUEUED, 0),
        "doubt_colour": _css(DOUBT_COLOUR),
    }
    return render("review.html", content)


def _sizes(row: Json) -> tuple[str, str]:
    """The estimate and the interval, with as many decimals as the interval's upper end calls for."""
    largest = row["volume_high"] or row["volume"]
    decimals = 0 if row["unit"] == "voxels" or not largest else int(np.clip(2 - np.floor(np.log10(largest)), 0, 6))
    volume, low, high = (f"{row[key] or 0:,.{decimals}f}" for key in ("volume", "volume_low", "volume_high"))
    return f"{volume} {row['unit'].replace('mm2', 'mm²')}", "" if row["volume_low"] is None else f"({low} to {high})"


def _css(colour: Sequence[int]) -> str:
    return "#" + bytes(colour).hex()
