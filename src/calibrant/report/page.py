"""`write_report`: what users call."""

from typing import Any

import matplotlib

from calibrant.core.atomic import StrPath, replacing
from calibrant.core.errors import ignore_library_warnings
from calibrant.evaluation.comparing.comparison import Comparison
from calibrant.evaluation.result import Evaluation
from calibrant.fitted.estimator import is_blend
from calibrant.report.content.blend import blend_page
from calibrant.report.content.evaluation import comparison_page, evaluation_page
from calibrant.report.templates import render

_SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "calibrant", "font.size": 9.5}


def write_report(result: Any, path: StrPath) -> None:
    """Write an `Evaluation`, a `Comparison` or a fitted blend as one HTML file that needs no network."""
    # The browser draws the text, so glyphs that matplotlib's font lacks do no harm.
    # The lock of the first context also keeps concurrent reports from restoring each other's rcParams.
    with ignore_library_warnings("Glyph .* missing"), matplotlib.rc_context(_SVG_SETTINGS):
        if isinstance(result, Evaluation):
            content = evaluation_page(result)
        elif isinstance(result, Comparison):
            content = comparison_page(result)
        elif is_blend(result):
            content = blend_page(result)
        else:
            raise ValueError(
                f"result must be an Evaluation, a Comparison or a fitted blend, but is a {type(result).__name__}."
            )
    with replacing(path) as partial:
        partial.write_text(render("page.html", content), encoding="utf-8")
