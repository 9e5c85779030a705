"""Results folders, weights files, and distributing runs over devices, shards and hosts."""

import lazy_loader

from uc_jax.storage.environment import describe_environment
from uc_jax.storage.formats import FORMAT_VERSION

__all__ = ["FORMAT_VERSION", "describe_environment", "load_weights"]

# Reading weights needs Flax, which most commands do not.
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"weights": ["load_weights"]})
