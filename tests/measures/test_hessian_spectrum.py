"""Stochastic Lanczos quadrature against dense Hessians in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

from uc_jax import InputError, bounds, cli, figures, measures
from uc_jax._jax import float64
from uc_jax.experiments.sweep.asked import Asked
from uc_jax.measures import hessian_products, hessian_spectrum
from uc_jax.runs.measuring import Wanted

NAME, GENERATOR = "hessian_spectrum", np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.normal(size=shape).astype(np.float32)


X, Y, W = normal(50, 8), GENERATOR.integers(3, size=50), [normal(8, 12) / 2, normal(12, 3)]
SIZE = 8 * 12 + 12 * 3


def network(w, x):
    return jnp.tanh(x @ w[0]) @ w[1]


def cross_entropy(outputs):
    return -jax.nn.log_softmax(outputs)[np.arange(len(Y)), Y].mean()


def dense(loss, function=network, w=W, x=X):
    with float64():
        flat, tree = ravel_pytree([np.float64(array) for array in w])
        hessian = jax.hessian(lambda v: loss(function(tree(v), np.float64(x))))
        return np.array(jax.jit(hessian)(flat))


def spectrum(settings, function=network, w=W, x=X, y=Y, **options):
    return bounds.report(function, w, x, y, measures=[NAME + settings], batch_size=32, **options)


def probes(count, size=SIZE):
    generator = np.random.default_rng(
        np.asarray(jax.random.bits(jax.random.key(0, impl="philox4x32"), (4,), "uint32")).tolist()
    )
    return np.array([generator.choice([-1, 1], size) for _ in range(count)]) / np.sqrt(size)


def assert_has_the_probes_moments(report, hessian, powers=range(6)):
    table = report.results[NAME].details
    values, vectors = np.linalg.eigh(hessian)
    shares = ((probes(table["probe"].nunique(), len(values)) @ vectors) ** 2).mean(axis=0)
    for k in powers:
        error = table["weight"] @ table["node"] ** k - shares @ values**k
        assert abs(error) <= 1e-4 * shares @ abs(values) ** k


@pytest.fixture(scope="module")
def exact():
    return dense(cross_entropy)


@pytest.fixture(scope="module")
def found():
    return spectrum(":steps=60:probes=30")


def test_the_moments_and_the_extremes_are_the_dense_hessians(found, exact):
    assert_has_the_probes_moments(found, exact)
    values = np.linalg.eigvalsh(exact)
    assert found[NAME].value == pytest.approx(values[-1], rel=1e-5)
    assert found[f"{NAME}_least"].value == pytest.approx(values[0], rel=1e-4)
    each = SIZE * np.einsum("pi,ij,pj->p", probes(30), exact, probes(30))
    trace = found.results[f"{NAME}_trace"]
    assert trace.value == pytest.approx(each.mean(), rel=1e-4)
    variance = 2 * (np.sum(exact**2) - np.sum(np.diag(exact) ** 2))
    assert 0.9 < trace.uncertainty / np.sqrt(variance / 30) < 1.3
    assert abs(trace.value - values.sum()) < 4 * trace.uncertainty


def test_the_distribution_function_is_the_dense_hessians(found, exact):
    table, (values, vectors) = found.results[NAME].details, np.linalg.eigh(exact)
    ours = [table["weight"][table["node"] <= x].sum() for x in (values[1:] + values[:-1]) / 2]
    shares = ((probes(30) @ vectors) ** 2).mean(axis=0)
    # By Chebyshev, Markov and Stieltjes, a rule errs by no more than its largest weight.
    most = table.groupby("probe")["weight"].max().sum()
    assert abs(ours - shares.cumsum()[:-1]).max() <= most < 0.15
    distance = abs(ours - np.arange(1, SIZE) / SIZE) @ np.diff(values)
    assert distance < 0.01 * np.ptp(values)
    mass = found.results[f"{NAME}_negative_mass"]
    assert mass.value == pytest.approx(np.mean(values < -1e-3 * abs(values).max()), abs=0.05)


def test_with_little_memory_the_points_stream_and_ghosts_leave_the_density(
    found, exact, monkeypatch
):
    for module in hessian_products, hessian_spectrum:
        monkeypatch.setattr(module, "spare_bytes", lambda: 4 * SIZE * 20)
    report = spectrum(":steps=60:probes=3")
    assert "not reorthogonalised" in report[NAME].note
    assert_has_the_probes_moments(report, exact)
    assert report[NAME].value == pytest.approx(found[NAME].value, rel=1e-4)


@pytest.mark.slow
def test_probes_in_uneven_passes_give_the_same_extremes_and_no_copies(exact, monkeypatch):
    monkeypatch.setattr(hessian_spectrum, "spare_bytes", lambda: 4 * SIZE * 140)
    report = spectrum(":steps=58:probes=3")
    assert_has_the_probes_moments(report, exact)
    nodes = report.results[NAME].details["node"]
    assert len(nodes) == 3 * 58
    np.testing.assert_allclose(nodes[-5:], np.linalg.eigvalsh(exact)[-5:], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0, 1, 1e-12])
def test_an_exhausted_krylov_space_gives_only_true_eigenvalues(scale):
    # Six weights, and three distinct eigenvalues.
    x = scale * np.diag(np.float32([1, 1, 2, 2, 3, 3]))
    report = spectrum("", lambda w, x: x @ w, normal(6), x, normal(6), loss="squared")
    table, values = report.results[NAME].details, scale**2 * np.array([1, 4, 9]) / 3
    assert len(table) == 8 * len(np.unique(values))
    np.testing.assert_allclose(table["node"], np.tile(np.unique(values), 8), rtol=1e-5)
    np.testing.assert_allclose(table["weight"], 1 / len(table), rtol=1e-4)
    assert report[f"{NAME}_negative_mass"].value == 0
    assert NAME in figures.figures_of(report)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "hamming"])
def test_it_takes_the_other_losses(loss):
    y = np.eye(3)[Y] + (loss == "squared") * X[:, :3]
    smooth = {
        "squared": lambda z: ((z - y) ** 2).mean(),
        "hamming": lambda z: (jax.nn.softplus(z) - y * z).mean(),
    }
    assert_has_the_probes_moments(spectrum(":steps=5", y=y, loss=loss), dense(smooth[loss]))


@pytest.mark.slow
@pytest.mark.parametrize("padding", [0, 1])
def test_convolutions_pooling_and_running_statistics(padding):
    def convolutional(w, x):
        layout, pads = ("NHWC", "HWIO", "NHWC"), [(0, 0), (padding, 1), (0, padding), (0, 0)]
        x = lax.conv_general_dilated(x, w[0], (1, 2), [(1, 0), (2, 1)], None, (2, 1), layout)
        x = lax.reduce_window(jnp.tanh(x), -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), pads)
        return x.mean(axis=(1, 2)) @ w[1]

    x, w = normal(50, 9, 8, 2), [normal(2, 3, 2, 4) / 3, normal(4, 3)]
    report = spectrum(
        ":steps=5",
        lambda p, x: convolutional(p["w"], x - p["running_mean"]),
        {"w": w, "running_mean": np.float32(1)},
        x,
    )
    assert_has_the_probes_moments(report, dense(cross_entropy, convolutional, w, x - 1))


def test_it_is_computed_only_when_named():
    assert NAME not in [x.name for x in (*measures.ALL, *Wanted.of(None).built_in)]
    assert [x.name for x in Wanted.of([NAME]).built_in] == [NAME]


@pytest.mark.slow
def test_a_sweep_keeps_the_plain_name_and_measures_again_under_other_settings():
    first, same, other, plain = (
        Asked([NAME + x], (), (), None) for x in (":steps=2", ":steps=2", ":steps=3", "")
    )
    row = first.added_to({"status": "ok"}, lambda: measures.Context(network, W, X, Y))
    assert first.names == [*row["measures"]] == [NAME]
    assert [len(x.lacking(row)) for x in (same, other, plain)] == [0, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (":steps=0", "steps"),
        (":steps=2.5", "steps"),
        (":probes=many", "must be a number"),
        (":step=3", "it has steps, probes"),
    ],
)
def test_unusable_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        spectrum(settings)


@pytest.mark.whole
def test_the_command_stores_the_quadrature_and_shows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y)
    np.savez("w.npz", a=W[0], b=W[1])
    (tmp_path / "net.py").write_text(
        "import jax\nf = lambda w, x: jax.nn.tanh(x @ w['a']) @ w['b']"
    )
    flags = ["bounds", "--data=data.npz", "--params=w.npz", "--model=net.py:f", "--out=out"]
    assert cli.main([*flags, f"--measures={NAME}:steps=7:probes=1,train_error"]) == 0
    table = pd.read_csv(f"out/{NAME}.csv")
    assert (len(table), table["weight"].sum()) == pytest.approx((7, 1))
    assert f'id="{NAME}_trace"' in (tmp_path / "out/report.html").read_text()
    assert cli.main([*flags, "--measures=train_error"]) == 0
    assert not list(tmp_path.glob(f"out/{NAME}.*"))
