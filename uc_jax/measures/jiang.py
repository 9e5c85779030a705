"""The measures of Jiang et al. (2020), as Dziugaite et al. (2020) define them.

Each is first a value v, taken here in logarithms. Its row is sqrt(v/n), or for a name that starts
with `log_` the logarithm of that.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy import special

from uc_jax.graph import propagation
from uc_jax.measures import flatness
from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import Measure, NotApplicable, Value, joined
from uc_jax.measures.norms import (
    ALL_LAYERS,
    PATH_NORMS,
    SVD,
    layer_norm,
    require_all_weights,
    zero_reference_note,
)
from uc_jax.measures.parameters import COST
from uc_jax.measures.thresholds import FLOOR

_SOURCE = "Jiang et al. 2020; Dziugaite et al. 2020"
Log = Callable[[Context], float]


def _kernels(context: Context, moved: bool) -> list[np.ndarray]:
    """Each layer's kernel, or its change. A convolution's counts once, whatever its positions."""
    require_all_weights(context)
    own = [layer.kernel for layer in context.graph.layers]
    starts = (context.references[index].kernel for index in context.graph.listed)
    return [x - start for x, start in zip(own, starts, strict=True)] if moved else own


def _distinct(context: Context, moved: bool) -> list[np.ndarray]:
    return list(itertools.compress(_kernels(context, moved), context.graph.first_uses))


def _frobenius(context: Context, moved: bool) -> np.ndarray:
    return np.log([np.sum(np.square(kernel)) for kernel in _kernels(context, moved)])


def _logs(context: Context, norm: str, moved: bool = False) -> np.ndarray:
    """ln of each layer's squared `spec` or `fro` norm."""
    if norm == "fro":
        return context.cached(_frobenius, moved)
    require_all_weights(context)
    return 2 * np.log(layer_norm(context, "distance_spectral" if moved else "spectral"))


@once
def _margin(context: Context) -> float:
    """ln g²."""
    if (margin := float(np.quantile(context.margins, 0.1))) <= 0:
        raise NotApplicable(f"the margins' 10th percentile is not positive: {margin:.3g}")
    return 2 * math.log(margin)


def _count(context: Context) -> int:
    return sum(kernel.size for kernel in _distinct(context, False))


def _total(norm: str, moved: bool, context: Context) -> float:
    return special.logsumexp(_logs(context, norm, moved)[context.graph.first_uses])


def _product(norm: str, over_margin: bool, context: Context) -> float:
    return _logs(context, norm).sum() - (_margin(context) if over_margin else 0)


def _balanced_sum(norm: str, over_margin: bool, context: Context) -> float:
    depth = len(context.graph.layers)
    return math.log(depth) + _product(norm, over_margin, context) / depth


def _over_spectral(moved: bool, context: Context) -> np.ndarray:
    if np.isneginf(spectral := _logs(context, "spec")).any():
        raise NotApplicable(f"the norm of layer {spectral.argmin() + 1} is 0")
    return _logs(context, "fro", moved) - spectral


def _ranks(context: Context) -> float:
    return special.logsumexp(_over_spectral(False, context)[context.graph.first_uses])


def _main(moved: bool, context: Context) -> float:
    return _product("spec", True, context) + special.logsumexp(_over_spectral(moved, context))


def _path(over_margin: bool, context: Context) -> float:
    margin = _margin(context) if over_margin else 0
    return 2 * float(propagation.log_path_norm(context.graph, 2)) - margin


def _row(name: str, log: Log, context: Context) -> Value:
    with np.errstate(divide="ignore", over="ignore"):
        half = (log(context) - math.log(context.n)) / 2
        value = half if name.startswith("log_") else np.exp(half)
    return Value(value, _reference_note(name, context))


def _reference_note(name: str, context: Context) -> str:
    from_start = any(word in name for word in ("init", "dist", "mag_orig"))
    return zero_reference_note(context) if from_start else ""


def _flatness(context: Context, sigma: float) -> float:
    return sigma**-2


def _pac_bayes(moved: bool, context: Context, sigma: float) -> float:
    squares = np.exp(_total("fro", moved, context))
    return squares / (4 * sigma**2) + math.log(context.n / sigma) + 10


def _magnitude_aware(moved: bool, context: Context, sigma: float) -> float:
    count = _count(context)
    prior = FLOOR**2 + (sigma**2 + 1) * np.exp(_total("fro", moved, context)) / count
    own = sum(np.log(FLOOR**2 + (sigma * move) ** 2).sum() for move in _distinct(context, True))
    return (count * math.log(prior) - own) / 4 + math.log(context.n / sigma) + 10


def _noisy_row(name: str, formula: Callable[[Context, float], float], context: Context) -> Value:
    if "flatness" not in name:
        require_all_weights(context)
    found = flatness.noise_scale(context, relative="mag" in name, folded=True)
    # The standard error of ln σ is half that of 1/σ².
    with np.errstate(divide="ignore"):
        values = [formula(context, found.size * math.exp(x * found.error / 2)) for x in (-1, 0, 1)]
    if min(values) < 0:
        raise NotApplicable(f"at σ = {found.size:.3g} it is the root of a negative number")
    low, value, high = np.sqrt(np.divide(values, context.n))
    raised = "" if context.has_classes else f", which raises {found.raised}"
    note = joined(f"at σ = {found.size:.3g}{raised}", _reference_note(name, context))
    return Value(value, note, uncertainty=abs(high - low) / 2)


def _measure(name: str, compute: Callable[[Context], Value], v: str, **about: str) -> Measure:
    formula = r"$(v - \ln n)/2$" if name.startswith("log_") else r"$\sqrt{v/n}$"
    about = {"cost": SVD if "spec" in name else COST, "needs": ALL_LAYERS} | about
    texts = {"formula": f"{formula} for $v = {v}$", "source": _SOURCE}
    return Measure(f"jiang_{name}", compute, kind="measure", **texts, **about)


def _exact(name: str, log: Log, v: str, **about: str) -> Measure:
    return _measure(name, functools.partial(_row, name, log), v, **about)


def _products_and_sums(norm: str, symbol: str, over_margin: bool) -> list[Measure]:
    ending = norm + "_over_margin" * over_margin
    product = rf"\sum_i \ln {symbol}_i^2" + r" - \ln m^2" * over_margin
    return [
        _exact(f"log_prod_of_{ending}", functools.partial(_product, norm, over_margin), product),
        _exact(
            f"log_sum_of_{ending}",
            functools.partial(_balanced_sum, norm, over_margin),
            rf"\ln L + ({product})/L",
        ),
    ]


def _noisy(name: str, formula: Callable[[Context, float], float], v: str) -> Measure:
    needs = "" if "flatness" in name else ALL_LAYERS
    compute = functools.partial(_noisy_row, name, formula)
    return _measure(name, compute, v, cost=flatness.COST, needs=needs)


_MAIN = r"\sum_i \ln s_i^2 - \ln m^2 + \ln \sum_i {}/s_i^2"
_PAC_BAYES = r"\sum_i {}/(4\sigma^2) + \ln(n/\sigma) + 10"
_MAGNITUDE = (
    r"\frac14 \sum_j \ln \frac{{10^{{-6}} + (\sigma'^2 + 1) \sum_i {}/N}}"
    r"{{10^{{-6}} + \sigma'^2 (w_j - w^0_j)^2}} + \ln(n/\sigma') + 10"
)
_PATH = {"cost": PATH_NORMS[1].cost, "needs": PATH_NORMS[1].needs}
_SQUARES = {False: "f_i^2", True: "d_i^2"}
_ENDINGS = {False: "orig", True: "init"}

#: The measures of Jiang et al. (2020) that Dziugaite et al. (2020) compare.
JIANG = (
    _exact("params", lambda context: math.log(_count(context)), "N"),
    _exact("inverse_margin", lambda x: -_margin(x), "1/m^2", cost="a forward pass", needs=""),
    *(
        measure
        for norm, symbol in [("spec", "s"), ("fro", "f")]
        for over_margin in (False, True)
        for measure in _products_and_sums(norm, symbol, over_margin)
    ),
    _exact("fro_over_spec", _ranks, r"\sum_i f_i^2/s_i^2"),
    *(
        _exact(f"log_spec_{end}_main", functools.partial(_main, x), _MAIN.format(_SQUARES[x]))
        for x, end in _ENDINGS.items()
    ),
    _exact("param_norm", functools.partial(_total, "fro", False), r"\sum_i f_i^2"),
    _exact("fro_dist", functools.partial(_total, "fro", True), r"\sum_i d_i^2"),
    _exact(
        "dist_spec_init",
        functools.partial(_total, "spec", True),
        r"\sum_i \lVert\Delta_i\rVert_2^2",
    ),
    _exact("path_norm", functools.partial(_path, False), "p^2", **_PATH),
    _exact("path_norm_over_margin", functools.partial(_path, True), "p^2/m^2", **_PATH),
    _noisy("pacbayes_flatness", _flatness, r"1/\sigma^2"),
    _noisy("pacbayes_mag_flatness", _flatness, r"1/\sigma'^2"),
    *(
        _noisy(f"pacbayes_{kind}{end}", functools.partial(formula, x), v.format(_SQUARES[x]))
        for kind, formula, v in [
            ("", _pac_bayes, _PAC_BAYES),
            ("mag_", _magnitude_aware, _MAGNITUDE),
        ]
        for x, end in _ENDINGS.items()
    ),
)
