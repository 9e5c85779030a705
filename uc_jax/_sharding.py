"""Takes arrays off a user's mesh, and spreads points over the local devices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uc_jax._jax import Arguments, Result, is_outermost, jit_by_jaxpr
from uc_jax._tracing import is_stream


@dataclasses.dataclass(frozen=True)
class Spread:
    """Runs a batch on each of the first few local devices, all in one program.

    Each device computes what a single one would for that batch, and they exchange nothing. With one
    device, no mesh is involved, and the work goes to JAX's default device.
    """

    devices: int = 1

    @classmethod
    def available(cls) -> Self:
        """All local devices, unless the caller has chosen where to compute.

        A user does that with a mesh or a default device, and a grid does it for each of its runs.
        """
        is_chosen = jax.config.values["jax_default_device"] is not None
        if is_chosen or not jax.sharding.get_abstract_mesh().empty or not is_outermost():
            return cls()
        return cls(jax.local_device_count())

    def over(self, batches: Iterable[Any]) -> tuple["Spread", Iterator[Any]]:
        """The devices for these pytrees of equal shapes, and the `rows` of each call.

        The last call is filled up with its last batch. Fewer batches than devices stay on one
        device, and so do batches that are on one already.
        """
        first = list(itertools.islice(batches := iter(batches), self.devices))
        batches = itertools.chain(first, batches)
        is_placed = any(isinstance(x, jax.Array) for x in jax.tree.leaves(first))
        if len(first) < max(self.devices, 2) or is_placed:
            return Spread(), batches

        def joined(*parts: np.ndarray) -> jax.Array:
            shape = self.devices * len(parts[0]), *parts[0].shape[1:]
            placed = jax.device_put([*parts, *parts[-1:] * (self.devices - len(parts))], devices)
            return jax.make_array_from_single_device_arrays(shape, sharding, placed)

        sharding, devices = self._sharding("points"), jax.local_devices()[: self.devices]
        groups = iter(lambda: list(itertools.islice(batches, self.devices)), [])
        return self, (jax.tree.map(joined, *group) for group in groups)

    def jit(self, function: Callable[..., Result], *, brief: bool = False) -> Callable[..., Result]:
        """`jit_by_jaxpr` for `function(shared, rows)`, of two pytrees.

        Each device gets all of `shared`, and its part of the first axis of `rows`. Their results
        are joined along the first axis.
        """
        if self.devices == 1:
            return jit_by_jaxpr(function, brief=brief)
        whole, split = self._sharding(), self._sharding("points")
        specs: Any = {"in_specs": (whole.spec, split.spec), "out_specs": split.spec}
        # A user's loops do not declare which of their values vary between devices.
        mapped = jax.shard_map(function, mesh=whole.mesh, check_vma=False, **specs)
        return jit_by_jaxpr(mapped, self.shared, brief=brief)

    def shared(self, tree: Any) -> Any:
        """The arrays, whole on each device. Place them once, and not in each call."""
        if self.devices == 1:
            return jax.device_put(tree)
        # CPU devices all read one copy, if it comes from NumPy.
        on_host = jax.default_backend() == "cpu"
        return jax.device_put(jax.tree.map(_on_host, tree) if on_host else tree, self._sharding())

    def like_shared(self, tree: Any) -> Any:
        """The shapes of `shared(tree)`, for `compile_ahead`. No array is moved, or waited for."""
        sharding = self._sharding() if self.devices > 1 else None
        types = jax.tree.map(jax.typeof, tree)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types
        )

    def rows(self, tree: Any) -> Any:
        """The arrays, with an equal part of their first axis on each device."""
        return jax.device_put(tree, self._sharding("points") if self.devices > 1 else None)

    def _sharding(self, *axes: str) -> NamedSharding:
        mesh = Mesh(np.array(jax.local_devices()[: self.devices]), ("points",))
        return NamedSharding(mesh, PartitionSpec(*axes))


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
    return _on_host(leaf)


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        words: Any = np.asarray(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
    return np.asarray(leaf)
