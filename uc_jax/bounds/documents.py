"""Puts a language model's documents in one form: an array of tokens, padded with -1."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.inputs import to_numpy
from uc_jax.data.points import Points
from uc_jax.data.raw import as_raw
from uc_jax.measures.sequences import Padded

IDS, MASK = "input_ids", "attention_mask"


def as_documents(x: Any, y: Any, x_test: Any, y_test: Any) -> list[Any]:
    """The same four arguments: texts, or tokens of one width, and zeros for the targets."""
    found = []
    for name, given, target in ("x", x, y), ("x_test", x_test, y_test):
        if given is not None:
            given = as_raw(given, name) or as_tokens(name, given)
        if np.ndim(target) > 1 and not np.array_equal(_padded(name, target), given):
            raise InputError(f"next_token scores {name}'s own tokens: leave out its targets")
        found.append(given)
    if all(isinstance(part, np.ndarray) for part in found):
        width = max(part.shape[1] for part in found)
        found = [np.pad(z, [(0, 0), (0, width - z.shape[1])], constant_values=-1) for z in found]
    return [z for part in found for z in (part, None if part is None else np.zeros(len(part), int))]


def as_tokens(name: str, x: Any) -> np.ndarray:
    """From an array with negative padding, lists of any lengths, or a tokenizer's output."""
    if isinstance(x, Mapping):
        if not {IDS} <= set(x) <= {IDS, MASK}:
            raise InputError(f"for next_token, {name} must hold just {IDS} and any {MASK}")
        tokens = _padded(name, x[IDS])
        if (mask := _padded(name, x[MASK]) if MASK in x else tokens >= 0).shape != tokens.shape:
            raise InputError(f"the {IDS} and the {MASK} of {name} differ in shape")
        tokens = np.where(mask > 0, tokens, np.int32(-1))
    else:
        tokens = _padded(name, x)
    if (gaps := ((tokens[:, :-1] < 0) & (tokens[:, 1:] >= 0)).any(axis=1)).any():
        raise InputError(
            f"document {gaps.argmax()} of {name} has padding before a token: pad on the right"
        )
    return tokens


def _padded(name: str, x: Any) -> np.ndarray:
    if isinstance(x, list | tuple) or getattr(x, "dtype", None) == np.dtype(object):
        rows = [np.ravel(to_numpy(row)) for row in x]
        x = np.full((len(rows), max(map(len, rows), default=0)), -1.0)
        for padded, row in zip(x, rows, strict=True):
            padded[: len(row)] = row if row.dtype.kind in "biuf" else np.nan
    x = to_numpy(x)
    if x.ndim != 2 or not x.size or x.dtype.kind not in "biuf" or not _are_whole(x):
        raise InputError(
            f"for next_token, {name} must hold texts (in a file, name their --text_column), or "
            "whole numbers of shape (documents, tokens)"
        )
    return np.maximum(x.astype(np.int32), -1)


def _are_whole(x: np.ndarray) -> bool:
    return bool(abs(x).max() < 2**31 and (x.dtype.kind != "f" or (x == np.rint(x)).all()))


def scored_documents(
    points: Points, tokens: np.ndarray, keys: tuple[str, ...]
) -> tuple[Points, np.ndarray]:
    """The documents that have a token to predict, and their rows.

    The model gets an array of tokens or, if there are `keys`, a dict of those. Which documents
    stay depends on each one alone, so those that do are independent draws of such documents.
    """
    lengths = (tokens >= 0).sum(axis=1)
    if not len(rows := np.flatnonzero(lengths >= 2)):
        raise InputError("no document has two tokens, so there is nothing to predict")
    tokens = tokens[rows]
    parts = {IDS: np.maximum(tokens, 0), MASK: (tokens >= 0).astype(np.int32)}
    x = Padded.of({key: parts[key] for key in keys} or parts[IDS], lengths[rows])
    groups = None if points.groups is None else points.groups[rows]
    return Points(x, tokens, groups, "tokens"), rows
