"""Only columns that are one score for each class are logits, and they go by their names."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from uc_jax import InputError, bounds
from uc_jax.data.files import load_logits
from uc_jax.data.options import DataOptions

GENERATOR = np.random.default_rng(0)
Y = np.arange(240) % 12
LOGITS = GENERATOR.normal(size=(240, 12)) + 2 * np.eye(12)[Y]
ANIMALS = np.array(["Cat", "dog", "Sea lion"])
THREE, Y3 = LOGITS[Y < 3, :3], Y[Y < 3]
EXTRAS = {"epoch": 9, "pred": THREE.argmax(axis=1), "confidence": THREE.max(axis=1), "target": Y3}
EXTRAS |= {"file": [f"{k}.png" for k in range(60)], "id": np.arange(60), "loss": np.nan}


@pytest.fixture(params=["file", "frame"])
def report(request, tmp_path):
    def of(frame, y, classes=None):
        if request.param == "file":
            frame.assign(label=y).to_csv(tmp_path / "logits.csv", index=False)
            frame, y, *_ = load_logits(tmp_path / "logits.csv", DataOptions(classes=classes))
        return bounds.report_logits(logits_test=frame, y_test=y, classes=classes)

    return of


def margins(logits, y):
    return np.array([row[k] - np.delete(row, k).max() for row, k in zip(logits, y, strict=True)])


def assert_margins(found, logits, y):
    np.testing.assert_allclose(found.margins, margins(logits, y), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "first"), [("logit_{}", 0), ("V{}", 1), ("{}", 0), ("p({:02})", 0)]
)
def test_numbered_columns_in_the_order_of_their_text(report, name, first):
    frame = pd.DataFrame(LOGITS, columns=[name.format(first + k) for k in range(12)])
    for labels in Y, Y + 1, np.array(list("abcdefghijkl"))[Y]:
        assert_margins(report(frame[sorted(frame, reverse=True)], labels), LOGITS, Y)


@pytest.mark.parametrize("name", ["prob_{}", "{} score", "{}"])
@pytest.mark.parametrize("classes", [None, ["dog", "Sea lion", "Cat"]])
def test_columns_are_matched_by_class_and_others_are_left_out(report, name, classes):
    frame = pd.DataFrame(THREE, columns=[name.format(x).upper() for x in ANIMALS])
    assert_margins(report(frame.iloc[:, ::-1].assign(**EXTRAS), ANIMALS[Y3], classes), THREE, Y3)


def test_logits_are_taken_before_probabilities_and_one_hot_labels(report):
    kinds = {"target_": np.eye(3)[Y3], "prob_": THREE**2, "logit_": THREE}
    frame = pd.concat([pd.DataFrame(x).add_prefix(name) for name, x in kinds.items()], axis=1)
    assert_margins(report(frame, Y3), THREE, Y3)


def test_a_class_that_no_label_has_keeps_its_column(report):
    some = Y3 < 2
    frame = pd.DataFrame(THREE[some]).add_prefix("logit_")
    assert_margins(report(frame, Y3[some]), THREE[some], Y3[some])
    with pytest.raises(InputError, match="--classes"):
        report(frame.set_axis(ANIMALS, axis=1), ANIMALS[Y3[some]])


NOISE, COINS = GENERATOR.random((2, 240)), Y % 2
REFUSED = {
    "'target'": {"prob": NOISE[0], "target": COINS},
    "repeats the labels": {"a": NOISE[0], "b": COINS},
    "'epoch'": {"logit": NOISE[0] - 0.5, "epoch": 3},
    "'confidence'": {"a": NOISE[0], "confidence": NOISE[1]},
    "3 columns for 2 classes": {"a": NOISE[0], "b": NOISE[1], "c": NOISE[0] ** 2},
    "'target' in": {"target": 2 * COINS - 1},
    "'target_0'|'prob'": {"prob": NOISE[0], "target_0": 1 - COINS, "target_1": COINS},
    "two sets": {f"{x}_logit{k}": NOISE[k] for x in ("old", "new") for k in (0, 1)},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_columns_that_are_not_plainly_scores_are_refused(report, cause):
    with pytest.raises(InputError, match=cause):
        report(pd.DataFrame(REFUSED[cause]), COINS)


def test_boolean_labels_go_by_name(report):
    frame = pd.DataFrame({"p_True": NOISE[1], "p_False": NOISE[0]})
    assert_margins(report(frame, COINS == 1), NOISE.T, COINS)


def test_other_names_go_by_position(report):
    frame = pd.DataFrame(NOISE.T, columns=["score_neg", "score_pos"])
    assert_margins(report(frame.assign(split="test"), COINS), NOISE.T, COINS)
    assert report(pd.DataFrame({"score": COINS - NOISE[0]}), COINS)["test_error"].value == 0


def test_probabilities_give_the_margins_of_their_logits():
    assert_margins(bounds.report_logits(special.softmax(LOGITS, axis=1), Y), LOGITS, Y)
    assert np.isfinite(bounds.report_logits(np.eye(12)[Y], Y[::-1]).margins).all()


def test_the_baseline_is_stated_and_training_logits_may_be_larger():
    alone = bounds.report_logits(logits_test=LOGITS, y_test=Y)
    assert alone.facts["baseline"].endswith(f"errs on {11 / 12:.4f} of the test points")
    both = bounds.report_logits(LOGITS[::-1] + 9 * np.eye(12)[Y], Y, logits_test=LOGITS, y_test=Y)
    assert both["holdout_certificate"] == alone["holdout_certificate"]


WHO = np.arange(240) // 4
VISITS = pd.DataFrame(LOGITS[WHO, :2] + NOISE.T / 9).add_prefix("logit_").assign(who=WHO)
ILL = NOISE[0, WHO] > 0.5


def test_a_left_out_column_that_groups_the_rows_is_refused(report):
    with pytest.raises(InputError, match=r"'who' in .* groups the rows"):
        report(VISITS, ILL)


def test_test_rows_must_be_of_other_groups_than_the_training_rows():
    def bound(train, test, **options):
        given = {"logits_test": VISITS[test], "y_test": ILL[test], **options}
        return bounds.report_logits(VISITS[train], ILL[train], **given)["holdout_certificate"].value

    first = np.arange(240) % 4 == 0
    with pytest.raises(InputError, match=r"'who' in logits and logits_test groups the rows"):
        bound(~first, first)
    assert bound(~first, first, keep_columns="who") > 0.5
    assert bound(WHO < 30, first & (WHO >= 30)) > 0.5
