"""Generalization bounds in JAX, computed correctly and fast."""

import importlib
from types import ModuleType

from uc_jax._checks import InputError

__version__ = "0.2.0"

__all__ = [
    "InputError",
    "bounds",
    "data",
    "experiments",
    "figures",
    "losses",
    "measures",
    "networks",
    "pac_bayes",
    "runs",
    "study",
    "surrogate",
    "theory",
    "training",
]


def __getattr__(name: str) -> ModuleType:
    # Subpackages load on first use, so that a formula does not cost the import of matplotlib.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
