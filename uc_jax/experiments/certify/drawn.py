"""What a folder records of its drawn network, besides the weights and the certificate."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._files import digest_of
from uc_jax.data.inputs import Inputs, as_inputs, parts
from uc_jax.data.points import frame_recipe
from uc_jax.data.recipe import Recipe
from uc_jax.data.several import Packed, first_two
from uc_jax.networks.function import Classifier
from uc_jax.pac_bayes import CorrelatedGaussian, Draw, DrawnNetwork
from uc_jax.pac_bayes.disagreement import Comparison

# The sizes of the probes. Activations differ at different sizes, and some inputs must be positive.
_PROBES = ((0, 1), (0, 1), (-1, 1), (-1, 1), (-4, 4), (-30, 30), (0, 255), (-0.1, 0.1))


class StoredDraw(NamedTuple):
    """The facts that `predict` and verification need.

    Attributes:
        draw: which candidate the network is, and its last layer's posterior.
        point: the shape and dtype of one point in the data file, by each input's name.
        comparison_digest: a hash of the user's own weights and of the unlabelled inputs, if any.
        recipe: how the data file's columns became the inputs, if it has any and they were stored.
        fingerprint: for the user's own architecture, its first logits on a few fixed inputs.
    """

    draw: Draw
    point: dict[str, Any]
    comparison_digest: str
    recipe: Recipe | None = None
    fingerprint: list[list[float | None]] | None = None

    @classmethod
    def of(
        cls, draw: Draw, network: DrawnNetwork, comparison: Comparison | None, *, own_model: bool
    ) -> "StoredDraw":
        """The record of a network that was just certified."""
        point, recipe = describe_point(network.like), frame_recipe(network.like)
        record = cls(draw, point, comparison_digest(comparison), recipe)
        if not own_model:
            return record
        logits = record._probed(network)
        return record._replace(
            fingerprint=[[None if np.isnan(x) else x for x in row] for row in logits.tolist()]
        )

    @classmethod
    def read(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "StoredDraw":
        """The inverse of `facts` and `arrays`."""
        head = (
            CorrelatedGaussian(**{x: z.astype(float) for x, z in arrays.items()})
            if arrays
            else None
        )
        draw = Draw(int(facts["body"]), int(facts["head"]), head)
        recipe = Recipe.read(facts["recipe"]) if facts.get("recipe") else None
        digest = facts["comparison_digest"]
        return cls(draw, facts["point"], digest, recipe, facts.get("fingerprint"))

    def facts(self) -> dict[str, Any]:
        numbers = {"body": self.draw.body, "head": self.draw.head}
        return numbers | {
            "point": self.point,
            "comparison_digest": self.comparison_digest,
            "recipe": self.recipe and dataclasses.asdict(self.recipe),
            "fingerprint": self.fingerprint,
        }

    def arrays(self) -> dict[str, np.ndarray]:
        head = self.draw.head_posterior
        # The factor was rounded to float32 before any draw, so nothing is lost.
        return head._asdict() | {"factor": head.factor.astype(np.float32)} if head else {}

    def example(self) -> Inputs:
        """A few fixed points in the data file's form, which follow from their shape alone."""
        probes = {name: _probes(x["shape"], np.dtype(x["dtype"])) for name, x in self.point.items()}
        return as_inputs("x", probes[""] if "" in probes else Packed("x", probes))

    def is_of(self, network: DrawnNetwork) -> bool:
        """Whether the network is the function that was certified, as far as the record tells."""
        if self.fingerprint is None:
            return True
        stored, found = np.array(self.fingerprint, float), self._probed(network)
        if stored.shape != found.shape:
            return False
        # Another device rounds in another way, and far more so in half precision.
        halves = jnp.bfloat16, jnp.float16
        with np.errstate(over="ignore"):
            coarse = any(np.array_equal(stored, stored.astype(x), equal_nan=True) for x in halves)
        sizes = np.nan_to_num(abs(stored)).max(axis=1, keepdims=True)
        slack = (5e-2 if coarse else 1e-3) * (sizes + np.median(sizes))
        return bool(((abs(found - stored) <= slack) | np.isnan(stored)).all())

    def _probed(self, network: DrawnNetwork) -> np.ndarray:
        def read(classifier: Classifier, x: np.ndarray) -> np.ndarray:
            size = classifier.batch_size
            return np.vstack([classifier.logits(x[i : i + size]) for i in range(0, len(x), size)])

        logits = network.mapped(read, self.example())[:, :16]
        return np.where(np.isfinite(logits), logits, np.nan)


def _probes(shape: list[int], dtype: np.dtype) -> np.ndarray:
    """Spread evenly with no random generator, whose stream might change. Integers are 0 or 1."""
    steps = np.arange(len(_PROBES) * math.prod(shape)).reshape(len(_PROBES), -1) % 10_007
    spread = (steps + 1) ** 2 * 7919 % 10_007 / 10_007
    low, high = np.array(_PROBES).T[..., None]
    x = low + (high - low) * spread if jnp.issubdtype(dtype, jnp.floating) else spread > 0.5
    return x.reshape(len(_PROBES), *shape).astype(dtype)


def describe_point(x: Inputs) -> dict[str, Any]:
    two = first_two(x)
    named = two if isinstance(two, dict) else {"": two}
    return {name: {"shape": z.shape[1:], "dtype": z.dtype.name} for name, z in named.items()}


def comparison_digest(comparison: Comparison | None) -> str:
    if not comparison:
        return ""
    weights = jax.device_get(list(comparison.classifier.weights.values()))
    inputs = (
        part.astype(np.float32).reshape(len(part), -1) for part in parts(comparison.unlabelled)
    )
    return digest_of(itertools.chain(weights, inputs))
