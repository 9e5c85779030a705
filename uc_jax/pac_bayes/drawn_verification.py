"""Recomputes a folder's drawn network from its posterior and seed, and counts its errors again."""

import math
from typing import TYPE_CHECKING

import numpy as np

from uc_jax._checks import InputError
from uc_jax.networks.function import weight_leaves
from uc_jax.pac_bayes.deterministic import (
    candidates_of,
    evaluate_drawn,
    network_with,
)
from uc_jax.pac_bayes.disagreement import (
    DRAWN_SHARE,
    OwnNetworkCertificate,
    finish_own_network_certificate,
)
from uc_jax.pac_bayes.disintegrated import DrawnCertificate, finish_drawn_certificate
from uc_jax.pac_bayes.draws import Candidates, Draw
from uc_jax.pac_bayes.evaluation import AnyCertificate
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.predictor import DrawnNetwork, near_ties
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.stored_model import require_fitting
from uc_jax.pac_bayes.transforms import is_orthonormal

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified

_SLACK = 1e-8


def check_drawn(
    stored: "Certified", problem: Problem, prior: Gaussian, posterior: Gaussian
) -> tuple[DrawnCertificate, OwnNetworkCertificate | None, dict[str, bool]]:
    """The two certificates as they come out now, and whether each possible fault is absent."""
    assert stored.drawn
    assert stored.draw
    candidates = candidates_of(problem, prior, posterior)
    _require_a_candidate(candidates, stored.draw, problem.settings.candidates)
    if problem.comparison and problem.comparison.digest() != stored.comparison_digest:
        raise InputError("these are not the weights and unlabelled points that were certified")
    redrawn, log_ratio = candidates.network(stored.draw)
    weights = weight_leaves(stored.drawn_params)
    require_fitting(weights, expected := problem.network.classifier.weights | redrawn)
    network = network_with(problem, weights, stored.form)
    drawn, own = evaluate_drawn(problem, candidates, network, log_ratio)
    # Another machine may round a weight, or a prior's random mean, the other way.
    is_draw = all(
        np.allclose(weights[name], x, rtol=0, atol=1e-6 * np.max(np.abs(x), initial=0))
        for name, x in expected.items()
    )
    checks = {"the drawn weights are not the draw that the posterior and the seed give": is_draw}
    # It may also decide a near tie the other way.
    ties = _forgiven(near_ties(network.classifier, problem.points.x))
    least = drawn._replace(errors=max(drawn.errors - ties, 0))
    checks |= _drawn_checks(stored.drawn, least)
    if stored.own_network:
        checks |= _own_checks(stored.own_network, own, least, problem, network)
    return drawn, own, checks


def _forgiven(ties: np.ndarray) -> int:
    """Rounding decides few points. More near ties than that excuse no further miscount."""
    return min(int(ties.sum()), 1 + len(ties) // 10_000)


def _require_a_candidate(candidates: Candidates, draw: Draw, count: int) -> None:
    bodies, heads = candidates.counts(count)
    if not (count and 0 <= draw.body < bodies and 0 <= draw.head < heads):
        raise InputError("the drawn network is none of the candidates that were paid for")
    if not candidates.head and not draw.head_posterior:
        return
    mean, axes, factor = draw.head_posterior or [np.empty((0, 0))] * 3
    fits = (
        candidates.head and mean.shape == candidates.head_shape and is_orthonormal(axes, len(mean))
    )
    if not (
        fits
        and factor.shape == 2 * (axes.shape[1] * mean.shape[1],)
        and np.isfinite(mean).all()
        and np.isfinite(factor).all()
        and (np.diag(factor) > 0).all()
        and not np.triu(factor, 1).any()
    ):
        raise InputError("the stored posterior of the last layer is no Gaussian over its weights")


def _drawn_checks(stored: DrawnCertificate, least: DrawnCertificate) -> dict[str, bool]:
    """`least` is the fresh certificate, with every near tie counted as right."""
    counted = stored.errors >= least.errors and stored.train_error == stored.errors / stored.n
    ratios = stored.log_ratio, least.log_ratio
    settings = [(x.n, x.delta, x.candidates) for x in (stored, least)]
    return {
        "the drawn network makes more errors than the stored count": counted,
        "the density ratio is not that of the stored arrays": math.isclose(
            *ratios, rel_tol=1e-6, abs_tol=1e-6
        ),
        "the drawn network's n, δ or candidates are not those of the settings": settings[0]
        == settings[1],
        "the drawn network's charges are not those of the settings": stored.charges.keys()
        == least.charges.keys()
        and all(math.isclose(x, least.charges[name]) for name, x in stored.charges.items()),
        "the drawn network's certificate is less than its parts give": stored.certificate
        >= _limit(
            least._replace(errors=min(max(stored.errors, least.errors), least.n)), least.delta
        )
        - _SLACK,
        "the test points contradict the drawn network's certificate": _unrefuted(stored, least),
    }


def _own_checks(
    stored: OwnNetworkCertificate,
    fresh: OwnNetworkCertificate | None,
    least: DrawnCertificate,
    problem: Problem,
    network: DrawnNetwork,
) -> dict[str, bool]:
    """Without the user's network and points there is no `fresh` count to hold it to."""
    drawn = _limit(least, DRAWN_SHARE * least.delta)
    again = finish_own_network_certificate(
        drawn, stored.disagreements, stored.points, least.delta, problem.settings.attempt
    )
    checks = {
        "your own network's certificate is less than its parts give": stored.delta == least.delta
        and stored.certificate >= again.certificate - _SLACK
        and stored.drawn_certificate >= again.drawn_certificate - _SLACK
        and stored.disagreement_limit >= again.disagreement_limit - _SLACK
    }
    if not (fresh and problem.comparison):
        return checks
    x = problem.comparison.unlabelled
    ties = _forgiven(near_ties(problem.comparison.classifier, x) | network.mapped(near_ties, x))
    counted = stored.points == fresh.points and stored.disagreements >= fresh.disagreements - ties
    return checks | {
        "the two networks disagree more often than the stored count": counted,
        "the test points contradict your own network's certificate": _unrefuted(stored, fresh),
    }


def _limit(parts: DrawnCertificate, delta: float) -> float:
    counts = parts.errors, parts.n, parts.log_ratio, parts.candidates
    return finish_drawn_certificate(*counts, delta, parts.charges).certificate


def _unrefuted(stored: AnyCertificate, fresh: AnyCertificate) -> bool:
    """A refuted limit gives way to the hold-out bound, which the stored one must then reach."""
    return (
        fresh.certificate != fresh.holdout_certificate
        or stored.certificate >= fresh.certificate - _SLACK
    )
