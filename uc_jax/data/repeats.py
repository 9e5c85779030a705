"""Finds duplicate rows, which could break a certificate's assumption of i.i.d. points.

A *twin* is a row whose input the predictor or its prior was also trained on. It counts as an error.
A *copy* repeats an earlier row's input and label. The i.i.d. sample may be the rows with the copies
or those without, so the certificate is the larger of the two. docs/guards.md has the argument.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd

from uc_jax.data.inputs import as_inputs, parts
from uc_jax.data.rounded_copies import merge_rounded_copies

NATURAL_REPEATS_HELP = (
    "Declares that repeated rows, and repeated runs of values, are independent draws that happen "
    "to be equal, as in discrete data. Without it, duplicates add nothing to a certificate, and a "
    "held-out row that was also trained on counts as an error."
)
LIFT = "--natural_repeats vouches that equal rows are independent draws"


class Repeats(NamedTuple):
    """The duplicates among the points that a certificate is computed on.

    Attributes:
        twins: boolean, of shape (points,): the input also occurs in data that was trained on.
        copies: boolean, of shape (points,): an earlier point has the same input and label.
    """

    twins: np.ndarray
    copies: np.ndarray

    def samples(self) -> list[np.ndarray]:
        """Indices of each candidate i.i.d. sample: all points, and, if any, all but the copies."""
        every = np.arange(len(self.copies))
        return [every, every[~self.copies]] if self.copies.any() else [every]

    def largest(self, limit: Callable[[int, int], Any], wrong: np.ndarray) -> float:
        """The largest bound `limit(errors, n)` over `samples()`.

        `wrong` is the mask of misclassified points. Twins count as errors too.
        """
        errors = wrong | self.twins
        return max(float(limit(int(errors[rows].sum()), len(rows))) for rows in self.samples())

    def note(self, points: str, seen: str = "a training point", counted_as: str = "errors") -> str:
        """A sentence for the user on the duplicates found, or an empty string if there are none."""
        total, done = f"of the {len(self.twins):,} {points}", []
        if twins := self.twins.sum():
            done.append(f"{twins:,} {total} equal {seen}, and count as {counted_as}")
        if copies := self.copies.sum():
            larger = "the figure is the larger of those with and without them"
            done.append(f"{copies:,} {total} are copies of others, so {larger}")
        return "; ".join([*done, LIFT]) if done else ""


def row_ids(*arrays: Any, natural_repeats: bool = False) -> list[np.ndarray]:
    """Hashes each row of each array to an integer, so that equal rows get equal ids.

    Rows are compared in the coarsest floating-point dtype among the arrays, so a duplicate stored
    in another dtype is found too, and so is one that was rounded. With `natural_repeats`, every row
    gets a distinct id.
    """
    inputs = [as_inputs("x", x) for x in arrays]
    ends = np.cumsum([len(x) for x in inputs])
    if natural_repeats:
        return np.split(np.arange(ends[-1]), ends[:-1])
    floats = [x.dtype for x in inputs if jnp.issubdtype(x.dtype, jnp.floating)]
    common = max(floats, key=lambda dtype: float(jnp.finfo(dtype).eps), default=None)
    common = common or np.result_type(*(x.dtype for x in inputs))

    def hashes(batch: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            # Adding 0 turns -0.0 into 0.0.
            rows = np.ascontiguousarray(batch.reshape(len(batch), -1), common) + common.type(0)
        # A hash collision (probability 2^-64 for a pair) could only loosen a certificate.
        return np.fromiter(map(hash, rows.view(f"V{rows[0].nbytes}")[:, 0].tolist()), np.int64)

    ids = np.concatenate([hashes(batch) for x in inputs for batch in parts(x)])
    return np.split(merge_rounded_copies(inputs, ids), ends[:-1])


def find_repeats(ids: np.ndarray, y: np.ndarray, seen: Sequence[int] | np.ndarray = ()) -> Repeats:
    """Finds copies and twins, given the points' `row_ids` and labels, and the ids trained on."""
    copies = pd.DataFrame({"x": ids, "y": y}).duplicated().to_numpy()
    return Repeats(np.isin(ids, np.asarray(seen, ids.dtype)), copies)
