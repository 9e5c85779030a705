"""Finds the columns of a table that hold a regression's predictions, or a logit for each label."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats.columns import column_key

_LOG = logging.getLogger(__name__)
_OUTPUT = re.compile(r"y?pred|forecast|fitted|logit|output|(?<![a-z])y?hat(?![a-z])")
_NO_OUTPUT = re.compile(
    r"(?<![a-z])(resid\w*|err(or)?s?|loss|std|var|epoch|fold|id|index)(?![a-z])"
)


def prediction_columns(
    where: str, table: pd.DataFrame, y: np.ndarray, targets: Sequence[str]
) -> list[str]:
    """Picks a column for each value of the target, in the target's order.

    Columns that are named like `prediction` are taken before others. With several values, they are
    matched by the targets' names, or else by the numbers that end their own, or else by position.

    Args:
        where: what messages call the table.
        table: its columns.
        y: the targets, of shape (points,) or (points, values).
        targets: the names of the targets' columns, if they have any.
    """
    values = y.reshape(len(y), -1)
    numeric = [x for x in table if table[x].dtype.kind in "biufO" and _is_numeric(table[x])]
    fitting = [x for x in numeric if not _NO_OUTPUT.search(x)]
    names = [x for x in fitting if _OUTPUT.search(x)] or fitting
    if len(targets) > 1 and (matched := _by_target(names, list(map(column_key, targets)))):
        names = matched
    elif len(names) != values.shape[1]:
        raise InputError(
            f"{where} has {len(names)} columns that may be predictions ({', '.join(names[:10])}) "
            f"for {values.shape[1]} of the target: leave out the others, as --drop_columns does, "
            "or give an array"
        )
    elif all(numbers := [re.search(r"\d+$", x) for x in names]):
        order = np.argsort([int(match[0]) for match in numbers if match], kind="stable")
        names = [names[i] for i in order]
    for name, column in zip(names, values.T, strict=True):
        # A file's inputs are read as float32.
        is_same = len(table) == len(y) and np.allclose(table[name].to_numpy(float), column, 1e-6, 0)
        if is_same and not _OUTPUT.search(name):
            raise InputError(f"{name!r} in {where} repeats the target, and is no prediction")
    if left := [x for x in table if x not in names]:
        _LOG.warning("Left out %s of %s, as no prediction.", ", ".join(map(repr, left[:30])), where)
    return names


def _is_numeric(column: pd.Series) -> bool:
    return bool(pd.to_numeric(column, errors="coerce").notna().any())


def _by_target(names: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Each target's column, if all are named alike around it, as `pred_x` and `pred_y` are."""
    for name in names:
        for match in re.finditer(re.escape(targets[0]), name):
            found = [name[: match.start()] + target + name[match.end() :] for target in targets]
            if set(found) <= set(names):
                return found
    return []
