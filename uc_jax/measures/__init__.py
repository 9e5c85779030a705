"""Numbers read from a trained network. `bounds.report` computes any of them, and your own."""

from uc_jax.measures.catalogue import ALL, DEFAULT, ON_REQUEST
from uc_jax.measures.context import Context
from uc_jax.measures.jiang import JIANG
from uc_jax.measures.measure import Measure, NotApplicable, PerLayer, Value

__all__ = [
    "ALL",
    "DEFAULT",
    "JIANG",
    "ON_REQUEST",
    "Context",
    "Measure",
    "NotApplicable",
    "PerLayer",
    "Value",
]
