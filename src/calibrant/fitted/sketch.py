"""A bottom-k sketch of row hashes, and a test of whether two sketches have rows in common.

Equal hashes alone prove nothing, because independent rows often have equal scores. The test asks whether equal hashes
are split between the two sets more evenly than independent sampling would split them.
"""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from calibrant.backend.arrays import Array

_HASH_BITS = 32
_MAX_HASH = 2**_HASH_BITS - 1
# The sketch in memory is the larger one, so that a small fitting set is found inside a large evaluation set.
_CAPACITY = 4096
_SAVED_CAPACITY = 256
# Saved hashes are truncated to this many significant bits, so that they do not encode the scores.
_SAVED_BITS = 16
_MAX_FALSE_POSITIVE_RATE = 1e-3
_CHERNOFF_EXPONENTS = np.geomspace(0.02, 1e4, 40)[:, None]
_BINOMIAL_RANGE_IN_STANDARD_DEVIATIONS = 8
_TEXT_FORMAT = re.compile(r"rows (\d{1,15}) ([12]?\d)((?: [0-9a-f]{1,4}(?:x\d{1,15})?)+)")


@dataclass(frozen=True, eq=False)
class RowSketch:
    """The smallest distinct hashes of some rows. It does not depend on their order or batching.

    Attributes:
        hashes: In increasing order. No smaller hash is missing.
        counts: How many rows have each hash.
        shift: How many low bits were dropped from each hash.
    """

    row_count: int = 0
    hashes: Array = field(default_factory=lambda: np.empty(0, np.int64))
    counts: Array = field(default_factory=lambda: np.empty(0, np.int64))
    shift: int = 0

    @classmethod
    def from_hashes(cls, hashes: Array) -> RowSketch:
        """Return the sketch of one uint32 hash for each row."""
        # Filtering first avoids sorting all rows, unless ties leave too few distinct hashes.
        limit = min(2 * _CAPACITY * _MAX_HASH // max(len(hashes), 1), _MAX_HASH)
        distinct, counts = np.unique(hashes[hashes <= limit], return_counts=True)
        if len(distinct) < _CAPACITY and limit < _MAX_HASH:
            distinct, counts = np.unique(hashes, return_counts=True)
        return cls(len(hashes), distinct[:_CAPACITY].astype(np.int64), counts[:_CAPACITY])

    @classmethod
    def from_text(cls, text: str) -> RowSketch | None:
        """Parse the result of `to_text`. Return None for any other text, such as the hash of a case."""
        if not (match := _TEXT_FORMAT.fullmatch(text)):
            return None
        entries = [entry.partition("x") for entry in match[3].split()]
        hashes = np.cumsum([int(increment, 16) for increment, _, _ in entries])
        counts = np.array([int(count or 1) for _, _, count in entries])
        return cls(int(match[1]), hashes, counts, int(match[2]))

    def to_text(self) -> str:
        """Return the row count, the shift, and the increments between hashes in hexadecimal, each with any count."""
        largest = int(self.hashes[:_SAVED_CAPACITY][-1])
        shift = max(largest.bit_length() - _SAVED_BITS, 0)
        hashes, counts = _merge_counts(self.hashes >> shift, self.counts)
        increments = np.diff(hashes[hashes <= largest >> shift], prepend=0)
        entries = (
            f"{increment:x}" if count == 1 else f"{increment:x}x{count}"
            for increment, count in zip(increments, counts, strict=False)
        )
        return f"rows {self.row_count} {shift} {' '.join(entries)}"

    def __add__(self, other: RowSketch) -> RowSketch:
        if not (self.row_count and other.row_count):
            return self if self.row_count else other
        hashes, counts = _merge_counts(np.concat([self.hashes, other.hashes]), np.concat([self.counts, other.counts]))
        return RowSketch(self.row_count + other.row_count, hashes[:_CAPACITY], counts[:_CAPACITY])

    def overlaps(self, saved: RowSketch) -> bool:
        """Return whether these rows and those of a `saved` sketch have more in common than chance explains."""
        if not (self.row_count and saved.row_count):
            return False
        hashes, counts = _merge_counts(self.hashes >> saved.shift, self.counts)
        all_hashes, totals = _merge_counts(np.concat([hashes, saved.hashes]), np.concat([counts, saved.counts]))
        saved_counts = np.zeros_like(totals)
        saved_counts[all_hashes.searchsorted(saved.hashes)] = saved.counts
        # A few rows are too few for the test, but independent rows without ties are never all equal.
        if self.row_count == saved.row_count == len(totals) == len(hashes) == len(saved.hashes):
            return True
        limit = min(self._get_max_covered_hash() >> saved.shift, saved._get_max_covered_hash())
        is_tied = (all_hashes <= limit) & (totals > 1)
        # Given both row counts, the split of the most frequent hash follows from the others, so it is no evidence.
        if totals.max() > 2:
            is_tied[totals.argmax()] = False
        saved_fraction = saved.row_count / (saved.row_count + self.row_count)
        return _compute_p_value_bound(saved_counts[is_tied], totals[is_tied], saved_fraction) < _MAX_FALSE_POSITIVE_RATE

    def _get_max_covered_hash(self) -> int:
        """Return the hash up to which the sketch has every row."""
        return _MAX_HASH if self.counts.sum() == self.row_count else int(self.hashes[-1])


def _merge_counts(hashes: Array, counts: Array) -> tuple[Array, Array]:
    """Return the distinct `hashes` in increasing order, and the sum of `counts` for each."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    return distinct, np.bincount(inverse, counts).astype(np.int64)


def _compute_dispersion(counts: Array, totals: Array, probability: float) -> Array:
    """Return a statistic of mean 0 and variance 1 if `counts` are binomial, which is negative near their mean."""
    variance = probability * (1 - probability)
    deviations = counts - totals * probability
    excess = deviations**2 - (1 - 2 * probability) * deviations - totals * variance
    return excess / (variance * np.sqrt(2.0 * totals * (totals - 1)))


def _compute_p_value_bound(counts: Array, totals: Array, probability: float) -> float:
    """Return Chernoff's bound for the probability that binomial `counts` of `totals` are this underdispersed.

    Independent sets from one distribution give binomial counts, and different distributions give overdispersed ones.
    """
    statistic = _compute_dispersion(counts, totals, probability).sum()
    if statistic >= 0 or not counts.any():
        return 1.0
    from scipy.special import gammaln, logsumexp

    log_bounds = _CHERNOFF_EXPONENTS[:, 0] * statistic
    for total, multiplicity in zip(*np.unique(totals, return_counts=True), strict=True):
        radius = _BINOMIAL_RANGE_IN_STANDARD_DEVIATIONS * math.sqrt(total * probability * (1 - probability) + 1)
        support = np.arange(
            max(int(total * probability - radius), 0), min(int(total * probability + radius), total) + 1
        )
        log_pmf = gammaln(total + 1) - gammaln(support + 1) - gammaln(total - support + 1)
        log_pmf += support * math.log(probability) + (total - support) * math.log1p(-probability)
        exponents = log_pmf - _CHERNOFF_EXPONENTS * _compute_dispersion(support, total, probability)
        log_bounds += multiplicity * logsumexp(exponents, axis=1)
    return math.exp(min(log_bounds.min(), 0))
