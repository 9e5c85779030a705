"""Numeric targets, groups and missing cells are read exactly, or refused with the row."""

import dataclasses
import json
import logging

import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, data
from uc_jax.data.inputs import in_memory
from uc_jax.data.points import as_points, as_test_points, checked_inputs, split_test_rows
from uc_jax.data.recipe import Recipe
from uc_jax.data.units import split_units

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(12, 2)).round(4)
PRICE = 1.7e9 + GENERATOR.permutation(12) * 0.25
WHO = np.array([7, 7, 8, 9, 9, 9, 10, 11, 11, 12, 7, 13])
FRAME = pd.DataFrame({"a": X[:, 0], "label": PRICE, "b": X[:, 1]})
GAPS = np.where(np.arange(24).reshape(12, 2) % 5 == 0, np.nan, X)
GAPPED = FRAME.assign(a=GAPS[:, 0], b=GAPS[:, 1])


@pytest.fixture
def load(tmp_path):
    def written_and_read(frame, how=None, name="points.csv", **options):
        if name.endswith("parquet"):
            frame.to_parquet(tmp_path / name)
        else:
            frame.to_csv(tmp_path / name, index=False, **how or {})
        return data.load_data(tmp_path / name, **{"targets": "values"} | options)

    return written_and_read


def with_cell(frame, column, value):
    return frame.assign(**{column: frame[column].astype(object).mask(frame.index == 3, value)})


@pytest.mark.parametrize("targets", ["values", None])
def test_targets_keep_every_digit_in_each_format(load, tmp_path, targets):
    np.savez(tmp_path / "points.npz", x=X, y=PRICE[:, None])
    files = [
        load(FRAME, targets=targets),
        load(FRAME, {"sep": ";", "decimal": ","}, targets=targets),
        load(FRAME, {"header": False}, header=False, label_column=1, targets=targets),
        load(FRAME, name="points.parquet", targets=targets),
        data.load_data(tmp_path / "points.npz", targets=targets),
    ]
    batches = [(X[:5], PRICE[:5]), (X[5:], PRICE[5:])]
    for found in (*files, as_points(batches, targets=targets)):
        np.testing.assert_array_equal(found.y, PRICE, strict=True)
        np.testing.assert_array_equal(np.float32(found.x[:]), np.float32(X))
    assert len({file.digest() for file in files}) == 1


def test_whole_numbers_are_values_or_classes_as_the_loss_says(load):
    frame = FRAME.assign(label=WHO)
    values, undecided = load(frame), load(frame, targets=None)
    np.testing.assert_array_equal(values.y, np.float64(WHO), strict=True)
    np.testing.assert_array_equal(undecided.y, WHO, strict=True)
    assert values.digest() == undecided.digest() == load(frame, targets="classes").digest()
    assert as_points(X, WHO, targets=None).with_targets("values").y.dtype == np.float64
    assert load(FRAME.assign(label=["x", "y"] * 6), targets=None).y.tolist() == ["x", "y"] * 6
    with pytest.raises(InputError, match="--loss=absolute"):
        load(FRAME, targets="classes")


def test_several_target_columns(load, tmp_path):
    frame = FRAME.assign(on=WHO % 2 == 1, off=WHO // 10)
    frame.iloc[:3, ::-1].to_csv(tmp_path / "test.csv", index=False)
    options = {"label_column": "Off, on", "targets": "labels"}
    found = load(frame, test_path=tmp_path / "test.csv", **options)
    np.testing.assert_array_equal(found.y, np.c_[WHO // 10, WHO % 2].astype(float), strict=True)
    np.testing.assert_array_equal(found.y_test, found.y[:3])
    frame.drop(columns="on").to_csv(tmp_path / "new.csv", index=False)
    new = data.load_unlabelled(tmp_path / "new.csv", tmp_path / "points.csv", **options)
    np.testing.assert_array_equal(new, np.float32(FRAME))
    assert load(frame, label_column=["b", "a"]).y.tolist() == X[:, ::-1].tolist()
    assert load(FRAME.rename(columns={"b": "b, cm"}), label_column="b, cm").y.shape == (12,)
    with pytest.raises(InputError, match=r"data row 1, 'a'.*0 and 1"):
        load(frame, label_column="on,a", targets="labels")
    with pytest.raises(InputError, match="--loss=hamming"):
        load(frame, label_column="on,off", targets="classes")
    with pytest.raises(InputError, match=r"shape \(2,\), but in y_test \(\)"):
        as_test_points(as_points(X, X, targets="values"), X[:2], X[:2, 0])


@pytest.mark.parametrize("targets", ["values", None])
@pytest.mark.parametrize("cell", [None, "NA", "?", np.inf, "12 kg", "$1,200", "1,200", "<0.1"])
def test_a_target_that_is_no_number_is_refused_with_its_row(load, cell, targets):
    frame = with_cell(FRAME, "label", cell)
    with pytest.raises(InputError, match="data row 4, 'label'"):
        load(frame, targets=targets, missing=True)
    with pytest.raises(InputError, match="point 3"):
        as_points(X, frame["label"], targets=targets, missing=True)


def test_thousands_are_not_read_as_fractions(load):
    column = ["950", "1.200", "NA"] * 4
    for frame in FRAME.assign(label=column[:2] * 6), FRAME.assign(a=column):
        with pytest.raises(InputError, match="thousands"):
            load(frame, {"sep": ";"}, missing=True)


def test_groups_are_no_input_and_are_compared_by_value(load, tmp_path, caplog):
    FRAME[:3].assign(Who=["7.0", " 008", "9e+00"]).to_csv(tmp_path / "test.csv", index=False)
    with caplog.at_level(logging.INFO, "uc_jax.data"):
        found = load(FRAME.assign(who=WHO), group_column="who", test_path=tmp_path / "test.csv")
    x, _, x_test, _ = found
    np.testing.assert_array_equal(np.vstack([x, x_test]), np.float32([*X, *X[:3]]))
    assert found.groups.tolist() == list(map(str, WHO))
    assert found.groups_test.tolist() == ["7", "8", "9"]
    assert "from 1700000000 to 1700000003, median 1700000001. Groups: 7, of 1 to 3" in caplog.text
    with pytest.raises(InputError, match=r"test.csv has no column 'k' for --group_column"):
        load(FRAME.assign(k=WHO), group_column="k", test_path=tmp_path / "test.csv")


def test_a_digest_covers_which_rows_are_together(load):
    def digest(ids):
        return load(FRAME.assign(who=ids), group_column="who").digest()

    assert digest(WHO) == digest([f"P{-x}" for x in WHO])
    assert len({digest(WHO), digest(WHO[::-1]), load(FRAME).digest()}) == 3


def test_groups_in_an_npz_file(tmp_path):
    pairs = {"x": X, "y": PRICE, "x_test": X[:2], "y_test": PRICE[:2]}
    np.savez(path := tmp_path / "a.npz", **pairs, Who_train=WHO, who_test=np.float32([7, 99]))
    found = data.load_data(path, group_column="who", targets="values")
    assert (found.groups.tolist(), found.groups_test.tolist()) == ([*map(str, WHO)], ["7", "99"])
    np.savez(path, **pairs, who=WHO)
    with pytest.raises(InputError, match="no array 'who_test'"):
        data.load_data(path, group_column="who", targets="values")
    np.savez(path, x=np.c_[X, WHO], y=PRICE)
    found = data.load_data(path, group_column=-1, targets="values")
    assert (found.x.shape, found.groups.tolist()) == (X.shape, [*map(str, WHO)])


def test_groups_in_python():
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(who=WHO)
    batches = iter([{"x": X, "who": WHO, "y": PRICE}])
    for x, y, groups in [
        (X, PRICE, WHO.astype(bytes)),
        (X, PRICE, np.float32(WHO)[:, None]),
        (frame, PRICE, "WHO"),
        (frame, PRICE, frame["who"].astype("category")),
        (frame.set_index("who"), PRICE, "who"),
        (batches, None, "who"),
    ]:
        points = as_points(x, y, groups, targets="values")
        np.testing.assert_array_equal(points.x[:], np.float32(X))
        assert (points.groups.tolist(), points.units) == ([*map(str, WHO)], 7)
    train = as_points(frame, PRICE, "who", targets="values")
    test = as_test_points(train, frame.iloc[:2, ::-1], PRICE[:2])
    assert (test.x[:].tolist(), test.groups.tolist()) == (train.x[:2].tolist(), ["7", "7"])
    np.testing.assert_array_equal(checked_inputs("new", frame, train.x)[:], train.x[:])
    with pytest.raises(InputError, match="both groups and groups_test"):
        as_test_points(train, X[:2], PRICE[:2])
    with pytest.raises(InputError, match="another order"):
        as_points(iter([(X, WHO)]), None, WHO)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        *(([1, gap, 2], "no id.* point 1") for gap in (None, np.nan, pd.NA, " ", "NA")),
        (["P1", "p1", "q"], "one group or two"),
        (["07", "7", "8"], "one group or two"),
        ([1, 2], "each of 3 points"),
        ("who", "no column 'who'"),
    ],
)
def test_unusable_groups(ids, message):
    with pytest.raises(InputError, match=message):
        as_points(X[:3], [0, 1, 0], ids)


def test_a_split_keeps_groups_whole():
    order = np.random.default_rng(1).permutation(12)
    found = split_units(np.random.default_rng(1), 12, None, 5)
    assert [x.tolist() for x in found] == [sorted(order[:5]), sorted(order[5:])]
    held_out, rest = split_test_rows(np.random.default_rng(1), as_points(X, WHO % 2, WHO), 0.4)
    assert (len({*WHO[held_out]}), len({*WHO[rest]})) == (3, 4)
    assert sorted([*held_out, *rest]) == list(range(12))


@pytest.mark.parametrize("gap", ["", "NA", "N/A", "NaN", "null", "?", " ", ".", "-", "#N/A"])
@pytest.mark.parametrize("how", [{}, {"sep": ";", "decimal": ","}], ids=["commas", "semicolons"])
def test_missing_cells_in_a_table(load, gap, how):
    found = load(GAPPED, how | {"na_rep": gap}, missing=True)
    np.testing.assert_array_equal(found.x, np.float32(GAPS))
    assert found.digest() == data.DataFile(GAPS, PRICE).digest()
    with pytest.raises(InputError, match=r"data row 1, 'a'.*built-in network"):
        load(GAPPED, how | {"na_rep": gap})


def test_missing_cells_in_frames_and_arrays(load):
    frame = GAPPED[["a", "b"]]
    forms = GAPS, frame, frame.astype("Float64"), frame.astype(object).fillna("?")
    like = as_points(frame.fillna(0), WHO, missing=True).x
    for x in forms:
        for found in as_points(x, WHO, missing=True).x, checked_inputs("new", x, like):
            np.testing.assert_array_equal(in_memory("x", found), np.float32(GAPS))
        with pytest.raises(InputError, match="point 0: only the built-in network"):
            in_memory("x", as_points(x, WHO).x)
    stored = load(GAPPED.convert_dtypes(), name="points.parquet", missing=True)
    np.testing.assert_array_equal(stored.x, np.float32(GAPS))
    assert stored.digest() == data.DataFile(np.where(np.isnan(GAPS), -GAPS, X), PRICE).digest()


def test_what_is_no_missing_cell(load):
    with pytest.raises(InputError, match="an infinity, in point 3"):
        load(with_cell(GAPPED, "b", np.inf), missing=True)
    with pytest.raises(InputError, match="'n/k' in data row 4"):
        load(with_cell(GAPPED, "b", "n/k"), missing=True)
    with pytest.raises(InputError, match=r"data row 4 .* is short"):
        load(with_cell(FRAME, "a", None), {"sep": " "}, missing=True)


def test_a_footer_is_no_row_of_missing_cells(load):
    for cells in {"label": PRICE.sum()}, {"label": PRICE.sum(), "b": X[:, 1].sum()}:
        with pytest.raises(InputError, match="holds the sums"):
            load(pd.concat([FRAME, pd.DataFrame([cells])]), missing=True)
    noted = pd.concat([FRAME.assign(label=WHO), pd.DataFrame({"label": ["Source: a survey"]})])
    with pytest.raises(InputError, match="has no inputs"):
        load(noted, missing=True, targets="classes")


def test_truth_values_with_gaps_and_a_list_of_the_text_columns(load):
    found = load(FRAME.assign(b=["TRUE", "NA", "FALSE"] * 4), missing=True)
    np.testing.assert_array_equal(found.x[:3, 1], [1, np.nan, 0])
    with pytest.raises(InputError, match=r"'red' in data row 1.* with text are c,e$"):
        load(FRAME.assign(a="NA", c="red", d=1, e="x"))


def test_an_empty_category_and_an_empty_column(load, caplog):
    frame = GAPPED.assign(c=np.nan, size=[10, None, 9] * 4, area=["NA", "EU"] * 6)
    found = load(frame, categorical="size,area", missing=True)
    sizes = pd.get_dummies(frame["size"], dummy_na=True)
    expected = np.float32(np.c_[GAPS, frame["c"], sizes, pd.get_dummies(frame["area"])])
    np.testing.assert_array_equal(found.x, expected)
    assert "The column 'c'" in caplog.text
    recipe = as_points(found.x, found.y, targets="values", missing=True).recipe
    recipe = Recipe.read(json.loads(json.dumps(dataclasses.asdict(recipe))))
    # pandas reads the area NA as an empty cell.
    again = pd.read_csv(found.x.origin.where)
    for new in again, again.convert_dtypes().iloc[:, ::-1]:
        np.testing.assert_array_equal(recipe.arranged("new", new), expected)
    with pytest.raises(InputError, match="empty cell in data row 2, 'size'"):
        load(FRAME.assign(size=frame["size"]), categorical="size")
