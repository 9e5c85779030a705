"""The shape of each layer's eigenvalues, after Martin and Mahoney. They need no data."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from uc_jax.graph.affine import Diagonal
from uc_jax.measures.context import Context
from uc_jax.measures.measure import Measure, NotApplicable, PerLayer, Value
from uc_jax.measures.norms import LAYERS
from uc_jax.networks.matrices import layer_names

_LEAST_EIGENVALUES, _LEAST_TAIL = 10, 5
# How many entries are held in float64 at once, and how many tails are fitted at once.
_BLOCK, _TAILS = 2**20, 32
NO_SPECTRUM = NotApplicable("its spectrum was not asked for")


class PowerLaw(NamedTuple):
    """A fit's exponent, the size of its tail, and its Kolmogorov-Smirnov distance from that."""

    alpha: float
    tail: int
    distance: float


@dataclasses.dataclass(frozen=True, eq=False)
class Spectrum:
    """A matrix's singular values, in falling order. Those below 1e-6 of the largest are 0."""

    values: np.ndarray

    @property
    def largest(self) -> float:
        return float(self.values[0])

    @property
    def eigenvalues(self) -> np.ndarray:
        """The nonzero eigenvalues of KᵀK, in rising order, divided by the largest."""
        if not self.largest:
            raise NotApplicable("its kernel is 0")
        return (self.values[self.values > 0][::-1] / self.largest) ** 2

    @functools.cached_property
    def fit(self) -> PowerLaw:
        """Clauset, Shalizi and Newman's fit: the tail that is nearest to its own power law."""
        if (size := len(logs := np.log(self.eigenvalues))) < _LEAST_EIGENVALUES:
            raise NotApplicable(f"it has fewer than {_LEAST_EIGENVALUES} eigenvalues")
        starts = np.flatnonzero(logs[: size - _LEAST_TAIL + 1] < -1e-5)
        fits: list[tuple[float, float, int]] = []
        for start in np.split(starts, range(_TAILS, len(starts), _TAILS)) if len(starts) else ():
            # A row is one tail. The entries before it repeat its first, and so change nothing.
            tails, counts = np.maximum(logs[start[0] :] - logs[start, None], 0), size - start
            ranks = np.maximum(np.arange(start[0], size) - start[:, None], 0)
            slopes = counts / tails.sum(axis=1)
            excess = ranks / counts[:, None] + np.expm1(-slopes[:, None] * tails)
            distances = np.maximum(-excess.min(axis=1), excess.max(axis=1) + 1 / counts)
            fits += zip(distances.tolist(), slopes.tolist(), counts.tolist(), strict=True)
        if not fits:
            raise NotApplicable("its eigenvalues are all equal")
        distance, slope, count = min(fits)
        return PowerLaw(1 + slope, count, distance)


class Layer(NamedTuple):
    """A layer's name in the user's model, its array and that one's shape, and any spectrum."""

    name: str
    array: str
    shape: tuple[int, ...]
    note: str
    spectrum: Spectrum | NotApplicable


def blocks(array: np.ndarray, less: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """An array, or its difference from another, in float64 and a few rows at a time."""
    width = array.size // len(array)
    rows = max(_BLOCK // width, width)
    for i in range(0, len(array), rows):
        block = array[i : i + rows].astype(float)
        yield block if less is None else block - less[i : i + rows].astype(float)


def spectrum_of(matrix: np.ndarray, less: np.ndarray | None = None) -> Spectrum:
    """That of a matrix, or of its difference from another, from the smaller Gram matrix.

    That is float64: in float32, singular values below 1e-3 of the largest would be noise.
    """
    tall = [x.T if len(x) < x.shape[1] else x for x in (matrix, less) if x is not None]
    # Only the squares of float64 can overflow.
    scale = max(matrix.max(), -matrix.min()) if matrix.itemsize > 4 and matrix.any() else 1
    scaled = (x if scale == 1 else x / scale for x in blocks(*tall))
    squares = np.linalg.eigvalsh(functools.reduce(operator.iadd, (x.T @ x for x in scaled)))[::-1]
    return Spectrum(scale * np.sqrt(np.where(squares > 1e-12 * squares[0], squares, 0)))


def _exponent(spectrum: Spectrum) -> Value:
    alpha, count, _ = spectrum.fit
    return Value(alpha, f"from the top {count}", uncertainty=(alpha - 1) / math.sqrt(count))


READERS: dict[str, Callable[[Spectrum], Value]] = {
    "stable_rank": lambda spectrum: Value(spectrum.eigenvalues.sum()),
    "power_law_alpha": _exponent,
}


def over_layers(
    read: Callable[[Spectrum], Value],
    spectra: Sequence[Spectrum | NotApplicable],
    first_uses: Sequence[bool],
) -> PerLayer:
    """Each layer's value, and their mean over the distinct matrices."""

    def of_layer(spectrum: Spectrum | NotApplicable) -> Value | NotApplicable:
        try:
            return read(spectrum) if isinstance(spectrum, Spectrum) else spectrum
        except NotApplicable as missing:
            return NotApplicable(missing.reason)

    layers = [*map(of_layer, spectra)]
    distinct = list(itertools.compress(layers, first_uses))
    if not (found := [x for x in distinct if isinstance(x, Value)]):
        return PerLayer(layers, NotApplicable("no layer has a value"))
    error = math.hypot(*(x.uncertainty for x in found)) / len(found)
    note = f"the mean of {len(found)} of {len(distinct)} matrices"
    return PerLayer(layers, Value(float(np.mean([x.value for x in found])), note, error))


def _spectra(context: Context) -> list[Spectrum | NotApplicable]:
    return [
        NotApplicable("it only scales")
        if isinstance(layer, Diagonal)
        else spectrum_of(layer.kernel.reshape(-1, layer.kernel.shape[-1]))
        for layer in context.graph.layers
    ]


def _each_layer(name: str, context: Context) -> PerLayer:
    return over_layers(READERS[name], context.cached(_spectra), list(context.graph.first_uses))


def layers_of(context: Context, *, with_spectra: bool) -> tuple[Layer, ...]:
    """The layers of a network's graph. One that is folded from several arrays has its kernel's."""
    layers, weights = context.graph.layers, context.classifier.weights
    arrays = [
        max(x.weights, key=lambda name: np.size(weights.get(name, 0)), default="") for x in layers
    ]
    names = layer_names([array or f"layer{i}" for i, array in enumerate(arrays, 1)])
    spectra = context.cached(_spectra) if with_spectra else [NO_SPECTRUM] * len(layers)
    shapes = {name: np.shape(x) for name, x in weights.items()}
    return tuple(
        Layer(name, array, shapes.get(array, layer.kernel.shape), layer.describe(), spectrum)
        for name, array, layer, spectrum in zip(names, arrays, layers, spectra, strict=True)
    )


SPECTRA = {
    name: Measure(
        name,
        functools.partial(_each_layer, name),
        formula=f"{formula}. It is the mean over matrices, beside `layer1_{name}` and so on",
        cost="all singular values of each kernel",
        needs=needs,
        source="Martin and Mahoney 2021",
    )
    for name, formula, needs in [
        (
            "stable_rank",
            "the sum of a kernel's squared singular values over the largest, where a "
            "convolution's is a (taps × in, out) matrix",
            LAYERS,
        ),
        (
            "power_law_alpha",
            r"the exponent of the density $\lambda^{-\alpha}$ that fits the largest of those "
            f"squares, at least {_LEAST_TAIL}: the tail with the least Kolmogorov-Smirnov distance",
            f"a kernel of rank {_LEAST_EIGENVALUES} or more",
        ),
    ]
}
