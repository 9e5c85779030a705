"""Finds the columns of a table of logits that hold one score for each class."""

import dataclasses
import itertools
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats.columns import column_key, require_distinct_names
from uc_jax.data.labels import flat_labels
from uc_jax.data.recipe import Recipe

_LOG = logging.getLogger(__name__)
# In order of preference, if a table has several kinds.
_SCORES = ("logit", "log", "score", "out", "prob", "pred", "conf", "class", "p")
_NO_SCORE = re.compile(
    r"(epoch|step|iter\w*|fold|split|seed|batch|id|idx|index|row|time\w*|date|loss|weight|entropy|"
    r"margin|max|argmax|top|rank|correct|acc\w*|error|target|label|true|truth|actual|gt|y|yhat|"
    r"class|pred\w*|conf\w*|prob\w*|score|logit|output|feature)s?"
)
_WORD = r"\d+|[^\W\d_]+"

# What stands before and after the class in a name.
_Affixes = tuple[str, str]


def score_recipe(
    where: str, recipe: Recipe, table: pd.DataFrame, y: Any, classes: Sequence[Any] | None
) -> Recipe:
    """Picks the logits among a table's columns.

    Columns whose names differ only in a class or a number, as `prob_cat` and `prob_dog` do, are
    matched by it, and any others are left out. Without such names, all columns that hold numbers
    are taken in their order, if none is plainly something else.

    Args:
        where: what messages call the table.
        recipe: what the user's options say of its columns.
        table: the columns, under the recipe's names.
        y: the labels.
        classes: the label of each logit, if the user listed them.

    Returns:
        The recipe whose inputs are the scores in the classes' order, with all others dropped.

    Raises:
        InputError: if it is not clear which columns are the scores.
    """
    require_distinct_names(where, table := table[recipe.numeric])
    numbers = table.apply(
        lambda x: x if x.dtype.kind in "biuf" else pd.to_numeric(x.astype(str), errors="coerce")
    )
    if (numbers := numbers.dropna(axis=1, how="all")).empty:
        raise InputError(f"{where} has no column of numbers")
    names, y = list(numbers), flat_labels(f"the labels of {where}", y)
    scores = [names[i] for i in _score_columns(where, names, numbers.to_numpy(), y, classes)]
    if left := recipe.without([*recipe.ignored, *scores]):
        listed = ", ".join(map(repr, left[:30]))
        _LOG.warning("Left out %s of %s, as no class's score.", listed, where)
    order, dropped = (*scores, *recipe.without(scores)), (*recipe.dropped, *left)
    return dataclasses.replace(recipe, names=order, categories={}, dropped=dropped)


def _score_columns(
    where: str, names: Sequence[str], x: np.ndarray, y: np.ndarray, classes: Sequence[Any] | None
) -> list[int]:
    """The position of each class's column."""
    keys = list(map(column_key, names))
    labels = [column_key(label) for label in (np.unique(y) if classes is None else classes)]
    labels = list(dict.fromkeys(labels))
    if {*labels} <= {"0", "1"} and any(
        x.replace("false", "true") in keys for x in keys if "false" in x
    ):
        # Boolean labels have become numbers.
        keys = [key.replace("false", "0").replace("true", "1") for key in keys]
    found = {}
    for affixes, columns in _families(keys, labels).items():
        order = _in_class_order(affixes, columns, keys, labels, listed=classes is not None)
        # A row of ones and zeros under other names is the label again.
        is_label = order and _rank(affixes) == len(_SCORES) and np.isin(x[:, order], (0, 1)).all()
        if len(order) > 1 and not (is_label and len(order) < len(keys)):
            found[affixes] = order
    if not found:
        _require_only_scores(where, keys, labels, classes is not None)
        return list(range(len(keys)))
    best, *others = sorted(found, key=lambda affixes: (_rank(affixes), -len(found[affixes])))
    if others and _rank(others[0]) == _rank(best) and len(found[others[0]]) == len(found[best]):
        first, second = (names[found[affixes][0]] for affixes in (best, others[0]))
        raise InputError(
            f"{where} has two sets of scores, with {first!r} and with {second!r}: leave one out, "
            "as --drop_columns does"
        )
    return found[best]


def require_no_labels(where: str, x: np.ndarray, y: np.ndarray) -> None:
    """Refuses logits with a column of whole numbers that the labels decide."""
    if x.shape[1] < 2 or len(y) < 4 or are_probabilities(x):
        return
    whole = (x == np.rint(x)).all(axis=0)
    _, first, codes = np.unique(y, return_index=True, return_inverse=True)
    for index in np.flatnonzero(whole & ~whole.all()):
        column = x[:, index]
        if np.ptp(column) and (column == column[first][codes]).all():
            raise InputError(
                f"column {index} of {where} repeats the labels, and is no score: leave it out, as "
                "--drop_columns does"
            )


def are_probabilities(x: np.ndarray) -> bool:
    """Whether each row is a distribution, perhaps rounded to two decimals."""
    slack = min(0.005 * x.shape[1], 0.03) + 1e-6
    return bool(x.shape[1] > 1 and x.min() >= 0 and (abs(x.sum(axis=1) - 1) <= slack).all())


def _families(keys: list[str], labels: list[str]) -> dict[_Affixes, dict[str, int]]:
    """Groups the names by what precedes and follows a class or a number, as `prob_` does."""
    known, ways = set(labels), dict[_Affixes, dict[str, int]]()
    for key in keys:
        words, signs = list(re.finditer(_WORD, key)), re.finditer(r"-(?=\d)", key)
        starts = sorted({0, *(match.start() for match in (*words, *signs))})
        ends = sorted({len(key), *(word.end() for word in words)})
        for start, end in itertools.product(starts, ends):
            if end > start and (key[start:end] in known or key[start:end].isdecimal()):
                ways[key[:start], key[end:]] = {}
    # More families than this can only come from names that have nothing in common.
    for (before, after), columns in list(ways.items())[:100]:
        for index, key in enumerate(keys):
            word = key[len(before) : len(key) - len(after)]
            if word and before + word + after == key:
                columns[word if word in known or not word.isdecimal() else str(int(word))] = index
    return ways


def _in_class_order(
    affixes: _Affixes, columns: dict[str, int], keys: list[str], labels: list[str], *, listed: bool
) -> list[int]:
    """The columns of one family, or none if they are not one for each class."""
    numbers = sorted(int(word) for word in columns if word.isdecimal())
    numbered = [columns.get(str(number), -1) for number in numbers]
    counts = numbers in (list(range(start, start + len(numbers))) for start in (0, 1))
    counts = counts and -1 not in numbered and len(numbers) >= len(labels)
    # `logit_0, logit_1` in this order are the first and the second of the listed classes.
    as_listed = any(affixes) and numbered == sorted(numbered) and len(numbers) == len(labels)
    if columns.keys() >= set(labels) and not (counts and (as_listed or not listed)):
        if listed:
            return [columns[label] for label in labels]
        if all(re.fullmatch(r"-?\d+", label) for label in labels):
            words = sorted((x for x in columns if re.fullmatch(r"-?\d+", x)), key=int)
        else:
            # Another word may be a class that no point here has.
            words = sorted(x for x in columns if x in labels or not _kind_words(x))
        return [columns[word] for word in words]
    is_plain = len(numbers) == len(keys) or _rank(affixes) < len(_SCORES) or not any(affixes)
    return numbered if counts and is_plain else []


def _rank(affixes: _Affixes) -> int:
    """The index in `_SCORES` of the kind of score that the affixes name, or its length."""
    words = re.findall(_WORD, " ".join(affixes))
    ranks = (
        rank
        for rank, score in enumerate(_SCORES)
        if any(word == score or (len(score) > 1 and word.startswith(score)) for word in words)
    )
    return next(ranks, len(_SCORES))


def _kind_words(key: str) -> set[str]:
    """The words in a name that say what kind of column it is, such as `epoch` or `prob`."""
    return set(filter(_NO_SCORE.fullmatch, re.findall(_WORD, key)))


def _require_only_scores(where: str, keys: list[str], labels: list[str], listed: bool) -> None:
    advice = f"name each score by its number or its class ({', '.join(labels[:10])})"
    kinds = list(map(_kind_words, keys))
    shared = set.intersection(*kinds)
    odd = [key for key, kind in zip(keys, kinds, strict=True) if kind - shared]
    # One column alone is a logit whose sign is the class.
    if len(keys) == 1 and shared and _rank((keys[0], "")) == len(_SCORES):
        odd = keys * shared.isdisjoint({"margin", "y", "yhat"})
    if odd:
        name = max(odd, key=lambda key: _rank((key, "")))
        raise InputError(
            f"{name!r} in {where} is not plainly one class's score: leave it out, as "
            f"--drop_columns does, or {advice}"
        )
    if len(keys) > max(len(labels), 2):
        raise InputError(
            f"{where} has {len(keys)} columns for {len(labels)} classes: leave out any that is no "
            f"score, as --drop_columns does, {'or' if listed else 'list --classes, or'} {advice}"
        )
    is_text = not all(label.lstrip("-").isdecimal() for label in labels)
    for index, key in enumerate(keys if len(keys) == len(labels) else ()):
        named = [x for x in re.findall(_WORD, key) if x in labels and (is_text or len(keys) > 2)]
        if named and labels[index] not in named:
            raise InputError(f"{key!r} in {where} stands in another class's place: {advice}")
