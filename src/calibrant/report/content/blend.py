"""The page of a fitted blend."""

from functools import partial
from typing import Any

import numpy as np

from calibrant import plots
from calibrant.blend.verdict import Verdict
from calibrant.core.saving import Json
from calibrant.evaluation.printing import titled
from calibrant.fitted.estimator import fitted_map
from calibrant.report.content.tables import Table, cards
from calibrant.report.pictures import picture_of_rows

_MOST_CORRELATIONS = 16


def blend_page(blend: Any) -> Json:
    fitted, verdict = fitted_map(blend), blend.verdict_
    facts = {"Blend": repr(blend), "Data": f"{len(fitted.models):,} models"}
    if reference := getattr(blend, "reference_", None):
        facts["Reference model"] = reference
    weights = picture_of_rows("Each model's share of the blend.", partial(plots.blend_weights, blend), fitted.models)
    content = {"title": "Blend", "facts": facts, "pictures": [weights]}
    if verdict is None:
        rows = [{"model": name, "weight": weight} for name, weight in blend.weights_.items()]
        sentence = "This blend was made without labels, so its gain is unknown."
        return content | {"sentence": sentence, "tables": [Table("Models", "", rows)]}
    caption = f"AUC is out of fold: the chance that a positive outranks a negative. The best model is {verdict.best}."
    tables = [
        Table("Models", caption, titled(verdict.rows())),
        Table(
            "Rank correlation", "Spearman's. Models near 1 have little to add to each other.", _correlations(verdict)
        ),
    ]
    if kinds := verdict.shown_kinds():
        tables.insert(0, cards("Each kind of blend", "A positive gain is better, whatever the metric.", kinds))
    tone = "within noise" if not verdict.gain.excludes_zero else "better" if verdict.gain.low > 0 else "worse"
    return content | {"sentence": verdict.sentence, "tone": tone, "remarks": verdict.remarks, "tables": tables}


def _correlations(verdict: Verdict) -> list[Json]:
    """Between the models with the largest weights, which the columns give by number."""
    models = list(verdict.weights)
    shown = np.argsort([-abs(weight) for weight in verdict.weights.values()], kind="stable")[:_MOST_CORRELATIONS]
    return [
        {"": f"{place}. {models[row]}"}
        | {str(number): f"{verdict.correlation[row, column]:.3f}" for number, column in enumerate(shown, 1)}
        for place, row in enumerate(shown, 1)
    ]
