"""Many trials of the surrogate model, in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks, _jax
from uc_jax._jax import fresh_traces, jit, jit_by_jaxpr
from uc_jax._sharding import on_one_device
from uc_jax._tracing import is_traced
from uc_jax.surrogate.direct import choose_tiling, direct_trial
from uc_jax.surrogate.distributions import NOISES, is_symmetric
from uc_jax.surrogate.exact import exact_trial
from uc_jax.surrogate.general import is_traceable, measure, weights_of
from uc_jax.surrogate.learners import Learner, logistic, min_norm, one_step
from uc_jax.surrogate.model import (
    MAX_TEST_POINTS,
    MAX_TRIAL_ENTRIES,
    TEST_BLOCK,
    default_points,
    sample,
)
from uc_jax.surrogate.setting import Setting, departure, papers_law, require_single
from uc_jax.surrogate.trials import Scalars, Trials, trial_key

SAMPLERS = ("auto", "direct", "exact")
MAX_TRIALS = 10**8

# Matrix entries drawn at once. On a CPU a larger chunk runs no faster, and compiles more slowly.
_CPU_ENTRIES = 2**14
# Accelerator memory per entry: the noise, its random bits and their products, plus headroom.
_BYTES_AN_ENTRY, _MAX_ENTRIES = 64, 2**30


def choose_sampler(setting: Setting, sampler: str = "auto", learner: Learner = one_step) -> str:
    r"""Resolves which sampler `simulate` uses, and checks that one trial fits in memory.

    Args:
        setting: Parameters of the model, with sample size :math:`m` and noise dimension :math:`D`.
        sampler: `"direct"`, `"exact"` or `"auto"`. The last is `"direct"` if :math:`mD \le 10^5`,
            or if :math:`mD \le 10^6` and :math:`D \le 10m`, where the exact sampler would save
            little. It is `"exact"` otherwise, for the paper's law and learner.
        learner: The function that trains.

    Returns:
        `"direct"` or `"exact"`.

    Raises:
        InputError: If the name is unknown, the exact sampler is asked for another law or learner,
            or one trial would need a matrix of more than :math:`2^{27}` entries.
            `sample_margins` needs no matrix.

    Examples:
        >>> choose_sampler(Setting(m=100, noise_dim=10**5))
        'exact'
    """
    if _checks.one_of("sampler", sampler, SAMPLERS) == "exact":
        papers_law(setting, "the exact sampler")
        if learner is not one_step:
            raise _checks.InputError(
                "the exact sampler holds only for the learner one_step: use the direct sampler"
            )
    is_papers = _is_papers(setting, learner)
    if sampler == "auto":
        most = 10**6 if setting.noise_dim <= 10 * setting.m else 10**5
        sampler = "exact" if is_papers and setting.m * setting.noise_dim > most else "direct"
    instead = "the exact sampler" if sampler == "direct" else "surrogate.sample_margins"
    _checks.at_most(
        f"the {sampler} sampler's matrix size at m = {setting.m} and D = {setting.noise_dim}",
        _entries(setting, sampler),
        MAX_TRIAL_ENTRIES,
        f": use {instead}" if is_papers else ": lower m or D",
    )
    return sampler


@on_one_device
def simulate(
    key: jax.Array,
    setting: Setting,
    *,
    trials: int,
    learner: Learner = one_step,
    sampler: str = "auto",
    delta: float = 0.05,
    test_points: int = 1024,
) -> Trials:
    r"""Runs independent trials, each of which draws a sample, trains and measures the classifier.

    Trials are vmapped in chunks, so only the results take more memory as their number grows. For a
    given setting and sampler, the draws of a trial depend only on `key` and its index. So with
    one key and the direct sampler, different learners see the same samples. The setting may be
    traced, and then the sampler is the direct one.

    Args:
        key: A JAX random key.
        setting: Parameters of the model. `Setting` defines the symbols.
        trials: Number of trials, from 1 to 1e8.
        learner: Any function of a sample `(x, y)` that gives weights of shape `(K + D,)`. One that
            JAX cannot trace, such as a NumPy function, is called for each trial with NumPy arrays.
        sampler: `"direct"` draws the inputs, in :math:`O(mD)` time per trial, and trains on them.
            `"exact"`, for the paper's law and learner, draws the noise's Gram matrix, which gives
            results with the same distribution in :math:`O(m \min(m, D))` time. `"auto"` leaves the
            choice to `choose_sampler`.
        delta: Failure probability in (0, 0.5), which selects the reflected sample. See `reflect`.
        test_points: Number of fresh points that each trial counts its test error on, if the noise
            is not Gaussian.

    Returns:
        A `Trials`, whose fields have shape `(trials,)`.

    Raises:
        InputError: If an argument is out of range, the learner fails or gives another shape, or
            `choose_sampler` refuses.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, 2026, section 4.

    Examples:
        >>> setting = Setting(m=100, noise_dim=10**8, k1=5, k2_squared=9)
        >>> result = simulate(jax.random.key(0), setting, trials=50, sampler="exact")
        >>> print(f"{result.negated_error.mean():.2f} {result.reflected_error.mean():.2f}")
        0.00 0.12
    """
    trials = _checks.whole("trials", trials, 1, MAX_TRIALS)
    test_points = _checks.whole("test_points", test_points, 1, MAX_TEST_POINTS)
    sampler = choose_sampler(setting, sampler, learner)
    if not _is_papers(setting, learner):
        return _simulate_any(key, setting, trials, learner, delta, test_points)
    # JAX may have made arrays of the setting's numbers.
    setting = dataclasses.replace(setting)
    trial: Callable[..., Trials]
    shape: tuple[Any, int]
    if sampler == "direct":
        tiling = choose_tiling(setting.m, setting.noise_dim, trials, setting.signal_dim)
        trial, shape = direct_trial, (tiling, setting.signal_dim)
        held = tiling.tiles * tiling.rows * (tiling.columns + setting.signal_dim)
    else:
        trial, shape = exact_trial, (setting.m, min(setting.m, setting.noise_dim))
        held = _entries(setting, "exact")
    return _run(key, Scalars.of(setting, delta), trial, shape, trials, _chunks(trials, held))


def _is_papers(setting: Setting, learner: Learner) -> bool:
    require_single(setting)
    return learner is one_step and not is_traced(setting) and not departure(setting)


def _simulate_any(
    key: jax.Array, setting: Setting, trials: int, learner: Learner, delta: float, test_points: int
) -> Trials:
    points = default_points(setting, delta) if setting.is_gaussian else None
    symmetric = is_symmetric(setting.noise)
    measured = functools.partial(measure, symmetric=symmetric, test_points=test_points)

    if not is_traceable(learner, setting):
        if not _jax.is_outermost():
            raise _checks.InputError("this learner runs on the host: call simulate outside of jit")
        draw, measured_once, rows = jit_by_jaxpr(sample), jit_by_jaxpr(measured), []
        for own in (trial_key(key, jnp.uint32(index)) for index in range(trials)):
            x, y = draw(own, setting)
            w = weights_of(learner, np.array(x), np.array(y))
            rows.append(jax.device_get(measured_once(own, setting, x, y, w, points)))
        return Trials(*jnp.asarray(np.transpose(rows)))

    # A learner holds copies of the sample, perhaps in float64, and may hold its Gram matrix.
    held = 2 * _entries(setting, "direct") + setting.m**2 + TEST_BLOCK * (not setting.is_gaussian)

    def run(key: jax.Array, setting: Setting, points: Any) -> Trials:
        def one(own: jax.Array) -> Trials:
            x, y = sample(own, setting)
            return measured(own, setting, x, y, weights_of(learner, x, y), points)

        return _map_trials(one, key, trials, _chunks(trials, held))

    # JAX may hold traces of a user's functions from before an edit.
    if setting.noise not in NOISES.values():
        run = fresh_traces()(run)
    elif learner not in (one_step, min_norm, logistic):
        learner = fresh_traces()(learner)
    return jit_by_jaxpr(run)(key, setting, points)


def _chunks(trials: int, entries_a_trial: int) -> int:
    memory = _jax.accelerator_bytes()
    room = min(memory // _BYTES_AN_ENTRY, _MAX_ENTRIES) if memory else _CPU_ENTRIES
    return -(-trials // max(1, room // entries_a_trial))


def _entries(setting: Setting, sampler: str) -> int:
    if sampler == "direct":
        return setting.m * (setting.noise_dim + setting.signal_dim)
    return setting.m * min(setting.m, setting.noise_dim)


@jit("trial", "shape", "trials", "chunks")
def _run(
    key: jax.Array,
    scalars: Scalars,
    trial: Callable[..., Trials],
    shape: tuple[Any, int],
    trials: int,
    chunks: int,
) -> Trials:
    return _map_trials(lambda own: trial(own, scalars, *shape), key, trials, chunks)


def _map_trials(
    trial: Callable[[jax.Array], Trials], key: jax.Array, trials: int, chunks: int
) -> Trials:
    def one(index: jax.Array) -> Trials:
        return trial(trial_key(key, index))

    if chunks == trials:
        # Under a vmap of one, XLA draws the noise twice: once with the batch axis, once without.
        return jax.lax.map(one, jnp.arange(trials, dtype=jnp.uint32))
    # The last chunk is padded with extra trials, which is cheaper than compiling a shorter one.
    indices = jnp.arange(chunks * -(-trials // chunks), dtype=jnp.uint32).reshape(chunks, -1)
    return jax.tree.map(lambda field: field.ravel()[:trials], jax.lax.map(jax.vmap(one), indices))
