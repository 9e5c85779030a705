"""Checks what is to be predicted: a class, real values, or a set of labels."""

from typing import Any

import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax.data import labels
from uc_jax.data.inputs import marks_a_gap, parsed, to_numpy

KINDS = ("classes", "values", "labels")


def as_targets(name: str, y: Any, kind: str | None, *, from_table: bool = False) -> np.ndarray:
    """Checks that every point has a target of this kind.

    Args:
        name: what error messages call the targets.
        y: of shape (points,) or (points, k).
        kind: "classes", "values" (real numbers), "labels" (a 0 or 1 for each of k labels), or None
            if the loss has yet to tell. Text is then taken for classes, and numbers stay numbers.
            With "none", the loss needs no target, and all are 0.
        from_table: whether messages count data rows from 1, and not points from 0.

    Returns:
        Classes as integers or text, of shape (points,). Values as float64, of shape (points,), or
        (points, k) for k > 1. Labels as float64, of shape (points, k). With no kind, integers stay.
    """
    if kind == "none":
        return np.zeros(len(y), int)
    if kind is not None and _checks.one_of("targets", kind, KINDS) == "classes":
        return labels.flat_labels(name, y)
    array = to_numpy(y)
    if array.ndim not in (1, 2) or not array.size or array.dtype.kind == "c":
        raise InputError(
            f"{name} must hold a number or a vector for each point, not {array.dtype} of shape "
            f"{array.shape}"
        )
    cells = array.reshape(len(array), -1)
    numbers = cells if np.can_cast(cells.dtype, np.longdouble) else parsed(cells)

    def refusal(mask: np.ndarray, problem: str) -> InputError:
        row, column = np.argwhere(mask)[0]
        place = f"data row {row + 1}" if from_table else f"point {row}"
        place += f", {y.columns[column]!r}" if hasattr(y, "columns") else ""
        return InputError(f"{name} has {str(cells[row, column])[:100]!r} in {place}: {problem}")

    if (unread := np.isnan(numbers)).any():
        is_text = unread & ~marks_a_gap(cells)
        if not is_text.any():
            raise refusal(unread, "a missing target is never filled, so remove that row")
        # A stray word among numbers does not make them classes.
        if kind is None and cells.shape[1] == 1 and (numbers[~unread] % 1 == 0).all():
            return labels.flat_labels(name, array)
        raise refusal(is_text, "write a target as a plain number, with no unit or thousands mark")
    if np.isinf(numbers).any():
        raise refusal(np.isinf(numbers), "a target must be finite")
    if kind == "labels" and not (is_bit := np.isin(numbers, (0, 1))).all():
        raise refusal(~is_bit, "the Hamming loss needs a column of 0 and 1 for each label")
    numbers = numbers.astype(np.int64 if kind is None and numbers.dtype.kind in "biu" else float)
    return numbers[:, 0] if numbers.shape[1] == 1 and kind != "labels" else numbers


def are_classes(y: np.ndarray) -> bool:
    """Whether these checked targets are classes, and not values or sets of labels."""
    return y.ndim == 1 and y.dtype.kind != "f"


def describe_targets(y: np.ndarray, kind: str | None) -> str:
    if kind == "none":
        return "No labels were read"
    if kind == "classes" or y.dtype.kind == "U":
        return f"Classes: {labels.describe_counts(y)}"
    if kind == "labels":
        return (
            f"Targets: {y.shape[1]:,} labels, of which a row has {y.sum(1).mean():.3g} on average"
        )
    several = f"{y.shape[1]:,} numbers each, " if y.ndim == 2 else ""
    return f"Targets: {several}from {y.min():.10g} to {y.max():.10g}, median {np.median(y):.10g}"
