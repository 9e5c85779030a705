"""The certificate of any network, through its disagreement with a certified one."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import _checks, theory
from uc_jax._files import digest_of
from uc_jax._tracing import host_only
from uc_jax.bounds.chance import diagnose
from uc_jax.bounds.table import rounded_up
from uc_jax.data import Dataset
from uc_jax.data.inputs import Inputs, as_inputs, parts
from uc_jax.networks.frameworks import as_function, holds_weights
from uc_jax.networks.function import ApplyFn, Classifier, filled
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.certificate import as_text, claim_of, closing_lines
from uc_jax.pac_bayes.predictor import BATCH_SIZE, errors_of

# Of δ, for the drawn network's bound. The rest goes to the disagreement.
DRAWN_SHARE = 1 / 2


class OwnNetworkCertificate(NamedTuple):
    """An upper limit on a given network's true error, false with probability at most `delta`.

    Attributes:
        certificate: the limit, which is `drawn_certificate` plus `disagreement_limit`.
        disagreements: on how many of the `points` it and the drawn network differ, with any that a
            guard counts so.
        points: the number of unlabelled points.
        delta: the total failure probability. Each of the two terms takes half.
        drawn_certificate: the limit on the drawn network's true error.
        disagreement_limit: the exact binomial limit on the probability that the two differ.
        test_error: its error on the test points, if there are any.
        holdout_certificate: the exact binomial limit from the test points, at `delta`.
        notes: remarks, such as what a guard did.
        baseline: the error of always giving the commonest class, on the drawn network's points.
        warning: the likely cause, if it is no better than that on its training points.
    """

    certificate: float
    disagreements: int
    points: int
    delta: float
    drawn_certificate: float
    disagreement_limit: float
    test_error: float | None = None
    holdout_certificate: float | None = None
    notes: tuple[str, ...] = ()
    baseline: float | None = None
    warning: str = ""

    @property
    def loss_words(self) -> str:
        """What it bounds, which on this route is always the error."""
        return "error"

    def lines(self) -> list[tuple[str, str]]:
        """Returns a name and a text for each printed line, with every limit rounded up."""
        counts = f"{self.disagreements:,} of {self.points:,} unlabelled points"
        lines = [
            ("certificate", claim_of(self)),
            ("predictor", "your own network, as it was given"),
            ("δ", f"{self.delta:g}: half for each of the two terms"),
            ("drawn network", f"its true error is at most {rounded_up(self.drawn_certificate)}"),
            ("disagreement", f"at most {rounded_up(self.disagreement_limit)}, from {counts}"),
        ]
        return lines + closing_lines(self)

    def __str__(self) -> str:
        return as_text(self.lines())


@host_only()
def finish_own_network_certificate(
    drawn_certificate: float,
    disagreements: int,
    points: int,
    delta: float = 0.035,
    attempt: int = 0,
) -> OwnNetworkCertificate:
    r"""Bounds the error of any network f, by that of a certified h and their disagreement.

    .. math::
        \mathrm{error}(f) \le \mathrm{error}(h) + P(f(x) \ne h(x))

    Args:
        drawn_certificate: a limit on the true error of h that holds at **half** of `delta`.
        disagreements: on how many of the unlabelled points the two differ.
        points: the number of those points. They are i.i.d., and had no part in making f or h.
        delta: the total failure probability.
        attempt: if several h are compared on these points, this one's number r, from 1. It gets
            1/(r(r+1)) of the disagreement's half of `delta`.

    Returns:
        The certificate, in float64 and rounded up, with its parts.

    References:
        After Bazinet et al., 2026.

    Examples:
        >>> print(f"{finish_own_network_certificate(0.15, 1000, 10_000).certificate:.4f}")
        0.2565
    """
    points, delta = _checks.whole("points", points, 1, 2**53), _checks.real("delta", delta, 0, 1)
    disagreements = _checks.whole("disagreements", disagreements, 0, points)
    if not 0 <= (drawn := float(drawn_certificate)) <= 1:
        raise _checks.InputError(f"drawn_certificate must be a probability, not {drawn}")
    share = (1 - DRAWN_SHARE) / max(_checks.whole("attempt", attempt, 0, 2**30) * (attempt + 1), 1)
    limit = float(theory.binomial_upper_bound(disagreements, points, share * delta))
    total = min(float(np.nextafter(drawn + limit, 2)), 1.0)
    return OwnNetworkCertificate(total, disagreements, points, delta, drawn, limit)


class Comparison(NamedTuple):
    """What is known of the caller's own network.

    Attributes:
        classifier: the network.
        on_test: its loss on each test point.
        unlabelled: the further inputs, as they were given. Only their certificate reads them.
        warning: why it errs on the training points, if it is no better than chance there.
    """

    classifier: Classifier
    on_test: np.ndarray | None
    unlabelled: Inputs
    warning: str

    def digest(self) -> str:
        """A hash of the network's weights and of the unlabelled inputs."""
        weights = jax.device_get(list(self.classifier.weights.values()))
        inputs = (x.astype(np.float32).reshape(len(x), -1) for x in parts(self.unlabelled))
        return digest_of(itertools.chain(weights, inputs))


def as_pair(network: Any, example: Any) -> tuple[ApplyFn, Params]:
    """The function and weights of `(model, params)`, or of a module that holds its weights."""
    model, *params = network if isinstance(network, tuple) else (network,)
    if len(params) > 1 or not (params or holds_weights(model)):
        raise _checks.InputError("own_network must be (apply_fn, params), or a module with weights")
    return as_function(model, next(iter(params), None), None, example)[:2]


def own_classifier(apply_fn: ApplyFn, params: Params, x: np.ndarray) -> Classifier:
    """The caller's network, checked on the inputs `x`."""
    return Classifier(apply_fn, params, filled(x[:BATCH_SIZE], BATCH_SIZE))


def compare(
    classifier: Classifier, given: list[Dataset], classes: np.ndarray, unlabelled: Inputs
) -> Comparison:
    """Runs the caller's network on the training points and any test points, as they were given."""
    if (count := max(classifier.outputs, 2)) != len(classes):
        raise _checks.InputError(
            f"your own network has {count} classes, and the drawn one {len(classes)}"
        )
    train, *test = given
    warning = diagnose(classifier, as_inputs("x", train.x), train.y, classes)
    on_test = errors_of(classifier, test[0]) if test else None
    return Comparison(classifier, on_test, unlabelled, warning)
