"""The mean that a certificate is for, and its value for the best constant predictor."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import float64, jit_by_jaxpr
from uc_jax.losses.built_in import zero_one
from uc_jax.losses.loss import Loss
from uc_jax.losses.naming import SMOOTHED, describe

# The search for a user's loss: constants in a round, and rounds.
_TRIED, _ROUNDS = 64, 6
_CONFIDENT_LOGIT = 30.0


def mean_loss(
    losses: np.ndarray,
    loss: Loss = zero_one,
    y: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> float:
    """The measured value of what is certified, before any guard.

    Each group has equal weight. So has each class that occurs, in the balanced error.
    """
    return float(np.average(np.float64(losses), weights=_weights(len(losses), loss, y, groups)))


def _weights(n: int, loss: Loss, y: np.ndarray | None, groups: np.ndarray | None) -> np.ndarray:
    """Each point's weight in the mean loss, up to a factor."""
    units = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
    if not loss.is_balanced:
        return 1 / np.bincount(units)[units]
    assert y is not None
    cells = np.unique(units * (int(y.max()) + 1) + y, return_inverse=True)[1]
    within = 1 / np.bincount(cells)[cells]
    return within / np.bincount(y, within)[y]


def baseline_of(
    y: np.ndarray,
    loss: Loss = zero_one,
    groups: np.ndarray | None = None,
    outputs: int | None = None,
) -> float:
    """The least mean loss on these targets of a model whose outputs are constant.

    It is exact for a built-in loss. For a user's own it is the least that a search finds.

    Args:
        y: the targets, as `loss.function` takes them.
        loss: the loss, after `losses.for_model`.
        groups: each point's group, if they come in groups, which then have equal weight.
        outputs: how many the model gives. By default, one for each class or each value.
    """
    weights = _weights(len(y), loss, y, groups)
    if not describe(loss)["built_in"]:
        return _searched(y, weights / weights.sum(), loss, outputs)
    if loss.targets == "classes":
        return _of_classes(np.sort(np.bincount(y, weights))[::-1] / weights.sum(), loss)
    if loss.targets == "tokens":
        counts = (y[:, 1:] >= 0).sum(axis=1)
        shares = np.bincount(y[:, 1:][y[:, 1:] >= 0], np.repeat(weights / counts, counts))
        return _of_classes(np.sort(shares)[::-1] / weights.sum(), loss) / math.log(2)
    columns, weights = y.reshape(len(y), -1).T.astype(np.float64), weights / weights.sum()
    if loss.cap is None:
        return float(np.minimum(columns @ weights, (1 - columns) @ weights).mean())
    power = 1 if loss.name == "absolute" else 2
    return loss.upper * float(np.mean([_capped(x / loss.cap, weights, power) for x in columns]))


def _of_classes(shares: np.ndarray, loss: Loss) -> float:
    """`shares` are the classes', from the largest down."""
    if loss.name == "brier":
        return 1 - float(shares @ shares)
    if loss.name in SMOOTHED:
        # Rare classes get the floor that smoothing leaves, and the others share the rest.
        arguments, shares = dict(loss.arguments), shares[shares > 0]
        floor = arguments["smoothing"] / arguments["classes"]
        left = 1 - floor * (arguments["classes"] - np.arange(1, len(shares) + 1))
        return -float(shares @ np.log(np.maximum(shares * (left / shares.cumsum()).min(), floor)))
    k = int(loss.name.removeprefix("top_")) if loss.name.startswith("top_") else 1
    return max(1 - float(shares[:k].sum()), 0.0)


def _capped(y: np.ndarray, weights: np.ndarray, power: int) -> float:
    """The least over c of the mean of min(|y - c|, 1)^power."""
    order = np.argsort(y)
    # Closing the gaps that no constant spans changes no loss, and keeps outliers out of the sums.
    y, weights = np.minimum(np.diff(y[order], prepend=y.min()), 3).cumsum(), weights[order]
    moments = np.pad(np.cumsum([weights, weights * y, weights * y**2], axis=1), [(0, 0), (1, 0)])

    def within(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return moments[:, y.searchsorted(high)] - moments[:, y.searchsorted(low)]

    if power == 1:
        # The best constant is one of the values.
        left, right, constants = within(y - 1, y), within(y, y + 1), y
        gains = left[0] * (1 - y) + left[1] + right[0] * (1 + y) - right[1]
    else:
        # It is the mean of the values within 1 of it, and that set changes only at y ± 1.
        edges = np.unique([y - 1, y + 1])
        middles = (edges[1:] + edges[:-1]) / 2
        mass, first, second = within(middles - 1, middles + 1)
        constants = first / np.where(mass > 0, mass, 1)
        gains = mass - second + first * constants
    return float(weights @ np.minimum(abs(y - constants[gains.argmax()]), 1) ** power)


def _searched(y: np.ndarray, weights: np.ndarray, loss: Loss, outputs: int | None) -> float:
    """Tries natural constants, and then random ones ever closer to the best so far."""
    targets, inverse = np.unique(y, axis=0, return_inverse=True)
    weights = np.bincount(inverse.ravel(), weights)
    columns, scale = targets.reshape(len(targets), -1).astype(np.float64), np.ones(1)
    if loss.targets == "values" or (loss.targets is None and y.dtype.kind == "f"):
        targets, scale = targets.astype(np.float64), columns.std(axis=0)
        tried = np.quantile(y.reshape(len(y), -1), np.linspace(0, 1, _TRIED), axis=0)
    elif y.ndim > 1:
        targets = targets.astype(np.float64)
        tried = np.outer(np.linspace(-1, 1, _TRIED), np.full(y.shape[1], _CONFIDENT_LOGIT))
        tried[_TRIED // 2] = np.log((weights @ columns + 1e-9) / (weights @ (1 - columns) + 1e-9))
    else:
        shares = np.bincount(targets, weights, max(outputs or 2, 2))
        tried = np.tile(np.log(shares + 1e-9), (_TRIED, 1))
        commonest = np.argsort(-shares)[: _TRIED - 1]
        tried[range(len(commonest)), commonest] = _CONFIDENT_LOGIT
        if outputs == 1:
            tried = tried[:, 1:] - tried[:, :1]
    if outputs and outputs != tried.shape[1]:
        tried, scale = tried[:, np.arange(outputs) % tried.shape[1]], scale.max(keepdims=True)

    def means(constants: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        def mean(z: jax.Array) -> jax.Array:
            values = loss(jnp.broadcast_to(z, (len(targets), len(z))), targets)
            return jnp.sum(weights * jnp.minimum(values, loss.upper))

        with jax.numpy_dtype_promotion("standard"):
            return jnp.nan_to_num(jax.lax.map(mean, constants), nan=loss.upper, neginf=loss.upper)

    generator = np.random.default_rng(0)
    with float64():
        compiled = jit_by_jaxpr(means)
        for step in range(_ROUNDS):
            found = np.asarray(compiled(np.float64(tried), targets, weights))
            moves = generator.normal(size=tried.shape) * scale[None] / 3**step
            tried = tried[found.argmin()] + moves * (np.arange(_TRIED) > 0)[:, None]
    return float(found.min())
