from .environment import describe_environment
from .folder import FORMAT_VERSION
from .weights import load_weights

__all__ = ["FORMAT_VERSION", "describe_environment", "load_weights"]
