"""A trial with any law and any learner, from the whole sample."""

from typing import Any

import jax
import jax.numpy as jnp

from uc_jax._checks import InputError, first_line
from uc_jax.surrogate.learners import Learner, as_floats
from uc_jax.surrogate.model import fresh_point, true_error
from uc_jax.surrogate.setting import Setting
from uc_jax.surrogate.trials import Trials, error_rate, householder


def sample_shapes(setting: Setting) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    shape, dtype = (setting.m, setting.signal_dim + setting.noise_dim), jnp.result_type(float)
    return jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:1], dtype)


def is_traceable(learner: Learner, setting: Setting) -> bool:
    """Whether JAX can trace the learner. If not, a call with numbers shows whether it works."""
    if not callable(learner):
        raise InputError(f"learner must be a function of (x, y), such as min_norm, not {learner!r}")
    try:
        jax.eval_shape(lambda x, y: learner(x, y), *sample_shapes(setting))
    except Exception:
        return False
    return True


def weights_of(learner: Learner, x: Any, y: Any) -> jax.Array:
    try:
        # A GPU's default precision would blur the solution of an ill-conditioned problem.
        with jax.default_matmul_precision("highest"):
            w = as_floats(learner(x, y))
    except Exception as error:
        raise InputError(f"the learner fails to give weights, with {first_line(error)}") from error
    if w.shape != x.shape[1:]:
        raise InputError(f"the learner must give weights of shape {x.shape[1:]}, not {w.shape}")
    return w.astype(x.dtype)


@jax.default_matmul_precision("highest")
def measure(
    key: jax.Array,
    setting: Setting,
    x: jax.Array,
    y: jax.Array,
    w: jax.Array,
    reflected_points: jax.Array | None,
    *,
    symmetric: bool,
    test_points: int,
) -> Trials:
    """Measures weights that were learnt from `x, y = sample(key, setting)`."""
    m, is_noise = setting.m, jnp.arange(len(w)) >= setting.signal_dim
    signal, noise_weights = x[:, : setting.signal_dim], jnp.where(is_noise, w, 0)
    from_signal, from_noise = y * (signal @ w[: setting.signal_dim]), y * (x @ noise_weights)
    cross_terms = y * (x @ jnp.where(is_noise, y @ x, 0)) - x**2 @ is_noise.astype(x.dtype)
    fresh_x, fresh_y = fresh_point(key, setting)

    def error(from_noise: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(w).all(), error_rate(from_signal + from_noise, m), jnp.nan)

    reflected: Any = jnp.nan
    if reflected_points is not None:
        # (Q·A)·w2 = Q·(A·w2), so the reflected noise need not be formed.
        reflected = error(householder(from_noise, m, reflected_points))
    fields = (
        cross_terms[0],
        jnp.abs(cross_terms).max(),
        fresh_y @ (fresh_x @ noise_weights),
        (from_signal - from_noise).mean() if symmetric else jnp.nan,
        error(from_noise),
        true_error(w, setting, key=key, test_points=test_points),
        error(-from_noise) if symmetric else jnp.nan,
        reflected,
    )
    return Trials(*(jnp.asarray(field, jnp.float32) for field in fields))
