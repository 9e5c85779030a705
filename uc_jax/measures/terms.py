"""The three terms of the paper's Figure 4, as measures of a graph of layers.

The `log_` functions give a term without its B/(γ√n), from NumPy's or JAX's arrays with an entry for
each layer. A layer's `gains` entry is ln of the product of the other layers' spectral norms, or
of what stands for it in a graph, so no formula divides by a norm that may be 0.
"""

import functools
import math

import numpy as np

from uc_jax.graph.affine import Array
from uc_jax.graph.chain import require_two_layers
from uc_jax.graph.propagation import log_gains, log_sum, require_lipschitz, safe_log
from uc_jax.measures import operators
from uc_jax.measures.context import Context
from uc_jax.measures.measure import Measure, NotApplicable, Value, joined
from uc_jax.measures.norms import (
    LIPSCHITZ,
    SVD,
    all_spectral,
    layer_norm,
    norm_of_layer,
    zero_reference_note,
)

_SCALE = r"\frac{B}{\gamma\sqrt n}"
_TERMS = {
    "covering": {
        "formula": rf"${_SCALE} "
        r"\big(\sum_i (g_i \lVert\Delta_i\rVert_{2,1})^{2/3}\big)^{3/2}$",
        "needs": LIPSCHITZ,
        "source": "Bartlett, Foster and Telgarsky 2017",
    },
    "pac_bayes": {
        "formula": rf"${_SCALE} L \sqrt h \sqrt{{\sum_i g_i^2 \lVert\Delta_i\rVert_F^2}}$",
        "needs": f"{LIPSCHITZ}, and a hidden layer",
        "source": "after Neyshabur, Bhojanapalli and Srebro 2018",
    },
    "rademacher": {
        "formula": rf"${_SCALE} \lVert K_2\rVert_F "
        r"(\lVert\Delta_1\rVert_F + \lVert K^0_1\rVert_2)$",
        "needs": "two layers with a ReLU between them",
        "source": "after Neyshabur, Li, Bhojanapalli, LeCun and Srebro 2019",
    },
}


def log_covering(gains: Array, distance_2_1: Array) -> Array:
    return log_sum(gains + safe_log(distance_2_1), power=2 / 3)


def log_pac_bayes(gains: Array, distance: Array, width: int) -> Array:
    shape = math.log(len(distance) * math.sqrt(width))
    return log_sum(gains + safe_log(distance), power=2) + shape


def log_rademacher(frobenius: Array, distance: Array, first_init_spectral: Array) -> Array:
    return safe_log(frobenius[1]) + safe_log(distance[0] + first_init_spectral)


def term_value(
    name: str, context: Context, *, margin: float | None = None, data_radius: float | None = None
) -> Value:
    """A term at this margin and data radius, which by default are the context's."""
    require_lipschitz(context.graph)
    if name == "rademacher":
        require_two_layers(context.graph)
    if name == "pac_bayes" and len(context.graph.layers) == 1:
        raise NotApplicable("there is no hidden layer")
    margin = margin or context.margin
    size = float(context.cached(_log_size, name))
    radius = data_radius or max(math.sqrt(context.squared_lengths.max()), 1e-300)
    log = size + math.log(radius / (margin * math.sqrt(context.n)))
    overflow = "past float64: see log10" * (log >= 709)
    note = joined(f"at γ = {margin:.3g}", zero_reference_note(context), overflow)
    value = math.nan if overflow else math.exp(log)
    return Value(value, note, log10=log / math.log(10), margin=margin)


def _log_size(context: Context, name: str) -> np.ndarray:
    if name == "rademacher":
        start = context.cached(norm_of_layer, 0, "initial", operators.spectral)
        own, moved = (layer_norm(context, x) for x in ("frobenius", "distance_frobenius"))
        return log_rademacher(own, moved, start)
    gains = log_gains(context.graph, all_spectral(context))
    if name == "covering":
        return log_covering(gains, layer_norm(context, "distance_2_1"))
    hidden = [layer.outputs for layer in context.graph.layers[:-1]]
    return log_pac_bayes(gains, layer_norm(context, "distance_frobenius"), max(hidden))


TERMS = {
    name: Measure(
        f"{name}_term",
        functools.partial(term_value, name),
        kind="term",
        cost=f"a forward pass, and {SVD}",
        **about,
    )
    for name, about in _TERMS.items()
}
