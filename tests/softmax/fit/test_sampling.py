"""The survey's sample stands for all the data, and is the same however that is passed."""

import numpy as np
import pytest
from helpers import raw_nll, volumes
from scipy.special import log_softmax

import calibrant as cb
from calibrant.engine.opening import open_dataset
from calibrant.engine.pieces import cut
from calibrant.engine.places import find_places, places_of
from calibrant.engine.tiles import TileReader
from calibrant.inputs.batches import BatchReader
from calibrant.softmax.fit.survey import survey

LOGITS, LABELS = volumes((30, 1, 50, 44), 6)


def sample_of(items):
    with open_dataset(items, BatchReader(), "cpu", "1GB") as dataset:
        sample = survey(dataset, TileReader(with_places=True), "logits", 20_000).sample
    return sample.take(np.argsort(sample.places))


def test_its_weights_give_the_size_and_the_loss_of_the_data():
    sample = sample_of([(LOGITS, LABELS)])
    losses = -log_softmax(sample.values, axis=0)[sample.targets, np.arange(sample.size)]
    assert sample.size == pytest.approx(20_000, abs=2)
    assert sample.weight.sum() == pytest.approx(LABELS.size, rel=0.05)
    assert losses @ sample.weight / LABELS.size == pytest.approx(raw_nll(LOGITS, LABELS), rel=0.01)


def test_batching_and_memory_order_change_nothing():
    whole = sample_of([(LOGITS, LABELS)])
    turned = [cb.Case(np.asfortranarray(logits), labels) for logits, labels in zip(LOGITS, LABELS, strict=True)]
    for items in (turned, [(LOGITS[:1], LABELS[:1]), (LOGITS[1:], LABELS[1:])]):
        other = sample_of(items)
        np.testing.assert_array_equal(other.places, whole.places)
        np.testing.assert_allclose(other.weight, whole.weight, rtol=1e-3)


@pytest.mark.parametrize("order", ["C", "F"])
def test_places_are_found_again_in_their_pieces(order):
    batch = BatchReader().batch((np.array(LOGITS, order=order), LABELS), first=3)
    pieces = [piece for task in cut([batch], None, 9000, compact=True) for piece in task]
    places = np.sort(np.concat([places_of(piece)[::97] for piece in pieces]))
    for piece in pieces:
        found, coordinates = find_places(piece, places)
        np.testing.assert_array_equal(places_of(piece).reshape(piece.shape)[tuple(coordinates)], places[found])
        assert len(found) == len(places_of(piece)[::97])
