"""How a set of arrays is laid out, decided from headers without any file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from calibrant.io.cases import settling
from calibrant.io.cases.layout import FileLayout
from calibrant.io.cases.placement import place
from calibrant.io.formats.array_file import ArrayFile


@dataclass(frozen=True, eq=False)
class InMemory(ArrayFile):
    values: np.ndarray
    matrix: np.ndarray = None
    format = "numpy"

    def _load(self, dtype):
        return self.values


class Nifti(InMemory):
    format, x_first = "nifti", True
    header_affine = property(lambda self: self.matrix)


def header(values, kind=InMemory, matrix=None):
    values = np.zeros(values) if isinstance(values, tuple) else values
    return kind(Path("case"), values.shape, values.dtype, values, matrix)


def settle(file, labels, alone=False, class_axis=None, per_label=None):
    layouts = settling.possible_layouts(file, None, class_axis, {}, alone=alone)
    layout = settling.by_labels([file], labels, layouts, per_label, {})
    return layout and (layout.batch, layout.class_axis, layout.channels, layout.per_label)


ONE_HOT = np.arange(3)[:, None, None] == np.arange(600).reshape(20, 30) % 3


@pytest.mark.parametrize(
    ("file", "labels", "options", "expected"),
    [
        (header((3, 20, 30)), header((20, 30)), {}, (False, 0, 3, False)),
        (header((1, 3, 20, 30)), header((20, 30)), {}, (True, 0, 3, False)),
        (header((500, 4)), header((500,)), {"alone": True}, (True, 0, 4, False)),
        (header((500, 4)), header((500, 4)), {"alone": True}, (True, 0, 4, True)),
        (header((500,)), header((500,)), {"alone": True}, (True, None, 1, True)),
        (header((20, 30)), header((20, 30)), {}, (False, None, 1, False)),
        (header((1, 20, 30)), header((20, 30)), {}, (False, 0, 1, False)),
        (header((1, 9, 20, 30)), header((9, 20, 30)), {}, (False, 0, 1, False)),
        (header((3, 20, 30)), header(ONE_HOT), {}, (False, 0, 3, False)),
        (header((1, 3, 20, 30)), header(ONE_HOT[None]), {}, (True, 0, 3, False)),
        (header((3, 20, 30)), header((3, 20, 30)), {"per_label": True}, (False, 0, 3, True)),
        (header((3, 20, 30)), header((3, 20, 30)), {"class_axis": 0}, (False, 0, 3, True)),
        (header((3, 20, 30)), header((3, 20, 30)), {"class_axis": "none"}, (False, None, 1, False)),
        (header((3, 20, 30)), header((3, 20, 30), Nifti), {}, (False, None, 1, False)),
        (header((40, 20, 30)), header((40, 20, 30)), {}, (False, None, 1, False)),
        (header((2, 9, 20, 30)), header((2, 9, 20, 30)), {}, (False, 0, 2, True)),
        (header((20, 30, 9, 3), Nifti), header((20, 30, 9), Nifti), {}, (False, -1, 3, False)),
        (header((20, 30, 9), Nifti), header((20, 30, 9), Nifti), {}, (False, None, 1, False)),
        (header((3, 20, 30)), header((9, 20, 30)), {}, None),
    ],
)
def test_what_the_shapes_settle(file, labels, options, expected):
    assert settle(file, labels, **options) == expected


@pytest.mark.parametrize(
    ("shape", "alone", "option"),
    [
        ((3, 20, 30), False, "class_axis=none"),
        ((20, 30, 3), False, "class_axis=-1"),
        ((10, 12, 14, 3), False, "class_axis=-1"),
        ((20, 30, 20, 3), False, "class_axis=-1"),
        ((40, 20, 30), True, "batch=True"),
    ],
)
def test_what_they_do_not(shape, alone, option):
    with pytest.raises(ValueError, match=option):
        settle(header(shape), header(shape), alone)


SCAN = np.diag([2.0, 2, 3, 1])
LABELS, CLASSES_LAST = header((20, 30, 10), Nifti, SCAN), FileLayout(False, -1, 3)


def placed(shape, scale=1, shift=(0, 0, 0), upsample=None):
    to_labels = np.diag([scale, scale, scale, 1.0])
    to_labels[:3, 3] = shift
    return place(CLASSES_LAST, header((*shape, 3), Nifti, SCAN @ to_labels), LABELS, upsample, use_affines=True)


def test_affines_place_a_crop_that_may_be_padded():
    placement = placed((8, 32, 4), shift=(5, -1, 2))
    assert placement.source == np.s_[0:8, 1:31, 0:4]
    assert placement.target == np.s_[5:13, 0:30, 2:6]


def test_affines_allow_resizing_only_of_the_whole_view():
    assert placed((10, 15, 5), 2, (0.5, 0.5, 0.5), upsample=True).size == (20, 30, 10)
    for arguments, words in (
        (((10, 15, 5), 2, (0.5, 0.5, 0.5)), "upsample=True resizes"),
        (((5, 15, 5), 2, (6, 0, 0), True), "neither a crop"),
        (((8, 30, 4), 1, (5.5, 0, 0)), "neither a crop"),
        (((8, 30, 4), 1, (5, 0, 0), True), "would stretch"),
        (((8, 30, 4),), "upsample=False"),
    ):
        with pytest.raises(ValueError, match=words):
            placed(*arguments)
