"""The candidates for the drawn network, by number. Their noise is made on the host, in float64.

A weight is the prior's mean, plus the prior's deviation times a *standardised* value, which is
standard normal a priori. The *head* is a dense last layer, and the *body* is every other weight.

Beyond the kl bound, each array's prior is the mixture of all the scales that training could have
chosen. It then pays no charge, and a draw may suit other scales than the diagonal posterior did.
"""

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from uc_jax._files import digest_of
from uc_jax.pac_bayes import correlated, scales, transforms
from uc_jax.pac_bayes.betting import has_kl_bound
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.posterior_training import usual_powers
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import Head, Weights

# The most coordinates with a full covariance: the number of leading axes, times the outputs. With
# fewer axes than the second number, the diagonal posterior is kept.
_MAX_CORRELATED, _LEAST_AXES = 2560, 16
_BODIES, _LEAST_HEADS = 8, 16
# The most candidates for a 0-1 loss, for any other on real targets, and for the rest. The smoother
# a loss, the nearer a Gaussian is to the best posterior, under which all draws have one bound: the
# best of K then gains less than the ln K that it costs.
_MOST_CANDIDATES, _MOST_FOR_VALUES, _MOST_OTHERWISE = 4096, 16, 64
# The multiplications that scoring the heads may take by default.
_SCORING_BUDGET = 2**36
# Those that scoring the bodies may take, where they are the trainable part of a larger model.
_BODY_BUDGET = 2**41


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


class Candidates:
    """The numbered draws from a trained diagonal posterior. Verification makes them again.

    Args:
        seed: whole numbers. The noise is derived from them and from a hash of the posterior, so
            training cannot exploit the noise that will be drawn.
        problem: with the points as they are before any rotation.
        prior: for the rotated inputs, as training gives it.
        posterior: for the same inputs.
        learnt: whether the prior is learnt.

    Attributes:
        prior: for the inputs before any rotation.
        head: the layer that gets a posterior of its own, if any.
        head_shape: that of its joined matrix.
        rank: how many of its inputs' axes get a full covariance.
        scale_charge: the nats that the prior's scales cost, where they are not mixed.
        has_random_features: whether body 0 is drawn from the prior, at its usual scales. On a
            small sample, what a body learnt for a diagonal head may not repay its nats under a
            head with a full covariance.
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
        if inputs > transforms.MAX_ROTATED or outputs * min(inputs, _LEAST_AXES) > _MAX_CORRELATED:
            self.head = None
        self.rank = min(inputs, _MAX_CORRELATED // max(outputs, 1))
        self._body = [name for name in self._shift if name not in (self.head or ())[:2]]
        self._usual = usual_powers(problem, self.prior.mean)
        charge = scales.scale_charge(prior.std, self._usual)
        # Scales that are off their grid keep their infinite charge.
        self._is_mixed = math.isfinite(charge) and not has_kl_bound(problem)
        self.scale_charge = 0.0 if self._is_mixed else charge
        is_small = bool(self.head and self._body) and inputs * outputs <= _MAX_CORRELATED
        self.has_random_features = (
            self._is_mixed
            and is_small
            and not learnt
            and (self.counts(problem.settings.candidates)[0] > 1)
        )

    def counts(self, candidates: int) -> tuple[int, int]:
        """How many bodies are drawn, and how many heads for one. They depend on no point."""
        problem, bodies = self._problem, _BODIES
        if problem.design.trainable:
            each = len(problem.points.y) * max(problem.network.cost, 1)
            bodies = min(max(_BODY_BUDGET // each, 1), bodies)
        if not self.head:
            return (bodies if candidates < 0 else candidates), 1
        if candidates < 0:
            bodies = bodies if self._body else 1
            each = problem.units * math.prod(self.head_shape)
            heads = max(2 ** (max(_SCORING_BUDGET // each, 1).bit_length() - 1), _LEAST_HEADS)
            loss = problem.loss
            most = _MOST_FOR_VALUES if loss.targets == "values" else _MOST_OTHERWISE
            return bodies, min(heads, (_MOST_CANDIDATES if loss.is_zero_one else most) // bodies)
        bodies = math.gcd(candidates, _BODIES) if self._body else 1
        return bodies, candidates // bodies

    def body(self, index: int) -> tuple[Weights, float]:
        """Standardised weights with this draw of the body and the head's mean, and ln(dQ/dP)."""
        values, log_ratio = dict(self._shift), 0.0
        for part, name in enumerate(self._body):
            noise = self._noise([0, index, part], values[name].shape)
            shift, spread = values[name], self._spread[name]
            if self.has_random_features and not index:
                usual = scales.deviation(self._usual[name], noise.shape)
                shift, spread = 0, usual / np.asarray(self.prior.std[name], float)
            values[name] = shift + spread * noise
            log_ratio += np.sum((values[name] ** 2 - noise**2) / 2 - np.log(spread))
            log_ratio -= self._log_mixture_ratio(name, values[name])
        if (rotation := self._problem.transform.rotation) is not None:
            values = transforms.rotated(self._problem.network, values, rotation.T)
        return values, float(log_ratio)

    def diagonal_head(self, head: Head, x: Any) -> CorrelatedGaussian:
        """The head's trained posterior, made diagonal on the leading axes of its inputs `x`."""
        inputs, _ = self.head_shape
        rotation = self._problem.transform.rotation
        is_rotated = rotation is not None and self._problem.network.is_first(head)
        basis = np.asarray(rotation) if is_rotated else transforms.principal_axes(x)
        basis = linalg.block_diag(basis, np.eye(inputs - len(basis)))
        mean, spread = head.joined(self._shift), np.clip(head.joined(self._spread), 1e-4, 1)
        if is_rotated:
            mean, precision = basis @ mean, spread**-2
        else:
            precision = basis.T**2 @ spread**-2
        leading = np.arange(inputs)[::-1][: self.rank]
        factor = np.diag(np.sqrt(precision[leading].T.ravel()))
        return CorrelatedGaussian(mean, basis.take(leading, axis=1), factor)

    def head_noise(
        self, posterior: CorrelatedGaussian, body: int
    ) -> Callable[[Iterable[int]], np.ndarray]:
        """A function from heads' numbers to their noise, of shape (draws, inputs, outputs)."""
        place = [1, int(digest_of(posterior), 16), body]
        return lambda indices: np.array(
            [self._noise([*place, x], self.head_shape) for x in indices]
        )

    def head_charge(self, width: float) -> float:
        """The most nats that a mixed prior adds, over so many times the trained deviations."""
        names = (x for x in self._shift if self._is_mixed and x not in self._body)
        logs = ((math.log(width * self.prior.std[x].max()), self._usual[x]) for x in names)
        return sum(float(scales.charge(log / scales.LOG_RATIO - usual)) for log, usual in logs)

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
            noise = self.head_noise(draw.head_posterior, draw.body)([draw.head])
            (head,), (ratio,) = correlated.in_float64(correlated.draw, draw.head_posterior, noise)
            values, log_ratio = values | self.head.parted(head, values), log_ratio + float(ratio)
        for name in sorted(values.keys() - self._body):
            log_ratio -= self._log_mixture_ratio(name, values[name])
        return self.weights(values), log_ratio

    def _log_mixture_ratio(self, name: str, standardised: np.ndarray) -> float:
        if not self._is_mixed:
            return 0.0
        std = float(self.prior.std[name].max())
        return scales.log_mixture_ratio(standardised, std, self._usual[name])

    def _noise(self, place: list[int], shape: tuple[int, ...]) -> np.ndarray:
        seed = hashlib.sha256(repr([*self._seed, *map(int, place)]).encode()).hexdigest()
        # NumPy keeps a bit generator's stream across versions, which it does not for `normal`.
        bits = np.random.PCG64(int(seed, 16)).random_raw(math.prod(shape))
        return special.ndtri(((bits >> 12) + 0.5) / 2**52).reshape(shape)
