"""Recomputes a folder's fixed network from its posterior and seed, and all of its limits."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.losses import Loss, zero_one
from uc_jax.networks.function import weight_leaves
from uc_jax.pac_bayes.deterministic import (
    ScoredNetwork,
    candidates_of,
    certificate_of,
    certify_networks,
    score_networks,
    undrawn_networks,
)
from uc_jax.pac_bayes.disagreement import (
    DRAWN_SHARE,
    OwnNetworkCertificate,
    finish_own_network_certificate,
)
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.draws import Candidates, Draw
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.predictor import near_ties
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.stored_model import require_fitting
from uc_jax.pac_bayes.transforms import is_orthonormal

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified

_SLACK = 1e-8
# Another device's outputs may differ by the first share of their size. That excuses the second
# share of a typical loss on every point, and a larger jump only on a few.
_CLOSE, _SMOOTH = 1e-5, 1e-3


def check_drawn(
    stored: "Certified", problem: Problem, prior: Gaussian, posterior: Gaussian
) -> tuple[DrawnCertificate, OwnNetworkCertificate | None, dict[str, bool]]:
    """The two certificates as they come out now, and whether each possible fault is absent."""
    assert stored.drawn
    assert stored.draw
    claimed, candidates = stored.drawn, candidates_of(problem, prior, posterior)
    _require_a_candidate(candidates, stored.draw, problem.settings.candidates)
    if problem.comparison and problem.comparison.digest() != stored.comparison_digest:
        raise InputError("these are not the weights and unlabelled points that were certified")
    redrawn, log_ratio = candidates.network(stored.draw)
    weights, kept = {"drawn": redrawn}, claimed.network
    # Where a folder compared no networks, its drawn one has the whole of δ.
    if claimed.compared or kept != "drawn" or problem.design.trainable:
        weights |= undrawn_networks(problem, prior)
    if not {kept, *(claimed.compared or ())} <= weights.keys():
        raise InputError("the stored network is none of the candidates that were paid for")
    given = weight_leaves(stored.drawn_params)
    require_fitting(given, expected := problem.network.classifier.weights | weights[kept])
    scored = score_networks(problem, candidates, weights | {kept: given}, log_ratio, stored.form)
    drawn, own = certify_networks(problem, scored, kept)
    # Another machine may round a weight, or a prior's random mean, the other way.
    is_same = all(
        np.allclose(given[name], x, rtol=0, atol=1e-6 * np.max(np.abs(x), initial=0))
        for name, x in expected.items()
    )
    sources = {"prior": "the prior's", "pretrained": "the pretrained ones"}
    source = sources.get(kept, "the draw that the posterior and the seed give")
    checks = {f"the drawn weights are not {source}": is_same}
    untested = certificate_of(problem, scored[kept], drawn.delta)
    # It may also decide a near tie the other way, if it counted otherwise than this one.
    scored |= {
        name: _with_kind_rounding(problem, x)
        for name, x in scored.items()
        if name != kept or claimed.train_error != drawn.train_error
    }
    least = {name: certificate_of(problem, x, drawn.delta) for name, x in scored.items()}
    checks |= _part_checks(claimed, drawn, least[kept]) | _limit_checks(claimed, least)
    stated, before, after = map(_limits, (claimed, untested, drawn))
    checks["the test points contradict the drawn network's certificate"] = all(
        _reaches(x, after.get(name))
        for name, x in stated.items()
        if after.get(name) != before.get(name)
    )
    # Test points that were given may be other ones, but those that were held out are the same.
    if (
        stored.design.test_fraction
        and problem.findings.test
        and claimed.holdout_certificate is not None
    ):
        near_tie = 2 * problem.loss.is_zero_one / problem.findings.test.units
        limit = drawn.upper if drawn.holdout_certificate is None else drawn.holdout_certificate
        checks["the hold-out bound is less than the test points give"] = (
            claimed.holdout_certificate >= limit - near_tie - _SMOOTH * abs(limit)
        )
    if stored.own_network:
        checks |= _own_checks(stored.own_network, own, problem, scored[kept])
    return drawn, own, checks


def _with_kind_rounding(problem: Problem, scored: ScoredNetwork) -> ScoredNetwork:
    """The losses if rounding had moved every output toward its target."""
    outputs, y = scored.network.outputs(problem.points.x), np.asarray(problem.points.y)
    step = _CLOSE * np.median(abs(outputs).max(axis=1))
    if problem.loss.targets == "values":
        toward = y.reshape(len(y), -1) - outputs if y.size == outputs.size else 0 * outputs
    elif y.size == outputs.size:
        toward = 2.0 * y.reshape(outputs.shape) - 1
    else:
        toward = np.arange(outputs.shape[1]) == y[:, None]
    moved = outputs + np.clip(toward, -step, step)

    def lowered(losses: np.ndarray, loss: Loss) -> np.ndarray:
        gains = np.maximum(losses - loss.evaluate(moved, y), 0)
        is_jump = gains > _SMOOTH * abs(losses).mean()
        gains[np.flatnonzero(is_jump)[_forgiven(is_jump) :]] = 0
        return losses - gains

    errors = None if scored.errors is None else lowered(scored.errors, zero_one)
    return scored._replace(losses=lowered(scored.losses, problem.loss), errors=errors)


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


def _part_checks(
    stored: DrawnCertificate, fresh: DrawnCertificate, least: DrawnCertificate
) -> dict[str, bool]:
    """`least` is the fresh certificate, with every near tie counted as right."""

    def same(*names: str) -> bool:
        return all(getattr(stored, name) == getattr(fresh, name) for name in names)

    counted = _reaches(stored.train_error, min(least.train_error, fresh.train_error))
    return {
        "the drawn network makes more errors than the stored count": counted
        and math.isclose(stored.train_error * stored.n, stored.errors),
        "the density ratio is not that of the stored arrays": math.isclose(
            stored.log_ratio, fresh.log_ratio, rel_tol=1e-6, abs_tol=1e-6
        ),
        "the drawn network's n, δ or candidates are not those of the settings": same(
            "n", "delta", "candidates", "unit"
        ),
        "the drawn network's loss or cap is not that of the settings": same(
            "loss", "loss_words", "upper"
        ),
        "the drawn network's charges are not those of the settings": stored.charges.keys()
        == fresh.charges.keys()
        and all(math.isclose(x, fresh.charges[name]) for name, x in stored.charges.items()),
        "the classes' counts are not those of the data": stored.class_counts is None
        or same("class_counts"),
        "more rows reach the upper limit than the stored share": stored.at_upper is None
        or stored.at_upper >= (fresh.at_upper or 0) - _SMOOTH - 1 / fresh.n,
        "the baseline is not the best constant's loss": stored.baseline is None
        or math.isclose(stored.baseline, fresh.baseline or 0, rel_tol=1e-3),
    }


def _limit_checks(stored: DrawnCertificate, least: dict[str, DrawnCertificate]) -> dict[str, bool]:
    """`least` has each network's certificate, with every near tie counted as right."""
    own = least[stored.network]
    return {
        "the drawn network's certificate is less than its parts give": _reaches(
            stored.certificate, own.certificate
        ),
        "a class's limit is less than its errors give": all(
            _reaches(x, (own.per_class or {}).get(label))
            for label, x in (stored.per_class or {}).items()
        ),
        "the balanced error's limit is less than the classes' errors give": stored.balanced is None
        or _reaches(stored.balanced, own.balanced),
        "a compared network's limit is less than its parts give": all(
            _reaches(x, least[name].certificate) for name, x in (stored.compared or {}).items()
        ),
    }


def _own_checks(
    stored: OwnNetworkCertificate,
    fresh: OwnNetworkCertificate | None,
    problem: Problem,
    scored: ScoredNetwork,
) -> dict[str, bool]:
    """Without the user's network and points there is no `fresh` count to hold it to."""
    delta, network = problem.settings.delta, scored.network
    drawn = certificate_of(problem, scored, DRAWN_SHARE * delta).certificate
    again = finish_own_network_certificate(
        drawn, stored.disagreements, stored.points, delta, problem.settings.attempt
    )
    checks = {
        "your own network's certificate is less than its parts give": stored.delta == delta
        and _reaches(stored.certificate, again.certificate)
        and _reaches(stored.drawn_certificate, again.drawn_certificate)
        and _reaches(stored.disagreement_limit, again.disagreement_limit)
    }
    if not (fresh and problem.comparison):
        return checks
    x = problem.comparison.unlabelled
    ties = _forgiven(near_ties(problem.comparison.classifier, x) | network.mapped(near_ties, x))
    counted = stored.points == fresh.points and stored.disagreements >= fresh.disagreements - ties
    # A refuted limit gives way to the hold-out bound, which the stored one must then reach.
    is_refuted = fresh.certificate == fresh.holdout_certificate
    return checks | {
        "the two networks disagree more often than the stored count": counted,
        "the test points contradict your own network's certificate": not is_refuted
        or _reaches(stored.certificate, fresh.certificate),
    }


def _limits(found: DrawnCertificate) -> dict[Any, float]:
    """The overall limit, the balanced error's, and each class's, as far as it has them."""
    limits = {"overall": found.certificate, "balanced": found.balanced}
    classes = {(label,): x for label, x in (found.per_class or {}).items()}
    return {name: x for name, x in (limits | classes).items() if x is not None}


def _reaches(stored: float, needed: float | None) -> bool:
    return needed is not None and stored >= needed - _SLACK * abs(needed)
