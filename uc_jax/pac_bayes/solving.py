"""From a posed problem to its certificates: training, the Monte Carlo count, and the draws."""

import math
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._tuples import WithExtras
from uc_jax.networks.function import with_weights
from uc_jax.pac_bayes import deterministic, selection
from uc_jax.pac_bayes.certificate import PAC_BAYES_SHARE, Certificate
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.evaluation import evaluate_posterior, fixed_charges
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.posterior_training import Trained, train_posterior
from uc_jax.pac_bayes.predictor import DrawnNetwork
from uc_jax.pac_bayes.prior_training import train_prior
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.summary import Summary, summarise
from uc_jax.pac_bayes.transforms import InputTransform

# Of one layer's activations in a training step: 8 GB, and its gradient as much again.
MAX_STEP_ENTRIES = 2**31


class _Outcome(NamedTuple):
    certificate: Certificate
    prior: Gaussian
    posterior: Gaussian
    split: Split
    history: pd.DataFrame


class Certified(WithExtras, _Outcome):
    """The outcome of `certify`. It unpacks into its first five attributes.

    Attributes:
        certificate: the randomised predictor's bound, and its parts.
        prior: a Gaussian over the model's parameter tree.
        posterior: the Gaussian whose randomised predictor is certified.
        split: the points that the prior saw, and those that the bound is on.
        history: the `step`, and estimates of the `error`, `kl` and `bound`, over training.
        transform: what `features`, `scale_inputs` and `rotate` do. If any was given, the
            posterior's network takes `transform(x)`, and not `x`.
        drawn: the certificate of `drawn_network`. Both are None with `candidates=0`.
        drawn_network: one network with fixed weights, and its `predict`.
        draw: which candidate it is, and its last layer's posterior.
        own_network: the certificate of the network given as `own_network`, if any.
    """

    transform = InputTransform()
    drawn: DrawnCertificate | None = None
    drawn_network: DrawnNetwork | None = None
    draw: Draw | None = None
    own_network: OwnNetworkCertificate | None = None

    def summary(self) -> Summary:
        """Returns all the certificates, led by the one to quote. It prints as text."""
        return summarise(self.certificate, self.drawn, self.own_network)

    def __repr__(self) -> str:
        return f"{self.summary().headline}\n`summary()` has the parts."


def solve(
    key: jax.Array,
    problem: Problem,
    settings: Settings,
    progress: StageProgress | None = None,
    checkpoints: Path | None = None,
) -> Certified:
    return finish(
        key, problem, train(key, problem, settings, progress, checkpoints), settings, progress
    )


def train(
    key: jax.Array,
    problem: Problem,
    settings: Settings,
    progress: StageProgress | None,
    checkpoints: Path | None,
) -> Trained:
    """Trains the prior if it is learnt, then the posterior."""
    check_step(settings.batch_size, problem.network.widest)
    problem = problem._replace(test=None).turned()
    network, split, mean = problem.network, problem.split, problem.initial
    for_prior, for_posterior, _ = jax.random.split(key, 3)
    if settings.prior == "learnt" and problem.start is None:
        if not len(split.prior):
            raise InputError("the split leaves no point to train the prior on")
        seen = problem.points.take(split.prior)
        mean = train_prior(for_prior, network, mean, seen, settings, progress, checkpoints)
        del seen
    points, n = problem.bound_points(), len(problem.findings.bound.samples()[-1])
    overhead = math.log(2 * math.sqrt(n) / (PAC_BAYES_SHARE * settings.delta))
    overhead += sum(fixed_charges(problem, settings).values())
    return train_posterior(
        for_posterior,
        network,
        mean,
        problem.start,
        points,
        settings,
        n,
        overhead,
        progress,
        checkpoints,
    )


def finish(
    key: jax.Array,
    problem: Problem,
    trained: Trained,
    settings: Settings,
    progress: StageProgress | None,
) -> Certified:
    """Certifies the randomised predictor, then draws a network and certifies that."""
    prior, posterior, history = trained
    certificate = evaluate_posterior(
        jax.random.split(key, 3)[2], problem.turned(), prior, posterior, settings, progress
    ).certificate
    weights = jax.device_get(problem.network.classifier.weights)
    zeros = jax.tree.map(np.zeros_like, weights)
    whole = (
        Gaussian(
            with_weights(problem.params, weights | x.mean),
            with_weights(problem.params, zeros | x.std),
        )
        for x in (prior, posterior)
    )
    found = Certified(certificate, next(whole), next(whole), problem.split, history)
    found.transform = problem.transform
    if settings.candidates:
        law = deterministic.law_of(key, problem, prior, posterior, settings)
        nats = sum(deterministic.drawn_charges(problem, law, settings).values())
        found.draw = selection.pick(problem, law, settings, nats, progress or (lambda *_: None))
        drawn, log_ratio = law.network(found.draw)
        found.drawn_network = deterministic.network_with(problem, drawn)
        found.drawn, found.own_network = deterministic.evaluate_drawn(
            problem, law, found.drawn_network, log_ratio, settings
        )
    return found


def check_step(batch_size: int, widest: int) -> None:
    size = batch_size * widest
    _checks.at_most("batch_size × the widest layer", size, MAX_STEP_ENTRIES, ": lower either")
