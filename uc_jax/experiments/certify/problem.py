"""The command's data and built-in network, as a `pac_bayes` problem."""

import dataclasses
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from uc_jax import _checks
from uc_jax._keys import host_generator, identity_key
from uc_jax.data import DataFile, load_data, scattering_features
from uc_jax.data.files import recipe_of
from uc_jax.data.formats.arrays import existing
from uc_jax.data.images import is_image
from uc_jax.data.labels import find_classes
from uc_jax.data.points import checked_points, held_out_count, refuse_a_second_test_set
from uc_jax.data.several import first_two, for_rows, require_one_array
from uc_jax.data.side_arrays import require_no_group_array
from uc_jax.data.unlabelled import read_unlabelled
from uc_jax.data.unlabelled_tables import TrainingFile
from uc_jax.experiments.certify.architecture import architecture
from uc_jax.experiments.certify.config import SPHERES, CertifyConfig
from uc_jax.experiments.sweep.config import MAX_WEIGHTS, Run, SweepConfig
from uc_jax.experiments.sweep.sources import Source
from uc_jax.networks.frameworks import holds_weights
from uc_jax.networks.function import ApplyFn, Classifier
from uc_jax.networks.mlp import Params, from_layers, to_layers
from uc_jax.pac_bayes import Split, split_points
from uc_jax.pac_bayes.disagreement import as_pair
from uc_jax.pac_bayes.fresh import DISCARDED
from uc_jax.pac_bayes.problem import Problem, pose
from uc_jax.pac_bayes.randomised import Weights
from uc_jax.pac_bayes.transforms import MAX_ROTATED


class Points(NamedTuple):
    """The points to train and test on.

    Attributes:
        digest: a hash of a file's training points, with any that `test_fraction` holds out.
        rows: where in the file each training point stands.
    """

    file: DataFile
    digest: str
    rows: np.ndarray

    def in_file(self, split: Split) -> Split:
        """A split of the training points, by their rows in the file."""
        return Split(self.rows[split.prior], self.rows[split.bound])


@dataclasses.dataclass(frozen=True)
class BuiltOnExample:
    """A user's own network whose `(apply_fn, params)` come from `build(example)`."""

    build: Callable[[Any], tuple[ApplyFn, Params]]


def key_of(config: CertifyConfig, purpose: str) -> jax.Array:
    return identity_key("certify", config.root_seed, config.seed, purpose)


def relu_network(params: Params, x: jax.Array) -> jax.Array:
    """The built-in network's logits, in the full float32 that is certified, on any device."""
    for index, (kernel, bias) in enumerate(to_layers(params)):
        x = jnp.matmul(jax.nn.relu(x) if index else x, kernel, precision="highest") + bias[None]
    return x


def read_points(config: CertifyConfig) -> Points:
    """A file's points, or the spheres', which follow from their seed."""
    if config.data == SPHERES:
        grid = SweepConfig(
            input_dims=(config.input_dim,),
            sizes=(config.m,),
            stopping=("margin",),
            root_seed=config.root_seed,
        )
        sample, test = Source(grid).draw(Run.of(config.input_dim, "margin", config.m, config.seed))
        return Points(DataFile(*sample, *test), "", np.arange(config.m))
    file = load_data(config.data, test_path=config.test_data, **config.reading())
    require_no_group_array(config.data, file, config.keep_columns)
    x, y, digest = file.x, file.y, DataFile(file.x, file.y).digest()
    if not config.test_fraction:
        return Points(file, digest, np.arange(len(y)))
    refuse_a_second_test_set(file.y_test)
    order = host_generator(key_of(config, "test split")).permutation(len(y))
    held_out, rows = map(np.sort, np.split(order, [held_out_count(len(y), config.test_fraction)]))
    train, test = (jax.tree.map(operator.itemgetter(part), (x, y)) for part in (rows, held_out))
    return Points(DataFile(*train, *test), digest, rows)


def settled(config: CertifyConfig, file: DataFile, model: Any) -> CertifyConfig:
    """The config with the features and the scaling decided. The built-in `model` is None."""
    if model is not None and (config.features == "scattering" or config.hidden != (-1,)):
        raise _checks.InputError("features and hidden are for the built-in network, not a model")
    if model is None:
        require_one_array(config.data, file.x)
    if config.features == "auto":
        images = model is None and is_image(file.x.shape[1:])
        config = dataclasses.replace(config, features="scattering" if images else "none")
    if config.scaling_points > 0 and not _scales_itself(config, model):
        raise _checks.InputError(
            "scaling_points is for the built-in network, with no features and a data-free prior"
        )
    if config.scaling_points >= 0:
        return config
    share = config.prior_share(len(file.y)) if _is_table(config, file, model) else 0
    return dataclasses.replace(config, scaling_points=round(share * len(file.y)))


def architectures(config: CertifyConfig, file: DataFile, model: Any) -> list[CertifyConfig]:
    """The settled configs to choose from, each with the bit that the choice costs."""
    if config.hidden != (-1,) or not _is_table(config, file, model):
        return [config]
    paid = dataclasses.replace(config, design_bits=config.design_bits + 1)
    return [dataclasses.replace(paid, hidden=widths) for widths in ((0,), config.widths())]


def _scales_itself(config: CertifyConfig, model: Any) -> bool:
    return model is None and config.features == "none" and config.prior == "data_free"


def _is_table(config: CertifyConfig, file: DataFile, model: Any) -> bool:
    return _scales_itself(config, model) and config.data != SPHERES and file.x.ndim == 2


def problem_of(
    config: CertifyConfig, file: DataFile, model: Any, own_network: Any = None, **stored: Any
) -> Problem:
    """The problem of a settled config. `stored` are arguments of `pose` from a saved folder."""
    learnt = config.prior == "learnt"
    split = split_points(key_of(config, "split"), len(file.y), config.prior_share(len(file.y)))
    options: dict[str, Any] = {"classes": config.classes or None, "indices_first": False}
    labels = [y for y in (file.y, file.y_test) if y is not None]
    if bool(config.unlabelled) == (own_network is None):
        raise _checks.InputError("own_network and unlabelled must be given together")
    if config.unlabelled:
        options |= _comparing(config, file, own_network, labels)
    apply_fn: ApplyFn
    if model is None:
        classes = find_classes(labels, None, options["classes"])
        width = features(config, file.x[:1]).shape[1]
        apply_fn, params = relu_network, _initial_weights(config, width, len(classes))
        options |= {
            "classes": list(classes),
            "features": functools.partial(features, config),
            "scale_inputs": learnt or config.features == "none",
            "rotate": config.rotate and not learnt and width <= MAX_ROTATED,
        }
    else:
        x, _ = checked_points("x", file.x, "y", file.y)
        example, key = first_two(x), key_of(config, "weights")
        apply_fn, params = architecture(key, model, example, pretrained=config.pretrained)
    # The spheres are independent draws, and the built-in network's weights come from a seed.
    vouched = dataclasses.replace(
        config,
        natural_repeats=config.natural_repeats
        or (config.data == SPHERES and not config.unlabelled),
        pretrained=config.pretrained or model is None,
    )
    given: dict[str, Any] = file._asdict() | {"split": split} | options | stored
    problem = pose(apply_fn, params, settings=vouched, **given)
    had_weights = isinstance(model, str | os.PathLike) or holds_weights(model)
    return problem._replace(notes=[*[DISCARDED] * had_weights, *problem.notes])


def _comparing(
    config: CertifyConfig, file: DataFile, own_network: Any, labels: list[np.ndarray]
) -> dict[str, Any]:
    """The arguments of `pose` for the user's own network, whose logits set the classes."""
    x, _ = checked_points("x", file.x, "y", file.y)
    if isinstance(own_network, BuiltOnExample):
        own_network = own_network.build(first_two(x))
    apply_fn, params = as_pair(own_network, first_two(x))
    outputs = Classifier(for_rows(apply_fn, x), params, x[np.arange(8) % len(x)]).outputs
    like = None
    if config.data != SPHERES:
        like = TrainingFile(existing(config.data), file.x, file.y, recipe_of(file.x))
    return {
        "own_network": (apply_fn, params),
        "unlabelled": read_unlabelled(existing(config.unlabelled), config, like),
        "classes": list(find_classes(labels, outputs, config.classes or None)),
    }


def features(config: CertifyConfig, x: np.ndarray) -> np.ndarray:
    """A new array of shape (points, features)."""
    if config.features == "scattering":
        return scattering_features(x)
    return np.array(x, np.float32).reshape(len(x), -1)


def nested(weights: Weights) -> Params:
    return traverse_util.unflatten_dict(weights, sep="/")


def _initial_weights(config: CertifyConfig, width: int, classes: int) -> Params:
    """Normal kernels that keep a length of 1, zero biases, and a last layer of zeros."""
    shapes = list(itertools.pairwise([width, *config.widths(), classes]))
    _checks.at_most("the number of weights", sum(map(math.prod, shapes)), MAX_WEIGHTS)
    kernels = [
        math.sqrt(2 / shape[1])
        * jax.random.normal(key_of(config, f"layer {index}"), shape, "float32")
        for index, shape in enumerate(shapes[:-1])
    ]
    kernels.append(jnp.zeros(shapes[-1], "float32"))
    return from_layers([(kernel, 0 * kernel[0]) for kernel in kernels])
