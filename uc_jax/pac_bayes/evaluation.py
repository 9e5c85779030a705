"""Certifies a fixed posterior, and sets the test error and the hold-out bounds beside it."""

import functools
import math
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from uc_jax._keys import child_key
from uc_jax.bounds.holdout import drawn_limit, hold_out, worst_case
from uc_jax.losses import Loss, baseline_of, describe, mean_loss
from uc_jax.pac_bayes import scales
from uc_jax.pac_bayes.certificate import ROUND_UP, Certificate, finish_certificate, sentences
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.gaussians import Gaussian, kl_divergence
from uc_jax.pac_bayes.monte_carlo import StageProgress, errors_by_point
from uc_jax.pac_bayes.posterior_training import usual_powers
from uc_jax.pac_bayes.problem import Problem

AnyCertificate = TypeVar("AnyCertificate", Certificate, DrawnCertificate, OwnNetworkCertificate)

_TEST_DRAWS = 100_000
# A hold-out's level is δ·exp(-charges), which float64 can hold up to about so many nats.
_MOST_HOLDOUT_NATS = 600
_IN_LOSS_UNITS = ("certificate", "empirical_error", "empirical_error_limit")


class PosteriorEvaluation(NamedTuple):
    """The certificate, and each point's `errors` in so many `passes`, before any guard.

    Those are totals of losses on a scale from 0 to 1. By the test points, the true loss is
    all but surely at least `least`. A learnt prior's mean has `prior_losses` on the points.
    """

    certificate: Certificate
    errors: np.ndarray
    passes: int
    least: float
    prior_losses: np.ndarray | None


def all_charges(problem: Problem, prior: Gaussian) -> dict[str, float]:
    """The nats for each choice of prior: the problem's, and the scales that training chose."""
    usual = usual_powers(problem, prior.mean)
    return {"prior scales": scales.scale_charge(prior.std, usual)} | problem.charges


def has_randomised_bound(loss: Loss) -> bool:
    """The kl bound is for a mean over examples, of a loss with both limits."""
    return loss.lower is not None and not loss.is_balanced


def evaluate_posterior(
    key: jax.Array,
    problem: Problem,
    prior: Gaussian,
    posterior: Gaussian,
    progress: StageProgress | None,
) -> PosteriorEvaluation | None:
    """Counts the posterior's errors, and certifies it. `key` must have had no part in training.

    A group's mean loss in one pass is one draw: the groups and the passes are independent.
    """
    network, points, test = problem.network, problem.points, problem.test
    settings, repeats, loss = problem.settings, problem.findings.bound, problem.loss
    if not has_randomised_bound(loss):
        return None
    for_bound, for_test, for_holdout = (child_key(key, x) for x in ("bound", "test", "hold-out"))
    learnt, delta = settings.prior == "learnt", settings.delta
    paid, kl = all_charges(problem, prior), kl_divergence(posterior, prior)
    count = functools.partial(errors_by_point, loss=loss, restore=problem.design.targets.restored)
    totals, passes = count(
        for_bound, network, posterior, points, settings.draws, progress, beside=test
    )
    errors = to_shares(totals, loss, passes)
    figures = (
        finish_certificate(math.ceil(x.sum()), passes * len(x), kl, len(x), delta, paid)
        for x in repeats.unit_losses(errors, passes)
    )
    found = max(figures, key=lambda figure: figure.certificate)
    sizes: dict[str, Any] = {x: from_share(getattr(found, x), loss) for x in _IN_LOSS_UNITS}
    found = found._replace(**sizes, **about_the_data(problem))
    losses = None
    if learnt:
        fixed = Gaussian(prior.mean, jax.tree.map(np.zeros_like, prior.mean))
        losses, _ = count(for_holdout, network, fixed, points, 1, beside=test)
        charged = charged_holdout(ROUND_UP * sum(problem.charges.values()), delta)
        found = found._replace(
            prior_holdout_certificate=drawn_limit(losses, repeats, *charged, loss).limit
        )
    once, mean = None, None
    if test:
        draws = min(settings.draws, _TEST_DRAWS)
        totals, rounds = count(for_test, network, posterior, test, draws, beside=points)
        # The hold-out bound needs independent losses, so it takes one draw for each point.
        once, _ = count(for_holdout, network, posterior, test, 1, beside=points)
        mean = _test_mean(problem, totals) / rounds
    unrefuted = found.certificate
    found, least = beside_the_test(found, problem, once, mean)
    if unrefuted < least:
        found = found._replace(prior_holdout_certificate=None)
    if (limit := found.prior_holdout_certificate) is not None and limit < found.certificate:
        remark = "The prior's hold-out bound is tighter, on the same points."
        found = found._replace(notes=(*found.notes, remark))
    return PosteriorEvaluation(found, errors, passes, least, losses)


def charged_holdout(charges: float, delta: float) -> tuple[float | None, float]:
    """The `nats` and `delta` of `drawn_limit` for a network that was picked at this price.

    Where the level would underflow, it takes the bound of a draw from a prior that is one point.
    """
    if charges - math.log(delta) < _MOST_HOLDOUT_NATS:
        return None, delta * math.exp(-charges)
    return charges, delta


def to_shares(totals: np.ndarray, loss: Loss, passes: int = 1) -> np.ndarray:
    """Totals of so many losses each, on the scale on which the loss goes from 0 to 1."""
    assert loss.lower is not None
    return np.clip((totals - passes * loss.lower) / (loss.upper - loss.lower), 0, passes)


def from_share(share: float, loss: Loss) -> float:
    """A value between 0 and 1 in the loss's own units, rounded up."""
    assert loss.lower is not None
    if (loss.lower, loss.upper) == (0, 1):
        return share
    value = loss.lower + share * (loss.upper - loss.lower)
    return min(value + (ROUND_UP - 1) * (abs(value) + abs(loss.lower)), loss.upper)


def about_the_data(problem: Problem) -> dict[str, Any]:
    """The fields of a certificate that are the same for every predictor."""
    repeats, loss = problem.findings.bound, problem.loss
    outputs = problem.network.classifier.outputs
    repeated = repeats.note("points", "a point that the prior saw", worst_case(loss))
    words = loss.words
    if not describe(loss)["built_in"] and not loss.is_zero_one:
        # The limit is part of the claim, and a user's name for a loss does not give it.
        words += f", with an upper limit of {loss.upper:.12g}"
    return {
        "notes": (*problem.notes, *sentences([repeated])),
        "baseline": baseline_of(np.asarray(problem.points.y), loss, repeats.groups, outputs),
        "loss": loss.name,
        "loss_words": words,
        "unit": "points" if repeats.groups is None else "groups",
    }


def class_count(problem: Problem) -> int | None:
    return None if problem.classes is None else len(problem.classes)


def beside_the_test(
    found: AnyCertificate,
    problem: Problem,
    losses: np.ndarray | None,
    test_error: float | None = None,
) -> tuple[AnyCertificate, float]:
    """Adds the test loss and its hold-out bound, which replaces a limit that it refutes.

    Args:
        found: a certificate.
        problem: with what the guards found among the test points.
        losses: the predictor's loss on each test point, or None if there are none.
        test_error: a more precise estimate than their mean.

    Returns:
        The certificate, and a value that the true loss is all but surely above.
    """
    notes: list[str] = []
    least, findings, loss = -math.inf, problem.findings, problem.loss
    if losses is not None and findings.test and problem.test:
        labels = np.asarray(problem.test.y), class_count(problem)
        held_out = hold_out(
            losses, findings.test, found.delta, findings.against_test, loss, *labels
        )
        limit, contradiction = held_out.settled(found.certificate)
        test_error = _test_mean(problem, losses) if test_error is None else test_error
        found = found._replace(
            certificate=limit, test_error=test_error, holdout_certificate=held_out.limit
        )
        notes, least = [held_out.note, contradiction], held_out.least
        if held_out.tighter_than(limit):
            notes.append("the hold-out bound on the test points is tighter, but it needs them")
    if found.certificate >= loss.upper:
        notes.append("the certificate is vacuous")
    return found._replace(notes=(*found.notes, *sentences(notes))), least


def _test_mean(problem: Problem, losses: np.ndarray) -> float:
    assert problem.test
    assert problem.findings.test
    y, groups = np.asarray(problem.test.y), problem.findings.test.groups
    return mean_loss(losses, problem.loss, y, groups)
