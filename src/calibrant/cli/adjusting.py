"""The options that change a fitted calibrator: another prevalence, and the user's own thresholds."""

from dataclasses import dataclass
from typing import Any

from cyclopts import Parameter

from calibrant.cli.options import given, names, numbers, refuse
from calibrant.core.progress import LOG


@Parameter(name="*", group="Changing the calibrator")
@dataclass(frozen=True)
class Adjustments:
    prevalence: str | None = None
    """Calibrate for a population with this share of positives or classes: 0.02, Mass=0.02,Edema=0.1, or a list."""
    old_prevalence: str | None = None
    """That of the fitting data, in the same form. Only a calibrator that was saved without it needs this."""
    thresholds: str | None = None
    """Your own cuts on the calibrated probability: 0.3 for all labels, or Mass=0.01,Edema=0.2."""

    def applied_to(self, calibrator: Any) -> Any:
        if not given(vars(self)):
            return calibrator
        if not hasattr(calibrator, "with_prevalence"):
            refuse(vars(self), "a rank blend")
        if self.prevalence is not None:
            old = _values(self.old_prevalence, "--old-prevalence")
            calibrator = calibrator.with_prevalence(_values(self.prevalence, "--prevalence"), old)
            LOG.info("The probabilities are for the new prevalence, so top classes and sides of 0.5 may change.")
        elif self.old_prevalence is not None:
            raise ValueError("--old-prevalence needs the new one too, as --prevalence.")
        if self.thresholds is None:
            return calibrator
        if not hasattr(calibrator, "with_thresholds"):
            refuse({"thresholds": self.thresholds}, "this calibrator, which has no thresholds")
        return calibrator.with_thresholds(_values(self.thresholds, "--thresholds"))


def _values(text: str | None, option: str) -> Any:
    """One number, a list of them, or a dict by name."""
    if text is None or "=" not in text:
        values = numbers(text, option)
        return values[0] if values and len(values) == 1 else values
    pairs = [entry.rpartition("=") for entry in names(text) or ()]
    labels = [name.strip() for name, _, _ in pairs]
    if not all(labels) or len(set(labels)) < len(labels):
        raise ValueError(f"{option} must name each label once, as in Mass=0.02,Edema=0.1, but is {text!r}.")
    return dict(zip(labels, numbers(",".join(value for _, _, value in pairs), option) or (), strict=True))
