"""The guards fire on rows that were made from others or have another law, and on nothing else."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, spatial, stats
from sklearn import datasets

from uc_jax.data import exchangeable
from uc_jax.data.independence import NO_EVIDENCE, Evidence, Examination, Rows
from uc_jax.data.inputs import as_inputs
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.data.sketches import nearest, sketch


def evidence(x, y=None, other=None, y_other=None, **options):
    y = np.arange(len(x)) % 2 if y is None else y
    sets = [as_inputs("x", z) for z in (x, other) if z is not None]
    ids, *more = row_ids(*sets, **options)
    further = {}
    if more:
        repeats = find_repeats(more[0], np.zeros(len(other)), ids)
        further["test points"] = Rows(sets[1], repeats, y_other)
    found = Examination(Rows(sets[0], find_repeats(ids, y), y), further, **options)
    return [Evidence(found.dependence), *map(found.against, further)]


@pytest.fixture
def g():
    return np.random.default_rng(0)


def spheres(g, n, d):
    x = g.normal(size=(n, d))
    return x / np.linalg.norm(x, axis=1, keepdims=True) * g.choice([1, 1.2], (n, 1))


ORDINARY = {
    **{f"spheres in {d}": lambda g, d=d: spheres(g, 1500, d) for d in (1, 2, 3, 4, 30)},
    "wide spheres": lambda g: np.float32(spheres(g, 2400, 1000)),
    "embedded tokens": lambda g: g.normal(size=(200, 16))[g.integers(200, size=(600, 12))],
    "a grid": lambda g: np.round(2 * g.normal(size=(3000, 4)) + 3 * g.normal(size=(3000, 1)), 1),
    "powers of one number": lambda g: g.uniform(-1, 1, (1500, 1)) ** np.arange(1, 8),
    "a line": lambda g: g.normal(size=(600, 1)) * g.normal(size=20),
    "a strip": lambda g: g.normal(size=(1500, 2)) * [1, 0.05] @ g.normal(size=(2, 20)),
    "two arcs": lambda g: datasets.make_moons(1500, random_state=0)[0] @ g.normal(size=(2, 10)),
    "one-hot": lambda g: np.eye(3)[g.integers(3, size=(1000, 30))].reshape(1000, -1),
    "ratings": lambda g: g.integers(5, size=(1000, 30)),
    "few values": lambda g: g.random((1500, 10)) < 0.2,
    "sparse counts": lambda g: g.poisson(20 / np.arange(1, 301) ** 1.5, (600, 300)),
    "clusters": lambda g: g.normal(size=(30, 20)).repeat(30, 0) + g.normal(0, 0.1, (900, 20)),
    "rounded walks": lambda g: np.round(g.normal(0, 0.3, (2000, 12)).cumsum(1), 1),
    "quantile-normalised": lambda g: g.permuted(np.tile(g.normal(size=50), (300, 1)), axis=1),
    "heavy tails": lambda g: g.standard_cauchy((1000, 5)) ** 3,
    "huge": lambda g: np.float32(1e30 * g.normal(size=(300, 20))),
    "tiny": lambda g: np.float32(1e-30 * g.normal(size=(300, 20))),
    "constant": lambda g: np.ones((100, 5)),
    "three rows": lambda g: g.normal(size=(3, 5)),
    "coarse smooth images": lambda g: np.round(
        4 * ndimage.gaussian_filter(g.normal(size=(1500, 20, 20)), (0, 2, 2)), 1
    ),
    "digits as images": lambda g: datasets.load_digits().images / 16,
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_independent_rows_pass(g, kind):
    x = g.permutation(ORDINARY[kind](g))
    cut = 2 * len(x) // 3
    assert evidence(x[:cut], other=x[cut:]) == [NO_EVIDENCE] * 2


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_real_tables_pass_in_any_order(g, name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    for order in np.arange(len(y)), np.argsort(x[:, 2]):
        assert evidence(x[order], y[order]) == [NO_EVIDENCE]
    train, test = np.array_split(g.permutation(len(y)), 2)
    assert evidence(x[train], y[train], x[test], y[test]) == [NO_EVIDENCE] * 2


def shifted(images):
    side = images.shape[1]
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.concatenate([padded[:, i : i + side, j : j + side] for i, j in np.ndindex(3, 3)])


AUGMENTATIONS = {
    "flips and shifts": lambda x: shifted(np.r_[x, x[:, :, ::-1]]),
    "shifts": shifted,
    "flips": lambda x: np.r_[x, x[:, :, ::-1]],
    "turns": lambda x: np.r_[x, np.rot90(x, axes=(1, 2))],
}


@pytest.mark.parametrize("augment", AUGMENTATIONS)
@pytest.mark.parametrize("stored", ["floats", "bytes", "flat floats", "flat bytes"])
@pytest.mark.parametrize("shape", [(16, 16, 1), (14, 14, 3)])
def test_augmented_images(g, augment, stored, shape):
    images = g.integers(256, size=(40, *shape), dtype="u1") if "bytes" in stored else None
    x = g.permutation(AUGMENTATIONS[augment](g.random((40, *shape)) if images is None else images))
    (found,) = evidence(x.reshape(len(x), -1) if "flat" in stored else x)
    assert "in another place" in found.dependent


@pytest.mark.parametrize(("length", "stride"), [(6, 1), (10, 5), (50, 1), (64, 32)])
@pytest.mark.parametrize("decimals", [2, 10])
def test_overlapping_windows(g, length, stride, decimals):
    walks = g.normal(size=(20, length + 30 * stride)).cumsum(axis=1).round(decimals)
    x = sliding_window_view(walks, length, 1)[:, ::stride].reshape(-1, length)
    assert "in another place" in evidence(g.permutation(x))[0].dependent
    assert evidence(x, natural_repeats=True) == [NO_EVIDENCE]


def smote(g, x, count):
    neighbours = spatial.KDTree(x).query(x, range(2, min(7, len(x) + 1)))[1]
    first = g.integers(len(x), size=count)
    second = neighbours[first, g.integers(neighbours.shape[1], size=count)]
    return np.r_[x, x[first] + g.random((count, 1)) * (x[second] - x[first])]


@pytest.mark.parametrize(
    ("rows", "columns", "made"), [(50, 20, 950), (50, 4, 950), (8, 20, 2000), (1000, 30, 200)]
)
@pytest.mark.parametrize("decimals", [2, 3, 10])
def test_smote(g, rows, columns, made, decimals):
    x = smote(g, g.normal(size=(rows, columns)), made).round(decimals + (columns == 4))
    # Categories beside them are copied, and not interpolated.
    x = np.c_[x, g.integers(3, size=len(x))] if columns == 20 else x
    for vouched in False, True:
        assert "on the line" in evidence(x, natural_repeats=vouched)[0].dependent


def test_test_rows_that_were_made_from_training_rows(g):
    images, rows = g.random((60, 12, 12)), g.normal(size=(200, 20))
    for x, other in (images, images[:, ::-1]), (rows, smote(g, rows, 100)[200:]):
        own, found = evidence(x, other=other)
        assert own == NO_EVIDENCE
        assert found.dependent.startswith("many test points")


def test_clean_test_rows_beside_augmented_training_rows(g):
    own, found = evidence(shifted(g.random((40, 12, 12, 1))), other=g.random((50, 12, 12, 1)))
    assert own.dependent
    assert not found.dependent


@pytest.mark.parametrize(
    ("columns", "copied", "fresh", "noise"),
    [
        (300, 300, 0, 0.02),
        (300, 300, 0, 0.7),
        (300, 20, 0, 0.02),
        (300, 80, 220, 0.02),
        (5, 200, 0, 0.02),
    ],
)
def test_noisy_copies_of_training_rows(g, columns, copied, fresh, noise):
    x = g.normal(size=(300, columns))
    other = np.r_[
        x[:copied] + g.normal(0, noise, (copied, columns)), g.normal(size=(fresh, columns))
    ]
    assert "lie nearer" in evidence(x, other=other)[1].dependent


def test_noisy_copies_where_some_training_rows_have_them_too(g):
    x = g.normal(size=(300, 100))
    noisy = x + g.normal(0, 0.02, (2, *x.shape))
    assert "lie nearer" in evidence(np.r_[x, noisy[0, :60]], other=noisy[1])[1].dependent


def test_one_rescaled_column_among_thousands(g):
    x, other = np.float32(g.normal(size=(2, 200, 3000)))
    other[:, 1234] += 3
    assert "column 1234" in evidence(x, other=other)[1].other_law


def test_training_rows_that_were_standardised_anew(g):
    x = g.normal(size=(200, 50))
    assert "lie nearer" in evidence(x, other=3 * x + 1)[1].dependent


def test_training_rows_that_were_repeated_do_not_make_fresh_ones_near(g):
    x = g.normal(size=(600, 2))
    assert evidence(x[:300].repeat(8, axis=0), other=x[300:]) == [NO_EVIDENCE] * 2


OTHER_LAWS = {
    "bytes": lambda x, y: 255 * x[:8],
    "standardised": lambda x, y: (x - x.mean(0)) / (x.std(0) + 1),
    "one column in other units": lambda x, y: x * np.where(np.arange(64) == 20, 2, 1),
    "another order": lambda x, y: x[:, ::-1],
    "one class": lambda x, y: x[y == 3],
    "another mix": lambda x, y: x[(y < 5) | (np.arange(len(y)) % 4 == 0)],
}


@pytest.mark.parametrize("change", OTHER_LAWS)
def test_another_law_of_digits(g, change):
    x, y = datasets.load_digits(return_X_y=True)
    train, test = np.array_split(g.permutation(len(y)), 2)
    found = evidence(x[train], y[train], OTHER_LAWS[change](x[test], y[test]))[1]
    assert "another law" in found.other_law
    assert not found.dependent


def test_another_law_that_no_single_column_shows(g):
    x, other = g.normal(size=(2, 2000, 100))
    w, mixing = g.normal(size=100), g.normal(size=(100, 100))
    assert evidence(x, x @ w > 0, other[(other @ w > 0) | (g.random(2000) < 0.3)])[1].other_law
    mixing /= np.linalg.norm(mixing, axis=0)
    assert evidence(x @ mixing, other=(other @ mixing)[:, ::-1])[1].other_law
    assert "shares" in evidence(x, None, other, g.random(2000) < 0.7)[1].other_law


@pytest.mark.parametrize("counts", [(3, 10, 20, 100), (0, 5, 5, 9), (40, 40, 40, 5000)])
def test_the_tail_is_fishers(counts):
    hits, drawn, marked, total = counts
    exact = stats.hypergeom.sf(hits - 1, total, marked, drawn)
    assert np.exp(exchangeable._log_tail(*counts)) == pytest.approx(exact, rel=1e-8)


def test_false_alarms_are_no_commoner_than_stated(g, monkeypatch):
    """At a level that a simulation can reach, with ties, and with sets of unequal sizes."""
    monkeypatch.setattr(exchangeable, "FALSE_ALARM", 0.1)
    alarms = np.zeros(2)
    for _ in range(100):
        x = np.c_[g.normal(size=(200, 2)), g.integers(3, size=200)]
        cut = g.integers(30, 190)
        sets = sketch([as_inputs("x", x[:cut]), as_inputs("x", x[cut:])])
        alarms += (
            bool(exchangeable.other_law(*sets, x[:cut, 2])),
            exchangeable.too_near(*sets, np.zeros(200, bool)),
        )
    assert (alarms <= 10).all()


@pytest.mark.parametrize("size", [100, 3001])
def test_the_nearest_point_is_among_the_neighbours(g, size):
    pool, probes = np.float32(g.normal(size=(size, 8))), np.float32(g.normal(size=(50, 8)))
    found = nearest(probes, pool, 16)
    assert (found == spatial.KDTree(pool).query(probes)[1][:, None]).any(axis=1).all()
    assert found.max() < size
