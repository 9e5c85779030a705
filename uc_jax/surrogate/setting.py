"""The parameters of the surrogate model."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._tracing import is_traced
from uc_jax.surrogate.distributions import Noise, require_standardised

MAX_M = 10**8
# The margins' relative spread is about 1/√D, which float32 resolves poorly at larger D.
MAX_NOISE_DIM = 10**10
MAX_SIGNAL_DIM = 10**4
# The pytree's leaves and their ranges. A range that starts at 0 includes it.
_LEAVES = {"k1": (1e-6, 1e6), "k2_squared": (1e-12, 1e12), "label_noise": (0, 1), "decay": (0, 100)}
_STATIC = "m", "noise_dim", "signal_dim", "noise"


@dataclasses.dataclass(frozen=True)
class Setting:
    r"""The law of the surrogate model's points, a signal plus noise. The defaults are the paper's.

    A point has a uniform true label :math:`y = \pm 1` and the input

    .. math::
        x = (k_1 y u, \xi), \qquad u = (1, \dots, 1) / \sqrt{K m} \in \mathbb{R}^K,
        \qquad \xi_j = \sqrt{s_j} \, z_j, \quad j = 1, \dots, D.

    The :math:`z_j` are independent draws of `noise`, and the variances
    :math:`s_j \propto j^{-\text{decay}}` add up to :math:`k_2^2`. The label that is seen, in
    training and in testing, is :math:`-y` with probability `label_noise`. The margin of a point is
    that label times :math:`w \cdot x`.

    It is a pytree whose leaves are `k1`, `k2_squared`, `label_noise` and `decay`. They may be
    traced, and are then not checked. Arrays are broadcast together, which makes a batch of settings
    for `jax.vmap`. A setting of plain numbers is hashable.

    Attributes:
        m: Sample size, from 1 to 1e8.
        noise_dim: Dimension :math:`D` of the noise, from 1 to 1e10.
        k1: Scale :math:`k_1` of the signal, in (1e-6, 1e6). For the paper's learner, the signal
            adds :math:`k_1^2` to every margin.
        k2_squared: Expected squared norm :math:`k_2^2` of the noise, in (1e-12, 1e12).
        signal_dim: Dimension :math:`K` of the signal, from 1 to 1e4. The margins do not depend on
            it.
        label_noise: Probability that a label is flipped, in [0, 1).
        decay: Exponent of the noise's spectrum, in [0, 100). At 0 the noise is isotropic.
        noise: `noise(key, shape)` draws independent entries with mean 0 and variance 1, in JAX.
            Only `jax.random.normal` itself counts as Gaussian. `NOISES` has some others.

    Raises:
        InputError: If a parameter is out of range, or draws of `noise` show another mean or
            variance.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, 2026, section 4.
    """

    m: int = 100
    noise_dim: int = 1000
    k1: float = 2.0
    k2_squared: float = 32.0
    signal_dim: int = 10
    label_noise: float = 0.0
    decay: float = 0.0
    noise: Noise = jax.random.normal

    def __post_init__(self) -> None:
        _checks.assign(
            self,
            m=_checks.whole("m", self.m, 1, MAX_M),
            noise_dim=_checks.whole("noise_dim", self.noise_dim, 1, MAX_NOISE_DIM),
            signal_dim=_checks.whole("signal_dim", self.signal_dim, 1, MAX_SIGNAL_DIM),
            **_checked_leaves(self),
        )
        require_standardised(self.noise)

    @property
    def is_gaussian(self) -> bool:
        """Whether `noise` is `jax.random.normal`."""
        return self.noise is jax.random.normal

    @property
    def noise_ratio(self) -> float:
        r"""The noise-to-signal ratio :math:`r = (k_2 / k_1)^4`.

        For the paper's law and learner and large :math:`D`, the uniform-convergence gap is about
        :math:`\min(1, r)`.
        """
        return (self.k2_squared / self.k1**2) ** 2

    @property
    def threshold(self) -> float:
        r"""The normalised signal margin :math:`\lambda = k_1^2 D / (k_2^2 \sqrt{m})`.

        For the paper's law and learner the test error is :math:`\Phi(-\lambda / \sqrt{V})`, where
        :math:`\Phi` is the standard normal CDF and :math:`V \sim \chi^2_D` is a function of the
        training sample.
        """
        return self.k1**2 * self.noise_dim / (self.k2_squared * math.sqrt(self.m))


def require_single(setting: Setting) -> None:
    if any(map(np.ndim, jax.tree.leaves(setting))):
        raise _checks.InputError("this is a batch of settings: map over it with jax.vmap")


def departure(setting: Setting) -> str:
    """How an untraced setting's law differs from the paper's, or "" if it does not."""
    changed = [
        f"{x}={getattr(setting, x):g}" for x in ("label_noise", "decay") if getattr(setting, x)
    ]
    return " and ".join(changed + ["noise that is not Gaussian"] * (not setting.is_gaussian))


def papers_law(setting: Setting, user: str) -> Setting:
    """The setting in Python floats, for a `user` that holds only for the paper's law."""
    require_single(setting)
    if is_traced(setting):
        raise _checks.InputError(f"{user} runs on the host, and cannot take a traced setting")
    if changed := departure(setting):
        raise _checks.InputError(
            f"{user} holds only for the paper's law, not with {changed}: "
            "use simulate with the direct sampler"
        )
    return dataclasses.replace(setting)


def _checked_leaves(setting: Setting) -> dict[str, Any]:
    def checked(name: str, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return value
        low, high = _LEAVES[name]
        if np.ndim(value):
            entries = [checked(name, entry) for entry in np.ravel(value).tolist()]
            return np.reshape(entries, np.shape(value))
        return _checks.real(name, value, low, high, allow_low=not low)

    leaves = {name: checked(name, getattr(setting, name)) for name in _LEAVES}
    shapes = [np.shape(leaf) for leaf in leaves.values()]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        names = ", ".join(_LEAVES)
        raise _checks.InputError(f"the shapes of {names} must broadcast, not {shapes}") from None
    broadcast = jnp.broadcast_to if is_traced(leaves) else np.broadcast_to
    return {name: broadcast(leaf, shape) for name, leaf in leaves.items()} if shape else leaves


def _unflatten(static: tuple[Any, ...], leaves: Any) -> Setting:
    """Skips the checks, since JAX puts gradients, axes and placeholders in the leaves."""
    setting = object.__new__(Setting)
    _checks.assign(setting, **dict(zip((*_STATIC, *_LEAVES), (*static, *leaves), strict=True)))
    return setting


jax.tree_util.register_pytree_with_keys(
    Setting,
    lambda setting: (
        [(jax.tree_util.GetAttrKey(name), getattr(setting, name)) for name in _LEAVES],
        tuple(getattr(setting, name) for name in _STATIC),
    ),
    _unflatten,
)
