"""Recomputes a certificate from its arrays and the data, with fresh draws."""

import dataclasses
import glob
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.bounds.fixed_arrays import require_untrained_features
from uc_jax.data.several import first_two
from uc_jax.losses import Loss
from uc_jax.networks.function import weight_leaves, with_weights
from uc_jax.pac_bayes import export, transforms
from uc_jax.pac_bayes.built_in import Flattened
from uc_jax.pac_bayes.certificate import Certificate
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.drawn_verification import check_drawn
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.given_model import GivenModel
from uc_jax.pac_bayes.guards import ZERO_MEAN_CHARGE
from uc_jax.pac_bayes.loss_fingerprint import require_same_loss
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.predictor import is_identity
from uc_jax.pac_bayes.problem import OwnModel, Problem, build_problem
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.randomised_verification import check_randomised
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split, split_by
from uc_jax.pac_bayes.stored_model import require_fitting, stored_function
from uc_jax.pac_bayes.targets import TargetTransform

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified


@dataclasses.dataclass(frozen=True)
class Verification:
    """The outcome of `Certified.verify` or `experiments.verify_certificate`.

    Attributes:
        stored: the stored certificate of the randomised predictor, if the loss has one.
        fresh: the certificate of the same posterior, from new draws.
        faults: what is wrong with any of the stored certificates. An empty list confirms them all.
        drawn: the drawn network's certificate as it is recomputed, if there is one.
        own_network: the same for your own network, if that and its points were given.
    """

    stored: Certificate | None
    fresh: Certificate | None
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
    given: GivenModel,
    data: GivenData,
    settings: Settings,
    loss: Loss,
    progress: StageProgress | None,
) -> Verification:
    """Does the work of `Certified.verify` on checked points."""
    # The spheres follow from their seed, and have no digest.
    if stored.data_digest and data.digest != stored.data_digest:
        raise InputError("these are other points than the certificate was made on")
    given.require_vouched(settings.pretrained)
    # Features from an earlier run are compared with the model's, on a random sample.
    backbone = given.backbone and given.backbone.using_store(check=True)
    data = data.with_encoder(backbone or given.encoder, built_in=given.model is None)
    problem = _rebuilt(stored, given, data, settings, loss, progress)
    require_same_loss(stored.loss_fingerprint, problem)
    prior, posterior = (_trained_part(x, problem) for x in (stored.prior, stored.posterior))
    drawn, own_network, checks = None, None, dict[str, bool]()
    if stored.drawn:
        drawn, own_network, checks = check_drawn(stored, problem, prior, posterior)
    checks |= _source_checks(stored, given)
    problem = problem.rotated()
    checks |= _prior_checks(stored, problem, prior, data.in_given_rows(problem.split))

    fresh, counted = check_randomised(key, stored, problem, prior, posterior, progress)
    faults = [fault for fault, ok in (checks | counted).items() if not ok]
    return Verification(stored.certificate, fresh, faults, drawn, own_network)


def _source_checks(stored: "Certified", given: GivenModel) -> dict[str, bool]:
    """Checks what the folder says of kept weights, and the weights that it exports."""
    design, found = stored.design, given.described()
    # Whoever verifies may vouch for a local copy of a model that the folder has from the hub.
    is_named = design.vouched_by in ("user", voucher := found.get("vouched_by", ""))
    is_named |= voucher == "user" and not stored.config.pretrained
    return {
        "the folder misstates who vouches for its kept weights": is_named
        and bool(design.vouched_by) == bool(voucher),
        "the pretrained network's share of δ is not the model's": design.pretrained_candidate
        == found.get("pretrained_candidate", False),
        f"{export.FILE} is not the certified network": export.is_intact(stored, given),
    }


def _rebuilt(
    stored: "Certified",
    given: GivenModel,
    data: GivenData,
    settings: Settings,
    loss: Loss,
    progress: StageProgress | None,
) -> Problem:
    """The problem that the seeds and the data give, with the stored rotation."""
    design, rotation = stored.design, stored.transform.rotation
    if rotation is not None and not transforms.is_orthonormal(rotation, rotation.shape[-1]):
        raise InputError("the stored rotation is not orthogonal")
    features = stored.transform.features
    features = features.features if isinstance(features, Flattened) else features
    if design.features == "own" and not settings.pretrained:
        require_untrained_features(features)
    model, split = _own_model(stored, given, data, settings), _split_of(stored, data, settings)
    more: dict[str, Any] = {"features": features, "classes": stored.classes, "rotation": rotation}
    problem = build_problem(
        data, design, settings, split, model, loss=loss, progress=progress, **more
    )
    is_first_release = stored.environment.get("uc_jax") == "0.1.0"
    if is_first_release and getattr(problem.network.classifier, "ends_in_probabilities", False):
        # That version saw no last layer behind a softmax, and its charges and draws follow that.
        problem.network.last = []
    if model and design.given_prior:
        # The stored mean is what the guard on initial weights left of them.
        found: Any = stored.certificate or stored.drawn
        paid = found.charges.get(ZERO_MEAN_CHARGE, 0.0)
        problem = problem._replace(charges={ZERO_MEAN_CHARGE: paid} | problem.charges)
    return problem


def _own_model(
    stored: "Certified", given: GivenModel, data: GivenData, settings: Settings
) -> OwnModel | None:
    if given.frozen:
        return OwnModel.tail_of(given.frozen)
    example, transform = first_two(data.sample.x), stored.transform
    example = example if is_identity(transform) or given.model is None else transform(example)
    function = stored_function(stored, given, example, pretrained=settings.pretrained)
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
    steps = [x.transform.arrays() for x in (problem, stored)]
    is_scaled_alike = same(*steps)
    if is_scaled_alike and "scale" in steps[0] and stored.design.features == "none":
        # A column's shift is also its fill value. No other column's size excuses a change in it.
        sizes = 1e-5 * steps[0]["scale"] + 1e-12 * abs(steps[0]["shift"])
        is_scaled_alike = all(
            (abs(steps[0][x] - steps[1][x]) <= sizes).all() for x in ("shift", "scale")
        )
    return {
        "the split is not the one that its seed gives": all(map(np.array_equal, *splits)),
        "the inputs' scaling is not the one that the data gives": is_scaled_alike,
        "the loss's cap or limit is not the one that the data gives": problem.design.loss
        == stored.design.loss,
        "the target's centre and scale are not those that the data gives": _are_alike(
            problem.design.targets, stored.design.targets
        ),
        "the prior's mean is not the one that its seed gives": learnt
        or same(problem.initial, prior.mean),
        "the posterior moves weights that the prior fixes": all(
            same({x: weights[x]}, {x: mean[x]}) and not std[x].any() for x in fixed
        ),
    }


def _are_alike(fresh: TargetTransform, stored: TargetTransform) -> bool:
    """A trip through text moves a float32 target, and so the centre, by a rounding error."""
    if not (fresh.shift and stored.shift and len(fresh.shift) == len(stored.shift)):
        return fresh == stored
    moved = abs(np.subtract(fresh.shift, stored.shift)) / np.array(fresh.scale)
    return fresh._replace(shift=stored.shift) == stored and bool((moved <= 1e-4).all())
