"""The certificates of a fixed network, each computed only when it is asked for."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from uc_jax.bounds import branched, formulas, reference
from uc_jax.bounds.augmented import Augmented
from uc_jax.bounds.formulas import Curve
from uc_jax.bounds.holdout import HeldOut, hold_out
from uc_jax.graph.affine import Affine
from uc_jax.graph.chain import require_fixed_steps, require_two_layers
from uc_jax.measures import Context, NotApplicable, operators
from uc_jax.measures.margins import TEST_ERROR
from uc_jax.measures.measure import joined
from uc_jax.measures.norms import LIPSCHITZ, SVD, all_spectral, zero_reference_note
from uc_jax.measures.sample import Sample
from uc_jax.measures.terms import TERMS


class Assumptions(NamedTuple):
    """The failure probability, and what the caller vouches for (docs/guards.md)."""

    delta: float
    natural_repeats: bool = False
    pretrained: bool = False


class Limit(NamedTuple):
    """A certificate's size at each margin, and what the guards did to it."""

    curve: Curve
    note: str


_Formula = Callable[[Any, Sample], Curve]


@dataclasses.dataclass(frozen=True)
class Bound:
    """A certificate's entry in the catalogue. The texts are as in `Measure`.

    Attributes:
        log_sizes: the bound at each margin, for one sample. None marks the hold-out bound.
        from_reference: whether it depends on the initial weights.
    """

    name: str
    log_sizes: Callable[[formulas.Problem], Curve] | None
    formula: str
    cost: str
    needs: str
    source: str
    from_reference: bool = False

    def compute(self, context: Context, assumed: Assumptions) -> Limit:
        """The certificate, made safe by the guards. It raises `NotApplicable` if there is none."""
        if (log_sizes := self.log_sizes) is None:
            return _hold_out_bound(context, assumed)
        require_fixed_steps(context.graph)
        if self.log_sizes is formulas.two_layers:
            require_two_layers(context.graph)
        branches = self.log_sizes is formulas.pac_bayes and context.graph.has_branches
        if not branches:
            _ = context.chain
        if context.rounding:
            raise NotApplicable(f"the function rounds to {context.rounding}: compute in float32")
        repeats = context.cached(type(context).repeats, assumed.natural_repeats)[0]

        def curve_of(net: Any, sample: Sample) -> Curve:
            problems = (
                formulas.Problem.of(net, sample.take(x), assumed.delta) for x in repeats.samples()
            )
            return max(map(log_sizes, problems), key=lambda curve: curve.log_sizes.min())

        if branches:
            curve, note = _with_branches(context, assumed.pretrained, curve_of)
        else:
            curve, note = self._of_chain(context, assumed.pretrained, curve_of)
        if context.test_inputs is not None:
            held_out = context.cached(_held_out, assumed)
            if refuted := held_out.contradiction(np.exp(min(curve.log_sizes.min(), 0))):
                return _hold_out_bound(context, assumed)._replace(note=refuted)
        return Limit(curve, joined(note, repeats.note("training points")))

    def _of_chain(self, context: Context, pretrained: bool, curve_of: _Formula) -> Limit:
        graph, sample = context.graph, context.sample
        if self.from_reference:
            net, note = context.cached(_from_trusted_reference, pretrained)
        else:
            net, note = Augmented(context.chain, operators.references(graph, None)), ""
        if self.log_sizes is formulas.two_layers and net.references is not context.references:
            sample = context.sample_beside(net.references[0])
        return Limit(curve_of(net, sample), note)


def _with_branches(context: Context, pretrained: bool, curve_of: _Formula) -> Limit:
    """A vacuous result is true as it is, and spares a large network float64 and the guards."""
    graph, spectral = context.graph, all_spectral(context)
    lengths = context.squared_lengths
    rounded = Sample(context.margins, context.outputs, lengths, np.full(context.n, np.nan))
    curve = curve_of(branched.network_sizes(graph, spectral, context.references), rounded)
    if curve.log_sizes.min() >= 0:
        return Limit(curve, zero_reference_note(context))
    references, note = _trusted_references(context, pretrained)
    return Limit(
        curve_of(branched.network_sizes(graph, spectral, references), context.sample), note
    )


def _hold_out_bound(context: Context, assumed: Assumptions) -> Limit:
    counted, held_out = TEST_ERROR.compute(context).note, context.cached(_held_out, assumed)
    return Limit(Curve(np.zeros(1), np.log([held_out.limit])), joined(counted, held_out.note))


def _held_out(context: Context, assumed: Assumptions) -> HeldOut:
    _, repeats = context.cached(type(context).repeats, assumed.natural_repeats)
    return hold_out(~(context.test_margins > 0), repeats, assumed.delta)


def _from_trusted_reference(context: Context, pretrained: bool) -> tuple[Augmented, str]:
    references, note = _trusted_references(context, pretrained)
    return Augmented(context.chain, references), note


def _trusted_references(context: Context, pretrained: bool) -> tuple[list[Affine], str]:
    """The layers that a certificate may measure distances from, and a note on them."""
    zero, given = operators.references(context.graph, None), zero_reference_note(context)
    if context.init_params is None:
        return context.references, given
    # An nnx model is trained in place, so weights that were kept as initial may be trained ones.
    initial = context.init_weights
    if all(np.array_equal(array, initial[name]) for name, array in context.weights.items()):
        return zero, "the reference is zero, as init_params equal params"
    if pretrained or (start := context.init_classifier) is None:
        return context.references, given
    if reference.has_learnt(start, context.inputs, context.y):
        reason = "init_params already classify these points, or hold features trained on them"
        return zero, f"the reference is zero: {reason}, so they are not used; {reference.LIFT}"
    if fresh := reference.initial_statistics(start):
        reason = "the trained running statistics in init_params are not used as a reference"
        layers = operators.references(context.graph, context.graph_of(start.replacing(fresh)))
        return layers, joined(given, reason, reference.LIFT)
    return context.references, given


_PASS = "a forward pass"
CHAIN = "a chain of layers"
_RELU = f"{CHAIN}, with ReLU or leaky ReLU"
HOLD_OUT = Bound(
    "holdout_certificate",
    None,
    "the exact binomial limit of the test errors",
    _PASS,
    "test data",
    "Clopper and Pearson 1934",
)
CERTIFICATES = (
    HOLD_OUT,
    Bound(
        "covering_certificate",
        formulas.covering,
        "a margin bound by covering numbers",
        f"{_PASS}, and {SVD}",
        CHAIN,
        TERMS["covering"].source,
        from_reference=True,
    ),
    Bound(
        "pac_bayes_certificate",
        formulas.pac_bayes,
        "the spectrally normalised margin bound",
        f"{_PASS}, and {SVD}",
        LIPSCHITZ,
        TERMS["pac_bayes"].source,
        from_reference=True,
    ),
    Bound(
        "rademacher_certificate",
        formulas.two_layers,
        "a margin bound by the norms of each hidden unit",
        _PASS,
        TERMS["rademacher"].needs,
        TERMS["rademacher"].source,
        from_reference=True,
    ),
    Bound(
        "frobenius_certificate",
        formulas.frobenius,
        "a margin bound by the product of Frobenius norms",
        _PASS,
        _RELU,
        "Golowich, Rakhlin and Shamir 2018",
    ),
    Bound(
        "vc_certificate",
        formulas.vc,
        "the training error plus a VC radius",
        _PASS,
        f"two classes, and {_RELU}",
        "Bartlett, Harvey, Liaw and Mehrabian 2019",
    ),
)
