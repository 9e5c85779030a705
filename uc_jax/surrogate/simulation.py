"""Many trials of the surrogate model, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from uc_jax import _checks, _jax
from uc_jax._jax import jit
from uc_jax._sharding import on_one_device
from uc_jax.surrogate.direct import choose_tiling, direct_trial
from uc_jax.surrogate.exact import exact_trial
from uc_jax.surrogate.setting import Setting
from uc_jax.surrogate.trials import Scalars, Trials, trial_key

SAMPLERS = ("auto", "direct", "exact")
MAX_TRIAL_ENTRIES = 2**27
MAX_TRIALS = 10**8

# Matrix entries drawn at once. On a CPU a larger chunk runs no faster, and compiles more slowly.
_CPU_ENTRIES = 2**14
# Accelerator memory per entry: the noise, its random bits and their products, plus headroom.
_BYTES_AN_ENTRY, _MAX_ENTRIES = 64, 2**30


def choose_sampler(setting: Setting, sampler: str = "auto") -> str:
    r"""Resolves which sampler `simulate` uses, and checks that one trial fits in memory.

    Args:
        setting: Parameters of the model, with sample size :math:`m` and noise dimension :math:`D`.
        sampler: `"direct"`, `"exact"` or `"auto"`. The last is `"direct"` if :math:`mD \le 10^5`,
            or if :math:`mD \le 10^6` and :math:`D \le 10m`, where the exact sampler would save
            little. It is `"exact"` otherwise.

    Returns:
        `"direct"` or `"exact"`.

    Raises:
        InputError: If the name is unknown, or one trial would need a matrix of more than
            :math:`2^{27}` entries. `sample_margins` needs no matrix.

    Examples:
        >>> choose_sampler(Setting(m=100, noise_dim=10**5))
        'exact'
    """
    if _checks.one_of("sampler", sampler, SAMPLERS) == "auto":
        most = 10**6 if setting.noise_dim <= 10 * setting.m else 10**5
        sampler = "direct" if setting.m * setting.noise_dim <= most else "exact"
    instead = "the exact sampler" if sampler == "direct" else "surrogate.sample_margins"
    _checks.at_most(
        f"the {sampler} sampler's matrix size at m = {setting.m} and D = {setting.noise_dim}",
        _entries(setting, sampler),
        MAX_TRIAL_ENTRIES,
        f": use {instead}",
    )
    return sampler


@on_one_device
def simulate(
    key: jax.Array, setting: Setting, *, trials: int, sampler: str = "auto", delta: float = 0.05
) -> Trials:
    r"""Runs independent trials, each of which draws a sample, trains and measures the classifier.

    Trials are vmapped in chunks, so only the results take more memory as their number grows. For a
    given setting and sampler, the draws of a trial depend only on `key` and its index.

    Args:
        key: A JAX random key.
        setting: Parameters of the model. `Setting` defines the symbols.
        trials: Number of trials, from 1 to 1e8.
        sampler: `"direct"` draws the inputs and takes the gradient step, in :math:`O(mD)` time per
            trial. `"exact"` draws the noise's Gram matrix, which gives results with the same
            distribution in :math:`O(m \min(m, D))` time. `"auto"` leaves the choice to
            `choose_sampler`.
        delta: Failure probability in (0, 0.5), which selects the reflected sample. See
            `reflected_points`.

    Returns:
        A `Trials`, whose fields have shape `(trials,)`.

    Raises:
        InputError: If an argument is out of range, or one trial would need a matrix of more than
            :math:`2^{27}` entries.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, 2026, section 4.

    Examples:
        >>> setting = Setting(m=100, noise_dim=10**8, k1=5, k2_squared=9)
        >>> result = simulate(jax.random.key(0), setting, trials=50, sampler="exact")
        >>> print(f"{result.negated_error.mean():.2f} {result.reflected_error.mean():.2f}")
        0.00 0.12
    """
    trials = _checks.whole("trials", trials, 1, MAX_TRIALS)
    trial: Callable[..., Trials]
    shape: tuple[Any, int]
    if choose_sampler(setting, sampler) == "direct":
        tiling = choose_tiling(setting.m, setting.noise_dim, trials, setting.signal_dim)
        trial, shape = direct_trial, (tiling, setting.signal_dim)
        held = tiling.tiles * tiling.rows * (tiling.columns + setting.signal_dim)
    else:
        trial, shape = exact_trial, (setting.m, min(setting.m, setting.noise_dim))
        held = _entries(setting, "exact")
    memory = _jax.accelerator_bytes()
    room = min(memory // _BYTES_AN_ENTRY, _MAX_ENTRIES) if memory else _CPU_ENTRIES
    chunks = -(-trials // max(1, room // held))
    return _run(key, Scalars.of(setting, delta), trial, shape, trials, chunks)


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
    def one(index: jax.Array) -> Trials:
        return trial(trial_key(key, index), scalars, *shape)

    if chunks == trials:
        # Under a vmap of one, XLA draws the noise twice: once with the batch axis, once without.
        return jax.lax.map(one, jnp.arange(trials, dtype=jnp.uint32))
    # The last chunk is padded with extra trials, which is cheaper than compiling a shorter one.
    indices = jnp.arange(chunks * -(-trials // chunks), dtype=jnp.uint32).reshape(chunks, -1)
    return jax.tree.map(lambda field: field.ravel()[:trials], jax.lax.map(jax.vmap(one), indices))
