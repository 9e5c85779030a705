"""What a folder records of its drawn network, besides the weights and the certificate."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax._files import digest_of
from uc_jax.data.inputs import Inputs, as_inputs, parts
from uc_jax.data.several import Packed, first_two
from uc_jax.pac_bayes import CorrelatedGaussian, Draw
from uc_jax.pac_bayes.disagreement import Comparison


class StoredDraw(NamedTuple):
    """The facts that `predict` and verification need.

    Attributes:
        draw: which candidate the network is, and its last layer's posterior.
        point: the shape and dtype of one point in the data file, by each input's name.
        comparison_digest: a hash of the user's own weights and of the unlabelled inputs, if any.
    """

    draw: Draw
    point: dict[str, Any]
    comparison_digest: str

    @classmethod
    def read(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "StoredDraw":
        """The inverse of `facts` and `arrays`."""
        head = (
            CorrelatedGaussian(**{x: z.astype(float) for x, z in arrays.items()})
            if arrays
            else None
        )
        draw = Draw(int(facts["body"]), int(facts["head"]), head)
        return cls(draw, facts["point"], facts["comparison_digest"])

    def facts(self) -> dict[str, Any]:
        numbers = {"body": self.draw.body, "head": self.draw.head}
        return numbers | {"point": self.point, "comparison_digest": self.comparison_digest}

    def arrays(self) -> dict[str, np.ndarray]:
        head = self.draw.head_posterior
        # The factor was rounded to float32 before any draw, so nothing is lost.
        return head._asdict() | {"factor": head.factor.astype(np.float32)} if head else {}

    def example(self) -> Inputs:
        """Two points of zeros, in the data file's form."""
        zeros = {name: np.zeros((2, *x["shape"]), x["dtype"]) for name, x in self.point.items()}
        return as_inputs("x", zeros[""] if "" in zeros else Packed("x", zeros))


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
