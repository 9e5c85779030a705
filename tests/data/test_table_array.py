"""What `load_data` knows of a table's other columns stays with the right rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, data
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.points import as_points
from uc_jax.data.recipe import origin_of

GENERATOR = np.random.default_rng(0)
WHO, ORDER = np.arange(240) // 4, GENERATOR.permutation(240)
X = GENERATOR.normal(size=(60, 3))[WHO] + GENERATOR.normal(size=(240, 3)) / 5
TABLE = pd.DataFrame(X).add_prefix("f").assign(who=WHO, label=GENERATOR.integers(2, size=60)[WHO])


@pytest.fixture
def load(tmp_path):
    def of(table, **options):
        table.to_parquet(tmp_path / "points.parquet")
        return data.load_data(tmp_path / "points.parquet", **options)

    return of


def shuffled(x):
    np.random.default_rng(1).shuffle(x)
    return x


@pytest.mark.parametrize(
    "move",
    [shuffled, lambda x: shuffled(x)[9:], lambda x: x.take(ORDER, 0), lambda x: np.roll(x, 1, 0)],
)
def test_the_cells_follow_rows_that_numpy_moves(load, move):
    x = move(load(TABLE, drop_columns="who").x)
    assert origin_of(x).cells["who"].tolist() == move(WHO.copy()).tolist()


def test_they_outlast_scaling_and_are_forgotten_with_rows_that_cannot_be_told(load):
    x = load(TABLE, drop_columns="who").x
    assert origin_of((x[ORDER] - x.mean(axis=0)) / 3).cells["who"].tolist() == WHO[ORDER].tolist()
    assert origin_of(x + x[ORDER]).cells is None


def test_a_column_of_large_numbers_is_judged_as_it_is_now(load):
    x = load(TABLE.assign(who=2 * 10**9 + WHO), keep_columns="who").x
    assert origin_of(x).cells["who"].tolist() == (2 * 10**9 + WHO).tolist()
    x[:, 3] = 0
    assert "who" not in origin_of(x).cells


def test_a_pickle_holds_a_plain_array(load):
    assert type(pickle.loads(pickle.dumps(load(TABLE).x))) is np.ndarray


@pytest.mark.parametrize("index", [["who"], ["who", "visit"]])
def test_a_parquet_files_index_is_no_input_and_may_group_the_rows(load, tmp_path, index):
    table = TABLE.assign(visit=np.arange(240) % 4).set_index(index)[[*TABLE.columns.drop("who")]]
    x, y, *_ = load(table)
    np.testing.assert_array_equal(x, np.float32(X))
    for like in None, tmp_path / "points.parquet":
        np.testing.assert_array_equal(data.load_unlabelled(tmp_path / "points.parquet", like), x)
    with pytest.raises(InputError, match=r"'who' in .* groups the rows"):
        guard_columns(as_points(x, y))
    guard_columns(as_points(*load(table, keep_columns="who")[:2]))
