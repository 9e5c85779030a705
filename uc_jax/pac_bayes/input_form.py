"""The form of a certified network's inputs, and a fingerprint that identifies its function."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from uc_jax.data.inputs import Inputs, as_inputs
from uc_jax.data.points import Points
from uc_jax.data.recipe import Recipe
from uc_jax.data.several import Packed, first_two
from uc_jax.pac_bayes.predictor import DrawnNetwork, is_identity
from uc_jax.pac_bayes.transforms import InputTransform

# A network's first logits on each probe input. None stands for a NaN or an infinity.
Fingerprint = list[list[float | None]]

# The ranges of the probes. Activations differ at different sizes, and some inputs must be positive.
_PROBES = ((0, 1), (0, 1), (-1, 1), (-1, 1), (-4, 4), (-30, 30), (0, 255), (-0.1, 0.1))
_FINGERPRINT_LOGITS = 16


class InputForm(NamedTuple):
    """What new inputs must look like. It holds no data.

    Attributes:
        point: the `shape` and `dtype` of one point, by each input's name. A single array has the
            name "", and a tuple's parts have the names "[0]", "[1]" and so on.
        recipe: how a table's columns become the inputs, if the points had columns.
        features_shape: the shape of one point after a feature map of the caller's, if there is one.
        raw: "images" or "texts", if an encoder turns those into the points.
        column: the name of the column that they came from, if it is known.
    """

    point: dict[str, Any]
    recipe: Recipe | None = None
    features_shape: Sequence[int] | None = None
    raw: str = ""
    column: str = ""

    @classmethod
    def of(cls, points: Points, features_shape: Sequence[int] | None) -> "InputForm":
        batch = first_two(points.x)
        if isinstance(batch, tuple):
            batch = dict(zip(_positions(len(batch)), batch, strict=True))
        named = batch if isinstance(batch, dict) else {"": batch}
        point = {name: {"shape": x.shape[1:], "dtype": x.dtype.name} for name, x in named.items()}
        return cls(point, points.recipe, features_shape)

    def probes(self) -> Inputs:
        """A few fixed points of this form, which follow from their shape and dtype alone."""
        named = {name: _probes(x["shape"], np.dtype(x["dtype"])) for name, x in self.point.items()}
        if "" in named:
            return as_inputs("x", named[""])
        is_tuple = list(named) == _positions(len(named))
        return as_inputs("x", Packed("x", tuple(named.values()) if is_tuple else named))

    def example(self, transform: InputTransform) -> Inputs:
        """Probes of the form that the network takes. A caller's features may refuse any input."""
        if self.features_shape is not None:
            return as_inputs("x", _probes(self.features_shape, np.dtype(np.float32)))
        probes = self.probes()
        return probes if is_identity(transform) else as_inputs("x", transform(probes[:]))


def fingerprint_of(network: DrawnNetwork) -> Fingerprint:
    """The network's first logits on the probes that it holds as `like`."""
    probes, inputs = network.like[:], {}
    for index, probe in enumerate(probes[:, None]):
        # A probe may lie outside the domain of a caller's feature map.
        with np.errstate(all="ignore"), contextlib.suppress(Exception):
            inputs[index] = probe if is_identity(network.transform) else network.transform(probe)
    logits = np.full((len(probes), network.classifier.outputs), np.nan)
    if inputs:
        logits[list(inputs)] = network.classifier.logits(np.concatenate(list(inputs.values())))
    first = logits[:, :_FINGERPRINT_LOGITS].tolist()
    return [[x if math.isfinite(x) else None for x in row] for row in first]


def has_fingerprint(network: DrawnNetwork, fingerprint: Fingerprint) -> bool:
    """Whether the network gives these logits, up to another device's rounding."""
    stored, found = np.array(fingerprint, float), np.array(fingerprint_of(network), float)
    if stored.shape != found.shape:
        return False
    # Rounding is far coarser in a model that computes in half precision.
    halves = jnp.bfloat16, jnp.float16
    with np.errstate(over="ignore"):
        coarse = any(np.array_equal(stored, stored.astype(x), equal_nan=True) for x in halves)
    sizes = np.nan_to_num(abs(stored)).max(axis=1, keepdims=True)
    slack = (5e-2 if coarse else 1e-3) * (sizes + np.median(sizes))
    return bool(((abs(found - stored) <= slack) | np.isnan(stored)).all())


def _positions(count: int) -> list[str]:
    return [f"[{index}]" for index in range(count)]


def _probes(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Spread evenly with no random generator, whose stream might change. Integers are 0 or 1."""
    steps = np.arange(len(_PROBES) * math.prod(shape)).reshape(len(_PROBES), -1) % 10_007
    spread = (steps + 1) ** 2 * 7919 % 10_007 / 10_007
    low, high = np.array(_PROBES).T[..., None]
    x = low + (high - low) * spread if jnp.issubdtype(dtype, jnp.floating) else spread > 0.5
    return x.reshape(len(_PROBES), *shape).astype(dtype)
