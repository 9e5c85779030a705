"""Certificates from norms and from counting, with the constants of docs/certificates.md.

Sizes are natural logarithms until the end, since a deep network's overflow.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uc_jax import theory
from uc_jax.bounds.augmented import Augmented
from uc_jax.graph.affine import Dense
from uc_jax.graph.chain import Chain
from uc_jax.measures import NotApplicable
from uc_jax.measures.sample import Sample

# Radii and margins are rounded to whole powers of 1.05, and a radius of 0 to the lowest of them.
_LOG_RATIO = math.log(1.05)
_LOWEST_POWER = -2000
_MARGIN_POWERS = 300
# Far more than float64 loses in a norm, a margin or a sum.
_SLACK = 1e-9


class Curve(NamedTuple):
    """The logarithm of a certificate's uncapped size at each margin. All hold at once."""

    margins: np.ndarray
    log_sizes: np.ndarray


class _OnGrid(NamedTuple):
    """Logarithms rounded to a grid, and the nats that a union bound over the grid charges."""

    log: np.ndarray
    charge: np.ndarray

    @classmethod
    def at(cls, powers: np.ndarray) -> "_OnGrid":
        return cls(powers * _LOG_RATIO, np.log(1.5 * (abs(powers) + 1) * (abs(powers) + 2)))

    @classmethod
    def up(cls, logs: np.ndarray) -> "_OnGrid":
        return cls.at(np.maximum(np.ceil((logs + _SLACK) / _LOG_RATIO), _LOWEST_POWER))


class Perturbed(NamedTuple):
    """All that `pac_bayes` needs of a network, under the names that `Augmented` has for it.

    Attributes:
        depth: the most layers on one path.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    spectral: np.ndarray
    distance: np.ndarray
    depth: int
    log_output: Callable[[np.ndarray, float], float]


class MarginData(NamedTuple):
    """A network, a sample and a grid of margins: what each certificate is computed from.

    At each margin, `ramp` is the mean ramp loss, `share` the share of points with no more margin,
    and `charge` is ln(1/δ) plus the union bound's cost of choosing that margin.
    `net` is an `Augmented` chain or, for `pac_bayes` alone, `Perturbed`.
    """

    net: Any
    sample: Sample
    n: int
    delta: float
    log_data_norm: float
    log_kappa: float
    log_margins: np.ndarray
    ramp: np.ndarray
    share: np.ndarray
    charge: np.ndarray

    @classmethod
    def of(cls, net: Augmented | Perturbed, sample: Sample, delta: float) -> "MarginData":
        ordered, n = np.sort(sample.margins), len(sample.margins)
        # Past the largest margin, a certificate that is below 1 only grows.
        top = ordered[-1] if ordered[-1] > 0 else -ordered[0] or 1.0
        grid = _OnGrid.at(
            math.ceil(math.log(top) / _LOG_RATIO) + np.arange(1.0 - _MARGIN_POWERS, 1)
        )
        margins = np.exp(grid.log)
        below = np.searchsorted(ordered, margins * (1 + _SLACK), side="right")
        gained = np.append(0, np.cumsum(np.maximum(ordered, 0)))[below] / margins
        return cls(
            net,
            sample,
            n,
            delta,
            log_data_norm=math.log(sample.squares.sum() + n) / 2,
            log_kappa=math.log(2) / 2 if sample.outputs > 1 else 0.0,
            log_margins=grid.log,
            ramp=np.maximum(below - gained, 0) / n,
            share=below / n,
            charge=grid.charge - math.log(delta),
        )


def _over_margins(log_sizes: Callable[[MarginData], np.ndarray]) -> Callable[[MarginData], Curve]:
    @functools.wraps(log_sizes)
    def curve(data: MarginData) -> Curve:
        with np.errstate(divide="ignore", over="ignore"):
            return Curve(np.exp(data.log_margins), log_sizes(data) + _SLACK)

    return curve


def vc_dimension_bound(units: Sequence[int], weights: Sequence[int]) -> float:
    """Bounds the VC dimension of a one-output ReLU network, by its layers' units and weights."""
    weighted = 2 * math.e * sum(depth * count for depth, count in enumerate(units, 1))
    return len(units) + np.cumsum(weights).sum() * math.log2(2 * weighted * math.log2(weighted))


def _require_relu(chain: Chain, free: Sequence[str]) -> None:
    """Allows one ReLU or leaky ReLU after each hidden layer, beside steps of the `free` kinds."""
    for index, link in enumerate(chain.links, 1):
        bent = [step for step in link if step.kind not in free]
        allowed = index < len(chain.links) and bent and bent[0].kind == "hinge"
        if others := bent[1:] if allowed else bent:
            raise NotApplicable(
                f"it allows one ReLU or leaky ReLU between layers, not {others[0].name}"
            )


def _margin_bound(data: MarginData, log_complexity: np.ndarray, charge: float) -> np.ndarray:
    """ln of ramp loss + 2·Rademacher complexity + 3·sqrt(Λ/(2n)), where Λ sums the charges."""
    rest = data.ramp + 3 * np.sqrt((data.charge + charge) / (2 * data.n))
    return np.logaddexp(np.log(rest), math.log(2) + log_complexity)


@_over_margins
def covering(data: MarginData) -> np.ndarray:
    net = data.net
    s, b = _OnGrid.up(np.log(net.spectral)), _OnGrid.up(np.log(net.distance_2_1))
    spread = s.log.sum() + 1.5 * special.logsumexp((b.log - s.log) / 1.5)
    width = max(net.inputs.max(), net.outputs.max())
    fixed = math.log(2 * math.log(2 * width**2)) / 2 + data.log_kappa + data.log_data_norm
    # The logarithm of 3C/n. From 0 on the result is vacuous, and Dudley's integral is empty.
    ratio = math.log(3 / data.n) + fixed + spread - data.log_margins
    complexity = math.log(4) + ratio + np.log1p(np.maximum(-ratio, 0))
    return _margin_bound(data, complexity, s.charge.sum() + b.charge.sum())


@_over_margins
def pac_bayes(data: MarginData) -> np.ndarray:
    net, n, depth = data.net, data.n, data.net.depth
    s = _OnGrid.up(np.log(net.spectral))
    radius = _OnGrid.up(np.log(np.hypot(data.sample.radius, 1)))
    room = data.log_margins - math.log(2) - data.log_kappa - net.log_output(s.log, radius.log)
    # expm1(log1p(x)/L) is x/L to the last digit long before x underflows.
    exact = np.log(np.expm1(np.logaddexp(0, room) / depth))
    log_eta = np.where(room < -100, room - math.log(depth), exact)
    t = np.sqrt(net.inputs) + np.sqrt(net.outputs) + math.sqrt(2 * math.log(2 * len(s.log)))
    moved = np.logaddexp.reduce(2 * (np.log(net.distance * t) - s.log))
    rest = math.log(4 * math.sqrt(n)) + data.charge + s.charge.sum() + radius.charge
    log_budget = np.logaddexp(moved - math.log(2) - 2 * log_eta, np.log(rest)) - math.log(n)
    # The inverse never passes 1. Pinsker's larger form shows how far from useful it is.
    pinsker = np.logaddexp(np.log(data.share), (log_budget - math.log(2)) / 2)
    if log_budget.min() > math.log(math.log(100)):
        # kl(q, 0.99) is at most ln 100 for q below 0.99.
        return pinsker
    limit = theory.kl_inverse(data.share, np.exp(log_budget + _SLACK))
    return np.where(limit < 0.99, np.log(limit), pinsker)


@_over_margins
def two_layers(data: MarginData) -> np.ndarray:
    net, sample = data.net, data.sample
    a, b = _OnGrid.up(np.log(net.frobenius[1])), _OnGrid.up(np.log(net.distance[0]))
    at_reference = math.log(sample.reference_squares.sum() + data.n) / 2
    hidden = np.logaddexp(math.log(2) + b.log + data.log_data_norm, at_reference)
    fixed = math.log(math.sqrt(2) * _vector_factor(sample) / data.n)
    units = 2 * theory.log_binomial(2 * net.outputs[0], net.outputs[0])
    return _margin_bound(
        data, fixed + a.log + hidden - data.log_margins, a.charge + b.charge + units
    )


@_over_margins
def frobenius(data: MarginData) -> np.ndarray:
    net, sample = data.net, data.sample
    _require_relu(net.chain, ("linear",))
    product = _OnGrid.up(np.log(net.frobenius).sum())
    peeling = 1 + math.sqrt(2 * len(net.frobenius) * math.log(2) + 2 * (sample.outputs > 1))
    fixed = math.log(_vector_factor(sample) * peeling / data.n) + data.log_data_norm
    return _margin_bound(data, fixed + product.log - data.log_margins, float(product.charge))


def _vector_factor(sample: Sample) -> float:
    return 2 * math.sqrt(sample.outputs) if sample.outputs > 1 else 1.0


def vc(data: MarginData) -> Curve:
    chain, sample, delta = data.net.chain, data.sample, data.delta
    _require_relu(chain, ("linear", "shift"))
    if sample.outputs > 2:
        raise NotApplicable(f"it is for two classes, not {sample.outputs}")
    units, weights = [], [layer.kernel_entries + layer.outputs for layer in chain.layers]
    for layer, link in zip(chain.layers[:-1], chain.links, strict=False):
        values = [np.zeros((1, layer.outputs))]
        for step in link:
            values.append(step.apply(values[-1]))
        units.append(max(value.size for value in values))
    # Only the difference of two logits decides the class.
    if isinstance(chain.layers[-1], Dense):
        weights[-1] = chain.layers[-1].inputs + 1
    radius = theory.vc_radius(len(sample.margins), vc_dimension_bound([*units, 1], weights), delta)
    return Curve(np.zeros(1), np.log([np.mean(sample.margins <= 0) + radius]) + _SLACK)
