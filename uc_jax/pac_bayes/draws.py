"""The law that the drawn network comes from, and its numbered draws, on the host in float64.

A weight is the prior's mean, plus the prior's deviation times a *standardised* value, which is
standard normal a priori. The *head* is a dense last layer, and the *body* is every other weight.
"""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import special

from uc_jax._files import digest_of
from uc_jax.pac_bayes import transforms
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.head_training import MAX_CORRELATED, Start
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import Head, Weights

# With fewer axes than this for each output, the diagonal posterior is kept.
_LEAST_AXES = 16
_BODIES, _LEAST_HEADS, _MOST_CANDIDATES = 8, 16, 4096
# The multiplications that scoring the heads may take by default.
_SCORING_BUDGET = 2**36


class Draw(NamedTuple):
    """Which of the candidates a drawn network is.

    Attributes:
        body: the number of the draw of all weights but the head's, from the diagonal posterior.
        head: the number of the head's draw from `head_posterior`.
        head_posterior: fitted to that body. It is None if the head is drawn with the body.
    """

    body: int
    head: int
    head_posterior: CorrelatedGaussian | None


class Law:
    """The diagonal posterior in standardised units, with the noise of its draws.

    Args:
        seed: whole numbers that fix all the noise, along with a hash of each posterior. So no
            posterior can be fitted to the noise that it will get.
        problem: with the points in their own axes.
        prior: in the turned axes, as training gives it.
        posterior: in the same axes.
        learnt: whether the prior is learnt.

    Attributes:
        prior: in the inputs' own axes.
        head: the layer that gets a posterior of its own, if any.
        head_shape: that of its joined matrix.
    """

    def __init__(
        self, seed: list[int], problem: Problem, prior: Gaussian, posterior: Gaussian, learnt: bool
    ) -> None:
        arrays = (part[name] for part in (*prior, *posterior) for name in sorted(prior.std))
        self._seed, self._problem = [*seed, int(digest_of(arrays), 16)], problem
        self.prior = Gaussian(prior.mean if learnt else problem.initial, prior.std)
        self._shift, self._spread = {}, {}
        for name in sorted(prior.std):
            mean, std = (np.asarray(x[name], np.float64) for x in prior)
            self._shift[name] = (np.asarray(posterior.mean[name], np.float64) - mean) / std
            self._spread[name] = np.asarray(posterior.std[name], np.float64) / std
        self.head: Head | None = problem.network.head()
        self.head_shape = self.head.joined(self._shift).shape if self.head else (0, 0)
        inputs, outputs = self.head_shape
        if inputs > transforms.MAX_ROTATED or outputs * min(inputs, _LEAST_AXES) > MAX_CORRELATED:
            self.head = None
        self._body = [name for name in self._shift if name not in (self.head or ())[:2]]

    def counts(self, candidates: int) -> tuple[int, int]:
        """How many bodies are drawn, and how many heads for one. They depend on sizes alone."""
        if not self.head:
            return (_BODIES if candidates < 0 else candidates), 1
        if candidates < 0:
            bodies = _BODIES if self._body else 1
            each = len(self._problem.split.bound) * math.prod(self.head_shape)
            heads = max(2 ** (max(_SCORING_BUDGET // each, 1).bit_length() - 1), _LEAST_HEADS)
            return bodies, min(heads, _MOST_CANDIDATES // bodies)
        bodies = math.gcd(candidates, _BODIES) if self._body else 1
        return bodies, candidates // bodies

    def body(self, index: int) -> tuple[Weights, float]:
        """Standardised weights with this draw of the body and the head's mean, and ln(dQ/dP)."""
        values, log_ratio = dict(self._shift), 0.0
        for part, name in enumerate(self._body):
            noise = self._noise([0, index, part], values[name].shape)
            values[name] = values[name] + self._spread[name] * noise
            log_ratio += np.sum((values[name] ** 2 - noise**2) / 2 - np.log(self._spread[name]))
        if (rotation := self._problem.transform.rotation) is not None:
            values = transforms.rotated(self._problem.network, values, rotation.T)
        return values, float(log_ratio)

    def start_of(self, head: Head) -> Start:
        """The diagonal posterior of the head."""
        basis, rotation = np.eye(self.head_shape[0]), self._problem.transform.rotation
        if rotation is not None and self._problem.network.first_layer() == (head.kernel, head.axis):
            basis[: len(rotation), : len(rotation)] = rotation
        return Start(basis @ head.joined(self._shift), basis, head.joined(self._spread))

    def heads(self, posterior: CorrelatedGaussian, body: int, indices: Iterable[int]) -> np.ndarray:
        """These draws of the standardised head, of shape (draws, inputs, outputs)."""
        place = [1, int(digest_of(posterior), 16), body]
        return posterior.colour(
            np.array([self._noise([*place, x], self.head_shape) for x in indices])
        )

    def weights(self, standardised: Weights) -> Weights:
        """The weights themselves, rounded once to the model's dtype."""
        mean, std = self.prior
        return {
            name: np.asarray(np.asarray(mean[name], float) + std[name] * x, mean[name].dtype)
            for name, x in standardised.items()
        }

    def network(self, draw: Draw) -> tuple[Weights, float]:
        """A candidate's weights, and ln(dQ/dP) there, which is the body's plus the head's."""
        values, log_ratio = self.body(draw.body)
        if self.head and draw.head_posterior:
            heads = self.heads(draw.head_posterior, draw.body, [draw.head])
            values |= self.head.parted(heads[0], values)
            log_ratio += float(draw.head_posterior.log_ratio(heads)[0])
        return self.weights(values), log_ratio

    def _noise(self, place: list[int], shape: tuple[int, ...]) -> np.ndarray:
        seed = hashlib.sha256(repr([*self._seed, *map(int, place)]).encode()).hexdigest()
        # NumPy keeps a bit generator's stream across versions, which it does not for `normal`.
        bits = np.random.PCG64(int(seed, 16)).random_raw(math.prod(shape))
        return special.ndtri(((bits >> 12) + 0.5) / 2**52).reshape(shape)
