"""The randomised predictor's errors, counted over independent draws."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks, theory
from uc_jax._jax import compile_ahead, jit_by_jaxpr, paced
from uc_jax._sharding import Spread
from uc_jax._tracing import host_only
from uc_jax.data import Dataset
from uc_jax.data.inputs import in_memory
from uc_jax.losses import Loss, describe, zero_one
from uc_jax.networks.function import ApplyFn, CheckedModel, filled, named_weights
from uc_jax.networks.statistics import find_statistics
from uc_jax.pac_bayes.gaussians import Gaussian, sample_weights
from uc_jax.pac_bayes.randomised import RandomisedNetwork

# Is told the stage, and how many of its steps are done out of how many.
StageProgress = Callable[[str, int, int], None]

_EXPLICIT_ENTRIES, _USUAL_DRAWS = 2**22, 10**6
# The host waits for the device about so many times, and adds up in float64. In between, float32
# counts up to so many errors exactly.
_WAITS, _MOST_BETWEEN_WAITS = 10, 2**24


@host_only("pac_bayes.sample_weights")
def sample_logits(key: jax.Array, apply_fn: ApplyFn, posterior: Gaussian, x: Any) -> np.ndarray:
    """Runs the randomised predictor, which samples new weights for each input.

    Args:
        key: a random key.
        apply_fn: gives the logits of `(params, batch)`.
        posterior: the law of the weights.
        x: inputs of shape (points, ...).

    Returns:
        Logits of shape (points, outputs).
    """
    x, std = in_memory("x", x), named_weights("the posterior's std", posterior.std)
    fixed = [name for name in find_statistics(posterior.mean, std) if not std[name].any()]
    network = RandomisedNetwork(apply_fn, posterior.mean, x, fixed)
    trained = network.classifier.trained
    gaussian = Gaussian(trained, {name: std[name] for name in trained})
    network, gaussian = network.exact_for(gaussian.std), jax.device_put(gaussian)
    run, size = jit_by_jaxpr(functools.partial(_batch_logits, network)), network.batch_size
    batches = (
        run(key, _counter(i), gaussian, filled(x[i : i + size], size))
        for i in range(0, len(x), size)
    )
    logits = np.concatenate(jax.device_get([*paced(batches)]))[: len(x)]
    _require_finite(np.isfinite(logits).all())
    return logits


@host_only()
def draws_for_slack(error: float, slack: float, delta: float = 0.01) -> int:
    r"""Counts the Monte Carlo draws that bound a mean error within a given slack.

    .. math::
        N = \lceil \ln(1/\delta) / \mathrm{kl}(q \Vert q + \varepsilon) \rceil

    Args:
        error: the mean :math:`q` of the 0-1 losses.
        slack: how far above it, :math:`\varepsilon`, the upper limit may be.
        delta: the failure probability of that limit.

    Returns:
        The number of independent losses :math:`N`.

    Examples:
        >>> draws_for_slack(0.1, 0.002)
        209681
    """
    error = _checks.real("error", error, 0, 1, allow_low=True)
    limit = error + _checks.real("slack", slack, 1e-12, 1 - error)
    return math.ceil(-math.log(_checks.real("delta", delta, 0, 1)) / theory.binary_kl(error, limit))


def errors_by_point(
    key: jax.Array,
    network: RandomisedNetwork,
    gaussian: Gaussian,
    points: Dataset,
    draws: int,
    progress: StageProgress | None = None,
    loss: Loss = zero_one,
    beside: Dataset | None = None,
    restore: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> tuple[np.ndarray, int]:
    """Each point's total loss in the fewest whole passes that make `draws` draws, and their number.

    Two sets of points share one compiled program, if each is counted with the other `beside` it.
    `restore` takes a regression's outputs to the target's units. A batch's noise depends on its
    place among all the draws, and not on the device that gets it.
    """
    network, n, spread = network.exact_for(gaussian.std), len(points.y), Spread.available()
    size, passes, totals = network.batch_size, math.ceil(draws / n), np.zeros(n)
    run = _program(network, loss, spread)
    given = spread.shared(_shared(key, gaussian, points, beside))

    def dispatched(start: int, end: int, each: int) -> Iterator[Any]:
        """Gives each device so many of the draws from `start` to `end`, call after call."""
        for first in range(start, end, each * spread.devices):
            firsts = (first + each * device for device in range(spread.devices))
            parts = [[*_counter(x), x % n, np.clip(end - x, 0, each)] for x in firsts]
            yield run(given, spread.rows(np.array(parts, np.uint32)))

    def counted(start: int, end: int) -> np.ndarray:
        each = size * -(-(end - start) // (size * spread.devices))
        ((sums, finite),) = jax.device_get([*dispatched(start, end, each)])
        _require_finite(finite.all())
        return sums.sum(axis=0, dtype=float)[:n]

    def evaluated(start: int, end: int) -> np.ndarray:
        outputs = np.concatenate(jax.device_get([*paced(dispatched(start, end, size))]))
        _require_finite(np.isfinite(outputs := outputs[: end - start]).all())
        rows = np.arange(start, end) % n
        losses = loss.evaluate(restore(outputs.astype(float)), np.asarray(points.y)[rows])
        return np.bincount(rows, losses, n)

    total, most = counted, _MOST_BETWEEN_WAITS
    if not _is_counted(loss):
        total, most = evaluated, max(_EXPLICIT_ENTRIES // network.classifier.outputs, size)
    stretch = size * min(-(-n * passes // (size * (_WAITS if progress else 1))), most // size)
    for start in range(0, n * passes, stretch):
        totals += total(start, end := min(start + stretch, n * passes))
        if progress:
            progress("Monte Carlo", end, n * passes)
    return totals, passes


def compile_errors_by_point(
    key: jax.Array, network: RandomisedNetwork, points: Dataset, loss: Loss, beside: Dataset | None
) -> None:
    """Starts to compile `errors_by_point` for these arguments, and any float32 Gaussian."""
    like = {name: np.zeros(x.shape, np.float32) for name, x in network.classifier.trained.items()}
    spread = Spread.available()
    parts = spread.rows(np.zeros((spread.devices, 4), np.uint32))
    given = spread.like_shared(_shared(key, Gaussian(like, like), points, beside))
    compile_ahead(_program(network, loss, spread), given, parts)


def _is_counted(loss: Loss) -> bool:
    """Float32 counts errors exactly. Any other loss is checked, and added up, in float64."""
    return loss.is_zero_one and describe(loss)["built_in"]


def _program(network: RandomisedNetwork, loss: Loss, spread: Spread) -> Callable[..., Any]:
    """A function of `_shared`, and of each device's `_counter`, first row and number of draws."""

    def monte_carlo(shared: Any, parts: jax.Array) -> Any:
        (key, gaussian, sets, which), (first_row, count) = shared, jnp.int32(parts[0, 2:])
        given = key, parts[0, :2], gaussian, sets, which, first_row
        if not _is_counted(loss):
            return _logits_from(network, *given)[2]
        found = _sum_losses(network, loss, *given, count)
        return [x[None] for x in found]

    if (name := ("Monte Carlo", spread, _is_counted(loss) and loss)) not in network.programs:
        network.programs[name] = spread.jit(monte_carlo, brief=network.is_brief(_USUAL_DRAWS))
    return network.programs[name]


def _shared(key: jax.Array, gaussian: Gaussian, points: Dataset, beside: Dataset | None) -> Any:
    """What every device reads: the key, the Gaussian, the sets of points, and which to count."""
    sets = [points]
    if beside and [z.dtype for z in beside] == [z.dtype for z in points]:
        sets = sorted([points, beside], key=lambda each: len(each.y))
    return key, gaussian, sets, np.int32(sets[0] is not points)


def explicit_logits(
    key: jax.Array, classifier: CheckedModel, gaussian: Gaussian, x: Any, rows: np.ndarray
) -> np.ndarray:
    """The function's outputs on each of `rows`, with every weight sampled for that row.

    It runs the model's own function, and so shares no shortcut with `errors_by_point`.
    """
    entries = math.prod(x.shape[1:]) + sum(map(np.size, gaussian.mean.values()))
    size = min(max(_EXPLICIT_ENTRIES // entries, 1), 256)
    given = jax.device_put((gaussian, x))
    batches = np.resize(np.int32(rows), (-(-len(rows) // size), size))
    logits = [
        classifier.run(_explicit_batch, key, np.uint32(index * size), *given, batch)
        for index, batch in enumerate(batches)
    ]
    return np.concatenate(jax.device_get(logits))[: len(rows)]


def _explicit_batch(
    model: CheckedModel, key: jax.Array, start: Any, gaussian: Gaussian, x: Any, rows: Any
) -> jax.Array:
    def outputs(key: jax.Array, x: jax.Array) -> jax.Array:
        weights = model.weights | sample_weights(key, gaussian)
        return model.apply(list(weights.values()), x[None]).ravel()

    keys = jax.random.split(jax.random.fold_in(key, start), len(rows))
    return jax.vmap(outputs)(keys, x[rows])


def _sum_losses(
    network: RandomisedNetwork,
    loss: Loss,
    key: jax.Array,
    counter: Any,
    gaussian: Gaussian,
    sets: Sequence[Dataset],
    which: Any,
    first_row: Any,
    count: Any,
) -> tuple[jax.Array, jax.Array]:
    """Each row's total in `count` draws on `sets[which]`, and whether all outputs were finite."""
    size = network.batch_size

    def add_batch(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        draws = index * size + jnp.arange(size, dtype="int32")
        own = counter[0], counter[1] + draws[0].astype("uint32")
        rows, y, outputs = _logits_from(
            network, key, own, gaussian, sets, which, first_row + draws[0]
        )
        losses = jnp.where(draws < count, loss(outputs, y).astype("float32"), 0)
        return carry[0].at[rows].add(losses), carry[1] & jnp.isfinite(outputs).all()

    start = jnp.zeros(len(sets[-1].y), "float32"), jnp.array(True)
    return jax.lax.fori_loop(np.int32(0), (count + size - 1) // size, add_batch, start)


def _logits_from(
    network: RandomisedNetwork,
    key: jax.Array,
    counter: Any,
    gaussian: Gaussian,
    sets: Sequence[Dataset],
    which: Any,
    first_row: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A batch's rows of `sets[which]`, which wrap around, with their targets and drawn outputs."""

    def take(points: Dataset, positions: jax.Array) -> tuple[Any, Any, Any]:
        rows = positions % len(points.y)
        return rows, points.x[rows], points.y[rows]

    positions = first_row + jnp.arange(network.batch_size, dtype="int32")
    rows, x, y = jax.lax.switch(which, [functools.partial(take, z) for z in sets], positions)
    return rows, y, _batch_logits(network, key, counter, gaussian, x)


def _batch_logits(
    network: RandomisedNetwork, key: jax.Array, counter: Any, gaussian: Gaussian, x: Any
) -> jax.Array:
    key = jax.random.fold_in(jax.random.fold_in(key, counter[0]), counter[1])
    return network.logits(key, gaussian, x)


def _counter(draws: int) -> np.ndarray:
    """The number of earlier draws, in two words. The second has room to count on."""
    return np.array(divmod(draws, 2**31), np.uint32)


def _require_finite(finite: Any) -> None:
    if not finite:
        raise _checks.InputError(
            "with drawn weights the model gives a NaN or an infinity, or numbers too small for "
            "float32: rescale its inputs"
        )
