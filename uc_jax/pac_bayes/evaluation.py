"""Certifies a fixed posterior, and sets the test error and the hold-out bounds beside it."""

from typing import NamedTuple

import jax
import numpy as np

from uc_jax.bounds.chance import baseline_of
from uc_jax.bounds.holdout import hold_out
from uc_jax.pac_bayes import scales
from uc_jax.pac_bayes.certificate import Certificate, finish_certificate, sentences
from uc_jax.pac_bayes.gaussians import Gaussian, kl_divergence
from uc_jax.pac_bayes.monte_carlo import StageProgress, count_errors, errors_by_point
from uc_jax.pac_bayes.problem import Problem

_TEST_DRAWS = 100_000


class PosteriorEvaluation(NamedTuple):
    """The certificate, and each point's `errors` in so many `passes`, before any guard.

    By the test points, the true error is all but surely at least `least`.
    """

    certificate: Certificate
    errors: np.ndarray
    passes: int
    least: float


def all_charges(problem: Problem, prior: Gaussian) -> dict[str, float]:
    """The nats for each choice of prior: the problem's, and the scales that training chose."""
    learnt = problem.settings.prior == "learnt"
    usual = scales.usual_powers(prior.mean, problem.network.last, learnt=learnt)
    return {"prior scales": scales.scale_charge(prior.std, usual)} | problem.charges


def evaluate_posterior(
    key: jax.Array,
    problem: Problem,
    prior: Gaussian,
    posterior: Gaussian,
    progress: StageProgress | None,
) -> PosteriorEvaluation:
    """Counts the posterior's errors, and certifies it. `key` must have had no part in training."""
    network, points, test = problem.network, problem.points, problem.test
    settings, findings, loss = problem.settings, problem.findings, problem.loss
    for_bound, for_test, for_holdout = jax.random.split(key, 3)
    learnt, delta = settings.prior == "learnt", settings.delta
    paid, kl = all_charges(problem, prior), kl_divergence(posterior, prior)
    errors, passes = errors_by_point(
        for_bound, network, posterior, points, settings.draws, progress, loss=loss
    )
    counted = np.where(findings.bound.twins, passes * loss.upper, errors)
    figures = (
        finish_certificate(int(counted[rows].sum()), passes * len(rows), kl, len(rows), delta, paid)
        for rows in findings.bound.samples()
    )
    found = max(figures, key=lambda figure: figure.certificate)
    found, tighter = found._replace(baseline=baseline_of(points.y)), False
    notes, least = [findings.bound.note("points", "a point that the prior saw")], 0.0

    if learnt:
        fixed = Gaussian(prior.mean, jax.tree.map(np.zeros_like, prior.mean))
        wrong = errors_by_point(for_holdout, network, fixed, points, 1, loss=loss)[0] > 0
        found = found._replace(
            prior_holdout_certificate=hold_out(wrong, findings.bound, delta).limit
        )
    if test and findings.test:
        draws = min(settings.draws, _TEST_DRAWS)
        test_errors, draws = count_errors(for_test, network, posterior, test, draws, loss=loss)
        wrong = errors_by_point(for_holdout, network, posterior, test, 1, loss=loss)[0] > 0
        held_out = hold_out(wrong, findings.test, delta, findings.against_test)
        limit, contradiction = held_out.settled(found.certificate)
        found = found._replace(
            certificate=limit, test_error=test_errors / draws, holdout_certificate=held_out.limit
        )
        least, tighter = held_out.least, held_out.tighter_than(limit)
        notes += [held_out.note, contradiction]
        if contradiction:
            found = found._replace(prior_holdout_certificate=None)
    return PosteriorEvaluation(
        found._replace(notes=(*problem.notes, *sentences(notes), *_remarks(found, tighter))),
        errors,
        passes,
        least,
    )


def _remarks(found: Certificate, test: bool) -> list[str]:
    """`test` is whether the test points' hold-out bound is tighter."""
    prior = (found.prior_holdout_certificate or 1) < found.certificate
    remarks = {
        "The certificate is vacuous.": found.certificate >= 1,
        "The hold-out bound on the test points is tighter, but it needs them.": test,
        "The prior's plain hold-out bound is tighter, on the same points.": prior,
    }
    return [remark for remark, applies in remarks.items() if applies]
