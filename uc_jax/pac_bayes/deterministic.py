"""Certifies a drawn network, and the caller's own network through it, with the guards."""

import math

import jax
import numpy as np

from uc_jax.bounds.chance import baseline_of
from uc_jax.data.repeats import Repeats
from uc_jax.networks.function import with_weights
from uc_jax.pac_bayes import disagreement
from uc_jax.pac_bayes.certificate import sentences
from uc_jax.pac_bayes.disagreement import Comparison, OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate, finish_drawn_certificate
from uc_jax.pac_bayes.draws import Candidates
from uc_jax.pac_bayes.evaluation import all_charges, beside_the_test, notes_on_the_data
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.input_form import InputForm
from uc_jax.pac_bayes.predictor import DrawnNetwork, fixed_network, indices_of, losses_of
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import Weights
from uc_jax.pac_bayes.settings import Settings

_WITH_LABELS = (
    "With labels for the unlabelled points, a hold-out bound on them is usually tighter: "
    "uc-jax bounds gives it."
)
_UNSEEN = "Neither network may have been trained, tuned or picked on the unlabelled points."


def candidates_of(problem: Problem, prior: Gaussian, posterior: Gaussian) -> Candidates:
    """The networks that may be drawn from this posterior. No training step uses their noise."""
    settings, key = problem.settings, problem.design.seeds.key_for("training")
    seed = [*jax.random.key_data(key).tolist(), settings.attempt, settings.candidates]
    return Candidates(seed, problem, prior, posterior, settings.prior == "learnt")


def drawn_charges(problem: Problem, candidates: Candidates) -> dict[str, float]:
    attempt = problem.settings.attempt
    nats = math.log(attempt * (attempt + 1)) if attempt else 0.0
    return all_charges(problem, candidates.prior) | {"attempt": nats}


def network_with(problem: Problem, weights: Weights, form: InputForm) -> DrawnNetwork:
    """The model with these weights, on inputs that are not rotated."""
    classifier = fixed_network(problem.network, weights)
    params = with_weights(problem.params, jax.device_get(classifier.weights))
    transform = problem.transform._replace(rotation=None)
    return DrawnNetwork(
        params, transform, problem.classes, classifier, form.probes(), problem.design
    )


def evaluate_drawn(
    problem: Problem, candidates: Candidates, network: DrawnNetwork, log_ratio: float
) -> tuple[DrawnCertificate, OwnNetworkCertificate | None]:
    """Certifies the function that the user gets, and through it any network of their own."""
    points, test, findings = problem.points, problem.test, problem.findings
    settings, loss = problem.settings, problem.loss
    losses = np.where(findings.bound.twins, loss.upper, losses_of(network.classifier, points, loss))
    on_test = losses_of(network.classifier, test, loss) if test else None
    count, charges = (
        math.prod(candidates.counts(settings.candidates)),
        drawn_charges(problem, candidates),
    )

    def certified(delta: float) -> DrawnCertificate:
        figures = (
            finish_drawn_certificate(
                int(losses[rows].sum()), len(rows), log_ratio, count, delta, charges
            )
            for rows in findings.bound.samples()
        )
        found = max(figures, key=lambda figure: figure.certificate)
        found = found._replace(notes=notes_on_the_data(problem), baseline=baseline_of(points.y))
        return beside_the_test(found, problem, on_test)[0]

    if not (problem.comparison and findings.unlabelled):
        return certified(settings.delta), None
    limit = certified(disagreement.DRAWN_SHARE * settings.delta).certificate
    own = _through_disagreement(problem.comparison, findings.unlabelled, network, limit, settings)
    own = own._replace(baseline=baseline_of(points.y), warning=problem.comparison.warning)
    return certified(settings.delta), beside_the_test(own, problem, problem.comparison.on_test)[0]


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
