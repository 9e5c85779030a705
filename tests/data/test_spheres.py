import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from uc_jax import InputError, data

KEY = jax.random.key(0)


def test_points_are_uniform_on_the_sphere_of_a_fair_label():
    x, y = data.sample_spheres(KEY, 5000, 3)
    radii = np.where(y, 1.2, 1.0)
    np.testing.assert_allclose(np.linalg.norm(x, axis=1), radii, rtol=1e-6)
    assert stats.binomtest(int(y.sum()), len(y)).pvalue > 1e-3
    # Archimedes: each coordinate of a uniform point on the 2-sphere is uniform.
    for label in 0, 1:
        for coordinate in (x / radii[:, None])[y == label].T:
            assert stats.kstest(coordinate, stats.uniform(-1, 2).cdf).pvalue > 1e-3
    assert len(np.unique(x, axis=0)) == len(x)


def test_a_smaller_sample_starts_a_larger_one():
    small, large = data.sample_spheres(KEY, 1100, 3), data.sample_spheres(KEY, 3000, 3)
    np.testing.assert_array_equal(small.x, large.split(1100)[0].x)


def test_the_bad_sample_keeps_directions_and_swaps_spheres():
    sample = data.sample_spheres(KEY, 50, 3, radii=(2, 5))
    bad = data.swap_spheres(sample, radii=(2, 5))
    np.testing.assert_array_equal(bad.y, 1 - sample.y)
    np.testing.assert_allclose(np.linalg.norm(bad.x, axis=1), np.where(bad.y, 5, 2), rtol=1e-6)
    np.testing.assert_allclose((bad.x * sample.x).sum(axis=1), 10, rtol=1e-6)


@pytest.mark.parametrize(
    ("m", "dim", "cause"), [(0, 3, "m must"), (5, 2.5, "input_dim"), (50_000, 10_000, "limit")]
)
def test_bad_sizes_are_refused(m, dim, cause):
    with pytest.raises(InputError, match=cause):
        data.sample_spheres(KEY, m, dim)


def test_a_sample_is_a_larger_ones_prefix_under_the_older_threefry_too():
    with jax.threefry_partitionable(False):
        few, many = (data.sample_spheres(jax.random.key(0), m, 2) for m in (5, 40_000))
    np.testing.assert_array_equal(few.x, many.x[:5])


@pytest.mark.parametrize("radii", [(1, 1.1), (1, 1.2), (300, 2)])
@pytest.mark.parametrize("stored", [np.float32, np.float16, lambda x: x.round(4)])
def test_the_bad_samples_radii_are_read_from_the_points(radii, stored):
    x, y = data.sample_spheres(KEY, 50, 3, radii=radii)
    bad = data.swap_spheres(data.Dataset(stored(x), y == 1))
    np.testing.assert_array_equal(bad.y, 1 - y)
    np.testing.assert_allclose(np.linalg.norm(bad.x, axis=1), np.take(radii, 1 - y), rtol=2e-3)


@pytest.mark.parametrize(
    ("change", "radii", "cause"),
    [
        (lambda x, y: (np.random.default_rng(0).normal(size=x.shape), y), None, "no sphere"),
        (lambda x, y: (x + 0.1, y), (1, 1.1), "no sphere"),
        (lambda x, y: (x, np.roll(y, 1)), None, "no sphere"),
        (lambda x, y: (x, y), (1, 1.2), "radius 1.1, and not at 1.2"),
        (lambda x, y: (x, 2 * y - 1), None, "labels 0 and 1"),
        (lambda x, y: (x[y == 0], y[y == 0]), None, "lacks a class"),
        (lambda x, y: (x / np.linalg.norm(x, axis=1)[:, None], y), None, "both classes"),
    ],
)
def test_points_on_no_two_spheres_have_no_bad_sample(change, radii, cause):
    sample = data.Dataset(*change(*data.sample_spheres(KEY, 50, 3, radii=(1, 1.1))))
    with pytest.raises(InputError, match=cause):
        data.swap_spheres(sample, radii=radii)


@pytest.fixture
def compiled_as_for_users():
    """Normal draws round otherwise without optimizations. A rare option keeps programs apart."""
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.numpy_rank_promotion("warn"):
        yield


@pytest.mark.usefixtures("compiled_as_for_users")
@pytest.mark.parametrize(("m", "dim"), [(1030, 3), (5, 272)])
def test_a_key_gives_the_same_points_under_jit_and_vmap_to_the_bit(m, dim):
    def both(key, outer):
        sample = data.sample_spheres(key, m, dim, radii=(1, outer))
        return sample, data.swap_spheres(sample, radii=(1, outer))

    keys, outer = jax.random.split(KEY), np.float32([1.2, 7])
    found = jax.tree.leaves(jax.device_get(jax.vmap(jax.jit(both))(keys, outer)))
    for index in 0, 1:
        on_host = jax.tree.leaves(both(keys[index], outer[index]))
        for ours, expected in zip(found, on_host, strict=True):
            np.testing.assert_array_equal(ours[index], expected, strict=True)


def test_the_points_and_the_bad_sample_differentiate_in_the_radii():
    def lengths(radii):
        sample = data.sample_spheres(KEY, 50, 3, radii=radii)
        return [jnp.linalg.norm(x, axis=1).sum() for x, _ in (sample, data.swap_spheres(sample))]

    counts = np.bincount(data.sample_spheres(KEY, 50, 3).y)
    found = jax.jit(jax.jacrev(lengths))(np.float32([2, 3]))
    np.testing.assert_allclose(found, [counts, counts[::-1]], rtol=1e-5)


def test_what_would_be_refused_gives_nan_when_it_is_traced():
    x, y = data.sample_spheres(KEY, 50, 3)
    swap = jax.jit(lambda x, y: data.swap_spheres(data.Dataset(x, y)).x)
    np.testing.assert_allclose(swap(x, y), data.swap_spheres(data.Dataset(x, y)).x, rtol=1e-6)
    unit = x / np.linalg.norm(x, axis=1)[:, None]
    for points in (x + 0.1, y), (x, 2 * y - 1), (unit, y), (unit, 0 * y):
        assert np.isnan(swap(*points)).all()
    assert np.isnan(jax.jit(lambda r: data.sample_spheres(KEY, 50, 3, radii=(r, r)).x)(-1.0)).all()
