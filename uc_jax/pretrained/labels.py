"""Matches the data's labels to the names of a classifier's outputs."""

import collections
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.labels import flat_labels


def match_labels(names: Sequence[str], seen: np.ndarray, model: str, advice: str) -> np.ndarray:
    """The label of each logit, where the distinct labels `seen` are its names or its indices."""
    count, labels = max(len(names), 2), seen.tolist()
    full, partial = collections.defaultdict(list), collections.defaultdict(list)
    for index, name in enumerate(names if len(names) > 1 else ()):
        full[_plain(name)].append(index)
        # ImageNet's names list synonyms, as in "tench, Tinca tinca".
        for part in {*map(_plain, name.split(","))}:
            partial[part].append(index)
    found = [full[_plain(label)] or partial[_plain(label)] for label in labels]
    if all(len(indices) == 1 for indices in found):
        own = {indices[0]: label for indices, label in zip(found, labels, strict=True)}
        # `encode_labels` ignores letter case, but no other difference between two labels.
        if len(own) == len({str(label).lower() for label in labels}):
            unique = (x if len(full[_plain(x)]) == 1 else f"{x} ({i})" for i, x in enumerate(names))
            return flat_labels("classes", [str(own.get(i, x)) for i, x in enumerate(unique)])
    if seen.dtype.kind != "U" and labels[0] >= 0 and labels[-1] < count:
        # A shorter run from 0 or 1 numbers the classes of some other task.
        is_run = labels[0] <= 1 and labels[-1] - labels[0] + 1 == len(labels)
        if not (is_run and 1 < len(labels) < count):
            return np.arange(count)
    raise InputError(
        f"the labels ({_listed(labels)}) are not the names of {model}'s {count} classes "
        f"({_listed(names)}): list your label for each, in that order, in --classes{advice}"
    )


def _plain(label: Any) -> str:
    return re.sub(r"[\s_]+", "", str(label)).casefold()


def _listed(labels: Sequence[Any]) -> str:
    return ", ".join(map(repr, labels[:20])) + ", …" * (len(labels) > 20)
