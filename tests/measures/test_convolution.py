import jax
import numpy as np
import pytest

from uc_jax import InputError, bounds
from uc_jax.graph.conv import Axis, Conv
from uc_jax.measures import convolution, operators


def jacobian(kernel, size, strides, padding):
    """XLA's convolution of every basis image."""
    count = size[0] * size[1] * kernel.shape[2]
    images = np.eye(count, dtype=np.float32).reshape(count, *size, -1)
    layout = "NHWC", "HWIO", "NHWC"
    result = jax.lax.conv_general_dilated(
        images, kernel, strides, padding, dimension_numbers=layout, precision="highest"
    )
    return np.asarray(result, np.float64).reshape(count, -1)


def random_case(seed):
    generator = np.random.default_rng(seed)
    taps, strides = generator.integers(1, 6, 2), generator.integers(1, 4, 2).tolist()
    size = (taps + generator.choice([0, 1, 3, 20], 2)).tolist()
    padding = ["SAME", "VALID", generator.integers(0, 3, (2, 2)).tolist()][seed % 3]
    # A kernel of one sign is the worst for the circular bound.
    kernel = generator.normal(seed % 2 * 3, 1, (*taps, *generator.integers(1, 4, 2)))
    return np.float32(kernel), size, strides, padding


@pytest.mark.parametrize("seed", range(36))
def test_never_under_the_jacobians_norm_and_within_one_and_a_half(seed, monkeypatch):
    case = random_case(seed)
    exact = np.linalg.norm(jacobian(*case), 2)
    assert exact <= bounds.conv_operator_norm(*case) <= exact * (1 + 1e-9)
    monkeypatch.setattr(convolution, "_CHEAP", 0)
    assert exact <= bounds.conv_operator_norm(*case) <= 1.5 * exact


def test_a_peak_between_the_sampled_frequencies_is_covered():
    for frequency in np.linspace(0.3, 2.8, 7):
        taps = np.cos(frequency * np.arange(4))
        toeplitz = sum(tap * np.eye(403, 400, -shift) for shift, tap in enumerate(taps))
        found = bounds.conv_operator_norm(taps.reshape(4, 1, 1, 1), (403, 300), padding="valid")
        assert 1 <= found / np.linalg.norm(toeplitz, 2) < 1.01


def test_the_all_ones_kernel_against_its_eigenvalue():
    exact = (1 + 2 * np.cos(np.pi / 29)) ** 2
    assert bounds.conv_operator_norm(np.ones((3, 3, 1, 1)), (28, 28), padding=1) == pytest.approx(
        exact
    )
    assert bounds.conv_operator_norm(np.zeros((3, 3, 1, 1)), (28, 28)) == 0


def any_layer(seed):
    """Of rank 1 to 3, with groups, dilation, cropping and transposition, and XLA's matrix."""
    generator = np.random.default_rng(seed)
    rank, groups, axes = seed % 3 + 1, int(generator.integers(1, 3)), []
    while len(axes) < rank:
        low, high = [1, 1, 1, -1, -1, 1, 1], [[40, 10, 5][rank - 1], 5, 4, 4, 4, 3, 4]
        axis = Axis(*generator.integers(low, high).tolist())
        axes += [axis] * (0 < axis.outputs <= [200, 14, 6][rank - 1])
    shape = (
        *(axis.taps for axis in axes),
        generator.integers(1, 3),
        groups * generator.integers(1, 3),
    )
    kernel = np.float32(generator.normal(seed % 2 * 3, 1, shape))
    layer = Conv(kernel=np.float64(kernel), bias=np.zeros(1), axes=tuple(axes), groups=groups)
    basis = np.eye(layer.inputs, dtype=np.float32).reshape(
        -1, *(x.size for x in axes), layer.channels
    )
    _, _, strides, before, after, dilation, upsampling = zip(*axes, strict=True)
    spatial = "DHW"[:rank]
    numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    padding = list(zip(before, after, strict=True))
    images = jax.lax.conv_general_dilated(
        basis, kernel, strides, padding, upsampling, dilation, numbers, groups, precision="highest"
    )
    return layer, np.asarray(images, np.float64).reshape(layer.inputs, -1)


@pytest.mark.parametrize("seed", range(45))
def test_any_convolution_is_its_jacobian_in_every_norm(seed):
    layer, matrix = any_layer(seed)
    np.testing.assert_allclose(layer.linear(np.eye(layer.inputs)), matrix, atol=1e-12)
    np.testing.assert_allclose(layer.adjoint().linear(np.eye(layer.outputs)), matrix.T, atol=1e-12)
    exact = np.linalg.norm(matrix, 2), np.linalg.norm(matrix), np.linalg.norm(matrix, axis=0).sum()
    found = [norm(layer) for norm in (operators.spectral, operators.frobenius, operators.norm_2_1)]
    assert found[0] >= exact[0] * (1 - 1e-14)
    np.testing.assert_allclose(found[layer.taps == 1 :], exact[layer.taps == 1 :])
    # The bound by frequencies alone, which a large layer gets.
    axes = [convolution._Frequencies(axis) for axis in layer.axes]
    assert convolution._upper(layer.by_group(), axes) >= exact[0]


@pytest.mark.parametrize("kept", [0, 2**24], ids=["each frequency", "interpolated"])
@pytest.mark.parametrize("shape", [(3, 3, 4, 6), (2, 4, 5, 3)])
def test_the_largest_block_is_that_of_numpys_fourier_transform(shape, kept, monkeypatch):
    monkeypatch.setattr(convolution, "_KEPT_ENTRIES", kept)
    kernel, sizes = np.random.default_rng(0).normal(size=shape), (13, 12)
    axes = [*map(convolution._Frequencies, map(Axis, sizes, shape))]
    blocks = np.fft.fft2(kernel, sizes, axes=(0, 1))
    found = convolution._upper(kernel[:, :, None], axes)
    assert found == pytest.approx(np.linalg.norm(blocks, 2, axis=(2, 3)).max(), rel=1e-9)


@pytest.mark.parametrize(("stride", "upsampling"), [(1, 2), (2, 3), (2, 2), (3, 1)])
def test_on_a_long_axis_the_frequencies_are_tight(stride, upsampling, monkeypatch):
    monkeypatch.setattr(convolution, "_CHEAP", 0)
    axes = (Axis(150, 5, stride, 1, 2, 1, upsampling),)
    layer = Conv(
        kernel=np.random.default_rng(0).normal(size=(5, 2, 2)), bias=np.zeros(1), axes=axes
    )
    exact = np.linalg.norm(layer.linear(np.eye(layer.inputs)), 2)
    assert exact <= operators.spectral(layer) <= 1.01 * exact


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": np.ones((3, 3))}, "kernel must have shape"),
        ({"kernel": np.full((1, 1, 1, 1), np.nan)}, "finite"),
        ({"input_shape": (8, 8, 1)}, "input_shape"),
        ({"strides": 0}, "strides"),
        ({"padding": "CIRCULAR"}, "padding"),
        ({"padding": "VALID", "input_shape": (2, 8)}, "does not fit"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=message):
        bounds.conv_operator_norm(
            **{"kernel": np.ones((3, 3, 1, 1)), "input_shape": (8, 8)} | changes
        )
