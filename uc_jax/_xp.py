"""The functions of `jax.numpy` and `jax.scipy.special`, leaving arrays on the host where they are.

A formula that is written with them is traced like any JAX code. A call whose arrays are all on the
host goes to the function of the same name in NumPy or SciPy, and compiles nothing. So an imported
model's shapes stay concrete under `jit`, and a graph is evaluated at a single point, such as 0,
in float64 and at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    modules = (jnp, np) if hasattr(jnp, name) else (jax.scipy.special, scipy.special)
    on_device, on_host = (getattr(module, name) for module in modules)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_jax = any(isinstance(x, jax.Array) for x in jax.tree.leaves(args))
        return (on_device if is_jax else on_host)(*args, **kwargs)

    return call
