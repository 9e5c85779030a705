"""Finds the columns of a table that hold a regression's predictions, or a logit for each label."""

import dataclasses
import logging
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats.columns import column_key, require_distinct_names
from uc_jax.data.recipe import Recipe

_LOG = logging.getLogger(__name__)
_OUTPUT = re.compile(r"y?pred|forecast|fitted|logit|output|(?<![a-z])y?hat(?![a-z])")
_NO_OUTPUT = re.compile(
    r"(?<![a-z])(resid\w*|err(or)?s?|loss|std|var|epoch|fold|id|index)(?![a-z])"
)


def prediction_recipe(
    where: str, recipe: Recipe, table: pd.DataFrame, y: np.ndarray, targets: Sequence[str]
) -> Recipe:
    """Picks a column for each value of the target, in the target's order.

    Columns that are named like `prediction` are taken before others. With several values, they are
    matched by the targets' names, or else by the numbers that end their own, or else by position.

    Args:
        where: what messages call the table.
        recipe: what the user's options say of its columns.
        table: the columns, under the recipe's names.
        y: the targets, of shape (points,) or (points, values).
        targets: the names of the targets' columns, if they have any.

    Returns:
        The recipe whose inputs are the predictions, with all others dropped.
    """
    require_distinct_names(where, table := table[recipe.inputs])
    values = y.reshape(len(y), -1)
    fitting = [x for x in numeric_columns(table) if not _NO_OUTPUT.search(x)]
    names = [x for x in fitting if _OUTPUT.search(x)] or fitting
    unread = [x for x in table if _OUTPUT.search(x) and not _NO_OUTPUT.search(x)]
    if unread and set(unread).isdisjoint(names):
        raise InputError(
            f"{unread[0]!r} in {where} holds no plain number: mend it, or leave it out, as "
            "--drop_columns does"
        )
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
        # A copy may have been rounded to float32.
        numbers = pd.to_numeric(table[name], errors="coerce").to_numpy(float, na_value=np.nan)
        is_same = len(table) == len(y) and np.allclose(numbers, column, 1e-6, 0)
        if is_same and not _OUTPUT.search(name):
            raise InputError(f"{name!r} in {where} repeats the target, and is no prediction")
    if left := [x for x in table if x not in names]:
        _LOG.warning("Left out %s of %s, as no prediction.", ", ".join(map(repr, left[:30])), where)
    ordered, dropped = (*names, *recipe.without(names)), (*recipe.dropped, *left)
    return dataclasses.replace(recipe, names=ordered, categories={}, dropped=dropped)


def numeric_columns(table: pd.DataFrame) -> list[str]:
    """The columns that hold a number in some row."""
    plain = ((name, x) for name, x in table.items() if x.dtype.kind in "biufO")
    return [str(name) for name, x in plain if pd.to_numeric(x, errors="coerce").notna().any()]


def _by_target(names: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Each target's column, if all are named alike around it, as `pred_x` and `pred_y` are."""
    for name in names:
        for match in re.finditer(re.escape(targets[0]), name):
            found = [name[: match.start()] + target + name[match.end() :] for target in targets]
            if set(found) <= set(names):
                return found
    return []
