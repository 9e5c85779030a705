"""Counts the randomised predictor's losses again, in two ways, and checks its stored limits."""

import math
from typing import TYPE_CHECKING

import jax
import numpy as np

from uc_jax import theory
from uc_jax._keys import host_generator
from uc_jax.bounds.holdout import FALSE_ALARM, drawn_limit
from uc_jax.data.repeats import LIFT, Repeats
from uc_jax.losses import Loss
from uc_jax.pac_bayes.certificate import Certificate, finish_certificate
from uc_jax.pac_bayes.evaluation import (
    PosteriorEvaluation,
    charged_holdout,
    evaluate_posterior,
    from_share,
    to_shares,
)
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.inequalities import kl_bound
from uc_jax.pac_bayes.monte_carlo import StageProgress, explicit_logits
from uc_jax.pac_bayes.problem import Problem

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified

# Explicit draws go on until so many weights are drawn, within these numbers of networks.
_EXPLICIT_WEIGHTS, _LEAST_EXPLICIT, _MOST_EXPLICIT = 2**30, 2000, 100_000
_SLACK = 1e-9
_EXPLICIT = "explicit draws of the weights make more errors than the stored count allows"


def check_randomised(
    key: jax.Array,
    stored: "Certified",
    problem: Problem,
    prior: Gaussian,
    posterior: Gaussian,
    progress: StageProgress | None,
) -> tuple[Certificate | None, dict[str, bool]]:
    """The certificate from new draws, if the loss has one, and whether each fault is absent."""
    for_counts, for_explicit = jax.random.split(key)
    found = evaluate_posterior(for_counts, problem, prior, posterior, progress)
    if not (found and stored.certificate):
        absent = "the randomised predictor has no bound for this loss"
        return found and found.certificate, {absent: not stored.certificate}
    fresh, repeats, n = found.certificate, problem.findings.bound, len(found.errors)
    # With no guards a few natural repeats counted as independent, and they may still.
    if not stored.design.guarded and np.sum(repeats.twins | repeats.copies) <= max(5, n / 100):
        repeats = Repeats(np.zeros(n, bool), np.zeros(n, bool), repeats.groups)
    if progress:
        progress("explicit draws", 0, 1)
    rows, wrong = _explicit_draws(for_explicit, problem, posterior, fresh.draws)
    agree = _least(wrong.sum(), len(wrong)) <= _most(found.errors.sum(), found.passes * n)
    if not agree:
        reason = "Explicit draws of the weights contradict this count, so it certifies nothing."
        fresh = fresh._replace(certificate=problem.loss.upper, notes=(reason,))
    claimed = stored.certificate
    checks = _count_checks(claimed, found, repeats, problem.loss)
    if repeats.groups is not None:
        # Rows are drawn alike, so they estimate the mean over rows, and not that over groups.
        checks[_EXPLICIT] = agree
    elif claimed.draws == found.passes * claimed.n and claimed.n in map(len, repeats.samples()):
        sample = next(x for x in repeats.samples() if len(x) == claimed.n)
        explicit = np.where(repeats.twins[rows], 1, wrong)[np.isin(rows, sample)]
        checks[_EXPLICIT] = _least(explicit.sum(), len(explicit)) <= _most(
            claimed.errors, claimed.draws
        )
    limit = claimed.prior_holdout_certificate
    if limit is not None and found.prior_losses is None:
        checks["a data-free prior has no hold-out bound"] = False
    if stored.design.guarded and limit is not None and found.prior_losses is not None:
        # A folder that compared no networks may hold this limit without its charges.
        paid = sum(problem.charges.values()) if stored.drawn and stored.drawn.compared else 0
        charged = charged_holdout(paid, fresh.delta)
        needed = drawn_limit(found.prior_losses, repeats, *charged, problem.loss).limit
        # Another device may decide a near tie the other way.
        least = float(to_shares(np.array(needed), problem.loss)) * (1 - 1e-3) - 2 / fresh.n
        checks["the prior's hold-out bound is less than its errors give"] = limit >= from_share(
            least, problem.loss
        )
    return fresh, checks


def _explicit_draws(
    key: jax.Array, problem: Problem, posterior: Gaussian, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the n points, taken at random, and the loss, from 0 to 1, of a network for each."""
    for_rows, for_weights = jax.random.split(key)
    weights, (x, y) = sum(np.size(array) for array in posterior.mean.values()), problem.points
    count = max(min(_EXPLICIT_WEIGHTS // weights, _MOST_EXPLICIT, most), _LEAST_EXPLICIT)
    rows = host_generator(for_rows).integers(len(y), size=count)
    logits = explicit_logits(for_weights, problem.network.classifier, posterior, x, rows)
    outputs = problem.design.targets.restored(logits.astype(float))
    return rows, to_shares(problem.loss.evaluate(outputs, np.asarray(y)[rows]), problem.loss)


def _count_checks(
    stored: Certificate, found: PosteriorEvaluation, repeats: Repeats, loss: Loss
) -> dict[str, bool]:
    def reaches(value: float, share: float) -> bool:
        return value >= from_share(share - _SLACK, loss)

    fresh, samples = found.certificate, repeats.unit_losses(found.errors, found.passes)
    least = {len(x): _least(x.sum(), found.passes * len(x)) for x in samples}
    nats = fresh.kl + sum(fresh.charges.values())
    limits = [kl_bound(error, nats, n, fresh.delta_pac_bayes) for n, error in least.items()]
    fits = stored.n in least and stored.draws == found.passes * stored.n
    claims = [(x.loss, x.loss_words, x.unit) for x in (stored, fresh)]
    checks = {
        "the KL is not that of the stored Gaussians": math.isclose(
            stored.kl, fresh.kl, rel_tol=1e-6
        ),
        "n, δ or the draws are not those of the settings": fits and stored.delta == fresh.delta,
        "the loss or its unit is not that of the settings": claims[0] == claims[1],
        "the test points contradict it": stored.certificate >= found.least,
    }
    if repeats.twins.any() or repeats.copies.any():
        checks[f"it rests on repeated rows ({LIFT})"] = reaches(stored.certificate, max(limits))
    if not fits:
        return checks
    again = finish_certificate(
        stored.errors, stored.draws, fresh.kl, stored.n, fresh.delta, fresh.charges
    )
    # A count that was too low by chance is covered by δ, so both counts get their room.
    most = _most(stored.errors, stored.draws)
    return checks | {
        "the certificate is less than its parts give": reaches(
            stored.certificate, again.certificate
        ),
        "fresh draws make more errors than the stored count allows": least[stored.n] <= most,
    }


def _least(errors: float, draws: int) -> float:
    if not draws:
        return 0.0
    return float(theory.kl_inverse_lower(errors / draws, -math.log(FALSE_ALARM / 4) / draws))


def _most(errors: float, draws: int) -> float:
    return float(theory.kl_inverse(errors / draws, -math.log(FALSE_ALARM / 4) / draws))
