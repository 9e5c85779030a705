"""Norms of each layer's matrix, their products and sums, path norms and a Lipschitz constant."""

import functools
import math

import numpy as np

from uc_jax.graph import propagation
from uc_jax.graph.steps import Step
from uc_jax.measures import operators
from uc_jax.measures.context import Context
from uc_jax.measures.measure import Measure, PerLayer, Value, joined
from uc_jax.measures.parameters import COST, JIANG

LAYERS = "a layer"
ALL_LAYERS = "no weights in an opaque node"
LIPSCHITZ = "a Lipschitz constant at every node"
SVD = "the top singular value of each layer"
_ZERO = "the reference is zero"
# Each norm's matrix, its function, and its formula.
_NORMS = {
    "spectral": ("trained", operators.spectral, r"\lVert K_i\rVert_2"),
    "frobenius": ("trained", operators.frobenius, r"\lVert K_i\rVert_F"),
    "norm_2_1": ("trained", operators.norm_2_1, r"\lVert K_i\rVert_{2,1}"),
    "distance_spectral": ("moved", operators.spectral, r"\lVert\Delta_i\rVert_2"),
    "distance_frobenius": ("moved", operators.frobenius, r"\lVert\Delta_i\rVert_F"),
    "distance_2_1": ("moved", operators.norm_2_1, r"\lVert\Delta_i\rVert_{2,1}"),
    "init_spectral": ("initial", operators.spectral, r"\lVert K^0_i\rVert_2"),
}


def layer_norm(context: Context, name: str) -> np.ndarray:
    """One of the norms in `_NORMS` for each layer."""
    return context.cached(_norms, name, tuple(context.graph.listed))


def all_spectral(context: Context) -> np.ndarray:
    """The spectral norm of each of the graph's `maps`, which include the layers."""
    return context.cached(_norms, "spectral", tuple(range(len(context.graph.maps))))


def _norms(context: Context, name: str, maps: tuple[int, ...]) -> np.ndarray:
    matrix, norm, _ = _NORMS[name]
    each = context.tracked(f"{name} norms", maps, len(maps)) if "spectral" in name else maps
    return np.array([context.cached(norm_of_layer, index, matrix, norm) for index in each])


def norm_of_layer(context: Context, index: int, matrix: str, norm: operators.Norm) -> float:
    layer = context.graph.maps[index]
    if matrix == "trained":
        return norm(layer)
    start = context.references[index]
    if matrix == "initial":
        return norm(start)
    if not start.kernel.any():
        return context.cached(norm_of_layer, index, "trained", norm)
    return norm(operators.difference(layer, start))


def zero_reference_note(context: Context) -> str:
    """Says which layers are measured from zero, for want of initial weights."""
    if context.init_params is None:
        return _ZERO
    layers = [str(i) for i, layer in enumerate(context.graph.layers, 1) if layer.closed_over]
    where = f" in layer {', '.join(layers)}, which uses arrays from outside params"
    return _ZERO + where if layers else ""


def _each_layer(name: str, context: Context) -> PerLayer:
    values = []
    for layer, value in zip(context.graph.layers, layer_norm(context, name), strict=True):
        from_zero = context.init_params is None or layer.closed_over
        note = _ZERO if from_zero and _NORMS[name][0] != "trained" else ""
        about = [layer.describe() * (name == "spectral"), f"from {layer.name!r}" * bool(layer.name)]
        values.append(Value(value, joined(", ".join(filter(None, about)), note)))
    return PerLayer(values)


def require_all_weights(context: Context) -> None:
    """Refuses weights inside an opaque node, which a sum over the layers would silently omit."""
    context.graph.refuse(
        lambda node: isinstance(node.op, Step) and bool(node.op.weights),
        "some weights are in no layer, but in {}",
    )


def _norms_of_all_weights(context: Context, name: str) -> np.ndarray:
    require_all_weights(context)
    return layer_norm(context, name)


def _over_layers(way: str, name: str, context: Context) -> Value:
    norms = _norms_of_all_weights(context, name)
    # A product bounds the composed function, so each use of a matrix is a factor of it.
    with np.errstate(divide="ignore"):
        own = norms if way == "product" else norms[context.graph.first_uses].sum()
        value = np.log(own).sum()
    zero = f"the norm of layer {norms.argmin() + 1} is 0" if value == -math.inf else ""
    return Value(value, joined(zero, zero_reference_note(context) if "distance" in name else ""))


def _kernel_distance(context: Context) -> Value:
    distances = _norms_of_all_weights(context, "distance_frobenius")
    distance = math.hypot(*distances[context.graph.first_uses])
    return Value(distance, zero_reference_note(context))


def _log_path_norm(power: int, context: Context) -> float:
    return float(propagation.log_path_norm(context.graph, power))


def _log_lipschitz(context: Context) -> float:
    propagation.require_lipschitz(context.graph)
    return float(propagation.log_lipschitz(context.graph, all_spectral(context)))


LAYER_NORMS = {
    name: Measure(
        name,
        functools.partial(_each_layer, name),
        formula=f"${formula}$, in the rows `layer1_{name}` and so on",
        cost=SVD if "spectral" in name else COST,
        needs=LAYERS,
        source=JIANG,
    )
    for name, (_, _, formula) in _NORMS.items()
}
OVER_LAYERS = tuple(
    Measure(
        f"log_{way}_{name}",
        functools.partial(_over_layers, way, name),
        formula=rf"$\ln {sign}_i {formula}$",
        cost=LAYER_NORMS[name].cost,
        needs=ALL_LAYERS,
    )
    for name, (matrix, _, formula) in _NORMS.items()
    if matrix != "initial"
    for way, sign in [("product", r"\prod"), ("sum", r"\sum")]
)
KERNEL_DISTANCE = Measure(
    "kernel_distance",
    _kernel_distance,
    formula=r"$\sqrt{\sum_i \lVert\Delta_i\rVert_F^2}$, which leaves out the biases",
    cost=COST,
    needs=ALL_LAYERS,
    source=JIANG,
)
PATH_NORMS = tuple(
    Measure(
        f"log_path_norm_{power}",
        functools.partial(_log_path_norm, power),
        formula=rf"$\ln$ of the $\ell_{power}$ norm of the weights' products along all paths from "
        "an input or a bias to an output. Max pooling counts as a sum",
        cost="a forward pass of one point",
        needs="no normalisation but BatchNorm, and no attention, gate or opaque node",
        source="Neyshabur, Tomioka and Srebro 2015",
    )
    for power in (1, 2)
)
LOG_LIPSCHITZ = Measure(
    "log_lipschitz",
    _log_lipschitz,
    formula=r"$\ln$ of an upper limit on the function's Lipschitz constant in the $\ell_2$ norm. "
    "Constants multiply along a path, and add at a sum",
    cost=SVD,
    needs=LIPSCHITZ,
)
