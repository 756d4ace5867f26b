"""Seeded model outputs with the faults that real ones have."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special

from calibrant.backend.arrays import Array


def _field(rng: np.random.Generator, shape: Sequence[int], width: float) -> Array:
    """Smooth noise of unit variance."""
    noise = rng.standard_normal(shape, dtype=np.float32)
    for _ in range(2):
        noise = ndimage.uniform_filter(noise, int(2 * width) | 1, mode="wrap")
    return noise / noise.std()


def segmentation(classes: int, shape: Sequence[int], seed: int) -> tuple[Array, Array]:
    """Logits `(C, *shape)` and labels: blobs on a background, with over-confident errors at their edges."""
    rng = np.random.default_rng(seed)
    width = max(2.0, min(min(shape) / 8, 12))
    truth = np.stack([_field(rng, shape, width) for _ in range(classes)])
    truth[0] = truth[0] / 2 + np.sqrt(2 * np.log(classes)) - 0.2
    labels = truth.argmax(axis=0).astype(np.uint8)
    # Every case is seen by the same network, so its habits do not depend on the seed.
    habits = np.random.default_rng(classes).normal(size=(2, classes) + (1,) * len(shape))
    seen = truth + 0.12 * habits[0]
    for channel in seen:
        channel += 0.2 * _field(rng, shape, width / 2) + 0.1 * rng.standard_normal(shape, dtype=np.float32)
    seen -= seen.max(axis=0)
    logits = 22 * np.tanh(seen / 1.6) * np.exp(0.1 * habits[1])
    return (logits - logits.mean(axis=0)).astype(np.float32), labels


def scan(labels: Array, seed: int) -> Array:
    """An image in which each class has its own brightness."""
    noise = np.random.default_rng(seed).standard_normal(labels.shape)
    return (100 * (ndimage.gaussian_filter(labels.astype(float), 1) + 0.3 * noise)).astype(np.int16)


def lesions(seed: int, side: int = 64) -> tuple[Array, Array]:
    """Logits `(2, side, side)` and labels of a few small spots, or of none. Some are missed, and some invented."""
    rng, places = np.random.default_rng(seed), np.indices((side, side))
    truth, seen = np.full((2, side, side), -np.inf)

    def distances() -> Array:
        return np.hypot(*(places - rng.uniform(0.1 * side, 0.9 * side, (2, 1, 1))))

    for _ in range(rng.poisson(1.0)):
        radius, distance, is_missed = rng.lognormal(0.9, 0.5), distances(), rng.random() < 0.12
        truth = np.maximum(truth, radius - distance)
        seen = np.maximum(seen, (-1 if is_missed else radius * rng.lognormal(0, 0.2)) - distance)
    for _ in range(rng.poisson(0.3)):
        seen = np.maximum(seen, rng.uniform(0, 2) - distances())
    logits = 3 * seen.clip(-4, 3) + _field(rng, (side, side), 1)
    return np.stack([np.zeros_like(logits), logits]).astype(np.float32), (truth > 0).astype(np.uint8)


def multilabel(rows: int, labels: int, seed: int) -> tuple[Array, Array]:
    """Probabilities and 0/1 targets `(rows, labels)`, from a model that was trained with class weights."""
    rng, habits = np.random.default_rng(seed), np.random.default_rng(labels)
    logits = rng.standard_normal((rows, labels), dtype=np.float32) * habits.uniform(1.2, 2.6, labels).astype(np.float32)
    logits += habits.uniform(-5.5, -1.5, labels).astype(np.float32)
    targets = (rng.random((rows, labels), dtype=np.float32) < special.expit(logits)).astype(np.int8)
    slope, shift = habits.normal(1.35, 0.15, labels), habits.normal(1.8, 0.5, labels)
    return special.expit(slope * logits + shift).astype(np.float32), targets


def models(rows: int, count: int, seed: int) -> tuple[Array, Array]:
    """Probabilities `(rows, count)` of models with partly shared errors and unlike scales, and 0/1 targets."""
    rng, habits = np.random.default_rng(seed), np.random.default_rng(count)
    logits = 2 * rng.standard_normal(rows) - 2.5
    targets = (rng.random(rows) < special.expit(logits)).astype(np.int8)
    shared = rng.standard_normal((3, rows))
    scores = np.empty((rows, count))
    for model in range(count):
        error = habits.uniform(0.3, 0.8) * shared[model % 3] + habits.uniform(0.5, 1.6) * rng.standard_normal(rows)
        scores[:, model] = special.expit(habits.uniform(0.5, 1.5) * (logits + error) + habits.uniform(-1, 2))
    return scores, targets
