"""A report's limits on each class's error and on the balanced error, from its test points."""

import numpy as np

from uc_jax.bounds.certificates import (
    HOLD_OUT,
    Assumptions,
    Bound,
    HeldOutLimit,
    examine_test_points,
)
from uc_jax.bounds.classes import ClassLimits, class_limits
from uc_jax.bounds.table import rounded_up
from uc_jax.measures import Context, NotApplicable
from uc_jax.measures.measure import joined

_LISTED = 4


def limits_by_class(context: Context, assumed: Assumptions) -> ClassLimits:
    """They are for the 0-1 error, whatever the context's loss is."""
    errors = context.test_margins <= 0
    repeats, evidence = context.cached(examine_test_points, assumed)
    if evidence.dependent:
        raise NotApplicable(f"there is no hold-out bound: {evidence.dependent}")
    delta = assumed.delta * context.share_of_delta
    return class_limits(errors, context.y_test, len(context.classes), repeats, delta)


def _balanced(context: Context, assumed: Assumptions) -> HeldOutLimit:
    limits = context.cached(limits_by_class, assumed)
    measured = np.mean(limits.errors[limits.counts > 0])
    note = f"the mean of the classes' 0-1 errors, which is {measured:.4g} on the test points"
    return _with_caveats(context, assumed, limits.balanced, note)


def _worst_class(context: Context, assumed: Assumptions) -> HeldOutLimit:
    limits, labels = context.cached(limits_by_class, assumed).per_class, context.classes.tolist()
    worst = np.argsort(-limits, kind="stable")[:_LISTED]
    listed = ", ".join(f"{float(rounded_up(limits[i])):.4g} for {labels[i]!r}" for i in worst)
    if len(labels) > _LISTED:
        listed += f", and {len(labels) - _LISTED:,} more in `per_class` and on the page"
    note = f"the limits on the classes' 0-1 errors, which hold together, are {listed}"
    return _with_caveats(context, assumed, limits.max(), note)


def _with_caveats(context: Context, assumed: Assumptions, limit: float, note: str) -> HeldOutLimit:
    repeats, evidence = context.cached(examine_test_points, assumed)
    absent = np.count_nonzero(context.cached(limits_by_class, assumed).counts == 0)
    note = joined(
        note,
        f"classes with no test point count as 1 ({absent:,} here)" * bool(absent),
        "they are for a new group that holds the class" * (repeats.groups is not None),
        "they are for the test points' law" * bool(evidence.other_law),
        "repeated rows count as in the hold-out certificate" * bool(repeats.note("")),
    )
    return HeldOutLimit(limit, 1.0, note, is_binomial=repeats.groups is None)


_ABOUT = "a forward pass", "classes, and test data", HOLD_OUT.source
BALANCED = Bound(
    "balanced_certificate",
    None,
    "a hold-out limit on the mean of the classes' errors",
    *_ABOUT,
    of_test_points=_balanced,
)
WORST_CLASS = Bound(
    "worst_class_certificate",
    None,
    "the largest of the hold-out limits on each class's error, which share δ",
    *_ABOUT,
    of_test_points=_worst_class,
)
CLASS_CERTIFICATES = BALANCED, WORST_CLASS
