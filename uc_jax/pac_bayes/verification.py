"""Recomputes a certificate from its arrays and the data, with fresh draws."""

import dataclasses
import glob
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from uc_jax import losses, theory
from uc_jax._checks import InputError
from uc_jax._keys import host_generator
from uc_jax.bounds.fixed_arrays import require_untrained_features
from uc_jax.data.repeats import LIFT, Repeats
from uc_jax.data.several import first_two
from uc_jax.networks.function import weight_leaves, with_weights
from uc_jax.pac_bayes import transforms
from uc_jax.pac_bayes.built_in import Flattened
from uc_jax.pac_bayes.certificate import Certificate, finish_certificate
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.drawn_verification import check_drawn
from uc_jax.pac_bayes.evaluation import PosteriorEvaluation, evaluate_posterior
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.guards import ZERO_MEAN_CHARGE
from uc_jax.pac_bayes.inequalities import kl_bound
from uc_jax.pac_bayes.monte_carlo import StageProgress, explicit_errors
from uc_jax.pac_bayes.predictor import is_identity
from uc_jax.pac_bayes.problem import OwnModel, Problem, build_problem
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split, split_by
from uc_jax.pac_bayes.stored_model import require_fitting, stored_function

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified

# The chance that fresh draws alone seem to contradict the stored count.
_FALSE_ALARM = 1e-6
# Explicit draws go on until so many weights are drawn, within these numbers of networks.
_EXPLICIT_WEIGHTS, _LEAST_EXPLICIT, _MOST_EXPLICIT = 2**30, 2000, 100_000


@dataclasses.dataclass(frozen=True)
class Verification:
    """The outcome of `Certified.verify` or `experiments.verify_certificate`.

    Attributes:
        stored: the stored certificate of the randomised predictor.
        fresh: the certificate of the same posterior, from new draws.
        faults: what is wrong with any of the stored certificates. An empty list confirms them all.
        drawn: the drawn network's certificate as it is recomputed, if there is one.
        own_network: the same for your own network, if that and its points were given.
    """

    stored: Certificate
    fresh: Certificate
    faults: list[str]
    drawn: DrawnCertificate | None = None
    own_network: OwnNetworkCertificate | None = None


def vouched(stored: "Certified", natural_repeats: bool | None, pretrained: bool | None) -> Settings:
    """The stored settings, with those of these two that are given."""
    given: dict[str, Any] = {"natural_repeats": natural_repeats, "pretrained": pretrained}
    # Nobody vouched for anything in a certificate to which no guards were applied.
    changes: dict[str, Any] = {} if stored.design.guarded else dict.fromkeys(given, False)
    changes |= {name: value for name, value in given.items() if value is not None}
    return dataclasses.replace(stored.config, **changes)


def verify(
    key: jax.Array,
    stored: "Certified",
    data: GivenData,
    settings: Settings,
    progress: StageProgress | None,
) -> Verification:
    """Does the work of `Certified.verify` on checked points."""
    # The spheres follow from their seed, and have no digest.
    if stored.data_digest and data.digest != stored.data_digest:
        raise InputError("these are other points than the certificate was made on")
    problem = _rebuilt(stored, data, settings)
    prior, posterior = (_trained_part(x, problem) for x in (stored.prior, stored.posterior))
    drawn, own_network, checks = None, None, dict[str, bool]()
    if stored.drawn:
        drawn, own_network, checks = check_drawn(stored, problem, prior, posterior)
    problem = problem.rotated()
    checks |= _prior_checks(stored, problem, prior, data.in_given_rows(problem.split))

    for_counts, for_explicit = jax.random.split(key)
    repeats, n = problem.findings.bound, len(problem.split.bound)
    found = evaluate_posterior(for_counts, problem, prior, posterior, progress)
    fresh = found.certificate
    # With no guards a few natural repeats counted as independent, and they may still.
    if not stored.design.guarded and np.sum(repeats.twins | repeats.copies) <= max(5, n / 100):
        repeats = Repeats(*np.zeros((2, n), bool))
    if progress:
        progress("explicit draws", 0, 1)
    rows, wrong = _explicit_draws(for_explicit, problem, posterior, fresh.draws)
    if _least(wrong.sum(), len(wrong)) > _most(found.errors.sum(), found.passes * n):
        reason = "Explicit draws of the weights contradict this count, so it certifies nothing."
        fresh = fresh._replace(certificate=1.0, notes=(reason,))
    checks |= _count_checks(stored.certificate, found, repeats, rows, wrong)
    faults = [fault for fault, ok in checks.items() if not ok]
    return Verification(stored.certificate, fresh, faults, drawn, own_network)


def _rebuilt(stored: "Certified", data: GivenData, settings: Settings) -> Problem:
    """The problem that the seeds and the data give, with the stored rotation."""
    design, rotation = stored.design, stored.transform.rotation
    if rotation is not None and not transforms.is_orthonormal(rotation, rotation.shape[-1]):
        raise InputError("the stored rotation is not orthogonal")
    features = stored.transform.features
    features = features.features if isinstance(features, Flattened) else features
    if design.features == "own" and not settings.pretrained:
        require_untrained_features(features)
    model, split = _own_model(stored, data, settings), _split_of(stored, data, settings)
    loss = losses.rebuild(design.loss)
    given: dict[str, Any] = {"features": features, "classes": stored.classes, "rotation": rotation}
    problem = build_problem(data, design, settings, split, model, loss=loss, **given)
    is_first_release = stored.environment.get("uc_jax") == "0.1.0"
    if is_first_release and getattr(problem.network.classifier, "ends_in_probabilities", False):
        # That version saw no last layer behind a softmax, and its charges and draws follow that.
        problem.network.last = []
    if model and design.given_prior:
        # The stored mean is what the guard on initial weights left of them.
        paid = stored.certificate.charges.get(ZERO_MEAN_CHARGE, 0.0)
        problem = problem._replace(charges={ZERO_MEAN_CHARGE: paid} | problem.charges)
    return problem


def _own_model(stored: "Certified", data: GivenData, settings: Settings) -> OwnModel | None:
    example, transform = first_two(data.train.x), stored.transform
    example = example if is_identity(transform) else transform(example)
    function = stored_function(stored, example, pretrained=settings.pretrained)
    if not function:
        return None
    apply_fn, params = function
    fixed = [glob.escape(x) for x, std in weight_leaves(stored.prior.std).items() if not std.any()]
    if not stored.design.given_prior:
        if params is stored.prior.mean:
            raise InputError("give the model as the module that was certified, not as a function")
        return OwnModel(apply_fn, params, None, fixed)
    require_fitting(mean := weight_leaves(stored.prior.mean), weight_leaves(params))
    params = with_weights(params, mean)
    if transform.rotation is not None:
        network = RandomisedNetwork(apply_fn, params, example, fixed, stored.design.targets.kind)
        params = with_weights(params, transforms.rotated(network, mean, transform.rotation.T))
    return OwnModel(apply_fn, params, params if settings.prior == "learnt" else None, fixed)


def _split_of(stored: "Certified", data: GivenData, settings: Settings) -> Split:
    """The split that the seed gives, unless the caller gave their own."""
    if stored.design.given_prior and settings.prior == "learnt" and not stored.design.test_fraction:
        return stored.split
    key, points = stored.design.seeds.key_for("split"), len(data.train)
    if stored.design.grouped:
        return data.split(key, settings)
    share = settings.prior_share(points)
    # Under `jax_enable_x64`, 0.1.0 made its split from 64-bit random words.
    with jax.enable_x64(True):
        words = np.asarray(jax.random.bits(key, (4,), np.uint64))
    split = split_by(words, points, round(points * share))
    is_stored = np.array_equal(data.in_given_rows(split).prior, stored.split.prior)
    return split if is_stored else data.split(key, settings)


def _explicit_draws(
    key: jax.Array, problem: Problem, posterior: Gaussian, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the n points, taken at random, and whether a network drawn for each errs on it."""
    for_rows, for_weights = jax.random.split(key)
    weights = sum(np.size(array) for array in posterior.mean.values())
    count = max(min(_EXPLICIT_WEIGHTS // weights, _MOST_EXPLICIT, most), _LEAST_EXPLICIT)
    rows = host_generator(for_rows).integers(len(problem.points.y), size=count)
    classifier = problem.network.classifier
    return rows, explicit_errors(for_weights, classifier, posterior, problem.points, rows) > 0


def _trained_part(gaussian: Gaussian, problem: Problem) -> Gaussian:
    trees = [weight_leaves(tree) for tree in gaussian]
    for tree in trees:
        require_fitting(tree, problem.network.classifier.weights)
    return Gaussian(*({name: tree[name] for name in problem.initial} for tree in trees))


def _prior_checks(
    stored: "Certified", problem: Problem, prior: Gaussian, split: Split
) -> dict[str, bool]:
    def same(first: dict[str, Any], second: dict[str, Any]) -> bool:
        return first.keys() == second.keys() and all(
            np.shape(x) == np.shape(second[name])
            and np.allclose(x, second[name], rtol=0, atol=1e-5 * np.max(np.abs(x), initial=0))
            for name, x in first.items()
        )

    splits = (dataclasses.asdict(each).values() for each in (stored.split, split))
    weights, (mean, std) = problem.network.classifier.weights, map(weight_leaves, stored.posterior)
    fixed = weights.keys() - problem.initial.keys()
    learnt = stored.config.prior == "learnt"
    return {
        "the split is not the one that its seed gives": all(map(np.array_equal, *splits)),
        "the inputs' scaling is not the one that the data gives": same(
            problem.transform.arrays(), stored.transform.arrays()
        ),
        "the prior's mean is not the one that its seed gives": learnt
        or same(problem.initial, prior.mean),
        "the posterior moves weights that the prior fixes": all(
            same({x: weights[x]}, {x: mean[x]}) and not std[x].any() for x in fixed
        ),
    }


def _count_checks(
    stored: Certificate,
    found: PosteriorEvaluation,
    repeats: Repeats,
    drawn: np.ndarray,
    wrong: np.ndarray,
) -> dict[str, bool]:
    """`wrong` are the explicit draws' errors, on the rows `drawn`."""
    fresh, samples = found.certificate, {len(rows): rows for rows in repeats.samples()}
    counted = np.where(repeats.twins, found.passes, found.errors)
    least = {n: _least(counted[rows].sum(), found.passes * n) for n, rows in samples.items()}
    nats = fresh.kl + sum(fresh.charges.values())
    limits = [kl_bound(error, nats, n, fresh.delta_pac_bayes) for n, error in least.items()]
    fits = stored.n in samples and stored.draws == found.passes * stored.n
    checks = {
        "the KL is not that of the stored Gaussians": math.isclose(
            stored.kl, fresh.kl, rel_tol=1e-6
        ),
        "n, δ or the draws are not those of the settings": fits and stored.delta == fresh.delta,
        "the test points contradict it": stored.certificate >= found.least,
    }
    if repeats.twins.any() or repeats.copies.any():
        checks[f"it rests on repeated rows ({LIFT})"] = stored.certificate >= max(limits) - 1e-9
    if not fits:
        return checks
    again = finish_certificate(
        stored.errors, stored.draws, fresh.kl, stored.n, fresh.delta, fresh.charges
    )
    explicit = (wrong | repeats.twins[drawn])[np.isin(drawn, samples[stored.n])]
    # A count that was too low by chance is covered by δ, so both counts get their room.
    most = _most(stored.errors, stored.draws)
    return checks | {
        "the certificate is less than its parts give": stored.certificate
        >= again.certificate - 1e-9,
        "fresh draws make more errors than the stored count allows": least[stored.n] <= most,
        "explicit draws of the weights make more errors than the stored count allows": _least(
            explicit.sum(), len(explicit)
        )
        <= most,
    }


def _least(errors: int, draws: int) -> float:
    if not draws:
        return 0.0
    return float(theory.kl_inverse_lower(errors / draws, -math.log(_FALSE_ALARM / 4) / draws))


def _most(errors: int, draws: int) -> float:
    return float(theory.kl_inverse(errors / draws, -math.log(_FALSE_ALARM / 4) / draws))
