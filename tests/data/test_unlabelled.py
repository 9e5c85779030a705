"""A file with no labels gives inputs in the training file's form, or a message with the cause."""

import logging

import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, data
from uc_jax.data.formats import arrays

NUMBERS = np.random.default_rng(0).normal(size=(30, 2)).round(4)
TRAIN = pd.DataFrame(
    {
        "id": range(30),
        "a": NUMBERS[:, 0],
        "colour": np.resize(["red", "green", "blue"], 30),
        "b": NUMBERS[:, 1],
        "label": np.arange(30) % 2,
    }
)
# These rows have no blue, and no labels.
MORE = TRAIN.iloc[[0, 1, 3, 4]].drop(columns="label")
X = np.float32(pd.get_dummies(TRAIN[["a", "colour", "b"]]))[MORE.index]
NAMED = {"categorical": ["colour"], "drop_columns": ["id"]}
NUMBERED = {"header": False, "label_column": -1, "categorical": [2], "drop_columns": [0]}
LABELS = {"none": None, "all": [0, 1, 1, 0], "some": ["", 1, "", 0], "blank": "", "marks": "?"}
IMAGES = np.arange(18, dtype=np.uint8).reshape(3, 2, 3)


def csv(frame, **how):
    return frame.to_csv(**{"index": False} | how)


def bare(frame, **how):
    return csv(frame, header=False, **how)


def labelled(labels):
    return MORE if LABELS[labels] is None else MORE.assign(label=LABELS[labels])


def write(folder, stem, contents):
    """Text becomes a CSV file, a frame Parquet, a dict npz and an array npy."""
    if isinstance(contents, str):
        (path := folder / f"{stem}.csv").write_text(contents)
    elif isinstance(contents, pd.DataFrame):
        contents.to_parquet(path := folder / f"{stem}.parquet")
    elif isinstance(contents, dict):
        np.savez(path := folder / f"{stem}.npz", **contents)
    else:
        np.save(path := folder / f"{stem}.npy", contents)
    return path


def idx_folder(folder, **images):
    folder.mkdir(parents=True)
    for name, x in images.items():
        start = bytes([0, 0, 8, 3]) + np.array(x.shape, ">u4").tobytes()
        (folder / f"{name}-images-idx3-ubyte").write_bytes(start + x.tobytes())
    return folder


@pytest.fixture
def load(tmp_path):
    def written_and_read(more, train, **options):
        like = None if train is None else write(tmp_path, "train", train)
        return data.load_unlabelled(write(tmp_path, "more", more), like, **options)

    return written_and_read


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("labels", LABELS)
def test_labels_are_ignored(load, labels):
    more = labelled(labels)
    same(load(csv(more), csv(TRAIN), classes=[0, 1], **NAMED), X)
    same(load(bare(more), bare(TRAIN), **NUMBERED), X)
    same(load(csv(more), None, **NAMED), np.delete(X, 2, axis=1))
    first = {"header": False, "label_column": 0, "categorical": [-2], "drop_columns": [1]}
    more, train = (x[x.columns.sort_values(key=lambda c: c != "label")] for x in (more, TRAIN))
    same(load(bare(more, sep="\t"), bare(train), **first), X)


SAME_POINTS = {
    "another order and case": csv(MORE[["b", "colour", "a"]].rename(columns=str.upper)),
    "a title that names a column": "Points, a, 2026\n\n" + csv(MORE).replace("\n", "\n,,,\n"),
    "decimal commas": csv(MORE, sep=";", decimal=","),
    "spaces and short rows": csv(labelled("some"), sep=" "),
    "a saved index": csv(MORE, index=True),
    "another column": csv(MORE.assign(row=range(4), note="x")),
    "parquet": MORE.assign(label=None),
}


@pytest.mark.parametrize("case", SAME_POINTS)
@pytest.mark.parametrize("train", [csv(TRAIN, index=True), TRAIN[::-1]], ids=["csv", "parquet"])
def test_columns_are_matched_by_name(load, case, train):
    same(load(SAME_POINTS[case], train, **NAMED), X)


def test_without_a_header_the_dropped_column_may_go_with_the_labels(load):
    same(load(bare(MORE.drop(columns="id")), bare(TRAIN), **NUMBERED), X)
    same(load(MORE, TRAIN, **NUMBERED), X)


def test_an_input_of_zeros_and_ones_is_not_taken_for_labels(load):
    options = {"header": False, "label_column": -1, "drop_columns": 0}
    found = load("7,0.5,1\n8,2.5,0\n", "1,1.5,0,1\n2,3.5,1,0\n", **options)
    assert found.tolist() == [[0.5, 1], [2.5, 0]]
    more = "".join(f"{row},0.5,0\n" for row in range(20))
    assert load(more, "1,1.5,0,1\n2,3.5,200,0\n", **options).tolist() == [[0.5, 0]] * 20


def test_a_lone_category_is_not_taken_for_a_title(load):
    options = {"header": False, "label_column": -1, "categorical": 0}
    assert load("red,\nblue,1\n", "red,0\nblue,1\n", **options).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("more", "train", "options"),
    [
        ("My points\na\n1,5\n2,5\n", "a;label\n1;0\n", {}),
        ("a\n1.5\n2.5\n", None, {}),
        ("1.5\n2.5\n", "1,0\n", {"header": False, "label_column": -1}),
        ("1.5,0\n2.5\n", "1,0\n", {"header": False, "label_column": -1}),
        ("1.5,\n2.5,\n", None, {"header": False, "label_column": -1}),
        ("1.5,0\n2.5,1\n", None, {"header": False, "label_column": -1}),
        ("1.5\n2.5\n", None, {"header": False}),
    ],
)
def test_a_single_input(load, more, train, options):
    assert load(more, train, **options).tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("train", [None, {"x": NUMBERS}])
@pytest.mark.parametrize(
    "more", ["My points, 2026\n\na,b\n1,2\n3,4\n", "a;Label;b\n1;?;2\n3;;4", ",0,1\n0,1,2\n1,3,4"]
)
def test_a_header_with_no_names_to_match(load, more, train):
    assert load(more, train).tolist() == [[1, 2], [3, 4]]


PLAIN, NO_HEADER = csv(TRAIN[["a", "b", "label"]]), {"header": False, "label_column": -1}
REFUSED = {
    "an empty file": ("", PLAIN, {}, "is empty"),
    "only a header": ("a,b\n", PLAIN, {}, "no rows of data"),
    "a frame with no rows": (MORE[:0], TRAIN, NAMED, "no rows of data"),
    "no header": ("1,2\n3,4\n", PLAIN, {}, "no header with the column 'a'"),
    "no header, alone": ("1,2\n3,4\n", None, {}, "--noheader"),
    "a missing column": ("a,label\n1,0\n", PLAIN, {}, "lacks the input column 'b'"),
    "a column twice": ("a,b,A\n1,2,3\n", PLAIN, {}, "two columns 'a'"),
    "an empty cell": ("a,b,label\n1,,\n", PLAIN, {}, "empty cell in data row 1, 'b'"),
    "a NaN in a table": ("a,b\n1,NaN\n", PLAIN, {}, "'NaN' in data row 1, 'b'"),
    "sums": ("a,b\n" + "1,2\n" * 4 + "4,8\n", PLAIN, {}, "sums"),
    "row numbers, alone": (csv(TRAIN[["id", "a"]]), None, {}, "numbers the rows"),
    "too few columns": ("1,2\n", bare(TRAIN), NUMBERED, "has 2 columns.* 3 or 4 or 5"),
    "labels and no ID": (bare(TRAIN.drop(columns="id")), bare(TRAIN), NUMBERED, "like labels"),
    "row numbers and no labels": ("0,1,2.5\n1,3,4\n", "1,2,0\n", NO_HEADER, "'2.5' in column 2"),
    "the same in whole numbers": ("0,1,7\n1,3,8\n2,3,9\n", "1,2,0\n", NO_HEADER, "'7' in column"),
    "a short last row": ("1,2\n3\n", None, {"header": False}, "empty cell in data row 2"),
    "two places for labels": ("1,0,\n2,1,\n", None, NO_HEADER, "column 1 or 2"),
    "labels as a category": (
        "1,0\n2,1\n",
        None,
        NO_HEADER | {"categorical": 1},
        "holds the labels",
    ),
    "another width": (NUMBERS[:, :1], PLAIN, {}, r"shape \(2,\), but .* \(1,\)"),
    "another shape": (IMAGES, {"x": IMAGES.mT}, {}, r"shape \(3, 2\), but .* \(2, 3\)"),
    "a table for images": ("a,b\n1,2\n", {"x": IMAGES}, {}, r"shape \(2, 3\), but .* \(2,\)"),
    "a NaN": (np.array([[1, 2], [3, np.nan]]), PLAIN, {}, "NaN or an infinity, in point 1"),
    "no points": ({"x": NUMBERS[:0]}, None, {}, "is empty"),
    "one axis": (NUMBERS[0], None, {}, r"shape \(points, ...\)"),
    "no x": ({"images": NUMBERS}, None, {}, "needs an array x, and has images"),
    "other inputs": ({"x/a": NUMBERS}, {"x/b": NUMBERS}, {}, "shape {'b'"),
    "uneven inputs": ({"x/a": NUMBERS, "x/b": NUMBERS[:2]}, None, {}, "as many points"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(load, case):
    more, train, options, cause = REFUSED[case]
    with pytest.raises(InputError, match=cause):
        load(more, train, **options)


def test_which_array_is_taken(load, tmp_path, caplog):
    both = {"x": NUMBERS, "y": np.array([None] * 30), "x_test": -NUMBERS}
    with caplog.at_level(logging.INFO, "uc_jax.data"):
        same(load(both, both), NUMBERS)
        same(data.load_unlabelled(tmp_path / "train.npz", tmp_path / "train.npz"), -NUMBERS)
    assert "Took x in" in caplog.text
    assert "Took x_test in" in caplog.text
    same(load({"X_test": -NUMBERS}, both), -NUMBERS)
    (folder := tmp_path / "folder").mkdir()
    write(folder, "x_test", -NUMBERS)
    same(data.load_unlabelled(folder, tmp_path / "train.npz"), -NUMBERS)
    same(load(NUMBERS, PLAIN), np.float32(NUMBERS))


def test_several_inputs(load):
    train = {"x/tokens": IMAGES, "x/length": np.arange(3), "y": [0, 1, 0]}
    found = load({"x_test/tokens": IMAGES[:1], "x_test/length": [5]}, train)
    assert {name: x.tolist() for name, x in found.items()} == {
        "tokens": IMAGES[:1].tolist(),
        "length": [5],
    }


def test_a_matrix_gets_the_training_matrixs_categories(load):
    train = {"x": np.array([[0, 1.5, 7], [1, 2.5, 8], [2, 3.5, 9]])}
    options = {"categorical": [-1], "drop_columns": [0]}
    for more in np.array([[5, 0.5, 8]]), np.array([[0.5, 8]]), "a,b,label\n0.5,8,\n":
        assert load(more, train, **options).tolist() == [[0.5, 0, 1, 0]]
    assert load("5,0.5,8,?\n", train, **options | NO_HEADER).tolist() == [[0.5, 0, 1, 0]]
    assert load(train, None, **options)[1].tolist() == [2.5, 0, 1, 0]


def test_idx_images_are_scaled_as_the_training_images_are(tmp_path):
    train = idx_folder(tmp_path / "root/MNIST/raw", train=IMAGES, t10k=IMAGES[:1])
    other = idx_folder(tmp_path / "other", train=IMAGES[1:], t10k=IMAGES[:1])
    scaled = IMAGES[..., None] / np.float32(255)
    same(data.load_unlabelled(tmp_path / "root", train), scaled[:1])
    for like in train, None:
        same(data.load_unlabelled(other, like), scaled[1:])
    for images in IMAGES, IMAGES[..., None], scaled:
        same(data.load_unlabelled(write(tmp_path, "more", images), train), scaled)
    same(data.load_unlabelled(other, write(tmp_path, "bytes", {"x": IMAGES})), IMAGES[1:])
    with pytest.raises(InputError, match=r"from 0\.0 to 17\.0"):
        data.load_unlabelled(write(tmp_path, "more", np.float32(IMAGES)), train)


def test_a_training_arrays_values_are_not_read_again(load, monkeypatch):
    monkeypatch.setattr(arrays.npy, "read_array", None)
    same(load(NUMBERS, {"x": NUMBERS}), NUMBERS)


def test_the_log_speaks_only_of_the_unlabelled_file(load, caplog):
    with caplog.at_level(logging.INFO, "uc_jax.data"):
        load(csv(MORE.assign(note="x")), csv(TRAIN, index=True), **NAMED)
    assert "4 unlabelled rows of 5 input columns" in caplog.text
    assert "Left out 'note'" in caplog.text
    assert "train.csv" not in caplog.text
