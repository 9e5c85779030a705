"""Everything that follows training: the certificates, the network to keep, and the result."""

import dataclasses

import jax
import numpy as np
import pandas as pd

from uc_jax.networks.function import with_weights
from uc_jax.pac_bayes import deterministic
from uc_jax.pac_bayes.certificate import Certificate
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.input_form import fingerprint_of
from uc_jax.pac_bayes.loss_fingerprint import fingerprint_of_loss
from uc_jax.pac_bayes.posterior_training import TrainedPosterior
from uc_jax.pac_bayes.predictor import DrawnNetwork
from uc_jax.pac_bayes.problem import OwnModel, Problem
from uc_jax.pac_bayes.result import Certified
from uc_jax.storage.environment import describe_environment

_MOST_PREDICTIONS = 3000


def assemble(
    data: GivenData,
    problem: Problem,
    trained: TrainedPosterior,
    certificate: Certificate | None,
    draw: Draw | None,
    model: OwnModel | None,
) -> Certified:
    """Certifies the best of the candidate networks, and makes the result."""
    (prior, posterior, history), has_own_features = trained, problem.design.features == "own"
    result = Certified(
        certificate=certificate,
        prior=_over_the_tree(problem, prior),
        posterior=_over_the_tree(problem, posterior),
        split=data.in_given_rows(problem.split),
        history=history,
        transform=problem.transform,
        classes=None if problem.classes is None else problem.classes.tolist(),
        config=problem.settings,
        design=problem.design,
        form=problem.form,
        data_digest=data.digest,
        environment=describe_environment(),
        model=model and (model.apply_fn, problem.params),
        loss=problem.loss,
        loss_fingerprint=fingerprint_of_loss(problem),
    )
    if not draw:
        return result
    candidates = deterministic.candidates_of(problem, prior, posterior)
    drawn_weights, log_ratio = candidates.network(draw)
    weights = {"drawn": drawn_weights} | deterministic.undrawn_networks(problem, prior)
    scored = deterministic.score_networks(problem, candidates, weights, log_ratio, result.form)
    drawn, own_network = deterministic.certify_networks(problem, scored)
    network = scored[drawn.network].network
    return dataclasses.replace(
        result,
        drawn=drawn,
        drawn_params=network.params,
        draw=draw,
        predictions=_predictions(problem, network),
        fingerprint=fingerprint_of(network) if model or has_own_features else None,
        counted_network=network,
        own_network=own_network,
        comparison_digest=problem.comparison.digest() if problem.comparison else "",
    )


def _over_the_tree(problem: Problem, gaussian: Gaussian) -> Gaussian:
    """A Gaussian over the trained weights, as one over the model's whole parameter tree."""
    weights = jax.device_get(problem.network.classifier.weights)
    zeros = jax.tree.map(np.zeros_like, weights)
    mean, std = weights | gaussian.mean, zeros | gaussian.std
    return Gaussian(with_weights(problem.params, mean), with_weights(problem.params, std))


def _predictions(problem: Problem, network: DrawnNetwork) -> pd.DataFrame | None:
    """Some of a regression's predictions, if it has one output for each value of a target."""
    y = np.asarray(problem.points.y).reshape(len(problem.points.y), -1)
    if problem.loss.targets != "values" or network.classifier.outputs != y.shape[1]:
        return None
    count = max(_MOST_PREDICTIONS // y.shape[1], 1)
    rows = np.sort(np.random.default_rng(0).permutation(len(y))[:count])
    return pd.DataFrame(
        {
            "prediction": network.outputs(np.asarray(problem.points.x)[rows]).ravel(),
            "target": y[rows].ravel(),
            "output": np.tile(np.arange(y.shape[1]), len(rows)),
        }
    )
