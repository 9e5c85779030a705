"""The spectral density of the training loss's Hessian, by stochastic Lanczos quadrature."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import numpy as np
import pandas as pd

from uc_jax import _checks
from uc_jax._jax import jit
from uc_jax.measures import lanczos
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    differentiating,
    finite,
    smooth_note,
    weight_vector,
)
from uc_jax.measures.hessian_products import multiplier, spare_bytes
from uc_jax.measures.measure import Measure, Value, joined
from uc_jax.measures.thresholds import generator_of

# An eigenvalue counts as negative below this share of the largest size, since many are about 0.
_NEGATIVE = -1e-3
# The probes of one pass are stacked, and have all taken the same number of steps.
_STACKED = lanczos.Lanczos(0, 0, 0, 0, None)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Spectrum:
    """The measure, with its number of Lanczos `steps` from each of `probes` vectors of signs."""

    steps: int = 80
    probes: int = 8

    def __post_init__(self) -> None:
        _checks.whole("hessian_spectrum's steps", self.steps, 1, 2000)
        _checks.whole("hessian_spectrum's probes", self.probes, 1, 10_000)

    @differentiating()
    def __call__(self, context: Context) -> Value:
        loss, size = smooth_note(context), len(weight_vector(context))
        steps, rows = min(self.steps, size), spare_bytes() // (4 * size)
        # Without the whole basis, a converged node gets copies. They share its weight, so the
        # density stays right.
        kept = steps if steps <= rows else 2
        passes = math.ceil(self.probes / max(1, rows // (kept + 8)))
        together = math.ceil(self.probes / passes)
        rules = list(_quadratures(context, steps, kept, self.probes, together))
        tables = [
            pd.DataFrame({"probe": probe, "node": x.nodes, "weight": x.weights / self.probes})
            for probe, x in enumerate(rules)
        ]
        work = f"steps={steps}, probes={self.probes}" + ", not reorthogonalised" * (kept < steps)
        return dataclasses.replace(
            _extreme(rules, "largest", joined(work, loss)),
            details=pd.concat(tables, ignore_index=True),
            related={
                "least": _extreme(rules, "least", loss),
                "trace": _trace(rules, size, loss, has_copies=kept < steps),
                "negative_mass": _negative_mass(rules, loss),
            },
        )


def _quadratures(
    context: Context, steps: int, kept: int, probes: int, together: int
) -> Iterator[lanczos.Quadrature]:
    """Each probe's rule. Those that run `together` share each pass, and one wait for the device."""
    generator, size = generator_of(context), len(weight_vector(context))
    multiply = multiplier(context, together)
    entries = np.array([-1, 1], np.float32) / math.sqrt(size)
    for first in range(0, probes, together):
        last = min(first + together, probes)
        # A last pass with fewer probes is filled, so that it needs no programs of its own.
        state = _start(generator.choice(entries, (together, size)), steps, kept)
        stage = f"the Hessian's spectrum, to probe {last} of {probes}"
        for _ in context.tracked(stage, range(steps), steps):
            state = _step(state, multiply(state.vector))
        found = np.stack(jax.device_get([state.diagonal, state.off_diagonal]), 1, dtype=float)
        yield from (lanczos.quadrature(*pair) for pair in finite(found[: last - first]))


@jit("steps", "kept")
def _start(vectors: np.ndarray, steps: int, kept: int) -> lanczos.Lanczos:
    return jax.vmap(lambda vector: lanczos.start(vector, steps, kept), 0, _STACKED)(vectors)


@jit(donate="state")
def _step(state: lanczos.Lanczos, images: jax.Array) -> lanczos.Lanczos:
    return jax.vmap(lanczos.step, (_STACKED, 0), _STACKED)(state, images)


def _extreme(rules: list[lanczos.Quadrature], which: str, note: str) -> Value:
    """The outermost node of any probe. No node lies outside the spectrum."""
    pick, end = (max, -1) if which == "largest" else (min, 0)
    node, residual = pick((x.nodes[end], x.residuals[end]) for x in rules)
    residual = max(residual, float(np.finfo(np.float32).eps) * abs(rules[0].nodes).max())
    note = joined(f"the {which} eigenvalue ± {residual:.2g} (its residual)", note)
    return Value(node, note, uncertainty=residual)


def _trace(rules: list[lanczos.Quadrature], size: int, note: str, *, has_copies: bool) -> Value:
    """Hutchinson's estimate, whose variance for one probe is at most twice the squares' sum.

    Probes that all but miss an outlier give a low trace and a low spread alike. Its node is found
    even so, and the nodes' squares add up to no more than the eigenvalues' do.
    """
    trace, squares = (size * np.mean([x.weights @ x.nodes**k for x in rules]) for k in (1, 2))
    found = max((np.max if has_copies else np.sum)(x.nodes**2) for x in rules)
    return Value(trace, note, uncertainty=math.sqrt(2 * max(squares, found) / len(rules)))


def _negative_mass(rules: list[lanczos.Quadrature], note: str) -> Value:
    """A rule's distribution function is right but for the weights of the nodes on either side."""
    edge = _NEGATIVE * max(abs(x.nodes).max() for x in rules)
    sums = [
        [x.weights[: max(np.sum(x.nodes < edge) + more, 0)].sum() for more in (-1, 0, 1)]
        for x in rules
    ]
    low, mass, high = np.mean(sums, axis=0)
    limits = f"the share below {edge:.2g}, which these steps put between {low:.2g} and {high:.2g}"
    error = np.std(sums, axis=0, ddof=1)[1] / math.sqrt(len(sums)) if len(sums) > 1 else math.nan
    return Value(mass, joined(limits, note), uncertainty=error)


HESSIAN_SPECTRUM = Measure(
    "hessian_spectrum",
    _Spectrum(),
    formula=r"the spectral density of the Hessian of the mean of $\ell$ in $w$. Its row is the "
    "largest eigenvalue, beside the rows `_least`, `_trace` and `_negative_mass` (the share of "
    f"eigenvalues below {_NEGATIVE:g} times the largest size)",
    cost=f"`steps` ({_Spectrum.steps}) times `probes` ({_Spectrum.probes}) passes of "
    "Hessian-vector products",
    needs=DIFFERENTIABLE,
    source="Ghorbani, Krishnan and Xiao 2019",
)
