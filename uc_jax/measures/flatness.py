"""PAC-Bayes flatness: how much Gaussian noise the weights bear, after Jiang et al. (2020)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit
from uc_jax.data.inputs import batches
from uc_jax.measures.context import Context
from uc_jax.measures.folded_noise import Folding, folding_of, has_folds, noisy_graph
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.parameters import JIANG
from uc_jax.measures.sample import margins_of
from uc_jax.measures.thresholds import (
    FLOOR,
    PRECISION,
    RISE,
    Effort,
    Threshold,
    find_threshold,
    seed_of,
)

# The noise varies more between draws than between points, so a draw gets few of them.
_POINTS = 256
_EFFORT = Effort(search=4, least=32, most=4096)


def noise_scale(context: Context, *, relative: bool, folded: bool = False) -> Threshold:
    """The σ at which noise raises the mean error by `RISE`.

    A weight's deviation is σ, or with `relative`, sqrt(σ²w² + FLOOR²). With `folded`, that holds
    for the weights with BatchNorm folded in.
    """
    return context.cached(_noise_scale, relative, folded and has_folds(context))


def _noise_scale(context: Context, relative: bool, folds: bool) -> Threshold:
    for_points, for_noise = jax.random.split(context.key)
    seed, x, y, wrong = seed_of(for_points), context.inputs, context.y, ~(context.margins > 0)
    count, trained = min(len(y), _POINTS), context.weights
    classifier = context.classifier.batched(min(context.classifier.batch_size, count))
    folding = context.cached(folding_of) if folds else None

    def rise(sigma: float, draw: int) -> float:
        generator = np.random.default_rng([*seed, draw])
        rows = np.sort(generator.choice(len(y), count, replace=False))
        if folds and not folding:
            graph = noisy_graph(
                generator,
                context.graph,
                lambda w: np.hypot(sigma * w, FLOOR) if relative else sigma,
            )
            with np.errstate(all="ignore"):
                logits = graph.logits(graph.prepared(x[rows]))
        else:
            noisy = classifier.replacing(
                _perturb(for_noise, draw, trained, sigma, relative, folding)
            )
            logits = np.concatenate([*map(noisy.logits, batches("x", x[rows], noisy.batch_size))])
        return float(np.mean(~(margins_of(logits, y[rows]) > 0)) - wrong[rows].mean())

    progress = functools.partial(context.progress, "flatness: draws at one σ")
    return find_threshold(rise, _EFFORT, "σ", progress)


@jit()
def _perturb(
    key: jax.Array,
    draw: int,
    weights: dict[str, jax.Array],
    sigma: float,
    relative: bool,
    folding: Folding | None,
) -> dict[str, jax.Array]:
    # One generator for all arrays, since each one more is compiled anew.
    ends = np.cumsum([0, *(array.size for array in weights.values())])
    noise = jax.random.normal(jax.random.fold_in(key, draw), (ends[-1],), jnp.float32)
    perturbed = {}
    for start, (name, array) in zip(ends, weights.items(), strict=False):
        exact = array.astype(jnp.float32)
        size, step = folding[name] if folding else (exact, 1)
        deviation = step * jnp.where(relative, jnp.hypot(sigma * size, FLOOR), sigma)
        own = noise[start : start + array.size].reshape(array.shape)
        perturbed[name] = (exact + deviation * own).astype(array.dtype)
    return perturbed


def _flatness(relative: bool, context: Context) -> Value:
    return noise_scale(context, relative=relative).inverse_square("σ", "noise")


COST = (
    f"passes of {_POINTS} points, until the standard error is {PRECISION:.0%} or there are "
    f"{_EFFORT.most} draws"
)
FLATNESS = tuple(
    Measure(
        name,
        functools.partial(_flatness, relative),
        formula=rf"$1/\sigma^2$, where Gaussian noise of deviation ${deviation}$ on each weight "
        f"raises the training error by {RISE}",
        cost=COST,
        source=JIANG,
    )
    for name, relative, deviation in [
        ("flatness", False, r"\sigma"),
        ("flatness_magnitude_aware", True, r"\sqrt{\sigma^2 w_j^2 + 10^{-6}}"),
    ]
)
