"""What two tables mean, decided without any file."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import labelled, problem
from scipy.special import logit, softmax

from calibrant.io.tables.schema import Choices, infer_schema
from calibrant.io.tables.table import Table

PROBS, TARGETS = labelled(200, 3)
(P, Q, R), (Y, Z, SEX) = PROBS.T, TARGETS.T
CUT, IDS = (P > 0.5) * 1, np.arange(200) + 7
NEAR_CUT = np.r_[1 - CUT[:1], CUT[1:]]
LOGITS, CLASSES = problem((200, 3))
CAT, DOG, EEL = softmax(LOGITS, axis=1).T
ANIMALS = np.array(["cat", "dog", "eel"])


def infer(left, right=None, **choices):
    first = Table("scores", pa.table(left))
    return infer_schema(first, first if right is None else Table("labels", pa.table(right)), Choices(**choices))


def summary(schema):
    return [column.name for column in schema.names], [column.name for column in schema.targets]


@pytest.mark.parametrize(
    ("columns", "scores", "targets"),
    [
        ({"p": P, "y": Y}, ["p"], ["y"]),
        ({"prob": P, "sex": SEX, "label": Y}, ["prob"], ["label"]),
        ({"churn_prob": P, "sex": SEX, "churn": Y}, ["churn_prob"], ["churn"]),
        ({"prob": P, "predicted_churn": CUT, "churn": Y, "sex": SEX}, ["prob"], ["churn"]),
        ({"LateProbability": P, "Late": CUT, "ActualLate": Y}, ["LateProbability"], ["ActualLate"]),
        ({"y_prob": P, "y_pred": CUT, "y_test": Y}, ["y_prob"], ["y_test"]),
        ({"p": P.round(1), "flag": (P > 0.52) * 1, "truth": Y}, ["p"], ["truth"]),
        ({"logit": logit(P), "age": 50 * Q, "y": Y}, ["logit"], ["y"]),
        ({"score": np.rint(90 * P), "age": IDS // 3, "y": Y}, ["score"], ["y"]),
        ({"CreditScore": 700 * Q, "risk": P, "y": Y}, ["risk"], ["y"]),
        ({"prob": P, "predict": CUT, "Exited": Y}, ["prob"], ["Exited"]),
        ({"prob": P, "y_hat": NEAR_CUT, "churn": Y}, ["prob"], ["churn"]),
        (
            {"p_01": CAT, "p_02": DOG, "p_10": EEL, "c": np.array(["01", "02", "10"])[CLASSES]},
            ["p_01", "p_02", "p_10"],
            ["c"],
        ),
        ({"p_-1": CAT, "p_0": DOG, "p_1": EEL, "c": CLASSES - 1}, ["p_-1", "p_0", "p_1"], ["c"]),
        ({"a": CAT, "A": DOG, "b": EEL, "c": np.array(["a", "A", "b"])[CLASSES]}, ["a", "A", "b"], ["c"]),
        ({"x0": logit(Q), "x1": logit(R), "prob": P, "y": Y}, ["prob"], ["y"]),
        ({"a_prob": P, "b_prob": Q, "a": CUT, "b": Z}, ["a_prob", "b_prob"], ["a", "b"]),
        ({"a_prob": P, "b_prob": Q, "a_pred": CUT, "a": Y, "b_true": Z}, ["a_prob", "b_prob"], ["a", "b_true"]),
        ({"p0": 1 - P, "p1": P, "pred": CUT, "sex": SEX, "y": Y}, ["p0", "p1"], ["y"]),
        (
            {
                "cat": CAT,
                "dog": DOG,
                "eel": EEL,
                "age": 9 * P,
                "top": ANIMALS[LOGITS.argmax(1)],
                "kind": ANIMALS[CLASSES],
            },
            ["cat", "dog", "eel"],
            ["kind"],
        ),
        ({"cat": CAT, "dog": DOG, "eel": EEL, "kind": ANIMALS[CLASSES % 2]}, ["cat", "dog", "eel"], ["kind"]),
    ],
)
def test_one_table(columns, scores, targets):
    assert summary(infer(columns)) == (scores, targets)


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"p": P, "label": CUT}, "cut of the scores"),
        ({"p": P, "label": 1 - CUT}, "cut of the scores"),
        ({"p": P, "outcome": np.where(CUT, "stay", "go")}, "cut of the scores"),
        ({"p": P, "prediction": Y}, "named as a prediction"),
        ({"p": P, "prediction": CUT, "sex": SEX}, "Which column"),
        ({"late_prob": P, "late": CUT, "sex": SEX}, "Which column"),
        ({"p": P, "smoker": Z, "sex": SEX}, "Which column"),
        ({"a_prob": P, "b_prob": Q, "a": CUT, "b": (Q > 0.2) * 1}, "cut of the scores"),
        ({"a_prob": P, "b_prob": Q, "a": Y, "b_pred": (Q > 0.2) * 1}, "b_prob"),
        ({"cat": CAT, "dog": DOG, "eel": EEL, "label": ANIMALS[LOGITS.argmax(1)]}, "cut of the scores"),
        ({"logit": logit(P), "ratio": Q, "y": Y}, "columns=NAMES"),
        ({"z_0": P, "z_1": logit(Q), "z_2": -R, "age": 9 * P, "y": Y}, "columns=NAMES"),
        ({"risk": logit(P), "ratio": Q, "y": Y}, "columns=NAME"),
        ({"prob": P, "label": NEAR_CUT, "churn": Y}, "label, churn"),
        ({"churn_prob": P, "churn": NEAR_CUT, "actual": Y}, "churn, actual"),
        ({"prob": P, "target_market": SEX, "churn": Y}, "Which column"),
        ({"prob": P, "Edema": np.where(IDS % 7, Y, -1), "sex": SEX}, "Which column"),
        ({"prob": P, "status": np.where(IDS % 7, np.where(Y, "left", "stayed"), "new"), "sex": SEX}, "Which column"),
        ({"prediction_score": np.maximum(P, 1 - P), "prediction_label": CUT, "y": Y}, "confidence"),
        ({"Score": np.maximum(P, 1 - P), "Label": CUT, "Churn": Y}, "confidence"),
        ({"prob": P, "is_male": SEX}, "no better than chance"),
        ({"age": IDS // 3, "y": Y}, "no column of scores"),
    ],
)
def test_what_one_table_does_not_settle(columns, words):
    with pytest.raises(ValueError, match=words):
        infer(columns)


@pytest.mark.parametrize(
    ("own", "other", "id"),
    [
        ({"id": IDS}, {"id": IDS[::-1]}, "id"),
        ({"image": IDS.astype(str)}, {"ImageId": IDS[::-1]}, "image"),
        ({"patient_id": IDS // 2, "scan": IDS}, {"patient_id": IDS[::-1] // 2, "scan": IDS[::-1]}, "scan"),
        ({"": IDS - 7, "id": IDS}, {"": IDS - 7, "id": IDS[::-1]}, "id"),
        ({"": 206 - IDS}, {"": IDS - 7}, ""),
        ({"id": [bytes([200, row]) for row in IDS]}, {"id": [bytes([200, row]) for row in IDS[::-1]]}, "id"),
    ],
)
def test_the_id(own, other, id):
    joined = infer({**own, "p": P}, {**other, "y": Y[::-1]}).join
    assert [column.name for column in joined.left] == [id]
    np.testing.assert_array_equal(Y[::-1][joined.rows], Y)


def test_an_id_that_repeats_pairs_nothing_even_in_the_same_order():
    with pytest.raises(ValueError, match="duplicate ids"):
        infer({"patient_id": IDS // 2, "p": P}, {"patient_id": IDS // 2, "y": Y})


def test_names_and_missing_values_take_part_in_the_matching():
    columns = {"p0": CAT, "p1": DOG, "p2": EEL}
    schema = infer({**columns, "y": ANIMALS[CLASSES]}, names=["cat", "dog", "eel"])
    assert {text: column.name for text, column in schema.classes.items()} == {"cat": "p0", "dog": "p1", "eel": "p2"}
    with pytest.warns(UserWarning, match="in the order given"):
        assert infer({**columns, "y": CLASSES + 1}, names=["1", "2", "3"]).classes["1"].name == "p0"
    assert "3" not in infer({**columns, "y": np.where(IDS % 9, CLASSES, 3)}, missing=["3"]).classes
    assert summary(infer({"u": P, "v": Q}, {"b": Z, "a": Y}, names=["a", "b"])) == (["u", "v"], ["a", "b"])


def test_features_among_the_models_of_a_blend():
    for feature in ({"ratio": R}, {"lr": R, "balance": 900 * R}):
        with pytest.raises(ValueError, match="Which columns"):
            infer({"y": Y, "a_proba": P, "b_proba": Q, **feature}, are_models=True)


def test_two_ids_that_disagree():
    left, right = {"row_id": IDS, "image_id": IDS, "p": P}, {"row_id": IDS, "image_id": IDS[::-1], "y": Y[::-1]}
    with pytest.raises(ValueError, match=r"row_id, image_id pair the rows .* differently"):
        infer(left, right)
    np.testing.assert_array_equal(infer(left, right, id="image_id").join.rows, np.arange(200)[::-1])


def test_options_win_over_names():
    columns = {"a_prob": P, "b_prob": Q, "a": Y, "b": Z}
    with pytest.warns(UserWarning, match="in the order given"):
        assert summary(infer(columns, columns=["a_prob", "b_prob"], target=["b", "a"])) == (
            ["a_prob", "b_prob"],
            ["b", "a"],
        )
    assert summary(infer(columns, target=["b"])) == (["b_prob"], ["b"])
