"""Certifies the fixed network that a result keeps, and the caller's own network through it."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax.bounds.classes import class_limits
from uc_jax.bounds.holdout import FALSE_ALARM, drawn_limit
from uc_jax.data import Dataset
from uc_jax.data.repeats import Repeats
from uc_jax.losses import zero_one
from uc_jax.networks.function import with_weights
from uc_jax.pac_bayes import disagreement
from uc_jax.pac_bayes.certificate import ROUND_UP, checked_charges, sentences
from uc_jax.pac_bayes.disagreement import Comparison, OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.draws import Candidates
from uc_jax.pac_bayes.evaluation import (
    about_the_data,
    beside_the_test,
    charged_holdout,
    class_count,
    has_randomised_bound,
)
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.input_form import InputForm
from uc_jax.pac_bayes.predictor import DrawnNetwork, fixed_network, indices_of
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import Weights
from uc_jax.pac_bayes.settings import Settings

_WITH_LABELS = (
    "With labels for the unlabelled points, a hold-out bound on them is usually tighter: "
    "uc-jax bounds gives it."
)
_UNSEEN = "Neither network may have been trained, tuned or picked on the unlabelled points."
_CLASSES_REFUTED = (
    "THE TEST POINTS CONTRADICT THE CLASSES' LIMITS, so each is raised to what those points "
    "alone certify."
)


class ScoredNetwork(NamedTuple):
    """A network that a result may keep, with what its bound needs.

    Attributes:
        name: a key of `disintegrated.NETWORKS`.
        network: the function that the user would get.
        losses: its loss on each of the n points, before any guard.
        errors: its 0-1 loss on each, or None where there are no classes.
        charges: nats for each choice that shaped it, or picked it, and looked at those points.
        log_ratio: ln(dQ/dP) at a drawn network's weights.
        draws: how many a drawn network is the best of.
    """

    name: str
    network: DrawnNetwork
    losses: np.ndarray
    errors: np.ndarray | None
    charges: dict[str, float]
    log_ratio: float = 0.0
    draws: int = 1


def candidates_of(problem: Problem, prior: Gaussian, posterior: Gaussian) -> Candidates:
    """The networks that may be drawn from this posterior. No training step uses their noise."""
    settings, key = problem.settings, problem.design.seeds.key_for("training")
    seed = [*jax.random.key_data(key).tolist(), settings.attempt, settings.candidates]
    return Candidates(seed, problem, prior, posterior, settings.prior == "learnt")


def undrawn_networks(problem: Problem, prior: Gaussian) -> dict[str, Weights]:
    """The candidates that never saw the n points, by name. Each has a hold-out bound on them."""
    found = {"prior": prior.mean} if problem.settings.prior == "learnt" else {}
    return found | ({"pretrained": problem.initial} if problem.design.pretrained_candidate else {})


def shared_charges(problem: Problem, networks: int | None = None) -> dict[str, float]:
    """What every fixed network pays beyond its prior. So many `networks` share δ equally."""
    attempt = problem.settings.attempt
    others = (problem.settings.prior == "learnt") + problem.design.pretrained_candidate
    networks = networks or 1 + others
    nats = math.log(attempt * (attempt + 1)) if attempt else 0.0
    return {"attempt": nats, "choice of network": math.log(networks)}


def drawn_charges(problem: Problem, candidates: Candidates) -> dict[str, float]:
    return {"prior scales": candidates.scale_charge} | problem.charges | shared_charges(problem)


def network_with(problem: Problem, weights: Weights, form: InputForm) -> DrawnNetwork:
    """The model with these weights, on inputs that are not rotated."""
    classifier = fixed_network(problem.network, weights)
    params = with_weights(problem.params, jax.device_get(classifier.weights))
    transform = problem.transform._replace(rotation=None)
    return DrawnNetwork(
        params, transform, problem.classes, classifier, form.probes(), problem.design
    )


def score_networks(
    problem: Problem,
    candidates: Candidates,
    weights: dict[str, Weights],
    log_ratio: float,
    form: InputForm,
) -> dict[str, ScoredNetwork]:
    """Runs each network on the n points. `weights` are the drawn one's and any other's, by name."""
    shared, scored = shared_charges(problem, len(weights)), {}
    for name, own in weights.items():
        network = network_with(problem, own, form)
        # The prior's scales were chosen with the posterior, and had no part in its mean.
        charges = drawn_charges(problem, candidates) if name == "drawn" else problem.charges
        losses = _losses_and_errors(problem, network, problem.points)
        scored[name] = ScoredNetwork(name, network, *losses, checked_charges(charges | shared))
    draws = math.prod(candidates.counts(problem.settings.candidates))
    return scored | {"drawn": scored["drawn"]._replace(log_ratio=log_ratio, draws=draws)}


def certify_networks(
    problem: Problem, scored: dict[str, ScoredNetwork], kept: str | None = None
) -> tuple[DrawnCertificate, OwnNetworkCertificate | None]:
    """Certifies the network with the lowest limit, and through it any network of the user's own.

    Test points and unlabelled points have no part in the choice. Verification names the `kept` one.
    """
    settings, findings = problem.settings, problem.findings
    figures = {name: certificate_of(problem, x, settings.delta) for name, x in scored.items()}
    limits = {name: found.certificate for name, found in figures.items()}
    best = scored[kept or min(limits, key=limits.__getitem__)]
    about = about_the_data(problem)
    if not has_randomised_bound(problem.loss):
        needs = "a mean over examples" if problem.loss.is_balanced else "a lower limit on the loss"
        about["notes"] += (
            f"The randomised predictor has no certificate: its bound needs {needs}.",
        )
    found = figures[best.name]._replace(**about, compared=limits if len(limits) > 1 else None)
    drawn = _tested(problem, found, best.network)
    if not (problem.comparison and findings.unlabelled):
        return drawn, None
    limit = certificate_of(problem, best, disagreement.DRAWN_SHARE * settings.delta).certificate
    comparison = problem.comparison
    own = _through_disagreement(comparison, findings.unlabelled, best.network, limit, settings)
    own = own._replace(baseline=drawn.baseline, warning=comparison.warning)
    return drawn, beside_the_test(own, problem, comparison.on_test)[0]


def certificate_of(problem: Problem, scored: ScoredNetwork, delta: float) -> DrawnCertificate:
    """One network's limits from the n points alone."""
    loss, repeats, y = problem.loss, problem.findings.bound, np.asarray(problem.points.y)
    terms = [scored.log_ratio, math.log(scored.draws), *scored.charges.values()]
    paid = sum(terms) + (ROUND_UP - 1) * sum(map(abs, terms))
    nats, level = (paid, delta) if scored.name == "drawn" else charged_holdout(paid, delta)
    limit, mean, n = drawn_limit(scored.losses, repeats, nats, level, loss, y, class_count(problem))
    is_count = loss.is_zero_one and not loss.is_balanced and repeats.groups is None
    total = round(mean * n) if is_count else mean * n
    parts = scored.log_ratio, scored.draws, delta, total, n, scored.charges
    share = None if loss.is_zero_one else float(np.mean(scored.losses >= loss.upper))
    found = DrawnCertificate(limit, mean, *parts, upper=loss.upper, at_upper=share)
    found = found._replace(network=scored.name)
    if scored.errors is None or problem.classes is None:
        return found
    classes = class_limits(scored.errors, y, len(problem.classes), repeats, level, nats)
    errors = [
        x if count else None
        for x, count in zip(classes.errors.tolist(), classes.counts, strict=True)
    ]
    return found._replace(
        per_class=_by_label(problem, classes.per_class.tolist()),
        balanced=limit if loss.is_balanced else classes.balanced,
        class_errors=_by_label(problem, errors),
        class_counts=_by_label(problem, classes.counts.tolist()),
    )


def _losses_and_errors(
    problem: Problem, network: DrawnNetwork, points: Dataset
) -> tuple[np.ndarray, np.ndarray | None]:
    losses = network.losses(points, problem.loss)
    if problem.classes is None:
        return losses, None
    is_error = problem.loss.function is zero_one.function
    return losses, losses if is_error else network.losses(points, zero_one)


def _by_label(problem: Problem, values: list[Any]) -> dict[Any, Any]:
    assert problem.classes is not None
    return dict(zip(problem.classes.tolist(), values, strict=True))


def _tested(problem: Problem, found: DrawnCertificate, network: DrawnNetwork) -> DrawnCertificate:
    """Adds what any test points show, and raises every limit that they put in doubt."""
    test, repeats = problem.test, problem.findings.test
    losses, errors = _losses_and_errors(problem, network, test) if test else (None, None)
    tested, least = beside_the_test(found, problem, losses)
    if is_refuted := found.certificate < least:
        limits = dict.fromkeys(found.compared or (), found.upper) | {
            found.network: tested.certificate
        }
        tested = tested._replace(compared=found.compared and limits)
    if errors is None or not (test and repeats and found.per_class) or found.balanced is None:
        return tested
    stated, balanced = np.array(list(found.per_class.values())), found.balanced
    given = np.asarray(test.y), len(stated), repeats
    # An upper limit on the share that is right is a lower limit on the error.
    right = class_limits(1 - errors, *given, FALSE_ALARM / 2)
    if not (is_refuted or (stated < 1 - right.per_class).any() or balanced < 1 - right.balanced):
        return tested
    if problem.findings.against_test.dependent:
        stated, balanced = np.ones_like(stated), 1.0
    else:
        held_out = class_limits(errors, *given, found.delta)
        stated, balanced = np.maximum(stated, held_out.per_class), max(balanced, held_out.balanced)
    return tested._replace(
        certificate=max(tested.certificate, balanced)
        if problem.loss.is_balanced
        else tested.certificate,
        per_class=_by_label(problem, stated.tolist()),
        balanced=balanced,
        notes=(*tested.notes, _CLASSES_REFUTED),
    )


def _through_disagreement(
    comparison: Comparison,
    repeats: Repeats,
    network: DrawnNetwork,
    limit: float,
    settings: Settings,
) -> OwnNetworkCertificate:
    x = comparison.unlabelled
    differ = (indices_of(comparison.classifier, x) != network.mapped(indices_of, x)) | repeats.twins
    figures = (
        disagreement.finish_own_network_certificate(
            limit, int(differ[rows].sum()), len(rows), settings.delta, settings.attempt
        )
        for rows in repeats.samples()
    )
    note = repeats.note("unlabelled points", counted_as="disagreements")
    found = max(figures, key=lambda figure: figure.certificate)
    return found._replace(notes=(*sentences([note]), _UNSEEN, _WITH_LABELS))
