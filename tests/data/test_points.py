"""Test points, and inputs with no labels, are checked against the training inputs."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, bounds, data
from uc_jax.data.points import as_points, as_test_points, checked_inputs
from uc_jax.data.several import packing_of

X, Y = np.float32([[1.5, 2], [-3, 4.25], [0, 7]]), np.array([0, 1, 0])
FRAME, MASK = pd.DataFrame(X, columns=["a", "b"]), np.array([1, 0, 1])


def checked(x, like=X):
    return checked_inputs("more", x, as_points(like, Y).x)


def test_checked_points_pass_again_as_they_are():
    points = as_points(FRAME, Y)
    assert as_points(points) is points
    assert as_test_points(points, points) is points
    assert as_points(points, keep_columns="B").recipe.kept == ("b",)
    with pytest.raises(InputError, match="x holds its own labels"):
        as_points(points, Y)


@pytest.mark.parametrize("x", [X, jnp.asarray(X), FRAME.set_axis([7, 7, 8]), {"a": X, "b": MASK}])
@pytest.mark.parametrize("rows", [np.array([2, 0]), slice(1, None)])
def test_taking_rows_keeps_targets_groups_and_columns_in_step(x, rows):
    points = dataclasses.replace(as_points(x, Y), groups=np.array([7, 7, 8]))
    part = points.take(rows)
    np.testing.assert_array_equal(part.x[:], points.x[:][rows], strict=True)
    assert (len(part), part.y.tolist()) == (2, Y[rows].tolist())
    assert (part.recipe, packing_of(part.x)) == (points.recipe, packing_of(points.x))
    assert part.groups.tolist() == points.groups[rows].tolist()
    if part.recipe:
        assert part.x.origin.cells["index"].tolist() == part.groups.tolist()


@pytest.mark.parametrize("like", [X, FRAME])
@pytest.mark.parametrize("form", [np.float64, jnp.asarray, np.ndarray.tolist, tuple, pd.DataFrame])
def test_any_array_and_a_single_point(form, like):
    for points in X, X[:1]:
        np.testing.assert_array_equal(checked(form(points), like)[:], points, strict=True)


def test_a_frames_columns_are_matched_by_name():
    swapped = FRAME[["b", "a"]]
    for frame in swapped, swapped.rename(columns=str.upper), swapped.assign(label=Y, note="x"):
        np.testing.assert_array_equal(checked(frame, FRAME)[:], X)


def test_a_files_recipe_does_not_encode_for_inputs_that_were_changed(tmp_path):
    frame = FRAME.assign(colour=["red", "blue", "red"])
    frame.assign(label=Y).to_csv(tmp_path / "points.csv", index=False)
    x = data.load_data(tmp_path / "points.csv", categorical="colour").x
    dummies = pd.get_dummies(frame, dtype=float)
    np.testing.assert_array_equal(checked(frame.iloc[:, ::-1], x)[:], dummies)
    x *= 2
    np.testing.assert_array_equal(checked(2 * dummies.iloc[:, ::-1], x)[:], x)
    with pytest.raises(InputError, match="lacks the input column 'colour_blue'"):
        checked(frame, x)


def test_test_points_in_a_frame_are_matched_by_name_too():
    def read(frame):
        return as_test_points(as_points(FRAME, Y), frame, Y).x[:]

    swapped = FRAME[["b", "a"]]
    by_position = FRAME.set_axis(["c", "d"], axis=1), FRAME.set_axis(["a", "c"], axis=1), X
    for frame in swapped, swapped.rename(columns=str.upper), *by_position:
        np.testing.assert_array_equal(read(frame), X)
    with pytest.raises(InputError, match="x_test lacks the input column 'a'"):
        read(FRAME.set_axis(["b", "c"], axis=1))
    table = bounds.report_logits(FRAME, Y, logits_test=swapped, y_test=[1, 1, 1])
    assert table["test_error"].value == 0


@pytest.mark.parametrize("several", [(X, MASK), {"tokens": X, "mask": MASK}])
def test_several_inputs_are_packed_as_the_training_inputs_are(several):
    like = as_points(several, Y).x
    for given in several, like, iter([several]), iter([(several, Y)]):
        found = checked_inputs("more", given, like)
        assert packing_of(found) == packing_of(like)
        np.testing.assert_array_equal(found[:], like[:])


def test_two_inputs_of_two_points_are_not_taken_for_rows():
    assert checked((X[:2], -X[:2]), (X, X))[:].tolist() == np.hstack([X, -X])[:2].tolist()


@pytest.mark.parametrize("batch", [X, [X], (X, Y), {"image": X}, {"image": X, "label": Y}])
def test_a_loader_with_or_without_labels(batch):
    np.testing.assert_array_equal(checked(iter([batch, batch]))[:], np.vstack([X, X]))


@pytest.mark.parametrize(
    ("x", "like", "message"),
    [
        (X[:, :1], X, r"shape \(2,\), but of more \(1,\)"),
        (X[:0], X, r"more must be numbers of shape \(points"),
        (X * [[1], [np.nan], [1]], X, "more holds a NaN or an infinity, in point 1"),
        (FRAME.rename(columns={"b": "c"}), FRAME, "column 'b'"),
        (FRAME[["b", "a", "a"]], FRAME, "two columns 'a'"),
        ({"other": X}, {"tokens": X}, "tokens .* but of more other"),
        ((X, X), (Y[:, None] * [1, 1],) * 2, "the same dtypes"),
    ],
)
def test_refusals(x, like, message):
    with pytest.raises(InputError, match=message):
        checked(x, like)
