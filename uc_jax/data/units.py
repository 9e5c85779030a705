"""The independent units of a sample: its groups of rows if it has any, and else its rows."""

import decimal
import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.inputs import marks_a_gap, to_numpy
from uc_jax.data.labels import clean_text

_NUMBER = re.compile(r"[+-]?\d{1,99}(\.\d*)?(e[+-]\d\d?)?")


def as_groups(name: str, ids: Any, points: int, *, from_table: bool = False) -> np.ndarray:
    """Checks each point's group, and spells it so that two files can be compared.

    Args:
        name: what error messages call the groups.
        ids: of any type, and of shape (points,).
        points: how many there must be.
        from_table: whether messages count data rows from 1, and not points from 0.

    Returns:
        Text of shape (points,), in lower case, and with "7" for 7, 7.0 and "007".
    """
    array = to_numpy(ids)
    if array.shape not in ((points,), (points, 1)):
        raise InputError(
            f"{name} must hold one id for each of {points:,} points, not shape {array.shape}"
        )
    codes, distinct = pd.factorize(array.ravel().astype(object), use_na_sentinel=False)
    if (gaps := marks_a_gap(distinct)).any():
        row = gaps[codes].argmax()
        raise InputError(
            f"{name} has no id, but {str(distinct[codes[row]])!r}, in "
            f"{f'data row {row + 1}' if from_table else f'point {row}'}: give that row its group, "
            "or remove it"
        )
    spellings = clean_text(name, distinct).tolist()
    first: dict[str, str] = {}
    keys = list(map(_key, spellings))
    for key, own in zip(keys, spellings, strict=True):
        if (other := first.setdefault(key, own)).partition(".")[0] != own.partition(".")[0]:
            raise InputError(
                f"{name} has the ids {other!r} and {own!r}, which may be one group or two: spell "
                "them alike, or number the groups"
            )
    return np.array(keys, str)[codes]


def _key(spelling: str) -> str:
    text = unicodedata.normalize("NFC", spelling).lower()
    if _NUMBER.fullmatch(text) and (number := decimal.Decimal(text)) == int(number):
        return str(int(number))
    return text


def count_units(points: int, groups: np.ndarray | None) -> int:
    """The number of groups, or with none, of points."""
    return points if groups is None else len(pd.unique(groups))


def split_units(
    generator: np.random.Generator, points: int, groups: np.ndarray | None, taken: int
) -> tuple[np.ndarray, np.ndarray]:
    """Splits the units at random. What the groups are called has no effect.

    Args:
        generator: draws one permutation of the units.
        points: the number of rows.
        groups: each row's group, or None if each row is a unit.
        taken: the number of units in the first part.

    Returns:
        The rows of the first part and those of the rest, each in increasing order.
    """
    units = np.arange(points) if groups is None else pd.factorize(groups)[0]
    is_taken = np.zeros(count_units(points, groups), bool)
    is_taken[generator.permutation(len(is_taken))[:taken]] = True
    return np.flatnonzero(is_taken[units]), np.flatnonzero(~is_taken[units])


def one_row_each(groups: np.ndarray) -> np.ndarray:
    """A random row of each group, in increasing order. They are i.i.d. if the groups are."""
    order = np.random.default_rng(0).permutation(len(groups))
    return np.sort(order[~pd.Index(groups[order]).duplicated()])


def describe_groups(groups: np.ndarray) -> str:
    sizes = np.bincount(pd.factorize(groups)[0])
    span = f"{sizes.min():,} to {sizes.max():,}" if np.ptp(sizes) else f"{sizes[0]:,}"
    return f"Groups: {len(sizes):,}, of {span} row{'s' * int(sizes.max() > 1)}"
