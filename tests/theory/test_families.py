"""Every tail, radius and sample size, against mpmath and against each other."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from uc_jax import InputError, theory


def chernoff(log_mgf, epsilon, high):
    """min over λ of log_mgf(λ) - λε, by golden section: the step that the closed forms skip."""
    low, high, ratio = mp.mpf(0), mp.mpf(high), (mp.sqrt(5) - 1) / 2
    for _ in range(60):
        a, b = high - ratio * (high - low), low + ratio * (high - low)
        nearer = log_mgf(a) - a * epsilon < log_mgf(b) - b * epsilon
        low, high = (low, b) if nearer else (a, high)
    return log_mgf(low) - low * epsilon


def hoeffding(events, width=1):
    return lambda n, e: events * mp.exp(n * chernoff(lambda t: (t * width) ** 2 / 8, e, 9 * e))


def poisson(sign, mean):
    def log_mgf(t):
        return mean * (mp.expm1(sign * t) - sign * t)

    return lambda n, e: mp.exp(n * chernoff(log_mgf, e * mean, 9 * e))


def bernstein(n, e, variance=0.03, width=2):
    """The sub-gamma bound, at the λ that gives Bernstein's form."""
    lam = e / (variance + width * e / 3)
    return 2 * mp.exp(n * (lam**2 * variance / (2 * (1 - width * lam / 3)) - lam * e))


def mill(n, e, std=3):
    t = e * mp.sqrt(n) / std
    return 2 * mp.npdf(t) * mp.quad(lambda u: (1 + u / t) * mp.exp(-t * u - u * u / 2), [0, 1, 40])


def vc(n, e, d=7):
    """Massart's bound is a minimum over λ too, and McDiarmid's inequality does the rest."""
    log_growth = min(n * mp.log(2), mp.log((mp.e * n / d) ** d)) if n >= d else n * mp.log(2)
    massart = mp.sqrt(-4 * chernoff(lambda t: t**2 / 2, mp.sqrt(log_growth / n), 2))
    return hoeffding(1)(n, e - massart) if e > massart else 1


class Family(NamedTuple):
    name: str
    oracle: object
    middle: tuple = ()
    options: tuple = ()

    def function(self, kind):
        whole = functools.partial(getattr(theory, f"{self.name}_{kind}"), **dict(self.options))
        return lambda first, last: whole(first, *self.middle, last)


def family(name, oracle, *middle, **options):
    label = "-".join([name, *(["one_sided"] if "two_sided" in options else [])])
    return pytest.param(Family(name, oracle, middle, tuple(options.items())), id=label)


FAMILIES = pytest.mark.parametrize(
    "bound",
    [
        family("chebyshev", lambda n, e: mp.mpf(0.25) / n / e**2, variance=0.25),
        family("hoeffding", hoeffding(2, 3), width=3),
        family("hoeffding", hoeffding(1), two_sided=False),
        family("bernoulli", hoeffding(2)),
        family("mcdiarmid", hoeffding(2, 2), sensitivity=2),
        family("bernstein", bernstein, variance=0.03, width=2),
        family("mill", mill, std=3),
        family("mill", lambda n, e: mill(n, e, 1) / 2, two_sided=False),
        family("chernoff", hoeffding(1, 2), log_mgf=lambda lam: 5 * lam + lam**2 / 2),
        family("chernoff_upper", poisson(1, 0.25), mean=0.25),
        family("chernoff_lower", poisson(-1, 0.25), mean=0.25),
        family("finite_class", hoeffding(2 * 1000), 1000),
        family("bit_count", hoeffding(2**12), 12, two_sided=False),
        family("countable_class", hoeffding(2 * 64), 1 / 64),
        family("vc", vc, 7),
    ],
)
N, DELTA = np.array(list(itertools.product([1e3, 5e4, 1e9], [0.3, 1e-3, 1e-12, 1e-30]))).T


def single(values):
    return np.asarray(values, np.float32)


def precision(bound):
    """The general Chernoff bound calls a JAX function, so it has only float32."""
    return 1e-5 if bound.name == "chernoff" else 1e-9


@FAMILIES
def test_the_tail_at_the_radius_is_delta_by_mpmath(bound):
    radii = bound.function("radius")(N, DELTA)
    with mp.workdps(28):
        exact = [float(bound.oracle(mp.mpf(n), mp.mpf(e))) for n, e in zip(N, radii, strict=True)]
    np.testing.assert_allclose(np.log(exact), np.log(DELTA), rtol=precision(bound))
    np.testing.assert_allclose(bound.function("tail")(N, radii), exact, rtol=3 * precision(bound))


@FAMILIES
def test_the_sample_size_is_the_least_that_is_enough(bound):
    generator = np.random.default_rng(0)
    epsilon, delta = generator.uniform(0.05, 0.9, len(N)), 10 ** generator.uniform(-7, -1, len(N))
    n, tail = bound.function("sample_size")(epsilon, delta), bound.function("tail")
    assert np.array_equal(n, np.round(n))
    assert np.all(tail(n, epsilon) <= delta * (1 + precision(bound)))
    assert np.all(tail(n - 1, epsilon) > delta * (1 - precision(bound)))


@FAMILIES
def test_a_radius_falls_with_n_and_with_delta_and_a_tail_is_a_probability(bound):
    generator = np.random.default_rng(1)
    n = np.sort(np.round(10 ** generator.uniform(0, 9, 40)))[:, None]
    delta = np.sort(10 ** generator.uniform(-30, -0.01, 30))
    radii = bound.function("radius")(n, delta)
    assert radii.shape == (40, 30)
    assert np.all(np.diff(radii, axis=0) <= 0)
    assert np.all(np.diff(radii, axis=1) <= 0)
    tails = bound.function("tail")(n, np.append(0, np.geomspace(1e-6, 1e3, 29)))
    assert np.all(tails[:, 0] == 1)
    assert np.all(np.diff(tails, axis=1) <= 0)
    assert np.all(tails >= 0)


@FAMILIES
def test_traced_float32_is_right_to_1e_5_has_true_slopes_and_gives_nan_for_bad_arguments(bound):
    n, delta = single(N), single(DELTA)
    radii = single(bound.function("radius")(n, delta))
    cases = {"radius": (n, delta), "tail": (n, radii), "sample_size": (radii, delta)}
    bad = {
        "radius": [(0.5, 0.1), (9, 0), (9, 1), (9, math.nan), (math.nan, 0.1), (math.inf, 0.1)],
        "tail": [(0.5, 0.1), (-1, 0), (9, -1), (9, math.nan), (math.nan, 0.1), (math.nan, 9)],
        "sample_size": [(0, 0.1), (-1, 0.1), (0.1, 0), (0.1, 1), (math.nan, 0.1), (9, math.nan)],
    }
    for kind, (first, last) in cases.items():
        function = bound.function(kind)
        given = np.hstack([[first, last], single(bad[kind]).T])
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(function, argnums=1)))(*given)
        assert values.dtype == np.float32
        assert np.isnan(values[len(N) :]).all(), kind
        values, slopes, exact = values[: len(N)], slopes[: len(N)], function(first, last)
        fits = exact < 1e38
        if kind == "sample_size":
            assert np.all((abs(values - exact) <= 1 + 1e-5 * exact)[fits])
            assert np.all(np.asarray(slopes)[fits] < 0)
            continue
        # At 1e-30, one rounding of ε moves the VC tail by 1e-5 already.
        loose = (bound.name, kind) == ("vc", "tail")
        # So does a GPU's float32 logarithm move Mill's.
        loose |= (bound.name, kind, jax.default_backend()) == ("mill", "tail", "gpu")
        np.testing.assert_allclose(values, exact, rtol=3e-5 if loose else 1e-5, err_msg=kind)
        step = 1e-2 if kind == "radius" else 1e-3 if bound.name == "chernoff" else 1e-6
        up, down = (np.log(function(first, np.float64(last) * math.exp(s))) for s in (step, -step))
        by_differences = (up - down) / (2 * step) * exact / last
        fits = (abs(by_differences) > 1e-37) & (abs(by_differences) < 1e37)
        np.testing.assert_allclose(slopes[fits], by_differences[fits], rtol=5e-3, err_msg=kind)


@FAMILIES
@pytest.mark.parametrize(
    ("kind", "first", "last", "name"),
    [
        ("radius", 0, 0.1, "n"),
        ("radius", [5, math.nan], 0.1, "n"),
        ("radius", "10", 0.1, "n"),
        ("radius", 10, 1, "delta"),
        ("radius", 10, jnp.zeros, "delta"),
        ("tail", 10, -0.1, "epsilon"),
        ("sample_size", 0, 0.1, "epsilon"),
        ("sample_size", 0.1, math.nan, "delta"),
    ],
)
def test_a_bad_concrete_argument_is_named(bound, kind, first, last, name):
    with pytest.raises(InputError, match=f"^{name} must be"):
        bound.function(kind)(first, last)


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(InputError, match=r"n \(2,\), delta \(3,\)"):
        theory.hoeffding_radius([10, 20], [0.1, 0.2, 0.3])


def test_int32_does_not_overflow_and_a_concrete_delta_may_be_below_float32():
    traced = jax.jit(lambda n: theory.vc_radius(n, n // 10, 1e-60))(jnp.int32(2_000_000_000))
    assert float(traced) == pytest.approx(theory.vc_radius(2e9, 2e8, 1e-60), rel=1e-6)
    radius = jax.jit(lambda n: theory.chebyshev_radius(n, 0.25, variance=n))(jnp.int32(50_000))
    assert float(radius) == pytest.approx(2)


def test_concrete_jax_arrays_give_jax_arrays_rounded_to_the_safe_side():
    n = np.arange(1, 200)
    radii = theory.hoeffding_radius(jnp.asarray(n), 0.05)
    assert isinstance(radii, jax.Array)
    excess = np.float64(radii) / theory.hoeffding_radius(n, 0.05) - 1
    assert 0 <= excess.min() <= excess.max() < 2e-7
