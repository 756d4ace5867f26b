"""Which columns of a table hold the truth. A column that is only the model's own decision never does."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.core.errors import listing
from calibrant.inputs.names import bare_name
from calibrant.inputs.targets.text import MISSING_WORDS
from calibrant.io.tables.columns import Column
from calibrant.io.tables.evidence import Rows, is_cut, is_named_prediction, is_named_truth, is_top_class, skill
from calibrant.io.tables.scores import is_named_score, match, real_scores
from calibrant.io.tables.table import Table, names_of

# Distances of an AUC from 0.5: the score predicts a column, or all but decides it.
PREDICTED, _DECIDED = 0.15, 0.47
# With fewer rows, even a good model's AUC can look like chance.
_ENOUGH_ROWS = 100


@dataclass(frozen=True, eq=False)
class TargetSearch:
    """Looks among `candidates` of the right table, which are not doubted if the user has `confirmed` them."""

    left: Table
    right: Table
    rows: Rows
    candidates: list[Column]
    confirmed: bool

    def by_name(self, scores: list[Column]) -> dict[Column, Column]:
        """Score column -> the yes/no target that is named like it."""
        matched, options = match(self.left, [column.name for column in self.candidates], scores), defaultdict(list)
        for target in (target for target in self.candidates if target.name in matched):
            options[matched[target.name]].append(target)
        pairs = {}
        for score in scores:
            found = self._not_predictions(options[score])
            if len(found) > 1:
                found = [target for target in found if not is_cut(target, self.rows, [score])] or found
            if len(found) > 1:
                raise self._question(found)
            if found:
                pairs[score] = found[0]
        real = real_scores(scores)
        if not set(real) & set(pairs) or self.are_all_cuts(pairs):
            return {}
        # A score without a label is more likely a misspelt name than a feature.
        spare = [target for target in self.candidates if target.name not in matched]
        has_spare = any(target.is_binary for target in spare)
        lost = [c for c in real if c not in pairs and (c.is_probability or (has_spare and (c.probe < 0).any()))]
        if missing := spare if self.confirmed else lost:
            raise ValueError(
                f"{self.left.path} and {self.right.path} do not both have a column for {names_of(missing)}. "
                "Rename it, or choose with columns=NAMES or target=NAMES."
            )
        if len(pairs) == 1:
            self._check_is_truth(next(iter(pairs.values())), list(pairs), is_named=True)
        return pairs

    def of_classes(
        self, scores: list[Column], missing: Collection[str], names: Sequence[str], *, may_count: bool
    ) -> tuple[Column, dict[str, Column]] | None:
        """The column whose values name the scores: by `names`, by their header, or by position if they `may_count`."""
        found, unknown = {}, {}
        for target in (target for target in self.candidates if self.confirmed or not target.hardly_repeats):
            texts, _, positions = target.values
            present = [texts[at] for at in np.unique(positions[self.rows]) if texts[at].casefold() not in missing]
            matched = _by_position(present, names, scores) or match(self.left, present, scores, any_prefix=True)
            if may_count and not matched:
                matched = _by_position(present, list(map(str, range(len(scores)))), scores)
            strays = [text for text in present if text not in matched and text.casefold() not in MISSING_WORDS]
            # Columns called x0 and x1 are features if another is called prob.
            has_named = any(is_named_score(score) and score.is_probability for score in scores)
            are_features = target.is_numeric and has_named and not any(map(is_named_score, matched.values()))
            if matched and not strays and not are_features:
                found[target] = matched
            elif len(matched) > 1 and strays:
                unknown[target] = strays
        possible = [target for target in found if len(found[target]) > 1]
        if unknown and not possible:
            target, strays = next(iter(unknown.items()))
            raise ValueError(
                f"Column {target.name!r} of {self.right.path} has classes without scores: {listing(strays)}. Name the "
                "score columns' classes with names=NAMES, values of no class with missing=VALUES, or another target."
            )
        if not (possible := possible or list(found)):
            return None
        cuts = [target for target in possible if is_top_class(target, self.rows, found[target])]
        target = self._the_one(possible, cuts, [target for target in possible if not target.is_binary])
        if target.is_binary:
            self._check_is_truth(target, list(found[target].values()), is_named=is_named_truth(target))
        return target, found[target]

    def only_target(self, scores: list[Column]) -> Column:
        """The one yes/no target of a lone score, or of several models."""
        possible = self.candidates
        if not self.confirmed:
            varied = [column for column in possible if column.is_binary and np.ptp(column.probe)]
            possible = [c for c in possible if c.has_two_values or c in varied or is_named_truth(c)] or possible
        cuts = [target for target in possible if is_cut(target, self.rows, scores)]
        # Beside the model's decision, the truth is the column named like that, or else the one other that it predicts.
        decisions = {bare_name(column.name) for column in possible if is_named_prediction(column)}
        others = [column for column in possible if not is_named_prediction(column)]
        likely = [column for column in others if bare_name(column.name) in decisions]
        if len(others) == 1 < len(possible) and skill(others[0], self.rows, scores) > PREDICTED:
            likely = others
        target = self._the_one(possible, cuts, likely)
        self._check_is_truth(target, scores, is_named=is_named_truth(target) or target in likely)
        return target

    def are_all_cuts(self, pairs: dict[Column, Column]) -> bool:
        """A rare label can be separated perfectly. It is believed where the labels beside it are not."""
        varied = [(score, target) for score, target in pairs.items() if not self.confirmed and target.has_two_values]
        return bool(varied) and all(is_cut(target, self.rows, [score]) for score, target in varied)

    def only_cuts(self, cuts: Sequence[Column]) -> ValueError:
        return ValueError(
            f"The only possible target in {self.right.path}, {names_of(cuts)}, is a cut of the scores or is named as a "
            "prediction, so it seems to be the model's own decision. If it is the truth, confirm it with target=NAME."
        )

    def _the_one(self, possible: list[Column], cuts: list[Column], likely: list[Column]) -> Column:
        """Of several, the one named as the truth, or else the one that is `likely`. Others may be features."""
        sound = possible if self.confirmed else [one for one in self._not_predictions(possible) if one not in cuts]
        if possible and not sound:
            raise self.only_cuts(possible)
        found = sound if len(possible) == 1 else []
        if not self.confirmed:
            found = found or list(filter(is_named_truth, sound)) or [one for one in sound if one in likely]
        if len(found) != 1:
            raise self._question(possible)
        return found[0]

    def _check_is_truth(self, target: Column, scores: list[Column], *, is_named: bool) -> None:
        """Ask if the scores all but decide it, or hardly predict it, where another reading explains that better."""
        others = [column for column in self.candidates if column is not target and not is_named_prediction(column)]
        may_be_feature = not (is_named or self.confirmed) and self.left is self.right and self.left.size >= _ENOUGH_ROWS
        if not (others or may_be_feature):
            return
        own = skill(target, self.rows, scores)
        if own > _DECIDED or not is_named:
            least = PREDICTED if own > _DECIDED else max(PREDICTED, 2 * own)
            rivals = [c for c in others if skill(c, self.rows, scores) > least and not is_cut(c, self.rows, scores)]
            if rivals:
                raise self._question([target, *rivals])
        if may_be_feature and not own:
            raise ValueError(
                f"The scores in {self.left.path} ({names_of(scores, 4)}) predict {target.name!r} no better than "
                "chance, so that may be a feature. Name the target with target=NAME."
            )

    def _not_predictions(self, targets: list[Column]) -> list[Column]:
        """A table of labels alone may call its one column anything."""
        if self.confirmed or (self.left is not self.right and len(targets) == 1):
            return targets
        return [target for target in targets if not is_named_prediction(target)]

    def _question(self, columns: Sequence[Column]) -> ValueError:
        return ValueError(f"Which column of {self.right.path} is the target: {names_of(columns)}? Pass target=NAME.")


def _by_position(values: Sequence[str], names: Sequence[str], scores: Sequence[Column]) -> dict[str, Column]:
    columns = dict(zip(names, scores, strict=False))
    return {value: columns[value] for value in values if value in columns}
