"""One call from a model and its data to a certificate."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._sharding import on_one_device
from uc_jax.data.points import checked_points
from uc_jax.data.several import first_two
from uc_jax.networks.frameworks import as_function, holds_weights
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.disagreement import as_pair
from uc_jax.pac_bayes.fresh import DISCARDED, fresh_weights
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.problem import pose
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.solving import Certified, solve
from uc_jax.pac_bayes.split import Split, split_points


@on_one_device
def certify(
    key: jax.Array,
    apply_fn: ApplyFn,
    init_params: Params,
    x: Any,
    y: Any,
    settings: Settings | None = None,
    *,
    trained: Params | None = None,
    split: Split | None = None,
    x_test: Any = None,
    y_test: Any = None,
    classes: Sequence[Any] | None = None,
    progress: StageProgress | None = None,
    statistics: Sequence[str] | None = None,
    features: Callable[[np.ndarray], np.ndarray] | None = None,
    scale_inputs: bool = False,
    rotate: bool = False,
    own_network: Any = None,
    unlabelled: Any = None,
    checkpoints: str | os.PathLike[str] | None = None,
    keep_columns: Sequence[str | int] = (),
) -> Certified:
    r"""Trains a Gaussian posterior over a model's weights, and certifies a network drawn from it.

    The result's `drawn` is the certificate of one network with fixed weights, by
    `finish_drawn_certificate`. Its `certificate` is that of the randomised predictor, which samples
    new weights for each input: with probability :math:`1 - \delta`, that one's error is at most

    .. math::
        \mathrm{kl}^{-1}\left(q, \frac{\mathrm{KL} + C + \ln(2\sqrt n/\delta_1)}{n}\right),

    where :math:`q` is a Monte Carlo upper limit on its error on the :math:`n` points that the
    prior did not see, KL is the posterior's divergence from the prior, :math:`C` pays for each
    choice of prior that looked at those points, and :math:`\delta_1 = 5\delta/7`.

    The points must be i.i.d. The function and `init_params` must not depend on them. Where the
    data shows otherwise, the certificate rises to a figure that is still safe, or is refused. An
    array that the model or `features` holds, and that gets no posterior, needs
    `settings.pretrained` (docs/guards.md).

    Args:
        key: the random key of the split, the training and the Monte Carlo draws.
        apply_fn: `apply_fn(params, batch)` gives logits in inference mode. Or a module, as for
            `bounds.report`.
        init_params: the initial weights: a data-free prior's mean, or where a learnt one starts.
            None draws a module's afresh, by `fresh_weights`, since its own may be trained.
        x: the inputs, of shape (points, ...), or in another form that `bounds.report` takes.
        y: their labels, as for `bounds.report`.
        settings: the kind of prior, δ, and how to train.
        trained: weights to start from. With a data-free prior they may have seen every point. With
            a learnt one they are its mean, and `split` must say which points they saw.
        split: for a learnt prior. By default it is drawn from `key`.
        x_test: inputs for a test error and a hold-out bound beside the certificate.
        y_test: their labels.
        classes: the label of each logit, where `y` does not tell.
        progress: is called with a stage's name, its steps that are done, and their total.
        statistics: the running statistics, which get no noise, as for `bounds.report`.
        features: a function that maps each point of a batch on its own, and that was fixed without
            looking at the points, such as `data.scattering_features`. The model takes its outputs.
        scale_inputs: whether to bring the columns to one size. A data-free prior pays for that in
            :math:`C`, or spends `settings.scaling_points`. A learnt one uses its own points.
        rotate: whether the posterior is diagonal in the inputs' principal axes, which is free and
            often tighter. It needs a data-free prior, and a first layer that is dense.
        own_network: a trained network to certify as it is, through its disagreement with the drawn
            one: `(apply_fn, params)`, or a module that holds its weights. It takes `x` as given,
            has the same classes, and may have seen every point of `x`.
        unlabelled: further i.i.d. inputs for that, which neither network has seen.
        checkpoints: a folder in which a long training saves its state, and from which the same
            call resumes. The files stay there.
        keep_columns: columns of `x` that are real inputs or ordinary categories, though they seem
            to number, sort or group the rows: a frame's names, or a matrix's positions.

    Returns:
        The certificates, with the drawn network, the prior and the posterior.

    References:
        Langford and Seeger, "Bounds for averaging classifiers", 2001. Maurer, "A note on the PAC
        Bayesian theorem", 2004.
    """
    settings = settings or Settings()
    for_split, for_rest = jax.random.split(key)
    learnt = settings.prior == "learnt"
    if split and not learnt:
        raise InputError('a split is for a learnt prior: set prior="learnt"')
    if learnt and trained is not None and not split:
        raise InputError("give the split that says which points the trained weights saw")
    x, y = checked_points("x", x, "y", y, keep_columns)
    if settings.scaling_points > 0 and (learnt or not scale_inputs):
        raise InputError("scaling_points is for scale_inputs under a data-free prior")
    share = settings.prior_share(len(y)) if learnt or scale_inputs else 0
    example = first_two(x)
    own_network = None if own_network is None else as_pair(own_network, example)
    example = features(example) if features and holds_weights(apply_fn) else example
    afresh = init_params is None and holds_weights(apply_fn)
    apply_fn, init_params, trained = as_function(apply_fn, init_params, trained, example)
    if afresh:
        for_weights, for_rest = jax.random.split(for_rest)
        vouched = settings.pretrained
        init_params = fresh_weights(for_weights, apply_fn, init_params, example, pretrained=vouched)
    problem = pose(
        apply_fn,
        init_params,
        x,
        y,
        settings,
        split or split_points(for_split, len(y), share),
        trained=trained,
        x_test=x_test,
        y_test=y_test,
        classes=classes,
        statistics=statistics,
        features=features,
        scale_inputs=scale_inputs,
        rotate=bool(rotate),
        own_network=own_network,
        unlabelled=unlabelled,
    )
    problem = problem._replace(notes=[*[DISCARDED] * afresh, *problem.notes])
    return solve(for_rest, problem, settings, progress, Path(checkpoints) if checkpoints else None)
