"""Nagarajan and Kolter's published curves, and how a sweep compares with them."""

import pandas as pd

from uc_jax._options import run_settings
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.experiments.sweep.measurements import TERMS
from uc_jax.experiments.sweep.run import SweepResults

CREDIT = "Nagarajan and Kolter (2019)"
INPUT_DIM = 100
STOPPING = "margin"
TERM_TOLERANCE = 0.15
ERROR_TOLERANCE = 0.05

# These leave margin stopping on the published network and data as it is.
_FREE_SETTINGS = {
    "delta",
    "max_epochs",
    "patience",
    "root_seed",
    "target_loss",
    "test_size",
    "validation_fraction",
}


def published_curves() -> pd.DataFrame:
    """Gives Nagarajan and Kolter's run: dimension 100, margin stopping, terms at margin 4.

    The values are read from the plots of the notebook that accompanies Nagarajan and Kolter,
    "Uniform convergence may be unable to explain generalization in deep learning", NeurIPS 2019:
    github.com/locuslab/uniform-convergence-NeurIPS19.

    Returns:
        A frame with `m`, `test_error`, and the three terms under their names in `sweep.csv`.
    """
    return pd.DataFrame(
        {
            "m": [256, 512, 1024, 2048, 4096, 8192, 16_384],
            "test_error": [0.440, 0.371, 0.298, 0.217, 0.124, 0.081, 0.018],
            "covering_fixed": [88.2, 93.4, 102.7, 124.0, 134.4, 152.9, 157.1],
            "pac_bayes_fixed": [208.6, 222.7, 231.8, 262.0, 274.4, 308.7, 313.8],
            "rademacher_fixed": [3.37, 3.65, 3.76, 4.23, 4.41, 4.94, 5.01],
        }
    )


def compare_with_published(results: SweepResults) -> pd.DataFrame:
    """Sets a sweep's means over seeds beside Nagarajan and Kolter's published values.

    Args:
        results: the outcome of `run_sweep`.

    Returns:
        A frame, which is empty if the sweep's setting is not theirs. Its columns are `m`,
        `quantity`, `published`, `measured`, `difference` (relative for a term, absolute for the
        test error) and `agrees`: within 15% for a term, and 0.05 for the test error.
    """
    ours, theirs = run_settings(results.config), run_settings(SweepConfig())
    comparable = all(ours[name] == theirs[name] for name in ours.keys() - _FREE_SETTINGS)
    quantities = ["test_error", *(f"{term}_fixed" for term in TERMS)]
    means = results.stopped(INPUT_DIM, STOPPING).groupby("m", as_index=False)[quantities].mean()
    published = published_curves().melt("m", var_name="quantity", value_name="published")
    table = published.merge(means.melt("m", var_name="quantity", value_name="measured"))
    is_term = table["quantity"] != "test_error"
    scale = table["published"].where(is_term, 1.0)
    table["difference"] = (table["measured"] - table["published"]) / scale
    tolerance = is_term.map({True: TERM_TOLERANCE, False: ERROR_TOLERANCE})
    table["agrees"] = table["difference"].abs() <= tolerance
    is_another = results.config.data or results.config.vary or results.own_parts
    return table if comparable and not is_another else table.head(0)
