"""The type of a loss with an upper limit, and the checks of its values."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import float64, jit_by_jaxpr, separate_sums
from uc_jax._tracing import host_only

Targets = Literal["classes", "values", "labels", "tokens"]

# A limit such as 0.1 is larger in float32. So much, relative to the limits, counts as rounding.
_ROUNDING = 2.0**-21
_OUTPUTS_AT_ONCE = 2**24


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss with an upper limit. It is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        function: `function(outputs, target)` is one example's loss, a scalar. It is written in
            JAX, and `outputs` is a vector.
        upper: a limit that the loss never exceeds, fixed before any data is seen. A loss that
            passes it, or is NaN, is an error.
        name: what results call it.
        lower: a limit that it is never below, if one is known. Only the randomised predictor's
            certificate needs one.
        targets: what `function` takes as a target. "classes": the class's index, from 0, with a
            logit for each class. "values": a real number or a vector, as given. "labels": a vector
            of 0s and 1s. If None, it is inferred from the data and the function. "tokens" is for
            `next_token` alone.
        is_zero_one: declares that its only values are 0 and 1, so that a hold-out gets the exact
            binomial limit.
        is_balanced: whether its mean is taken in each class, and then over the classes.
        words: what a headline calls it. By default its name, with "loss" if that lacks a noun.
        arguments: those that a built-in loss was made with, as pairs of a name and a value.

    Examples:
        >>> def shortfall(outputs, target):
        ...     return jnp.clip(target - outputs[0], 0, 5)
        >>> loss = Loss(shortfall, 5.0, "shortfall", targets="values")
        >>> loss(jnp.array([[1.0], [4.0], [0.0]]), jnp.array([3.0, 3.0, 9.0])).tolist()
        [2.0, 0.0, 5.0]
    """

    function: Callable[[jax.Array, jax.Array], jax.Array] = dataclasses.field(repr=False)
    upper: float
    name: str
    lower: float | None = None
    targets: Targets | None = None
    _: dataclasses.KW_ONLY
    is_zero_one: bool = dataclasses.field(default=False, repr=False)
    is_balanced: bool = dataclasses.field(default=False, repr=False)
    words: str = dataclasses.field(default="", repr=False)
    arguments: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError("a Loss takes function(outputs, target), its upper limit and a name")
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise InputError(f"a loss's name must be one line of text, not {self.name!r}")
        # The log loss has no limit until the number of classes is known.
        if not (self.arguments and self.upper == math.inf):
            _checks.assign(self, upper=_checks.real("a loss's upper", self.upper, -math.inf))
        if (lower := 0.0 if self.is_zero_one and self.lower is None else self.lower) is not None:
            _checks.assign(self, lower=_checks.real("a loss's lower", lower, -math.inf, self.upper))
        if self.targets is not None:
            _checks.one_of("a loss's targets", self.targets, get_args(Targets))
        if (self.is_zero_one or self.is_balanced) and (self.lower, self.upper) != (0, 1):
            raise InputError("a 0-1 loss has the limits lower=0 and upper=1")
        if self.is_balanced and not (self.is_zero_one and self.targets == "classes"):
            raise InputError('a balanced loss needs is_zero_one=True and targets="classes"')
        has_noun = re.search("loss|error|score|cost|risk|rate", self.name, re.IGNORECASE)
        _checks.assign(self, words=self.words or self.name + " loss" * (not has_noun))

    @property
    def cap(self) -> float | None:
        """The cap on :math:`|y - f(x)|` of `absolute_error` and `squared_error`, else None."""
        return dict(self.arguments).get("cap")

    @separate_sums()
    def __call__(self, outputs: Any, targets: Any) -> jax.Array:
        """Computes each example's loss. It can be traced, and does not check the limits.

        Args:
            outputs: the model's, of shape (points, outputs).
            targets: of shape (points, ...).

        Returns:
            The losses, of shape (points,).
        """
        values = jax.vmap(self.function)(outputs, targets)
        if not isinstance(values, jax.Array) or values.size != len(outputs):
            found = f"shape {values.shape[1:]}" if hasattr(values, "shape") else "several"
            raise InputError(f"the loss {self.name} must give one number an example, not {found}")
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        return values.reshape(len(outputs)).astype(values.dtype if is_float else "float32")

    @host_only("the loss itself")
    def evaluate(self, outputs: Any, targets: Any) -> np.ndarray:
        """Computes each example's loss in float64, as a certificate needs it.

        Args:
            outputs: the model's, of shape (points, outputs).
            targets: of shape (points, ...).

        Returns:
            The losses, of shape (points,), after `checked`.
        """

        def in_float64(z: jax.Array, y: jax.Array) -> jax.Array:
            is_index = self.targets in ("classes", None) and jnp.issubdtype(y.dtype, jnp.integer)
            # A user's function may hold float32 arrays.
            with jax.numpy_dtype_promotion("standard"):
                return self(z.astype("float64"), y if is_index else y.astype("float64"))

        rows = max(_OUTPUTS_AT_ONCE // math.prod(outputs.shape[1:]), 1)
        with float64():
            compiled = jit_by_jaxpr(in_float64)
            batches = (slice(start, start + rows) for start in range(0, len(outputs), rows))
            parts = [np.asarray(compiled(outputs[batch], targets[batch])) for batch in batches]
        return self.checked(np.concatenate(parts))

    def checked(self, values: Any) -> np.ndarray:
        """Checks that losses keep to what is declared.

        Args:
            values: of this loss, in any shape.

        Returns:
            The values in float64. One that only rounding took past a limit is that limit.

        Raises:
            InputError: if one is NaN or infinite, or passes a limit.
        """
        found = np.asarray(values, np.float64)
        lower = -math.inf if self.lower is None else self.lower
        slack = _ROUNDING * max(abs(self.upper), abs(self.lower or 0))
        for is_wrong, remedy in [
            (~np.isfinite(found), "it must be finite for every output and target"),
            (found > self.upper + slack, f"cap it at its upper limit, {self.upper:g}"),
            (found < lower - slack, f"that is below its lower limit, {lower:g}"),
            (self.is_zero_one & (found != 0) & (found != 1), "it is declared to be 0 or 1"),
        ]:
            if is_wrong.any():
                value = f"{found[is_wrong][0]:.8g}".replace("nan", "NaN")
                raise InputError(f"the loss {self.name} is {value} on a point: {remedy}")
        return np.clip(found, lower, self.upper)
