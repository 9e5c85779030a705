"""Recomputes a stored certificate from its arrays and the data, with fresh draws."""

import dataclasses
import glob
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import theory
from uc_jax._checks import InputError
from uc_jax._keys import host_generator
from uc_jax._sharding import on_one_device
from uc_jax._tuples import WithExtras
from uc_jax.data.formats.arrays import existing
from uc_jax.data.options import DataOptions
from uc_jax.data.repeats import LIFT, Repeats
from uc_jax.experiments.certify.config import SPHERES
from uc_jax.experiments.certify.drawn_checks import check_drawn
from uc_jax.experiments.certify.problem import Points, key_of, problem_of, read_points, settled
from uc_jax.experiments.certify.stored import (
    StoredCertificate,
    flat,
    load_certificate,
    read_summary,
    require_fitting,
)
from uc_jax.pac_bayes import (
    Certificate,
    DrawnCertificate,
    Gaussian,
    OwnNetworkCertificate,
    Split,
    finish_certificate,
    kl_bound,
)
from uc_jax.pac_bayes.evaluation import PosteriorEvaluation, evaluate_posterior
from uc_jax.pac_bayes.monte_carlo import StageProgress, explicit_errors
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.split import split_by
from uc_jax.pac_bayes.transforms import is_orthonormal
from uc_jax.runs.folder import PathLike

# The chance that fresh draws alone seem to contradict the stored count.
_FALSE_ALARM = 1e-6
# Explicit draws go on until so many weights are drawn, within these numbers of networks.
_EXPLICIT_WEIGHTS, _LEAST_EXPLICIT, _MOST_EXPLICIT = 2**30, 2000, 100_000
_VOUCHING = ("natural_repeats", "pretrained")
# The settings that say how to take the data, and not what was trained.
CHANGEABLE = {*_VOUCHING, *(field.name for field in dataclasses.fields(DataOptions))} - {"classes"}


class _Verdict(NamedTuple):
    stored: Certificate
    fresh: Certificate
    faults: list[str]


class Verification(WithExtras, _Verdict):
    """The outcome of `verify_certificate`. It unpacks into its first three attributes.

    Attributes:
        stored: the folder's certificate of the randomised predictor.
        fresh: the certificate of the same posterior, from new draws.
        faults: what is wrong with any of the folder's certificates. None confirms them all.
        drawn: the drawn network's certificate as it is recomputed, if the folder has one.
        own_network: the same for the user's own network, if that and its points were given.
    """

    drawn: DrawnCertificate | None = None
    own_network: OwnNetworkCertificate | None = None


@on_one_device
def verify_certificate(
    key: jax.Array,
    folder: PathLike,
    data: PathLike = SPHERES,
    *,
    test_data: PathLike = "",
    model: Any = None,
    progress: StageProgress | None = None,
    changes: Mapping[str, Any] | None = None,
    own_network: Any = None,
    unlabelled: PathLike = "",
) -> Verification:
    """Recomputes the KL, n, the charges and the errors. Other data is refused.

    The errors are counted twice: as `certify` does, and with the model's own function on weights
    that are sampled explicitly. A data-free prior is rebuilt from its seed. That a learnt one saw
    only its split is not checked. The drawn network is drawn again from the stored posterior, which
    gives its density ratio, and its errors are recounted. That checks arithmetic, and adds no
    confidence.

    Args:
        key: the random key of the new draws.
        folder: the certificate's folder.
        data: the file that it was certified on, or `spheres`.
        test_data: a file of test points.
        model: the user's model, if the certificate is for one.
        progress: is called with a stage's name, its steps that are done, and their total.
        changes: settings to use in place of the stored ones: how the file is read, as in
            `load_data`, and `natural_repeats` and `pretrained`.
        own_network: the user's own network, as `run_certify` took it. Without it, the stored count
            of disagreements is taken on trust.
        unlabelled: the file of inputs on which that count was made.

    Returns:
        The stored certificate, a fresh one, and any faults.
    """
    stored = load_certificate(folder)
    stored.require_its(model, str(folder))
    if unlabelled and not stored.own_network:
        raise InputError(f"{folder} holds no certificate of your own network")
    if (str(data) == SPHERES) != (stored.config.data == SPHERES):
        raise InputError(f"{folder} is a certificate for {stored.config.data}, not for {data}")
    if fixed_for_good := set(changes or ()) - CHANGEABLE:
        raise InputError(f"{min(fixed_for_good)} is the folder's own, and cannot be changed")
    # Nobody vouched for the data of a folder from before the guards.
    unguarded = set(_VOUCHING) - read_summary(existing(str(folder)))["settings"].keys()
    settings: dict[str, Any] = dict.fromkeys(unguarded, False) | dict(changes or {})
    if str(data) != SPHERES:
        settings["classes"] = stored.classes
    config = dataclasses.replace(
        stored.config,
        data=str(data),
        test_data=str(test_data),
        unlabelled=str(unlabelled),
        **settings,
    )
    read = read_points(config)
    if read.digest != stored.data_digest:
        raise InputError(f"{data} holds other points than {folder} was certified on")
    rotation = stored.transform.get("rotation")
    if rotation is not None and not is_orthonormal(rotation, rotation.shape[-1]):
        raise InputError(f"the rotation in {folder} is not orthogonal")
    fixed = [glob.escape(name) for name, std in flat(stored.prior.std).items() if not std.any()]
    kept: dict[str, Any] = {"classes": stored.classes, "statistics": fixed}
    if rotation is not None and model is None:
        kept["rotate"] = rotation
    if wide := _split_under_x64(stored, read):
        kept["split"] = wide
    problem = problem_of(settled(config, read.file, model), read.file, model, own_network, **kept)
    is_first_release = stored.environment.get("uc_jax") == "0.1.0"
    if is_first_release and problem.network.classifier.ends_in_probabilities:
        # That version saw no last layer behind a softmax, and its charges and draws follow that.
        problem.network.last = []
    prior, posterior = (_trained_part(x, problem) for x in (stored.prior, stored.posterior))
    split = read.in_file(problem.split)
    del read
    drawn, checks = None, dict[str, bool]()
    if stored.record:
        drawn, checks = check_drawn(stored, stored.record, config, problem, prior, posterior)
    problem = problem.turned()
    checks |= _prior_checks(stored, problem, prior, split)

    for_counts, for_explicit = jax.random.split(key)
    repeats, n = problem.findings.bound, len(problem.split.bound)
    found = evaluate_posterior(for_counts, problem, prior, posterior, config, progress)
    fresh = found.certificate
    # A release that counted a few natural repeats as independent is held to its own rule.
    few = np.sum(repeats.twins | repeats.copies) <= max(5, n / 100)
    if few and "natural_repeats" in unguarded:
        repeats = Repeats(*np.zeros((2, n), bool))
    if progress:
        progress("explicit draws", 0, 1)
    rows, wrong = _explicit_draws(for_explicit, problem, posterior, fresh.draws)
    if _least(wrong.sum(), len(wrong)) > _most(found.errors.sum(), found.passes * n):
        reason = "Explicit draws of the weights contradict this count, so it certifies nothing."
        fresh = fresh._replace(certificate=1.0, notes=(reason,))
    checks |= _number_checks(stored.certificate, found, repeats, rows, wrong)
    faults = [fault for fault, ok in checks.items() if not ok]
    return Verification(stored.certificate, fresh, faults)._replace(
        **(drawn._asdict() if drawn else {})
    )


def _split_under_x64(stored: StoredCertificate, read: Points) -> Split | None:
    """The stored split, if it came from 64-bit random words, as in 0.1.0 under `jax_enable_x64`."""
    with jax.enable_x64(True):
        seed = np.asarray(jax.random.bits(key_of(stored.config, "split"), (4,), np.uint64))
    points = len(read.rows)
    split = split_by(seed, points, round(points * stored.config.prior_share(points)))
    return split if np.array_equal(read.in_file(split).prior, stored.split.prior) else None


def _explicit_draws(
    key: jax.Array, problem: Problem, posterior: Gaussian, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the n points, taken at random, and whether a network drawn for each errs on it."""
    for_rows, for_weights = jax.random.split(key)
    weights = sum(np.size(array) for array in posterior.mean.values())
    count = max(min(_EXPLICIT_WEIGHTS // weights, _MOST_EXPLICIT, most), _LEAST_EXPLICIT)
    bound, classifier = problem.split.bound, problem.network.classifier
    rows = host_generator(for_rows).integers(len(bound), size=count)
    return rows, explicit_errors(for_weights, classifier, posterior, problem.points, bound[rows])


def _trained_part(gaussian: Gaussian, problem: Problem) -> Gaussian:
    trees = [flat(tree) for tree in gaussian]
    for tree in trees:
        require_fitting(tree, problem.network.classifier.weights)
    return Gaussian(*({name: tree[name] for name in problem.initial} for tree in trees))


def _prior_checks(
    stored: StoredCertificate, problem: Problem, prior: Gaussian, split: Split
) -> dict[str, bool]:
    def same(first: dict[str, Any], second: dict[str, Any]) -> bool:
        return first.keys() == second.keys() and all(
            np.shape(x) == np.shape(second[name])
            and np.allclose(x, second[name], rtol=0, atol=1e-5 * np.max(np.abs(x), initial=0))
            for name, x in first.items()
        )

    splits = (dataclasses.asdict(each).values() for each in (stored.split, split))
    weights, (mean, std) = problem.network.classifier.weights, map(flat, stored.posterior)
    fixed = weights.keys() - problem.initial.keys()
    learnt = stored.config.prior == "learnt"
    return {
        "the split is not the one that its seed gives": all(map(np.array_equal, *splits)),
        "the inputs' scaling is not the one that the data gives": same(
            problem.transform.arrays(), stored.transform
        ),
        "the prior's mean is not the one that its seed gives": learnt
        or same(problem.initial, prior.mean),
        "the posterior moves weights that the prior fixes": all(
            same({x: weights[x]}, {x: mean[x]}) and not std[x].any() for x in fixed
        ),
    }


def _number_checks(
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
