from uc_jax.storage.environment import describe_environment
from uc_jax.storage.formats import FORMAT_VERSION

from .weights import load_weights

__all__ = ["FORMAT_VERSION", "describe_environment", "load_weights"]
