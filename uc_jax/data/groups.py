"""Recognises a column that groups the rows, such as a patient's number, by its values.

Rows with one value are compared with rows that have the next value. Under a real input such as an
age, the two kinds of pair are about equally alike. Rows of one group are far more alike. A column
groups the rows if its value all but fixes the label and the next value does not, or if it explains
much of both the label and most other inputs. Fewer than 8 groups are not detected.
A numeric target counts as two classes, below and above its median.
"""

import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from uc_jax._checks import InputError
from uc_jax.data.sampled_columns import (
    PooledColumns,
    TableSample,
    by_target,
    chance_of_differing,
    pooled,
)

# With few values a column is a category, unless both the labels and the inputs say otherwise.
_LEAST_GROUPS, _MANY_GROUPS = 8, 20
_PAIRS_A_GROUP, _COMPARED_INPUTS = 16, 64
# The evidence required: in nats from the labels, and in standard errors from the inputs.
_NATS, _ERRORS = 16, 4
# From this share of the labels' variance on, a column all but fixes the label.
_FIXED = 0.9


class _Pairs(NamedTuple):
    """Rows `first` and `second` share a value, and `beside` has the next one.

    `group` numbers the values that have a pair, and `sizes` counts the rows of every value.
    """

    first: np.ndarray
    second: np.ndarray
    beside: np.ndarray
    group: np.ndarray
    sizes: np.ndarray

    @property
    def groups(self) -> int:
        return int(self.group.max(initial=-1)) + 1


def require_no_groups(sample: TableSample, among: Collection[str] | None = None) -> None:
    """Refuses a labelled table in which a column groups the rows. `among` limits the search."""
    if name := _group_column([sample], among):
        found = "groups the rows, as a patient's number does"
        found = (
            found if sample.unit == "row" else "ties the groups together, as a family's name does"
        )
        raise InputError(
            f"{sample.called(name)} in {sample.origin.where} {found}, and a certificate needs "
            f"independent {sample.unit}s: {_remedy(name)}"
        )


def require_no_shared_groups(
    training: TableSample, other: TableSample, among: Collection[str] | None
) -> None:
    """Refuses test or unlabelled rows that belong to the training rows' groups."""
    if name := _group_column([training, other], among):
        raise InputError(
            f"by {training.called(name)}, rows of {other.origin.where} are of the same groups as "
            f"each other or as training rows, and a certificate needs independent {other.unit}s: "
            + _remedy(name)
        )


def _remedy(name: str) -> str:
    return (
        f"give certify or bounds --group_column={shlex.quote(name)} (in Python, groups=), or give "
        "one row for each group. If it is a real input or category, list it in --keep_columns"
    )


def _group_column(samples: Sequence[TableSample], among: Collection[str] | None) -> str | None:
    return next(filter(None, (_for_one_target(x, among) for x in by_target(samples))), None)


def _for_one_target(samples: Sequence[TableSample], among: Collection[str] | None) -> str | None:
    table, recipe = pooled(samples), samples[0].origin.recipe
    # Pairs must be taken without regard to the table's order.
    order = np.random.default_rng(0).permutation(table.values.shape[1])
    values = table.values[:, order]
    if table.y is None:
        # Groups within the training rows were tested with their labels, so only IDs are left.
        own = np.sort(table.values[:, : len(samples[0].numbers)])
        distinct = (own[:, 1:] > own[:, :-1]).sum(axis=1) > 0.9 * own.shape[1]
        table, suspect = table._replace(values=values), distinct & _are_whole(values)
    else:
        y = table.y[order]
        table, suspect = table._replace(values=values, y=y), _ties_share_labels(values, y)
    examined = set(table.names if among is None else among) - set(recipe.kept)
    suspects = [i for i in np.flatnonzero(suspect).tolist() if table.names[i] in examined]
    if not suspects:
        return None
    # Exact copies are left to the guard for repeats.
    is_input = pd.Index(table.names).isin(recipe.inputs)
    with np.errstate(over="ignore"):
        hashes = pd.util.hash_pandas_object(
            pd.DataFrame(np.float32(table.values[is_input].T)), False
        )
    not_copied = ~hashes.duplicated().to_numpy()
    found = [i for i in suspects if _groups_rows(table, i, not_copied, is_input=bool(is_input[i]))]

    # A patient's age or height groups the rows too, but the message should name the number.
    def likeness_to_an_id(index: int) -> tuple[bool, int, bool]:
        values = table.values[index]
        return bool(_are_whole(values)), len(np.unique(values)), not is_input[index]

    return table.names[max(found, key=likeness_to_an_id)] if found else None


def _ties_share_labels(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Screens all columns: whether rows with one value share labels more often than by chance."""
    order = values.argsort(axis=1)
    ordered, labels = np.take_along_axis(values, order, 1), y.astype(np.int32)[order]
    tied = ordered[:, 1:] == ordered[:, :-1]
    # A value that very many rows have, such as 0, must not outweigh the others.
    far = 2 * _PAIRS_A_GROUP
    tied[:, far - 1 :] &= ordered[:, far:] != ordered[:, :-far]
    unlike = (tied & (labels[:, 1:] != labels[:, :-1])).sum(axis=1)
    # Only a code of whole numbers may group the rows without all but fixing the label.
    share = np.where(_are_whole(values), 0.97, 0.5)
    return unlike < share * chance_of_differing(y) * tied.sum(axis=1)


def _groups_rows(
    table: PooledColumns, index: int, not_copied: np.ndarray, *, is_input: bool
) -> bool:
    """Tests one column, on the rows in the mask `not_copied`."""
    column = table.values[index]
    pairs = _pairs(column, np.flatnonzero(not_copied & ~np.isnan(column)))
    many = pairs.groups >= _MANY_GROUPS
    if pairs.groups < _LEAST_GROUPS:
        return False
    if table.y is None:
        return many and _input_variance_explained(table, index, pairs) > 0.1
    explained, beyond_next, is_sure = _label_variance_explained(table.y, pairs)
    is_code = _are_whole(column)
    if explained < _FIXED or not is_sure:
        is_code &= many and explained > 0
        # The weaker the evidence from the labels, the stronger that from the inputs must be.
        return bool(
            is_code and explained * _input_variance_explained(table, index, pairs) ** 1.5 > 0.04
        )
    # A measurement with decimals repeats in a few rows, where a row was nearly copied.
    if not is_code and pairs.sizes.mean() < 1.5:
        return False
    if _input_variance_explained(table, index, pairs) > 0.02:
        return True
    # Independent draws do not give every value the same number of rows.
    sizes = np.unique(column[~np.isnan(column)], return_counts=True)[1]
    spread = len(sizes) * sizes.var() / max(sizes.mean() - 1, 1)
    even = is_input and sizes.mean() >= 2 and special.chdtr(len(sizes) - 1, 2 * spread) < 1e-6
    # One token among others may well fix the label.
    return many and (beyond_next > 0.4 or even) and not len(table.peers(index))


def _pairs(column: np.ndarray, rows: np.ndarray) -> _Pairs:
    rows = rows[column[rows].argsort(kind="stable")]
    _, starts, sizes = np.unique(column[rows], return_index=True, return_counts=True)
    value = np.repeat(np.arange(len(sizes)), sizes)
    rank = np.arange(len(rows)) - starts[value]
    first = np.flatnonzero((rank % 2 == 0) & (rank + 1 < sizes[value].clip(max=2 * _PAIRS_A_GROUP)))
    value, rank = value[first], rank[first]
    following = np.where(value + 1 < len(sizes), value + 1, value - 1)
    beside = starts[following] + rank % sizes[following]
    group = np.unique(value, return_inverse=True)[1]
    return _Pairs(rows[first], rows[first + 1], rows[beside], group, sizes)


def _label_variance_explained(y: np.ndarray, pairs: _Pairs) -> tuple[float, float, bool]:
    """How much of the labels' variance a column explains.

    Returns:
        The share that the value explains, the share that it explains and the next value does not,
        and whether the pairs alone put that beyond doubt. Both shares are 0 if chance could
        account for them, or if the column only names the classes.
    """
    labels, group = y[np.append(pairs.first, pairs.second)], np.tile(pairs.group, 2)
    chance, classes = chance_of_differing(labels), len(np.unique(labels))
    if not chance or pairs.groups < 2 * classes:
        return 0, 0, False
    # An analysis of variance on the one-hot labels.
    cells, counts = np.unique(group * (labels.max() + 1) + labels, return_counts=True)
    alike = np.sum(counts**2 / np.bincount(group)[cells // (labels.max() + 1)])
    within = (len(labels) - alike) / (len(labels) - pairs.groups)
    statistic = (classes - 1) * (len(labels) - 1 - (len(labels) - alike) / chance)
    is_likely = special.chdtrc((classes - 1) * (pairs.groups - 1), statistic) < 1e-4
    # The χ² approximation overstates the evidence for a rare class. Chernoff's bound does not.
    kl = special.rel_entr([within, 1 - within], [chance, 1 - chance]).sum()
    is_sure = within < chance and len(pairs.first) * kl > _NATS
    if not (is_likely or is_sure):
        return 0, 0, False
    # Even labels that rise with the column change once for each class.
    changes = np.mean(y[pairs.first] != y[pairs.beside]) - (classes - 1) / len(pairs.sizes)
    return 1 - within / chance, (changes - within) / chance, is_sure


def _input_variance_explained(table: PooledColumns, index: int, pairs: _Pairs) -> float:
    """The share of a typical input's variance that the value explains, and the next does not."""
    others = np.setdiff1d(np.arange(table.numeric), index)
    x = table.values[others[:: 1 + len(others) // _COMPARED_INPUTS]]
    x = x[np.fmax.reduce(x, 1) > np.fmin.reduce(x, 1)]
    if not len(x):
        return 0
    x = ((x - np.nanmean(x, 1, keepdims=True)) / np.nanstd(x, 1, keepdims=True)).clip(-3, 3)
    first, second, beside = (x[:, rows] for rows in pairs[:3])
    gains = ((first - beside) ** 2 - (first - second) ** 2) / 2
    # Each input is judged on the pairs in which it has no missing cell.
    gains = np.nan_to_num(gains) / np.isfinite(gains).mean(axis=1, keepdims=True).clip(min=1e-9)
    by_group = np.bincount(pairs.group, gains.mean(axis=0)) / np.bincount(pairs.group)
    if by_group.mean() * np.sqrt(pairs.groups) <= _ERRORS * by_group.std():
        return 0
    # A category may well fix a few inputs, as a loan's grade fixes its rate.
    return max(float(np.quantile(gains.mean(axis=1), 0.5, method="lower")), 0)


def _are_whole(values: np.ndarray) -> np.ndarray:
    return ~(abs(values - np.rint(values)) > 0).any(axis=-1)
