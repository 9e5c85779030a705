"""`certify`: from points, and perhaps a model, to a trained network with its certificate."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax

from uc_jax import _checks, losses, pretrained
from uc_jax._checks import InputError
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.data.image_format import ImageFormat
from uc_jax.data.inputs import as_inputs
from uc_jax.data.several import first_two
from uc_jax.losses import Loss, zero_one
from uc_jax.losses.loss import Targets
from uc_jax.losses.targets import refuse_probabilities
from uc_jax.networks.frameworks import as_function, by_name
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.assembly import assemble
from uc_jax.pac_bayes.design import Design, FeatureMap, Seeds, resolve_defaults
from uc_jax.pac_bayes.fresh import DISCARDED, has_weights, untrained
from uc_jax.pac_bayes.given_data import check_data
from uc_jax.pac_bayes.given_model import choose_encoder, column_of, refuse_conflicts
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.problem import OwnModel, build_problem, features_of
from uc_jax.pac_bayes.result import Certified
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.stages import check_step, train_the_best
from uc_jax.pac_bayes.trainable import patterns_of
from uc_jax.pac_bayes.transforms import InputTransform

_TAKEN_FOR_IMAGES = (
    "The inputs were taken for images: --features=none keeps their overall brightness too."
)


@host_only("pac_bayes.kl_bound")
@on_one_device
def certify(
    key: jax.Array,
    apply_fn: Any = None,
    init_params: Params = None,
    x: Any = None,
    y: Any = None,
    settings: Settings | None = None,
    *,
    x_test: Any = None,
    y_test: Any = None,
    test_fraction: float = 0.0,
    groups: Any = None,
    groups_test: Any = None,
    classes: Sequence[Any] | None = None,
    keep_columns: Sequence[str | int] = (),
    loss: Loss | str = zero_one,
    loss_cap: float | None = None,
    smoothing: float | None = None,
    backbone: Any = None,
    trainable: str | Sequence[str] | None = None,
    max_tokens: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    image_format: ImageFormat | None = None,
    hidden: int | Sequence[int] | None = None,
    features: FeatureMap | str | None = None,
    scale_inputs: bool | None = None,
    rotate: bool | None = None,
    trained: Params | None = None,
    split: Split | None = None,
    statistics: Sequence[str] | None = None,
    own_network: Any = None,
    unlabelled: Any = None,
    progress: StageProgress | None = None,
    checkpoints: str | os.PathLike[str] | Callable[[str], Path] | None = None,
) -> Certified:
    r"""Trains a network, and bounds its true error, or another loss, with no point held out.

    `certify(key, x=x, y=y)` trains the built-in network, as `uc-jax certify` does, and
    `jax.random.key(s)` gives the result of `--root_seed=s`. With a model, the inputs are used as
    they are, unless `features`, `scale_inputs` or `rotate` is given.

    It trains a Gaussian posterior over the weights, and draws a network from it. The result's
    `drawn` is that network's certificate, by `finish_drawn_certificate`. Its `certificate` is that
    of the randomised predictor, which samples new weights for each input: with probability
    :math:`1 - \delta`, that predictor's error is at most

    .. math::
        \mathrm{kl}^{-1}\left(q, \frac{\mathrm{KL} + C + \ln(2\sqrt n/\delta_1)}{n}\right),

    where :math:`q` is a Monte Carlo upper limit on its error on the :math:`n` points that the
    prior did not see, KL is the posterior's divergence from the prior, :math:`C` pays for each
    choice of prior that looked at those points, and :math:`\delta_1 = 5\delta/7`.

    The points, or their `groups`, must be i.i.d. The model, `init_params` and the loss must not
    depend on them. Where the data shows otherwise, the certificate rises to a figure that is still
    safe, or is refused. An array that the model or `features` holds, and that gets no posterior,
    needs `settings.pretrained` (docs/guards.md). So do the weights that `backbone` or `trainable`
    keeps, unless they are named on the Hugging Face hub. The result states that assumption.

    Args:
        key: the random key of the split, the initial weights, the training and the draws.
        apply_fn: the model. `apply_fn(params, batch)` gives logits, or a regression's predictions
            in the target's units, in inference mode. Or a module as for `bounds.report`, an ONNX
            file's path, or "hf:NAME". None is the built-in ReLU network.
        init_params: the initial weights: a data-free prior's mean, or where a learnt one starts.
            None draws a module's afresh, since its own may be trained, unless `trainable` is given.
        x: the inputs, of shape (points, ...), or in another form that `bounds.report` takes.
            The built-in network takes NaNs for missing cells, unless it has `features`. Raw
            inputs are a list or a Series of texts, paths or PIL images, or `load_data`'s.
        y: their targets: labels as for `bounds.report`, real values of shape (points,) or
            (points, outputs), or for `losses.hamming` rows of 0s and 1s.
        settings: the kind of prior, δ, and how to train.
        x_test: inputs for a test error and a hold-out bound beside the certificate.
        y_test: their targets.
        test_fraction: the share of `x` to hold out at random for that, in place of `x_test`.
        groups: each point's group, such as its patient, or the name of that column of `x`. A group
            is then the unit of n and of every split, and the certificate is for a new group's mean.
        groups_test: those of the test points.
        classes: the label of each logit, where `y` does not tell.
        keep_columns: columns of `x` that are real inputs or ordinary categories, though they seem
            to number, sort or group the rows: a frame's names, or a matrix's positions.
        loss: what is trained for and certified: a `losses.Loss`, or a value of `--loss`.
        loss_cap: for "absolute" and "squared", the cap on :math:`|y - f(x)|`. By default it is
            taken from the points that the prior sets aside.
        smoothing: for "log", as in `losses.log_loss`.
        backbone: a Hugging Face model, whose frozen features the network takes in place of the
            images or texts: a name on the hub, NAME@revision, a folder, or a module. They are kept
            on disk for the next run. The built-in network is then linear by default.
        trainable: globs of the names of the weights that get a posterior, or "auto" for those with
            `requires_grad`. The model's other weights stay as they are, and cost no nats.
        max_tokens: how many of a text's first tokens are read. Where a trainable layer reads every
            token, the default is the least of 16, 24, 32, 48, ... that holds the texts, for about
            2 nats.
        image_size: the side, or the height and the width, that images are resized to. By default
            it is a Hugging Face model's own, or 32 for image files and the built-in network.
        image_format: how images become the inputs of a model that brings no processor.
        hidden: the widths of the built-in network's hidden layers, or 0 for none. By default a
            table tries none and 1000, for one bit. docs/certify.md has the other defaults.
        features: `"none"`, `"scattering"`, or a function that maps each point of a batch on its
            own, and that was fixed without looking at the points. The network takes its outputs.
            The built-in one takes scattering features of images by default. They cost 16 bits.
        scale_inputs: whether to bring the columns to one size. A data-free prior pays for that in
            :math:`C`, or spends `settings.scaling_points`. A learnt one uses its own points.
        rotate: whether the posterior is diagonal in the inputs' principal axes, which is free and
            often tighter. It needs a data-free prior, and a first layer that is dense.
        trained: weights to start from. With a data-free prior they may have seen every point. With
            a learnt one they are its mean, and `split` must say which points they saw.
        split: for a learnt prior. By default it is drawn from `key`.
        statistics: the running statistics, which get no noise, as for `bounds.report`.
        own_network: a trained network to certify as it is, through its disagreement with the drawn
            one: `(apply_fn, params)`, or a module that holds its weights. It takes `x` as given,
            has the same classes, and may have seen every point of `x`.
        unlabelled: further i.i.d. inputs for that, which neither network has seen.
        progress: is called with a stage's name, its steps that are done, and their total.
        checkpoints: a folder in which a long training saves its state, and from which the same
            call resumes. The files stay there. A function gives the folder for the points' hash.

    Returns:
        The certificates, with the network. `summary().certificate` is the figure to quote.

    References:
        Langford and Seeger, "Bounds for averaging classifiers", 2001. Maurer, "A note on the PAC
        Bayesian theorem", 2004.
    """
    # A subclass's further fields would be stored, though they had no effect.
    names = [field.name for field in dataclasses.fields(Settings)] if settings else []
    settings = Settings(**{name: getattr(settings, name) for name in names})
    seeds, tell = Seeds.of(key), progress or (lambda *_: None)
    test_fraction = _checks.real("test_fraction", test_fraction, 0, 1, allow_low=True)
    default_cap = losses.needs_cap(loss, loss_cap)
    # A default cap replaces the 1 once the split is known.
    loss = losses.named(loss, 1.0 if default_cap else loss_cap, smoothing)
    _require_a_certificate(loss, settings, own_network)
    if apply_fn is None and any(x is not None for x in (init_params, trained, statistics)):
        raise InputError("init_params, trained and statistics need a model: give it as apply_fn")
    if split and (settings.prior != "learnt" or test_fraction):
        raise InputError('a split is for a learnt prior: set prior="learnt", and no test_fraction')
    if settings.prior == "learnt" and trained is not None and not split:
        raise InputError("give the split that says which points the trained weights saw")
    if test_fraction and trained is not None:
        raise InputError("trained weights may have seen any row: give x_test, not test_fraction")
    if scale_inputs and trained is not None:
        raise InputError("trained weights expect the inputs as they are: leave out scale_inputs")
    patterns, has_features = patterns_of(trainable), features not in (None, "auto", "none")
    refuse_conflicts(
        apply_fn,
        backbone=backbone,
        trainable=patterns,
        features=has_features,
        unlabelled=own_network is not None,
        scale_inputs=scale_inputs,
        trained=trained is not None,
        statistics=statistics,
    )
    if backbone is not None or pretrained.is_hub_name(apply_fn):
        x, x_test = column_of("x", x), column_of("x_test", x_test)
    tell("inputs", 0, 1)
    data = check_data(
        seeds,
        x,
        y,
        x_test=x_test,
        y_test=y_test,
        groups=groups,
        groups_test=groups_test,
        targets=loss,
        built_in=apply_fn is None,
        test_fraction=test_fraction,
        own_network=own_network,
        unlabelled=unlabelled,
        keep_columns=keep_columns,
        natural_repeats=settings.natural_repeats,
    )
    checkpoints = checkpoints(data.digest) if callable(checkpoints) else checkpoints
    sizes: dict[str, Any] = {"max_tokens": max_tokens, "image_format": image_format}
    given = choose_encoder(
        apply_fn, init_params, data.train, backbone=backbone, size=image_size, **sizes
    )
    given, classes = given.for_targets([*data.parts.values()], classes, kept=bool(patterns))
    given.require_vouched(settings.pretrained)
    if patterns:
        key = seeds.key_for("weights")
        given = given.keeping(key, init_params, data, patterns, settings.pretrained, max_tokens)
    data = data.with_encoder(given.encoder, built_in=apply_fn is None)
    inputs = data.sample.x
    if frozen := given.frozen:
        inputs = as_inputs("x", frozen.features(inputs[:2]))
        rotate = frozen.rotates and settings.prior != "learnt" if rotate is None else rotate
    designs, settings = resolve_defaults(
        seeds,
        inputs,
        data.train.units,
        settings.with_sizes(frozen.limits if frozen else dict),
        regression=data.train.targets == "values",
        default_cap=default_cap,
        built_in=apply_fn is None,
        hidden=hidden,
        features=features,
        scale_inputs=scale_inputs,
        rotate=rotate,
        backbone=backbone is not None,
    )
    check_step(settings.batch_size, max(designs[-1].hidden or [0]))
    design = dataclasses.replace(
        designs[0],
        test_fraction=test_fraction,
        given_prior=(init_params is not None and not frozen) or trained is not None or bool(split),
        trainable=patterns,
        lengths=given.lengths,
        image_formats=given.image_formats,
        **given.described(),
    )
    model = OwnModel.tail_of(frozen) if frozen else None
    if apply_fn is not None and not frozen:
        example = first_two(inputs)
        if feature_map := features_of(design, features):
            example = InputTransform(feature_map)(example)
        model = _model_of(given.module, init_params, trained, example, design, settings)
        model = model._replace(statistics=statistics)
    problem = build_problem(
        data,
        design,
        settings,
        split or data.split(seeds.key_for("split"), settings),
        model,
        loss=dataclasses.replace(loss, targets=cast(Targets, data.train.targets)),
        features=features,
        classes=classes,
        # Beside a trained network, a guess at which label is which logit could be wrong.
        indices_first=own_network is None or init_params is not None,
        progress=tell,
    )
    if getattr(problem.network.classifier, "ends_in_probabilities", False):
        refuse_probabilities(loss)
    notes = [DISCARDED] * (init_params is None and not frozen and has_weights(given.module))
    is_guessed = features in (None, "auto") and not given.encoder
    notes += [_TAKEN_FOR_IMAGES] * (is_guessed and design.features != "none")
    problem = problem._replace(notes=[*notes, *problem.notes])
    problems = [problem, *(problem.with_built_in(other.hidden) for other in designs[1:])]
    result = assemble(data, *train_the_best(problems, tell, checkpoints), model)
    column = getattr(x, "name", "") if given.encoder else ""
    form = result.form._replace(column=column if isinstance(column, str) else "")
    return dataclasses.replace(result, given_model=given, form=form)


def refuse_tokens(targets: str | None) -> None:
    if targets == "tokens":
        raise InputError(
            "certify trains no language model: for the next_token loss of one as it is, give "
            "documents that it has not seen to uc-jax bounds --test_data"
        )


def _require_a_certificate(loss: Loss, settings: Settings, own_network: Any) -> None:
    """Refuses what no bound covers for this loss."""
    refuse_tokens(loss.targets)
    if own_network is not None and loss != zero_one:
        raise InputError(
            "your own network is certified by how often its class differs from a drawn one's, "
            f"which bounds its error and not the {loss.name} loss: give labelled test points to "
            "uc-jax bounds, for a hold-out bound"
        )
    if own_network is not None and not settings.candidates:
        raise InputError("your own network is certified through a drawn one: raise candidates")
    if not settings.candidates and (loss.is_balanced or loss.lower is None):
        why = "is no loss of one example" if loss.is_balanced else "has no lower limit"
        raise InputError(
            f"the loss {loss.name} {why}, so only a drawn network is certified: raise candidates"
        )


def _model_of(
    model: Any,
    init_params: Params,
    trained: Params,
    example: Any,
    design: Design,
    settings: Settings,
) -> OwnModel:
    """The function and trees of any kind of model. Missing initial weights come from the seed."""
    if init_params is not None:
        return OwnModel(*as_function(model, init_params, trained, example))
    key = design.seeds.key_for("weights")
    apply_fn, params = untrained(key, model, example, pretrained=settings.pretrained)
    if trained is not None and has_weights(model):
        trained = by_name(params, trained)
    return OwnModel(apply_fn, params, trained)
