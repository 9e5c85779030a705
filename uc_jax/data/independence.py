"""Tests a certificate's assumption that the points are independent draws from one law.

docs/guards.md says what each finding does to a certificate. Where the rows have groups, it is the
groups that must be independent, and the rows of one may depend on each other in any way.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from uc_jax.data import stand_ins
from uc_jax.data.exchangeable import other_law, too_near
from uc_jax.data.inputs import Inputs
from uc_jax.data.interpolated_rows import is_interpolated
from uc_jax.data.repeats import Repeats
from uc_jax.data.shared_values import shares_values
from uc_jax.data.sketches import NEIGHBOURS, Sketch, sketch

_REMEDY = (
    "so they are not independent: give the rows as they were, or one from each group, or give "
    "certify or bounds a --group_column that keeps each with its sources"
)


class Rows(NamedTuple):
    """A set of inputs `x`, with their `repeats`, which know any groups, and any targets `y`."""

    x: Inputs
    repeats: Repeats
    y: np.ndarray | None = None


class Evidence(NamedTuple):
    """How a set of points breaks the assumption. Each field is a sentence, or empty.

    Attributes:
        dependent: why they are not independent, of each other or of the training points.
        other_law: how their law differs from the training points'.
    """

    dependent: str = ""
    other_law: str = ""


NO_EVIDENCE = Evidence()


class Examination:
    """Sketches the training points and any further sets once, and runs each test on request.

    Args:
        train: the training points, with their labels.
        others: further sets, by what a message calls them, such as "test points".
        natural_repeats: whether the user vouches for values that recur.
    """

    def __init__(
        self, train: Rows, others: Mapping[str, Rows], *, natural_repeats: bool = False
    ) -> None:
        self._train, self._others, self._vouched = train, others, natural_repeats
        self._first, *rest = _sketches([train, *others.values()])
        self._distinct = self._first.without(train.repeats.copies)
        self._sketches = dict(zip(others, rest, strict=True))

    @functools.cached_property
    def dependence(self) -> str:
        """Why the training points are not independent, or "" if nothing shows that."""
        return _dependence("training points", [self._distinct], [self._train], self._vouched)

    def against(self, name: str) -> Evidence:
        """The evidence against the further set of this name. There is none if it was not given."""
        if not (rows := self._others.get(name)):
            return NO_EVIDENCE
        own, twins = self._sketches[name], rows.repeats.twins
        law = _other_law(self._train, self._first, rows, own)
        near = too_near(self._first, own, twins)
        if law and not near:
            # They may be copies of training rows that were standardised differently.
            first, second = _sketches([self._train, rows], standardise_each=True)
            near = too_near(first, second, twins)
        fresh = own.without(rows.repeats.copies | twins)
        dependent = _dependence(name, [fresh, self._distinct], [rows, self._train], self._vouched)
        if near and not dependent:
            dependent = (
                f"the {name} lie nearer to the training points than those lie to each other, as "
                "noisy copies do: give points that were drawn on their own"
            )
        if law.startswith("column") and rows.x.shape[1:] in stand_ins.SHAPES:
            law = "content"
        differs = f"the {name} have another law than the training points (they differ in {law})"
        return Evidence(dependent, differs if law else "")

    def is_split_too_near(self, prior: np.ndarray, bound: np.ndarray, twins: np.ndarray) -> bool:
        """Tests whether a split of the training points puts noisy copies on its two sides.

        Args:
            prior: the indices of the rows that a prior is trained on.
            bound: the indices of the rows that the bound is computed on.
            twins: for each of `bound`, whether it equals one of the prior's rows.

        Returns:
            True if the `bound` rows lie nearer to the `prior` rows than those lie to each other.
        """
        in_prior, in_bound, is_twin = np.zeros((3, len(self._train.x)), bool)
        in_prior[prior], in_bound[bound], is_twin[bound] = True, True, twins
        return len(prior) > NEIGHBOURS and too_near(
            self._first.without(~in_prior), self._first.without(~in_bound), is_twin
        )


def _sketches(sets: list[Rows], *, standardise_each: bool = False) -> list[Sketch]:
    groups = [rows.repeats.groups for rows in sets]
    inputs = [stand_ins.for_distances(rows.x) for rows in sets]
    return sketch(inputs, groups, standardise_each=standardise_each)


def _dependence(name: str, sets: list[Sketch], rows: list[Rows], natural_repeats: bool) -> str:
    """Judges the first of the `sets`, whose rows may have been made from those of any."""
    own, *others = (
        x._replace(x=stand_ins.for_values(z.x)) for x, z in zip(sets, rows, strict=True)
    )
    if not natural_repeats and shares_values(own, others):
        return (
            f"many {name} hold other points' values in another place, as flips, shifts and windows "
            f"do, {_REMEDY}. If the values recur in independent draws, give --natural_repeats"
        )
    if is_interpolated(sets[0], sets[1:], [x.y for x in rows]):
        return f"many {name} lie on the line between two other points, as SMOTE's do, {_REMEDY}"
    return ""


def _other_law(train: Rows, first: Sketch, other: Rows, second: Sketch) -> str:
    """Repeated rows have guards of their own, so the laws must differ without them too."""
    assert train.y is not None
    found = other_law(first, second, train.y, other.y)
    repeated = other.repeats.copies | other.repeats.twins
    if found and (train.repeats.copies.any() or repeated.any()):
        first, second = first.without(train.repeats.copies), second.without(repeated)
        return other_law(first, second, train.y, other.y)
    return found
