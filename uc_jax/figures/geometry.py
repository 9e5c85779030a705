"""The figures of the loss's geometry, each drawn from the `details` of a measure's value."""

from collections.abc import Callable

import pandas as pd
from matplotlib.figure import Figure

from uc_jax.bounds import Report


def details_of(report: Report) -> dict[str, pd.DataFrame]:
    """The table behind each measure of `DRAWERS` that has one."""
    found = {name: getattr(report.results.get(name), "details", None) for name in DRAWERS}
    return {name: details for name, details in found.items() if details is not None}


# Each function has the name of its measure, which is also that of its files.
_DRAWERS: list[Callable[[Report], Figure]] = []
DRAWERS = {draw.__name__: draw for draw in _DRAWERS}
