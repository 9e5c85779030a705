"""The guards judge groups where there are any, and cope with numeric targets and missing cells."""

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import spatial
from sklearn import datasets

from uc_jax import InputError, data
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.points import as_points, as_test_points
from uc_jax.data.repeats import find_repeats, row_ids


@pytest.fixture
def g():
    return np.random.default_rng(0)


def finding(train, test=(None, None)):
    """What any guard says against these inputs, targets and groups, or ""."""
    try:
        points = as_points(*train, targets=None, missing=True)
        guard_columns(points, test := as_test_points(points, *test))
    except InputError as error:
        return str(error)
    ids, *more = row_ids(points.x, *([test.x] if test else []))
    others = {}
    if test:
        seen = () if points.groups is None else points.groups
        repeats = find_repeats(more[0], test.y, ids, test.groups, seen)
        others["test points"] = Rows(test.x, repeats, test.y)
    repeats = find_repeats(ids, points.y, groups=points.groups)
    found = Examination(Rows(points.x, repeats, points.y), others)
    return found.dependence or "".join(found.against("test points"))


def patients(g, count=200, first=0, spread=0.3):
    """Inputs, coin labels and ids, for groups of unequal sizes that stand together."""
    who = np.repeat(np.arange(count), g.geometric(1 / 6, count))
    x = pd.DataFrame(g.normal(size=(count, 6))[who] + spread * g.normal(size=(len(who), 6)))
    x = x.add_prefix("f").assign(
        age=g.integers(18, 90, count)[who], visit=x.groupby(who).cumcount()
    )
    return x, g.integers(2, size=count)[who], first + who


def with_gaps(g, x, share=0.15):
    return pd.DataFrame(x).mask(g.random(x.shape) < share)


def flips(g, count=80):
    images = g.normal(size=(count, 1, 10, 10))
    x = np.concatenate([np.rot90(images, k, (2, 3)) for k in range(4)], 1).reshape(-1, 10, 10)
    return x, g.integers(2, size=count).repeat(4), np.arange(count).repeat(4)


def windows(g, count=60):
    x = sliding_window_view(g.normal(size=(count, 39)).cumsum(1), 20, 1).reshape(-1, 20)
    return x, g.normal(size=count).repeat(20), np.arange(count).repeat(20)


def paths(g, count=100):
    ends, shares = g.normal(size=(2, count, 1, 6)), g.random((count, 5, 1))
    x = (shares * ends[0] + (1 - shares) * ends[1]).reshape(-1, 6)
    return x, g.integers(2, size=count).repeat(5), np.arange(count).repeat(5)


@pytest.mark.parametrize("law", [flips, windows, paths])
def test_rows_of_one_group_may_be_made_from_each_other(g, law):
    (x, y, who), (x_test, y_test, new) = law(g), law(g)
    assert "--group_column" in finding((x, y))
    assert not finding((x, y, who), (x_test, y_test, new + 1000))
    assert "not independent" in finding(
        (x, y, np.arange(len(y)) // 2 if law is flips else g.permutation(len(y)) // 2)
    )


@pytest.mark.parametrize("spread", [0.01, 1])
def test_ordinary_groups_pass(g, spread):
    x, y, who = patients(g, spread=spread)
    x_test, y_test, new = patients(g, 150, 180, spread)
    assert "--group_column=who" in finding((x.assign(who=who**2), y))
    assert not finding((x, y, who), (x_test, y_test, new))
    assert not finding((with_gaps(g, x), y + g.normal(0, 0.1, len(y)), who))


def test_test_groups_that_were_trained_on_are_left_to_the_repeats(g, tmp_path):
    x, y, who = patients(g)
    frame = x.assign(label=y, who=who)
    frame[::2].to_csv(tmp_path / "a.csv", index=False)
    frame[1::2].to_csv(tmp_path / "b.csv", index=False)
    file = data.load_data(tmp_path / "a.csv", test_path=tmp_path / "b.csv", group_column="who")
    train = file.x, file.y, file.groups
    assert not finding(train, (file.x_test, file.y_test, file.groups_test))


def test_a_coarser_id_and_the_groups_own_number_show(g):
    x, y, family = patients(g, 100)
    person = 10 * family + g.integers(4, size=len(y))
    found = finding((x.assign(family=family**2), y, person))
    assert "ties the groups together" in found
    assert "--group_column=family" in found
    assert "'k' in x numbers the groups" in finding((x.assign(k=family), y, family))
    start = 1.7e9 + np.cumsum(g.exponential(1e4, 100))[family] + x["visit"]
    assert "sorts the groups" in finding((x.assign(v=start), family // 50, family))


@pytest.mark.parametrize(("spread", "noise"), [(2, 0.1), (0.05, 0.05)])
def test_groups_that_come_again_under_new_ids_show(g, spread, noise):
    x, y, who = patients(g, 300, spread=spread)
    x = x.iloc[:, :6]
    again = x + g.normal(0, noise, x.shape)
    assert "noisy copies" in finding((x, y, who), (again, y, who + 1000))


def test_rows_that_were_interpolated_between_groups_show(g):
    x = g.normal(size=(300, 6))
    own, share = np.arange(300).repeat(3), g.random((900, 1))
    other = spatial.KDTree(x).query(x[own], 6)[1][np.arange(900), g.integers(1, 6, 900)]
    made = np.vstack([x, share * x[own] + (1 - share) * x[other]])
    who = np.append(np.arange(300), own)
    assert "SMOTE" in finding((made, who % 2, who))


def test_rows_in_line_count_unless_their_targets_were_measured(g):
    ends, shares = g.normal(size=(2, 150, 1, 7)), g.random((150, 5, 1))
    rows = (shares * ends[0] + (1 - shares) * ends[1]).reshape(-1, 7)
    x, y = rows[:, :6], 50 + 10 * rows[:, 6]
    for made_up in y, y.round(1), y.round(), np.c_[y, -y], y[::5].repeat(5):
        assert "SMOTE" in finding((x, made_up))
    assert not finding((x, y + g.normal(0, 3, 750)))


@pytest.mark.parametrize("gaps", [0, 0.15])
@pytest.mark.parametrize("vector", [False, True])
def test_violations_show_with_numeric_targets_and_missing_cells(g, vector, gaps):
    def found(x, y, *test):
        def prepared(x, y):
            return with_gaps(g, x, gaps), np.c_[g.normal(size=len(y)), y] if vector else y

        return finding(prepared(x, y), *([prepared(*test)] if test else []))

    x, _, who = patients(g)
    y = 2000 + g.normal(size=200)[who] + g.normal(0, 0.4, len(who))
    assert "'k' in x groups the rows" in found(x.drop(columns="age").assign(k=who**2), y)
    x, y = pd.DataFrame(g.normal(1000, 1, (600, 4))).add_prefix("f"), g.lognormal(size=600)
    for clock in np.cumsum(g.exponential(size=600)), 1.7e9 + np.cumsum(g.pareto(1, 600)):
        assert "'v' in x sorts the rows" in found(x.assign(v=clock), np.sort(y))
    assert "'id' in x numbers the rows" in found(x.assign(id=range(600)), y)
    assert not found(x[:300], y[:300], x[300:], y[300:])
    assert "differ in the targets" in found(x[:300], y[:300], x[300:], 3 * y[300:])
    assert "differ in" in found(x[:300], y[:300], x[300:] + 1, y[300:])


@pytest.mark.parametrize("noise", [0, 1e-4, 1e-2, 1])
def test_a_target_may_be_a_function_of_one_input(g, noise):
    for x in g.uniform(0, 10, (1000, 1)), np.sort(g.uniform(-3, 3, (1000, 1)), 0):
        for y in 2 * x, np.sin(x), np.exp(-x):
            assert not finding((x, y + g.normal(0, noise, y.shape)))


def test_real_tables_pass_with_missing_cells_and_sorted_by_target(g):
    for load in datasets.load_diabetes, datasets.load_breast_cancer, datasets.load_linnerud:
        x, y = load(return_X_y=True)
        order = np.argsort(np.c_[y][:, 0], kind="stable")
        for share in 0, 0.1, 0.6:
            gapped = with_gaps(g, x[order], share).to_numpy()
            gapped = np.c_[gapped, np.full(len(y), np.nan)] if share else gapped
            targets = np.float64(y[order])
            assert not finding((gapped[::2], targets[::2]), (gapped[1::2], targets[1::2]))


def test_a_files_dropped_column_stays_with_rows_that_have_missing_cells(g, tmp_path):
    x, y, who = patients(g)
    with_gaps(g, x).assign(label=y, k=who).to_csv(tmp_path / "a.csv", index=False)
    x, y, *_ = data.load_data(tmp_path / "a.csv", drop_columns="k", missing=True)
    order = g.permutation(len(y))
    for inputs, labels in (x, y), (2 * x[order], y[order]):
        assert "--group_column=k" in finding((inputs, labels))
