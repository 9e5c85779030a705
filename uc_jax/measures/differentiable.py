"""The three terms of Figure 4 as pure functions of a parameter tree, for use in a loss.

A `margin`, `n` or `data_radius` that is not positive raises an `InputError`, or gives NaN when it
is traced.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from uc_jax import _checks
from uc_jax._jax import separate_sums
from uc_jax.measures import terms
from uc_jax.measures.estimates import estimate_network
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params


def covering_term(
    params: Params,
    init_params: Params,
    *,
    margin: ArrayLike,
    n: ArrayLike,
    data_radius: ArrayLike = 1.0,
    apply_fn: ApplyFn | None = None,
    example: Any = None,
) -> jax.Array:
    r"""The leading factor of the covering-number margin bound.

    .. math::
        \frac{B}{\gamma\sqrt n} \prod_i s_i
        \left(\sum_i \left(\lVert\Delta_i\rVert_{2,1}/s_i\right)^{2/3}\right)^{3/2},

    with :math:`s_i = \lVert K_i\rVert_2` and :math:`\Delta_i = K_i - K^0_i`.

    Args:
        params: the trained tree, with kernels :math:`K_i`.
        init_params: the initial tree, with kernels :math:`K^0_i`.
        margin: the margin :math:`\gamma`.
        n: the number of training points.
        data_radius: the largest length :math:`B` of an input.
        apply_fn: the model's function, from which its layers are read (docs/graphs.md). Without
            it, `params` must be a chain of dense layers.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The term, in the broadcast shape of `margin`, `n` and `data_radius`. It drops constants
        and biases, so it is no bound on the error. It jits, vmaps and differentiates.

    References:
        Bartlett, Foster and Telgarsky, 2017, arXiv:1706.08498.

    Examples:
        >>> print(f"{covering_term([2 * jnp.eye(4)], [jnp.eye(4)], margin=1.0, n=100):.3f}")
        0.400
    """
    given: dict[str, Any] = {"data_radius": data_radius, "apply_fn": apply_fn, "example": example}
    return jnp.exp(log_covering_term(params, init_params, margin=margin, n=n, **given))


def pac_bayes_term(
    params: Params,
    init_params: Params,
    *,
    margin: ArrayLike,
    n: ArrayLike,
    data_radius: ArrayLike = 1.0,
    apply_fn: ApplyFn | None = None,
    example: Any = None,
) -> jax.Array:
    r"""The leading factor of the spectrally normalised PAC-Bayes margin bound.

    .. math::
        \frac{B L \sqrt h}{\gamma\sqrt n} \prod_i s_i
        \sqrt{\sum_i \lVert\Delta_i\rVert_F^2/s_i^2},

    with :math:`s_i = \lVert K_i\rVert_2` and :math:`\Delta_i = K_i - K^0_i`.
    There are :math:`L` layers, and the widest hidden one has :math:`h` units.

    Args:
        params: the trained tree, with kernels :math:`K_i`.
        init_params: the initial tree, with kernels :math:`K^0_i`.
        margin: the margin :math:`\gamma`.
        n: the number of training points.
        data_radius: the largest length :math:`B` of an input.
        apply_fn: the model's function, from which its layers are read (docs/graphs.md). Without
            it, `params` must be a chain of dense layers.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The term, in the broadcast shape of `margin`, `n` and `data_radius`. It drops constants
        and biases, so it is no bound on the error. It jits, vmaps and differentiates.

    References:
        Neyshabur, Bhojanapalli and Srebro, 2018, arXiv:1707.09564.
    """
    given: dict[str, Any] = {"data_radius": data_radius, "apply_fn": apply_fn, "example": example}
    return jnp.exp(log_pac_bayes_term(params, init_params, margin=margin, n=n, **given))


def rademacher_term(
    params: Params,
    init_params: Params,
    *,
    margin: ArrayLike,
    n: ArrayLike,
    data_radius: ArrayLike = 1.0,
    apply_fn: ApplyFn | None = None,
    example: Any = None,
) -> jax.Array:
    r"""The leading factor of the Rademacher bound for two-layer ReLU networks.

    .. math::
        \frac{B}{\gamma\sqrt n} \lVert K_2\rVert_F
        \left(\lVert K_1 - K^0_1\rVert_F + \lVert K^0_1\rVert_2\right)

    Args:
        params: the trained tree, with kernels :math:`K_i`.
        init_params: the initial tree, with kernels :math:`K^0_i`.
        margin: the margin :math:`\gamma`.
        n: the number of training points.
        data_radius: the largest length :math:`B` of an input.
        apply_fn: the model's function, from which its layers are read (docs/graphs.md). Without
            it, `params` must be a chain of dense layers.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The term, in the broadcast shape of `margin`, `n` and `data_radius`. It drops constants
        and biases, so it is no bound on the error. It jits, vmaps and differentiates.

    References:
        Neyshabur, Li, Bhojanapalli, LeCun and Srebro, 2019, arXiv:1805.12076.
    """
    given: dict[str, Any] = {"data_radius": data_radius, "apply_fn": apply_fn, "example": example}
    return jnp.exp(log_rademacher_term(params, init_params, margin=margin, n=n, **given))


@separate_sums()
def log_covering_term(
    params: Params,
    init_params: Params,
    *,
    margin: ArrayLike,
    n: ArrayLike,
    data_radius: ArrayLike = 1.0,
    apply_fn: ApplyFn | None = None,
    example: Any = None,
) -> jax.Array:
    r"""The natural logarithm of `covering_term`, finite where a deep network's overflows.

    Args:
        params: the trained tree, with kernels :math:`K_i`.
        init_params: the initial tree, with kernels :math:`K^0_i`.
        margin: the margin :math:`\gamma`.
        n: the number of training points.
        data_radius: the largest length :math:`B` of an input.
        apply_fn: the model's function, from which its layers are read (docs/graphs.md). Without
            it, `params` must be a chain of dense layers.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The logarithm, which jits, vmaps and differentiates.
    """
    net = estimate_network(params, init_params, apply_fn, example)
    size = terms.log_covering(net.log_gains, net.norms.distance_2_1)
    return size + _log_scale(margin, n, data_radius)


@separate_sums()
def log_pac_bayes_term(
    params: Params,
    init_params: Params,
    *,
    margin: ArrayLike,
    n: ArrayLike,
    data_radius: ArrayLike = 1.0,
    apply_fn: ApplyFn | None = None,
    example: Any = None,
) -> jax.Array:
    r"""The natural logarithm of `pac_bayes_term`, finite where a deep network's overflows.

    Args:
        params: the trained tree, with kernels :math:`K_i`.
        init_params: the initial tree, with kernels :math:`K^0_i`.
        margin: the margin :math:`\gamma`.
        n: the number of training points.
        data_radius: the largest length :math:`B` of an input.
        apply_fn: the model's function, from which its layers are read (docs/graphs.md). Without
            it, `params` must be a chain of dense layers.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The logarithm, which jits, vmaps and differentiates.
    """
    net = estimate_network(params, init_params, apply_fn, example)
    if not net.hidden:
        raise _checks.InputError("the PAC-Bayes term does not apply: there is no hidden layer")
    size = terms.log_pac_bayes(net.log_gains, net.norms.distance, max(net.hidden))
    return size + _log_scale(margin, n, data_radius)


@separate_sums()
def log_rademacher_term(
    params: Params,
    init_params: Params,
    *,
    margin: ArrayLike,
    n: ArrayLike,
    data_radius: ArrayLike = 1.0,
    apply_fn: ApplyFn | None = None,
    example: Any = None,
) -> jax.Array:
    r"""The natural logarithm of `rademacher_term`, finite where a deep network's overflows.

    Args:
        params: the trained tree, with kernels :math:`K_i`.
        init_params: the initial tree, with kernels :math:`K^0_i`.
        margin: the margin :math:`\gamma`.
        n: the number of training points.
        data_radius: the largest length :math:`B` of an input.
        apply_fn: the model's function, from which its layers are read (docs/graphs.md). Without
            it, `params` must be a chain of dense layers.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The logarithm, which jits, vmaps and differentiates.
    """
    norms = estimate_network(params, init_params, apply_fn, example, two_layers=True).norms
    if (layers := len(norms.spectral)) != 2:
        raise _checks.InputError(
            f"the Rademacher term does not apply: it is for two layers, not {layers}"
        )
    size = terms.log_rademacher(norms.frobenius, norms.distance, norms.init_spectral[0])
    return size + _log_scale(margin, n, data_radius)


def _log_scale(margin: ArrayLike, n: ArrayLike, data_radius: ArrayLike) -> jax.Array:
    """ln(B/(γ√n))."""
    arguments = {"data_radius": data_radius, "margin": margin, "n": n}
    logs = jnp.broadcast_arrays(*(_log_positive(*item) for item in arguments.items()))
    return logs[0] - logs[1] - logs[2] / 2


def _log_positive(name: str, value: ArrayLike) -> jax.Array:
    if isinstance(value, jax.core.Tracer):
        number = jnp.asarray(value, float)
        return jnp.log(jnp.where((number > 0) & jnp.isfinite(number), number, jnp.nan))
    concrete = np.asarray(value, float)
    for extreme in concrete.min(), concrete.max():
        _checks.real(name, float(extreme), 0)
    return jnp.asarray(np.log(concrete), float)
