"""An evaluation's verdict in words: the change in NLL, what got worse, and what is still wrong."""

from typing import TYPE_CHECKING

from calibrant.core.errors import listing
from calibrant.core.text import cell, digits_for
from calibrant.evaluation.verdict.remaining import Finding

if TYPE_CHECKING:
    from calibrant.evaluation.result import Evaluation

_DESCRIBED, _NAMED = 2, 5
# A larger factor says only that nearly nothing was observed or expected.
_LARGEST_SHOWN = 1000
_MAX_NAMED_OUTLIERS = 12


def basis(result: Evaluation) -> str:
    return f"{result.units:,} {result.unit}{'' if result.units == 1 else 's'}"


def sentence(result: Evaluation) -> str:
    return " ".join(
        filter(None, (_of_change(result), _of_worse(result), of_miscalibration(result), _format_other_outliers(result)))
    )


def format_outliers(result: Evaluation) -> str:
    assert result.outliers
    names = [cell(name) for name in result.outliers.cases]
    verb = "carries" if len(names) == 1 else "carry"
    return (
        f"{len(names):,} of {len(result.tables['per_case']):,} cases {verb} {result.outliers.loss_fraction:.0%} "
        f"of the NLL: {listing(names, _MAX_NAMED_OUTLIERS)}."
    )


def _format_other_outliers(result: Evaluation) -> str:
    """Outliers that explain the miscalibration are named in the remedy instead."""
    return format_outliers(result) if result.outliers and not result.outliers.explain_miscalibration else ""


def _of_change(result: Evaluation) -> str:
    before, after = result.before.get("nll"), (result.after or {}).get("nll")
    if before is None or after is None:
        stage = result.after or result.before
        shown = [name for name in ("auc", "nll", "ece") if name in stage]
        figures = ", ".join(
            f"{result.metric(name).title} {cell(stage[name], digits_for(stage[name]))}" for name in shown
        )
        return f"{'With' if result.after else 'Without'} calibration, on {basis(result)}: {figures}."
    change, went, digits = result.intervals["change"]["nll"], _went(result, "nll"), digits_for(after)
    if result.verdict is None:
        return f"{went}, but {basis(result)} cannot show whether that is more than noise."
    lead = f"Calibration made the probabilities {result.verdict}"
    if result.verdict == "within noise":
        lead = "The change is within noise"
    interval = f"95% interval of the change {change.low:+.{digits}f} to {change.high:+.{digits}f}"
    return f"{lead}: {went} ({interval}, from {basis(result)})."


def _went(result: Evaluation, name: str) -> str:
    before, after = (result.intervals[stage][name].estimate for stage in ("before", "after"))
    digits = digits_for(min(before, after))
    return f"{result.metric(name).title} went from {before:.{digits}f} to {after:.{digits}f}"


def _of_worse(result: Evaluation) -> str:
    went = [_went(result, name) for name in result.worse if name != "nll"]
    return f"Clearly worse: {'; '.join(went)}." if went else ""


def of_miscalibration(result: Evaluation, subject: str = "The probabilities", *, with_remedy: bool = True) -> str:
    """Over all the data, and then in any sub-groups that differ from it."""
    state, sentences = "miscalibrated" if result.after is None else "still miscalibrated", []
    if result.miscalibration:
        sentences += [f"{subject} are {state}: {_described(result)}.", result.remedy if with_remedy else ""]
    off = {cell(name): own for name, own in result.by.items() if own.miscalibration}
    if off and not (result.miscalibration and len(off) == len(result.by)):
        worst, *others = sorted(off, key=lambda name: -off[name].miscalibration[0].size)
        lead = "They" if result.miscalibration else subject
        sentences.append(f"{lead} are {state} in the sub-group {worst}: {_described(off[worst])}.")
        sentences.append(f"They are also off in {listing(others, _NAMED)}." if others else "")
    return " ".join(filter(None, sentences))


def _described(result: Evaluation) -> str:
    first = result.miscalibration[:_DESCRIBED]
    described = [_in_words(result, finding) for finding in first]
    # The background's error only mirrors the others.
    background = None if result.background is None else result.names[result.background]
    said = {finding.name for finding in first} | {background}
    others = dict.fromkeys(one.name for one in result.miscalibration if one.name not in said)
    if names := [result.called(name) for name in others if name is not None]:
        described.append(f"also off: {listing(names, _NAMED)}")
    return "; ".join(described)


def _in_words(result: Evaluation, finding: Finding) -> str:
    size = f"{finding.size:.1f}" if finding.size < _LARGEST_SHOWN else f"over {_LARGEST_SHOWN:,}"
    is_one_label = result.kind == "multilabel" and len(result.names) == 1
    whose = "they" if finding.name is None or is_one_label else f"those of {result.called(finding.name)}"
    if finding.kind == "slope":
        direction = "over" if finding.observed < 1 else "under"
        return f"{whose} are {direction}-confident (slope {finding.observed:.2f}, where 1 is ideal)"
    if finding.kind == "confidence":
        if finding.observed > finding.expected:
            return f"they are over-confident, with {size} times as many mistakes as they predict"
        return f"they are under-confident, and predict {size} times as many mistakes as there are"
    direction, opposite = ("high", "low") if finding.expected > finding.observed else ("low", "high")
    predicted, observed = (f"{100 * count / finding.total:.3g}%" for count in (finding.expected, finding.observed))
    shares = f"({predicted} predicted, {observed} observed)"
    if finding.expected + finding.observed > finding.total:
        return f"{whose} are too {direction} {shares}, which makes the opposite outcome {size} times too {opposite}"
    return f"{whose} are {size} times too {direction} {shares}"
