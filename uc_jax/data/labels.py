"""Cleans raw labels, and maps them to class indices."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.inputs import MISSING, to_numpy

MAX_CLASSES = 100_000
_ADVICE = "list the label of each logit in --classes"
_LISTED_COUNTS = 100
_FOR_NUMBERS = "to predict a number, give certify or bounds --loss=absolute"
_SUMMARY = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?|mean:?|average:?")
_AMOUNT = re.compile(r"[^\w]*\d[\d.,' ]*\W*\w{0,3}")


def flat_labels(name: str, labels: Any) -> np.ndarray:
    """Converts labels to integers or stripped text, of shape (points,).

    One-hot rows become indices. `name` is what error messages call the labels.
    """
    array = to_numpy(labels)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        return array.argmax(axis=1)
    if array.ndim != 1:
        advice = ": for several targets, give certify or bounds --loss=absolute or --loss=hamming"
        raise InputError(
            f"{name} must hold one label for each point, not shape {array.shape}"
            + advice * (array.ndim == 2)
        )
    if (missing := pd.isna(array)).any():
        raise InputError(f"{name} has no label for point {missing.argmax()}")
    if array.dtype.kind in "OSU":
        text = clean_text(name, array)
        if (text == "").any():
            raise InputError(f"{name} has no label for point {(text == '').argmax()}")
        numbers = pd.to_numeric(text.astype(object), errors="coerce")
        if np.isnan(numbers).any() or _differ_in_leading_zeros(text):
            return text
        array = numbers
    numbers = array.astype(np.float64)
    if (bad := ~(abs(numbers) < 2**53) | (numbers != np.floor(numbers))).any():
        raise InputError(
            f"{name} must hold classes, not {numbers[bad][0]:g} (point {bad.argmax()}): "
            + _FOR_NUMBERS
        )
    return numbers.astype(np.int64)


def clean_text(name: str, values: np.ndarray) -> np.ndarray:
    """Strips whitespace, and gives one spelling to strings that are equal under Unicode NFC."""
    codes, distinct = pd.factorize(values.astype(object))
    try:
        words = [(x.decode() if isinstance(x, bytes) else str(x)).strip() for x in distinct]
    except UnicodeDecodeError as error:
        raise InputError(f"{name} holds bytes that are not UTF-8: decode them") from error
    spellings = {_composed(word): word for word in sorted(words)}
    return np.array([spellings[_composed(word)] for word in words], str)[codes]


def require_real_classes(name: str, labels: np.ndarray) -> None:
    """Refuses labels that look like missing values, summary rows or stray leading zeros."""
    if labels.dtype.kind != "U":
        return
    distinct, counts = np.unique(labels, return_counts=True)
    advice = "If that is a class, list them all in --classes"
    for label, count in zip(distinct.tolist(), counts, strict=True):
        if MISSING.fullmatch(label) or (label == "-" and "+" not in distinct):
            problem = "which marks a missing value: remove those rows"
        elif count == 1 and _SUMMARY.fullmatch(label):
            problem = "which marks a summary: remove that row"
        else:
            continue
        row = (labels == label).argmax() + 1
        raise InputError(f"{name} has the label {label!r} in data row {row}, {problem}. {advice}")
    if _differ_in_leading_zeros(distinct):
        raise InputError(
            f"some labels in {name} differ only in leading zeros ({_listed(distinct)}): "
            "unify them, or list them all in --classes"
        )


def find_classes(
    labels: Sequence[np.ndarray],
    outputs: int | None,
    classes: Sequence[Any] | None = None,
    *,
    indices_first: bool = False,
) -> np.ndarray:
    """Determines which label each class index stands for.

    Args:
        labels: the labels of each split, from `flat_labels`.
        outputs: the model's number of logits, or None if the model is yet to be built.
        classes: the user's own list, which is checked and returned.
        indices_first: with K classes, labels that include neither 0 nor K fit both 0..K-1 and
            1..K. If true they are read as 0..K-1; otherwise they are refused.

    Returns:
        The label of each class, in the order of the logits, of shape (K,).
    """
    count = outputs and max(outputs, 2)
    if classes is not None:
        known = flat_labels("classes", classes)
        if len(set(known)) != len(known) or len(known) != (count or max(len(known), 2)):
            raise InputError(f"classes must be {count or 'two or more'} different labels")
        return known
    if len({part.dtype.kind for part in labels}) > 1:
        raise InputError("the training and test labels must both be numbers, or both text")
    seen, sizes = np.unique(np.concatenate(labels), return_counts=True)
    if not count and _is_a_quantity(seen, sizes):
        raise InputError(
            f"the labels take {len(seen):,} values in {sizes.sum():,} points, as a price or an ID "
            f"does: {_FOR_NUMBERS}. Else check --label_column, or list all classes in --classes"
        )
    if seen.dtype.kind == "U":
        seen = _text_classes(np.unique(clean_text("y", seen)), count)
    elif count:
        return _numbered_classes(seen, count, indices_first)
    if len(seen) != count if count else not 2 <= len(seen) <= MAX_CLASSES:
        wanted = f"the model has {count} classes: {_ADVICE}" if count else "that cannot be learnt"
        raise InputError(f"the labels take {len(seen)} values ({_listed(seen)}), but {wanted}")
    return seen


def encode_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's index in `classes`. Letter case counts only where it tells classes apart."""
    keys, wanted = classes, labels
    if "U" in (labels.dtype.kind, classes.dtype.kind):
        both = clean_text("y", np.append(classes.astype(str), labels.astype(str)))
        keys, wanted = np.split(both, [len(classes)])
        if len(set(np.strings.lower(keys))) == len(keys):
            keys, wanted = np.strings.lower(keys), np.strings.lower(wanted)
    indices = pd.Index(keys).get_indexer(wanted)
    if (indices < 0).any():
        stray = labels[indices.argmin()].item()
        raise InputError(f"the label {stray!r} is none of the classes ({_listed(classes)})")
    return indices.astype(np.int32)


def describe_classes(classes: np.ndarray, outputs: int) -> str:
    order = "for a negative and a positive logit" if outputs == 1 else "in the order of the logits"
    return f"{_listed(classes)}, {order}"


def describe_counts(labels: np.ndarray) -> str:
    """Each label, and how many points have it."""
    distinct, counts = np.unique(labels, return_counts=True)
    pairs = zip(distinct[:_LISTED_COUNTS].tolist(), counts, strict=False)
    more = f", and {len(counts) - _LISTED_COUNTS:,} more" if len(counts) > _LISTED_COUNTS else ""
    return ", ".join(f"{label!r} ({count:,})" for label, count in pairs) + more


def _composed(word: str) -> str:
    return unicodedata.normalize("NFC", word)


def _differ_in_leading_zeros(text: np.ndarray) -> bool:
    distinct = set(text.tolist())
    return len({re.sub(r"^0+(?=\d)", "", word) for word in distinct}) < len(distinct)


def _is_a_quantity(seen: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the labels look like amounts or IDs: too many of them occur just once."""
    singles = np.sum(sizes == 1)
    if len(seen) > 20 and singles > 0.2 * sizes.sum():
        return True
    if len(seen) <= 100 or singles < 0.1 * len(seen):
        return False
    # Rare classes are numbered one after another, and amounts leave gaps.
    if seen.dtype.kind == "U":
        return all(map(_AMOUNT.fullmatch, seen.tolist()))
    return bool(np.ptp(seen) > 1.5 * len(seen))


def _numbered_classes(seen: np.ndarray, count: int, indices_first: bool) -> np.ndarray:
    schemes = [np.arange(count), *([np.array([-1, 1])] * (count == 2)), np.arange(1, count + 1)]
    fitting = [scheme for scheme in schemes if np.isin(seen, scheme).all()]
    if not fitting:
        raise InputError(
            f"the labels run from {seen[0]} to {seen[-1]}, which is out of range for a model with "
            f"{count} classes: number them from 0 or from 1, or {_ADVICE}"
        )
    if fitting[1:] and not indices_first:
        raise InputError(
            f"the labels ({_listed(seen)}) may count from 0 or from 1: {_ADVICE}, such as "
            f"--classes=$(seq -s, 0 {count - 1}) if they count from 0"
        )
    return fitting[0]


def _text_classes(seen: np.ndarray, count: int | None) -> np.ndarray:
    _, first = np.unique(np.strings.lower(seen), return_index=True)
    if len(first) == len(seen) or len(first) == count:
        return seen[first]
    if count is None:
        raise InputError(f"some labels differ only in letter case ({_listed(seen)}): unify them")
    return seen


def _listed(labels: np.ndarray) -> str:
    shown = [repr(label) for label in labels[:20].tolist()]
    return ", ".join(shown) + (", …" if len(labels) > len(shown) else "")


def with_noise(
    generator: np.random.Generator, y: np.ndarray, classes: int, chance: float
) -> np.ndarray:
    """Label noise: with this chance, each class index is replaced by another, drawn uniformly."""
    moves = generator.integers(1, classes, len(y), np.int32)
    return (y + (generator.random(len(y)) < chance) * moves) % classes
