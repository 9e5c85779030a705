"""Takes arrays off a user's mesh, so that no operation needs a rule for their sharding."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uc_jax._jax import Arguments, Result, is_outermost
from uc_jax._tracing import is_stream


def unsharded(tree: Any) -> Any:
    """The tree with its sharded arrays in host memory or, if traced, whole on each device."""
    # Mapping would copy a module, and sort a dict.
    leaves = jax.tree.leaves(tree, is_leaf=is_stream)
    return jax.tree.map(_whole, tree, is_leaf=is_stream) if any(map(_is_sharded, leaves)) else tree


def on_one_device(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function to take `unsharded` arguments, and to leave any `jax.set_mesh`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Result:
        args, kwargs = tuple(map(unsharded, args)), {x: unsharded(z) for x, z in kwargs.items()}
        if (mesh := jax.sharding.get_abstract_mesh()).empty or not is_outermost():
            return function(*args, **kwargs)
        # The axes stay, since the model may name them. jaxlib 0.10.2 cannot partition Philox.
        device = np.array(jax.local_devices()[:1]).reshape([1] * len(mesh.axis_names))
        with jax.set_mesh(Mesh(device, mesh.axis_names, mesh.axis_types)):
            return unsharded(function(*args, **kwargs))

    return call


def _is_sharded(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer):
        return any(jax.typeof(leaf).sharding.spec)
    return isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)


def _whole(leaf: Any) -> Any:
    if not _is_sharded(leaf):
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        mesh = jax.typeof(leaf).sharding.mesh
        return jax.sharding.reshard(leaf, NamedSharding(mesh, PartitionSpec()))
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        words: Any = np.asarray(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    return np.asarray(leaf)
