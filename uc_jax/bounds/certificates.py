"""The certificates of a fixed network, each computed only when it is asked for."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from uc_jax.bounds import branched, formulas, reference
from uc_jax.bounds.augmented import Augmented
from uc_jax.bounds.fixed_arrays import numbers_written_out
from uc_jax.bounds.formulas import Curve
from uc_jax.bounds.holdout import HeldOut, hold_out
from uc_jax.data.independence import NO_EVIDENCE, Evidence, Examination, Rows
from uc_jax.data.repeats import Repeats
from uc_jax.graph.affine import Affine
from uc_jax.graph.chain import require_fixed_steps, require_two_layers
from uc_jax.graph.program import flatten
from uc_jax.losses import zero_one
from uc_jax.measures import Context, NotApplicable, operators
from uc_jax.measures.context import lasting
from uc_jax.measures.margins import TEST_ERROR
from uc_jax.measures.measure import joined
from uc_jax.measures.norms import LIPSCHITZ, SVD, all_spectral, zero_reference_note
from uc_jax.measures.sample import Sample
from uc_jax.measures.terms import TERMS

_TEST = "test points"


class Assumptions(NamedTuple):
    """The failure probability, and what the caller vouches for (docs/guards.md).

    Attributes:
        examine_inputs: whether to look for dependent rows and for another law among the inputs.
            A caller that drew them itself, or has only a model's outputs, turns that off.
    """

    delta: float
    natural_repeats: bool = False
    pretrained: bool = False
    examine_inputs: bool = True


class Limit(NamedTuple):
    """A certificate's size at each margin, and what the guards did to it."""

    curve: Curve
    note: str


class HeldOutLimit(NamedTuple):
    """A limit from the test points, in the units of a loss that is at most `upper`.

    `is_binomial` says whether it comes from exact binomial limits, and not from bets.
    """

    value: float
    upper: float
    note: str
    is_binomial: bool


_Formula = Callable[[Any, Sample], Curve]


@dataclasses.dataclass(frozen=True)
class Bound:
    """A certificate's entry in the catalogue. The texts are as in `Measure`.

    Attributes:
        log_sizes: the bound at each margin, for one sample. None if it has `of_test_points`.
        from_reference: whether it depends on the initial weights.
        of_test_points: computes a limit that comes from the test points, in place of `compute`.
    """

    name: str
    log_sizes: Callable[[formulas.MarginData], Curve] | None
    formula: str
    cost: str
    needs: str
    source: str
    from_reference: bool = False
    of_test_points: Callable[[Context, Assumptions], HeldOutLimit] | None = None

    def compute(self, context: Context, assumed: Assumptions) -> Limit:
        """The certificate, made safe by the guards. It raises `NotApplicable` if there is none."""
        log_sizes = self.log_sizes
        assert log_sizes
        context.require_classes()
        if context.loss != zero_one:
            raise NotApplicable(f"it bounds the 0-1 error, and not the {context.loss.words}")
        if context.points.groups is not None:
            raise NotApplicable("it needs independent points, and these come in groups")
        require_fixed_steps(context.graph)
        if self.log_sizes is formulas.two_layers:
            require_two_layers(context.graph)
        branches = self.log_sizes is formulas.pac_bayes and context.graph.has_branches
        if not branches:
            _ = context.chain
        if context.rounding:
            raise NotApplicable(f"the function rounds to {context.rounding}: compute in float32")
        if not assumed.pretrained and (count := context.cached(_numbers_written_out)):
            raise NotApplicable(
                f"the function holds {count:,} numbers that no norm counts, and that may have been "
                f"trained: make them weights, or {reference.LIFT}"
            )
        repeats = context.cached(type(context).repeats, assumed.natural_repeats)[0]

        def curve_of(net: Any, sample: Sample) -> Curve:
            each = (
                formulas.MarginData.of(net, sample.take(x), assumed.delta)
                for x in repeats.samples()
            )
            return _larger(map(log_sizes, each))

        if branches:
            curve, note = _with_branches(context, assumed.pretrained, curve_of)
        else:
            curve, note = self._of_chain(context, assumed.pretrained, curve_of)
        certificate = np.exp(min(curve.log_sizes.min(), 0))
        # A vacuous figure is true whatever the points are.
        examination = certificate < 1 and context.cached(_examination, assumed)
        if examination and examination.dependence:
            raise NotApplicable(examination.dependence)
        if certificate < 1 and context.test_inputs is not None:
            limit, refuted = context.cached(_held_out, assumed).settled(certificate)
            if refuted:
                return Limit(_flat(limit), refuted)
        return Limit(curve, joined(note, repeats.note("training points")))

    def _of_chain(self, context: Context, pretrained: bool, curve_of: _Formula) -> Limit:
        def curve_from(net: Augmented) -> Curve:
            if self.log_sizes is formulas.two_layers and net.references is not context.references:
                return curve_of(net, context.sample_beside(net.references[0]))
            # With two layers, the Rademacher certificate takes the float64 pass in any case.
            if net.depth > 2 and _is_vacuous(rough := curve_of(net, _rough_sample(context))):
                return rough
            return curve_of(net, context.sample)

        if self.from_reference:
            nets, note = context.cached(_from_each_reference, pretrained)
        else:
            nets, note = [Augmented(context.chain, operators.references(context.graph, None))], ""
        return Limit(_larger(map(curve_from, nets)), note)


def _larger(curves: Iterable[Curve]) -> Curve:
    return max(curves, key=lambda curve: curve.log_sizes.min())


def _flat(limit: float) -> Curve:
    """The curve of a bound that has no margin."""
    return Curve(np.zeros(1), np.log([limit]))


def _is_vacuous(curve: Curve) -> bool:
    return bool(curve.log_sizes.min() >= 0)


def _rough_sample(context: Context) -> Sample:
    """The function's own rounded margins. They may only show that a certificate is vacuous."""
    margins, outputs = context.margins, context.graph.nodes[-1].units
    return Sample(margins, outputs, context.squared_lengths, np.full(context.n, np.nan))


def _with_branches(context: Context, pretrained: bool, curve_of: _Formula) -> Limit:
    """A vacuous result is true anyway, so it needs neither the float64 pass nor the guards."""
    graph, spectral = context.graph, all_spectral(context)
    net = branched.network_sizes(graph, spectral, context.references)
    if _is_vacuous(curve := curve_of(net, _rough_sample(context))):
        return Limit(curve, zero_reference_note(context))
    choices, note = _references(context, pretrained)
    nets = (branched.network_sizes(graph, spectral, references) for references in choices)
    return Limit(_larger(curve_of(net, context.sample) for net in nets), note)


def _hold_out_bound(context: Context, assumed: Assumptions) -> HeldOutLimit:
    counted, held_out = TEST_ERROR.compute(context).note, context.cached(_held_out, assumed)
    if held_out.limit is None:
        raise NotApplicable(held_out.note)
    loss, note = context.loss, joined(counted, held_out.note)
    is_binomial = loss.is_zero_one and context.samples.first.groups is None
    return HeldOutLimit(held_out.limit, loss.upper, note, is_binomial)


def _held_out(context: Context, assumed: Assumptions) -> HeldOut:
    repeats, evidence = context.cached(examine_test_points, assumed)
    classes = len(context.classes) if context.has_classes else None
    given = assumed.delta * context.share_of_delta, evidence, context.loss, context.y_test, classes
    return hold_out(context.test_losses, repeats, *given)


@lasting()
def examine_test_points(context: Context, assumed: Assumptions) -> tuple[Repeats, Evidence]:
    """What the guards find among the test points."""
    repeats = context.cached(type(context).repeats, assumed.natural_repeats)[-1]
    if not (examination := context.cached(_examination, assumed)):
        return repeats, NO_EVIDENCE
    if context.samples.train:
        return repeats, examination.against(_TEST)
    # With no training points, they were examined in their place.
    return repeats, Evidence(examination.dependence.replace("training points", _TEST))


@lasting()
def _numbers_written_out(context: Context) -> int:
    program = flatten(context.classifier.trace(context.inputs[:1]))
    return numbers_written_out(program.constants.values())


@lasting()
def _examination(context: Context, assumed: Assumptions) -> Examination | None:
    if not assumed.examine_inputs:
        return None
    repeats = context.cached(type(context).repeats, assumed.natural_repeats)
    pairs = zip(context.guarded_points(), repeats, strict=True)
    first, *rest = (Rows(points.x, found, points.y) for points, found in pairs)
    others = {_TEST: rest[0]} if rest else {}
    return Examination(first, others, natural_repeats=assumed.natural_repeats)


def _from_each_reference(context: Context, pretrained: bool) -> tuple[list[Augmented], str]:
    choices, note = _references(context, pretrained)
    return [Augmented(context.chain, references) for references in choices], note


def _references(context: Context, pretrained: bool) -> tuple[list[list[Affine]], str]:
    """The layers that a certificate may have to measure distances from, and a note on them.

    The tests here read the sample, so they may not pick a reference. If one fires, the certificate
    is the larger of those from the given reference and from a safe one.
    """
    zero, given = operators.references(context.graph, None), zero_reference_note(context)
    if context.init_params is None:
        return [context.references], given
    # An nnx model is trained in place, so weights that were kept as initial may be trained ones.
    initial = context.init_weights
    if all(np.array_equal(array, initial[name]) for name, array in context.weights.items()):
        return [zero, context.references], "the reference is zero, as init_params equal params"
    if pretrained or (start := context.init_classifier) is None:
        return [context.references], given
    if context.cached(_has_learnt):
        return [zero, context.references], (
            "init_params already classify these points, or hold features trained on them, so the "
            f"reference is zero unless they give a larger figure; {reference.LIFT}"
        )
    if fresh := reference.initial_statistics(start):
        reason = "the trained running statistics in init_params are reset where that gives more"
        layers = operators.references(context.graph, context.graph_of(start.replacing(fresh)))
        return [layers, context.references], joined(given, reason, reference.LIFT)
    return [context.references], given


@lasting(per_init=True)
def _has_learnt(context: Context) -> bool:
    assert context.init_classifier
    return reference.has_learnt(context.init_classifier, context.inputs, context.y)


_PASS = "a forward pass"
CHAIN = "a chain of layers"
_RELU = f"{CHAIN}, with ReLU or leaky ReLU"
HOLD_OUT = Bound(
    "holdout_certificate",
    None,
    "the exact binomial limit of the test errors; for another loss or groups, a betting bound",
    _PASS,
    "test data",
    "Clopper and Pearson 1934",
    of_test_points=_hold_out_bound,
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
