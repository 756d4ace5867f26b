"""Early stopping, for a training loop and for Adam."""

import math

from calibrant.core.errors import check_choice, check_number


class EarlyStopping:
    """Watch a score, and say when to save a checkpoint and when to stop.

    `min_delta` decides only what resets the patience: any new best is worth saving.

    >>> stop = EarlyStopping(patience=2)
    >>> [stop.update(score) for score in (0.7, 0.8, 0.75, 0.79)], stop.should_stop, stop.best
    ([True, True, False, False], True, 0.8)
    """

    def __init__(self, patience: int = 5, min_delta: float = 0.0, mode: str = "max") -> None:
        check_number("patience", patience, whole=True)
        check_number("min_delta", min_delta)
        check_choice("mode", mode, ("max", "min"))
        self.patience, self.min_delta, self.mode = patience, min_delta, mode
        self._sign = 1 if mode == "max" else -1
        self.best = self._mark = -self._sign * math.inf
        self.best_step: int | None = None
        self.steps = self.waited = 0

    def update(self, score: float) -> bool:
        """Record a step's score, and return whether it is the best so far. NaN never is."""
        if isinstance(score, tuple):
            raise ValueError("score must be one number. multilabel_auc returns (macro, per_label): pass the first.")
        score = float(score)
        improved = self._sign * (score - self.best) > 0
        if improved:
            self.best, self.best_step = score, self.steps
        if self._sign * (score - self._mark) > self.min_delta:
            self._mark, self.waited = score, 0
        else:
            self.waited += 1
        self.steps += 1
        return improved

    @property
    def should_stop(self) -> bool:
        """Whether `patience` steps in a row brought no improvement."""
        return self.waited >= max(self.patience, 1)

    def __repr__(self) -> str:
        return f"EarlyStopping(patience={self.patience}, min_delta={self.min_delta}, mode={self.mode!r})"
