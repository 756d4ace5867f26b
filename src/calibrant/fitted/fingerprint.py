"""A few hashes that tell whether some data was seen before, and hold none of its names, ids or values."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from calibrant.backend.arrays import Array, cast, namespace, to_numpy
from calibrant.engine.pieces import Piece
from calibrant.engine.tiles import read_mask
from calibrant.fitted.sketch import RowSketch

_PROBES = 512
_MOST_CASES = 256
_MAX_LOOPED_COLUMNS = 12
# An odd number near 2 ** 32 / golden ratio, as in Knuth's multiplicative hash.
_HASH_MULTIPLIER = np.uint32(2654435761)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=6).hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    """Rows get a sketch of their hashes, and cases get a hash each. Neither depends on order or batching.

    Files of formats 1 and 2 identify their rows by a digest of `cells` and `checksum`.
    """

    cells: int = 0
    checksum: int = 0
    cases: frozenset[str] = frozenset()
    rows: RowSketch = field(default_factory=RowSketch)

    def __add__(self, other: Fingerprint) -> Fingerprint:
        cases = self.cases | other.cases if other.cases else self.cases
        checksum = (self.checksum + other.checksum) % 2**32
        return Fingerprint(self.cells + other.cells, checksum, cases, self.rows + other.rows)

    def saved(self) -> tuple[str, ...]:
        rows = [self.rows.to_text()] if self.rows.row_count else []
        return (*rows, *sorted(self.cases)[:_MOST_CASES])

    def overlaps(self, saved: Sequence[str]) -> bool:
        """Return whether this data has cases or rows in common with the data whose fingerprint was `saved`."""
        if not self.cases.isdisjoint(saved) or _digest(f"{self.cells} {self.checksum}".encode()) in saved:
            return True
        return any(self.rows.overlaps(sketch) for text in saved if (sketch := RowSketch.from_text(text)))


def of_rows(values: Array, mask: Array | None = None) -> Fingerprint:
    """Return the fingerprint of (columns, rows) `values`. The sketch leaves out rows where `mask` is false."""
    return _fingerprint_row_chunks([(values, mask)])


def _fingerprint_row_chunks(chunks: Sequence[tuple[Array, Array | None]]) -> Fingerprint:
    """Build one sketch for all (values, mask) `chunks`, since merging a sketch for each small batch would be slow."""
    if not chunks:
        return Fingerprint()
    checksum = 0
    hashes = []
    for values, mask in chunks:
        row_sums = _sum_row_bits(values)
        checksum += int(row_sums.sum(dtype=np.uint32))
        hashes.append((row_sums if mask is None else row_sums[to_numpy(mask)]) * _HASH_MULTIPLIER)
    cell_count = sum(math.prod(values.shape) for values, _ in chunks)
    return Fingerprint(cell_count, checksum % 2**32, rows=RowSketch.from_hashes(np.concat(hashes)))


def _sum_row_bits(values: Array) -> Array:
    """Return each row's sum of float32 bit patterns modulo 2 ** 32, for (columns, rows) `values`."""
    xp = namespace(values)
    bits = xp.astype(values, xp.float32, copy=False).view(xp.int32)
    # NumPy reduces a short contiguous axis several times more slowly than it adds strided columns.
    sums = functools.reduce(xp.add, bits) if len(bits) <= _MAX_LOOPED_COLUMNS else xp.sum(bits, axis=0, dtype=xp.int32)
    return to_numpy(sums).view(np.uint32)


def of_pieces(pieces: Sequence[Piece]) -> Fingerprint:
    """Each case is hashed by the piece that holds its first voxel, from a lattice of its voxels."""
    row_chunks = []
    cases: set[str] = set()
    for piece in pieces:
        predictions, spatial = piece.batch.predictions, piece.batch.predictions.shape[2:]
        if not spatial:
            row_chunks.append((piece.flat(predictions), read_mask(piece)))
        elif not any(part.start for part in piece.index[1:]):
            steps = [max(1, round(size / _PROBES ** (1 / len(spatial)))) for size in spatial]
            lattice = (piece.index[0], slice(0, 4), *(slice(step // 2, None, step) for step in steps))
            probes = cast(piece.batch.as_given(to_numpy(predictions[lattice])), "float32")
            flat = probes.reshape(*probes.shape[:2], -1)
            # Different cases can be all background on the lattice.
            cases.update(_digest(case.tobytes()) for case in flat[np.any(flat != flat[..., :1], axis=(1, 2))])
    return _fingerprint_row_chunks(row_chunks) + Fingerprint(cases=frozenset(cases))
