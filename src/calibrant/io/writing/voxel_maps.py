"""A case's maps for a viewer: its segmentation, the doubt in each voxel, and the sensitive masks."""

import numpy as np

from calibrant.backend.arrays import Array, beside, cast, namespace, to_numpy
from calibrant.backend.operations import top_class
from calibrant.engine.pieces import Piece
from calibrant.engine.tiles import read_mask
from calibrant.fitted.applying import put_tile
from calibrant.fitted.maps import TileMap
from calibrant.inputs.batches import Batch
from calibrant.review.masks import lowest_probabilities
from calibrant.review.sums import doubt


class Maps:
    """Each is (B, channels, *spatial), and zero where the batch is masked.

    Attributes:
        segmentation: One channel of classes; for yes/no labels, each one's decisions.
        masks: By class, for those that have a threshold.
    """

    def __init__(self, fitted: TileMap, batch: Batch, mask_bins: dict[int, float]) -> None:
        self._fitted = fitted
        # No probability is above 1, so this leaves the other classes out.
        self._thresholds = np.full((fitted.classes, 1), 2, np.float32)
        self._thresholds[list(mask_bins), 0] = lowest_probabilities(np.array(list(mask_bins.values())))
        cases, *spatial = batch.shape
        channels, dtype = (fitted.classes, bool) if fitted.per_label else (1, np.min_scalar_type(fitted.classes - 1))
        self.segmentation = np.zeros((cases, channels, *spatial), dtype)
        self.doubt = np.zeros((cases, 1, *spatial), np.float32)
        self.masks = {row: np.zeros((cases, 1, *spatial), bool) for row in mask_bins}

    def fill(self, piece: Piece, probs: Array) -> None:
        fitted, xp, mask = self._fitted, namespace(probs), read_mask(piece)
        tiles = [
            fitted.decisions(probs) if fitted.per_label else top_class(probs),
            doubt(fitted, probs),
            cast(probs, "float32") >= beside(self._thresholds, probs),
        ]
        segmentation, doubts, masks = tiles if mask is None else (tile * mask.reshape(-1) for tile in tiles)
        put_tile(self.segmentation, piece, segmentation)
        put_tile(self.doubt, piece, doubts)
        # Zeros that are never written take no memory.
        for row in np.flatnonzero(to_numpy(xp.any(masks, axis=1))).tolist():
            put_tile(self.masks[row], piece, masks[row])
