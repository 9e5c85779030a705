import jax
import numpy as np
import pytest
from scipy import signal

from uc_jax import InputError, data
from uc_jax.data import images

GENERATOR = np.random.default_rng(0)


def test_an_image_has_the_same_features_in_any_company():
    x = GENERATOR.random((700, 9, 12, 2))
    x[0] = 0
    features = data.scattering_features(x)
    np.testing.assert_allclose(data.scattering_features(x[-2:]), features[-2:], atol=1e-6)
    np.testing.assert_allclose(data.scattering_features(255 * x[-2:]), features[-2:], atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(features[1:], axis=1), 1, rtol=1e-4)
    assert not features[0].any()
    with pytest.raises(InputError, match=r"shape \(784,\)"):
        data.scattering_features(np.zeros((2, 784)))


def test_the_separable_wavelets_are_morlets_convolutions():
    x, (down, across) = GENERATOR.random((13, 15), np.float32), np.mgrid[-6:7, -6:7]
    envelope = np.exp(-(down**2 + across**2) / 2 / 0.8**2)
    with jax.default_matmul_precision("highest"):
        moduli = images._moduli(x, 0.8, 2, 6, 1).swapaxes(0, 1)
    for angle, found in zip(np.arange(6) * np.pi / 6, moduli, strict=True):
        wave = np.exp(2j * (down * np.cos(angle) + across * np.sin(angle)))
        wavelet = envelope * (wave - np.average(wave, weights=envelope)) / envelope.sum()
        np.testing.assert_allclose(found, abs(signal.convolve2d(x, wavelet, "same")), atol=1e-6)


@pytest.mark.parametrize("channels", [1, 2])
def test_channels_may_come_first(channels):
    x = GENERATOR.random((3, 9, 12, channels))
    assert images.is_image((channels, 9, 12))
    first = data.scattering_features(x.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(first, data.scattering_features(x))


def test_images_on_the_device_stay_there_and_get_the_same_features():
    x = GENERATOR.random((700, 9, 12, 2), np.float32)
    on_device = jax.device_put(x)
    with jax.transfer_guard_device_to_host("disallow"):
        features, few = images.scattering_on_device([on_device, on_device[:3]])
    assert isinstance(features, jax.Array)
    np.testing.assert_array_equal(features, data.scattering_features(x))
    np.testing.assert_array_equal(few, features[:3])
