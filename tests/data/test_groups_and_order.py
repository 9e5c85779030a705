"""A column that groups the rows, or sorts them by label, is found. Ordinary columns are not."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.model_selection import train_test_split

from uc_jax import InputError, data
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.points import as_points, as_test_points, checked_inputs


@pytest.fixture
def generator():
    return np.random.default_rng(0)


def noise(generator, rows, columns=4):
    return pd.DataFrame(generator.normal(size=(rows, columns))).add_prefix("f")


def patients(generator, count=60, rows=30, *, spread=0.3, flips=0.0, by_label=False):
    """Coin labels, and noisy rows for each patient, in a random order."""
    who = generator.permutation(np.repeat(np.arange(count), rows))
    coins = generator.integers(2, size=count)
    labels = (np.sort(coins) if by_label else coins)[who] ^ (generator.random(len(who)) < flips)
    centres = generator.normal(size=(count, 4))[who]
    return (spread * noise(generator, len(who)) + centres).assign(k=who, label=labels)


def guard(x, y, test=(None, None), unlabelled=None):
    points = as_points(x, y)
    more = None if unlabelled is None else checked_inputs("unlabelled", unlabelled, points.x)
    guard_columns(points, as_test_points(points, *test), more)


def check(frame, **keep):
    guard_columns(as_points(frame.drop(columns="label"), frame["label"], **keep))


@pytest.fixture
def load(tmp_path):
    def written_and_read(frame, **options):
        frame.to_csv(tmp_path / "points.csv", index=False)
        return data.load_data(tmp_path / "points.csv", **options)

    return written_and_read


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"count": 40, "rows": 2},
        {"count": 10, "rows": 200},
        {"count": 10_000, "rows": 2},
        {"flips": 0.25},
        {"by_label": True},
        {"spread": 100},
    ],
    ids=str,
)
def test_groups_are_found_in_a_frame(generator, kind):
    frame = patients(generator, **kind)
    frame["k"] = frame["k"].map(dict(enumerate(np.cumsum(generator.integers(1, 999, 10_000)))))
    with pytest.raises(InputError, match=r"'k' in x (groups|sorts) the rows.*--keep_columns"):
        check(frame)
    check(frame, keep_columns=["K"])


@pytest.mark.parametrize("role", ["drop_columns", "categorical"])
def test_a_files_groups_stay_with_its_rows(generator, load, role):
    frame = patients(generator).assign(k=lambda x: x["k"].map("P-{}".format))
    x, y, *_ = load(frame, **{role: ["k"]})
    half = train_test_split(x, y, test_size=0.5, random_state=0)[::2]
    for inputs, labels in (x, y), half, (x.astype(float), y), ((x - x.mean(axis=0)) / 2, y):
        with pytest.raises(InputError, match=r"'k' in .*points.csv groups .* one row for each"):
            guard(inputs, labels)
    first = ~frame["k"].duplicated().to_numpy()
    guard(x[first], y[first])
    guard(*load(frame, keep_columns="k", **{role: ["k"]})[:2])


def test_groups_are_found_in_a_frames_index(generator):
    frame = patients(generator).set_index("k", append=True)
    with pytest.raises(InputError, match="'k' in x groups the rows"):
        check(frame)
    check(frame, keep_columns="k")
    parts = [patients(generator, 100, 1).drop(columns="k").sort_values("label") for _ in range(3)]
    check(pd.concat([part.reset_index(drop=True) for part in parts]))


def test_groups_in_a_wide_matrix_and_with_numbers_past_float32(generator, tmp_path, load):
    frame = patients(generator, rows=5)
    x = np.insert(generator.normal(size=(300, 400)), 177, frame["k"], axis=1)
    np.savez(tmp_path / "points.npz", x=x, y=frame["label"])
    for options in {}, {"drop_columns": [177]}:
        with pytest.raises(InputError, match=r"column 177 in .* groups the rows"):
            guard(*data.load_data(tmp_path / "points.npz", **options)[:2])
    guard(*data.load_data(tmp_path / "points.npz", keep_columns=[177])[:2])
    with pytest.raises(InputError, match=r"'k' in .* groups the rows"):
        guard(*load(frame.assign(k=frame["k"] + 10**10))[:2])


def test_a_second_file_may_not_share_the_training_files_groups(generator, tmp_path):
    frame = patients(generator, 200, 2)
    again = frame["k"].duplicated()
    # Other patients, whose numbers start from 0 too.
    files = {"train": frame[~again], "same": frame[again], "new": patients(generator, 200, 1)}
    for name, table in files.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)

    def certify_with(name, *, labelled):
        train, other = tmp_path / "train.csv", tmp_path / f"{name}.csv"
        x, y, *test = data.load_data(train, test_path=other, drop_columns="k")
        more = data.load_unlabelled(other, train, drop_columns="k")
        guard(x, y, **({"test": test} if labelled else {"unlabelled": more}))

    for labelled in True, False:
        certify_with("new", labelled=labelled)
        with pytest.raises(InputError, match=r"by 'k', rows of .*same.csv are of the same groups"):
            certify_with("same", labelled=labelled)


def test_ordinary_categories_and_copies_are_no_groups(generator, load):
    state, age = generator.integers(50, size=2000), generator.integers(18, 90, 2000)
    frame = noise(generator, 2000).assign(
        state=[f"s{x}" for x in state], age=age, income=age + generator.normal(size=2000)
    )
    by_state = generator.random(2000) < generator.uniform(0.05, 0.95, 50)[state]
    for labels in by_state, age > 50, age // 10, state:
        table = frame.assign(label=labels).sort_values("age")
        guard(*load(table, categorical="state")[:2])
    tokens = generator.integers(50, size=(2000, 6))
    guard(tokens, tokens[:, 0] % 2)
    check(pd.concat([patients(generator, 100, 1).drop(columns="k")] * 5))


CLOCKS = {
    "record": lambda generator: np.cumsum(generator.integers(1, 99, 300)),
    "fractions": lambda generator: np.cumsum(generator.exponential(size=300)),
    "falling": lambda generator: 5000 - np.cumsum(generator.uniform(1, 9, 300)),
    "bursts of seconds": lambda generator: 1.7e9 + np.cumsum(generator.pareto(1, 300)),
    "dates": lambda generator: 20240101 + np.sort(generator.integers(28, size=300)),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("clock", CLOCKS)
def test_a_column_that_sorts_the_rows_by_label(generator, load, clock, shuffled):
    labels = np.sort(generator.integers(2, size=300))
    frame = noise(generator, 300).assign(v=CLOCKS[clock](generator), label=labels)
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    for refuse in load, check:
        with pytest.raises(InputError, match=r"'v' in .* sorts the rows.*--keep_columns"):
            refuse(frame)
    kept = load(frame, keep_columns="v")
    np.testing.assert_array_equal(kept.x[:, 4], np.float32(frame["v"]))
    guard(kept.x, kept.y)
    guard(*load(frame, drop_columns="v")[:2])
    check(frame.assign(label=generator.permutation(labels)))


@pytest.mark.parametrize("law", ["normal", "lognormal", "exponential"])
def test_a_measurement_that_separates_the_classes_is_a_real_input(generator, load, law):
    values = 40 * getattr(generator, law)(size=400)
    frame = noise(generator, 400).assign(v=values, label=values > np.median(values))
    for table in frame, frame.sort_values("v"):
        assert load(table).x.shape == (400, 5)


def test_keep_columns_lifts_the_refusal_of_row_numbers(generator, load, tmp_path):
    frame = noise(generator, 40).assign(id=range(40), label=generator.integers(2, size=40))
    with pytest.raises(InputError, match=r"'id' in .* numbers the rows.*--keep_columns"):
        load(frame)
    file = load(frame, keep_columns="id", test_path=tmp_path / "points.csv")
    more = data.load_unlabelled(tmp_path / "points.csv", keep_columns="id")
    for x, keep in (file.x, ()), (frame.iloc[:, :5], "id"), (np.array(more), [-1]):
        points = as_points(x, file.y, keep_columns=keep)
        test = as_test_points(points, x, file.y, natural_repeats=True)
        assert as_points(points.x, file.y).x[:][:, 4].tolist() == list(range(40))
        np.testing.assert_array_equal(test.x[:], points.x[:])
    with pytest.raises(InputError, match="no column 'di' for --keep_columns"):
        check(frame, keep_columns="di")


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_real_tables_pass_in_any_order(generator, name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    by_column = x.T.argsort(kind="stable")[:: 1 + x.shape[1] // 32]
    for order in np.arange(len(y)), generator.permutation(len(y)), *by_column:
        train, test = order[: len(y) * 3 // 4], order[len(y) * 3 // 4 :]
        guard(x[order], y[order])
    guard(x[train], y[train], (x[test], y[test]), x[test])


@pytest.mark.parametrize("shape", [(4,), (2, 1, 2)], ids=["matrix", "images"])
def test_an_array_of_groups_beside_the_inputs_follows_their_rows(tmp_path, generator, shape):
    frame, path = patients(generator, 60, 5), tmp_path / "points.npz"
    stored = np.float16(frame.iloc[:, :4]).reshape(-1, *shape)
    record = np.zeros(300, [("a", int), ("b", float)])
    np.savez(path, x=stored, y=frame["label"], Patient=frame["k"], record=record, row=range(300))
    x, y, *_ = data.load_data(path)
    np.testing.assert_array_equal(x, stored, strict=True)
    order, first = generator.permutation(300), ~frame["k"].duplicated().to_numpy()
    for inputs, labels in (x, y), (x[order] / 2, y[order]), (x.take(order, 0), y[order]):
        with pytest.raises(InputError, match=r"'patient' in .*points.npz groups the rows"):
            guard(inputs, labels)
    guard(x[first], y[first])
    with pytest.raises(InputError, match=r"by 'patient', rows of .* are of the same groups"):
        guard(x[first], y[first], (x[~first], y[~first]))
    guard_columns(as_points(x, y, keep_columns="Patient"))
    guard(*data.load_data(path, keep_columns="Patient")[:2])
    assert data.load_unlabelled(path, path, keep_columns="Patient").shape == x.shape
