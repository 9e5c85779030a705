"""The shape of each layer's eigenvalues, after Martin and Mahoney. They need no data."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from uc_jax.graph.affine import Diagonal
from uc_jax.measures.context import Context
from uc_jax.measures.measure import Measure, NotApplicable, PerLayer, Value
from uc_jax.measures.norms import LAYERS

_LEAST_EIGENVALUES, _LEAST_TAIL = 10, 5


def _eigenvalues(context: Context, index: int) -> np.ndarray:
    """The nonzero eigenvalues of KᵀK, in rising order, divided by the largest."""
    layer = context.graph.layers[index]
    if isinstance(layer, Diagonal):
        raise NotApplicable("it only scales")
    if not (largest := abs(layer.kernel).max()):
        raise NotApplicable("its kernel is 0")
    matrix = layer.kernel.reshape(-1, layer.kernel.shape[-1]) / largest
    wide = min(matrix, matrix.T, key=len)
    values = np.linalg.eigvalsh(wide @ wide.T)
    return values[values > 1e-12 * values[-1]] / values[-1]


def _exponent(eigenvalues: np.ndarray) -> Value:
    """Clauset, Shalizi and Newman's fit: the tail that is nearest to its own power law."""
    if len(eigenvalues) < _LEAST_EIGENVALUES:
        raise NotApplicable(f"it has fewer than {_LEAST_EIGENVALUES} eigenvalues")
    logs, fits = np.log(eigenvalues), []
    for start in range(len(logs) - _LEAST_TAIL + 1):
        tail = logs[start:] - logs[start]
        if tail[-1] > 1e-5:
            excess = np.arange(len(tail)) / len(tail) + np.expm1(-tail / tail.mean())
            distance = max(-excess.min(), excess.max() + 1 / len(tail))
            fits.append((distance, 1 / tail.mean(), len(tail)))
    if not fits:
        raise NotApplicable("its eigenvalues are all equal")
    _, slope, count = min(fits)
    return Value(1 + slope, f"from the top {count}", uncertainty=slope / math.sqrt(count))


def _each_layer(read: Callable[[np.ndarray], Value], context: Context) -> PerLayer:
    def of_layer(index: int) -> Value | NotApplicable:
        try:
            return read(context.cached(_eigenvalues, index))
        except NotApplicable as missing:
            return NotApplicable(missing.reason)

    layers = [of_layer(index) for index in range(len(context.graph.layers))]
    distinct = list(itertools.compress(layers, context.graph.first_uses))
    if not (found := [x for x in distinct if isinstance(x, Value)]):
        return PerLayer(layers, NotApplicable("no layer has a value"))
    error = math.hypot(*(x.uncertainty for x in found)) / len(found)
    note = f"the mean of {len(found)} of {len(distinct)} matrices"
    return PerLayer(layers, Value(float(np.mean([x.value for x in found])), note, error))


SPECTRA = {
    name: Measure(
        name,
        functools.partial(_each_layer, read),
        formula=f"{formula}. It is the mean over matrices, beside `layer1_{name}` and so on",
        cost="all singular values of each kernel",
        needs=needs,
        source="Martin and Mahoney 2021",
    )
    for name, read, formula, needs in [
        (
            "stable_rank",
            lambda eigenvalues: Value(eigenvalues.sum()),
            "the sum of a kernel's squared singular values over the largest, where a "
            "convolution's is a (taps × in, out) matrix",
            LAYERS,
        ),
        (
            "power_law_alpha",
            _exponent,
            r"the exponent of the density $\lambda^{-\alpha}$ that fits the largest of those "
            f"squares, at least {_LEAST_TAIL}: the tail with the least Kolmogorov-Smirnov distance",
            f"a kernel of rank {_LEAST_EIGENVALUES} or more",
        ),
    ]
}
