"""The fitted map of `Blend`: a weighted mean of each kind's calibrated logits, and thresholds on the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from calibrant.backend.arrays import Array
from calibrant.backend.curves import Curves
from calibrant.backend.softmax import normalised_exp, shifted
from calibrant.blend.inputs import ModelScores, checked
from calibrant.blend.maps import ModelsMap, runs_of_rows
from calibrant.blend.mixed.kinds import KINDS, Kind
from calibrant.blend.mixed.scales import ModelScale
from calibrant.blend.mixed.verdict import MixedVerdict
from calibrant.core.errors import check_choice
from calibrant.core.saving import Json, read_names, read_numbers
from calibrant.engine.threads import run_all
from calibrant.multilabel.maps import PerLabelMap


@dataclass(frozen=True, eq=False)
class MixedKind:
    share: float
    kind: Kind
    link: Curves


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedMap(ModelsMap):
    scales: Sequence[ModelScale]
    kinds: Mapping[str, MixedKind]
    of_labels: PerLabelMap | None  # the last step, unless the labels are classes
    verdict: MixedVerdict

    def forward(self, models: ModelScores) -> Array:
        models = self.prepared(models)
        probs = np.empty(models.scores[0].shape)

        def of_rows(rows: slice) -> None:
            own = models.rows(rows)
            own = own.with_scores([checked(*pair) for pair in zip(own.names, own.scores, strict=True)])
            for name, scale, scores in zip(own.names, self.scales, own.scores, strict=True):
                scale.check_range(name, scores)
            logits = sum(
                kind.share * kind.link(kind.kind.scores(own, self.scales, one_of_k=self.one_of_k))
                for kind in self.kinds.values()
            )
            probs[:, rows] = self.apply_masks(self._compute_probabilities(logits, own), own)

        for name, scale, scores in zip(models.names, self.scales, models.scores, strict=True):
            scale.check_spread(name, scores, self.get_mask_threshold(name))
        run_all(of_rows, runs_of_rows(probs))
        return probs

    def _compute_probabilities(self, logits: Array, models: ModelScores) -> Array:
        if self.of_labels is None:
            probs = normalised_exp(shifted(logits))
            return self.fallback.apply(probs, models, one_of_k=True) if self.fallback else probs
        if self.fallback:
            logits = self.fallback.apply_to_logits(logits, models)
        return self.of_labels.probabilities(logits, None)

    def saved(self) -> Json:
        kinds = {
            name: {"share": kind.share, "link": kind.link.saved(), **kind.kind.saved()}
            for name, kind in self.kinds.items()
        }
        return super().saved() | {
            "count": self.classes,
            "scales": [scale.saved() for scale in self.scales],
            "kinds": kinds,
            "of_labels": self.of_labels and self.of_labels.saved(),
            "verdict": self.verdict.to_dict(),
        }

    @classmethod
    def restore(cls, saved: Json) -> MixedMap:
        count, models, kinds = saved["count"], len(saved["names"]), {}
        for name, kind in saved["kinds"].items():
            check_choice("kind", name, KINDS)
            scores = KINDS[name].restore(kind, count, models)
            kinds[name] = MixedKind(
                float(read_numbers(kind, "share", (), 0)), scores, Curves.restore(kind["link"], count)
            )
        if abs(sum(kind.share for kind in kinds.values()) - 1) > 1e-9 or len(saved["scales"]) != models:
            raise ValueError("it needs a scale for each model, and shares that sum to 1")
        of_labels = saved["of_labels"] and PerLabelMap.restore(saved["of_labels"], "logits")
        if (of_labels is None) != bool(saved["one_of_k"]) or (of_labels and of_labels.classes != count):
            raise ValueError("it needs a threshold for each label, and none for classes")
        verdict = MixedVerdict.from_dict(saved["verdict"], read_names(saved, "names"))
        if verdict.mix != {name: kind.share for name, kind in kinds.items()}:
            raise ValueError("'mix' of 'verdict' must equal the shares in 'kinds'")
        return cls(
            **cls.restored_fields(saved, count),
            scales=[ModelScale.restore(one, count) for one in saved["scales"]],
            kinds=kinds,
            of_labels=of_labels,
            verdict=verdict,
        )
