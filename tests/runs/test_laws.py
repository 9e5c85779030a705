import jax
import numpy as np
import pytest

from uc_jax import data
from uc_jax._keys import identity_key
from uc_jax.runs.laws import PointDraw, Pool, Spheres

RADII = (1.0, 1.2)


@pytest.fixture(autouse=True)
def compiled_as_for_users():
    """Normal draws round otherwise without optimizations. A rare option keeps programs apart."""
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.numpy_rank_promotion("warn"):
        yield


@pytest.mark.parametrize(
    ("input_dim", "columns"), [(3, 3), (300, 300), *((x, 128) for x in (1, 7, 8, 32, 100, 128))]
)
def test_the_device_draws_the_points_of_sample_spheres_to_the_bit(input_dim, columns):
    """Stored runs depend on it. NumPy sums a short, a long and a very long row in three ways."""
    x, y = jax.device_get(
        PointDraw(Spheres(input_dim, RADII), 1030, ("any", 1)).on_device((2048, columns))
    )
    found = data.Dataset(x[:1030, :input_dim], y[:1030])
    expected = data.sample_spheres(identity_key("any", 1), 1030, input_dim, radii=RADII)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def test_the_bad_sample_is_that_of_swap_spheres():
    draw = PointDraw(spheres := Spheres(3, RADII), 100, ())
    found = jax.device_get(spheres.swapped(draw.on_device((2048, 3)))).split(100)[0]
    expected = data.swap_spheres(draw.on_host(), radii=RADII)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


POINTS = data.Dataset(np.ones((400, 3), np.float32), np.arange(400, dtype=np.int32) % 3)


@pytest.mark.parametrize("law", [Spheres(3, RADII), Pool(POINTS, 3)])
def test_on_the_device_the_same_noisy_points_are_padded_with_zeros(law):
    draw = PointDraw(law, 300, ("points",), 0.3, ("noise",))
    (x, y), expected = jax.device_get(draw.on_device((2048, 128))), draw.on_host()
    np.testing.assert_array_equal(x, np.pad(expected.x, [(0, 1748), (0, 125)]))
    np.testing.assert_array_equal(y, np.pad(expected.y, (0, 1748)))
    assert 0.2 < np.mean(expected.y != draw._replace(label_noise=0).on_host().y) < 0.4
