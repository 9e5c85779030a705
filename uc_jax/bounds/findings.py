"""Puts beside a report's rows what is needed to read them: the loss, a constant's, the classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax.bounds.certificates import HOLD_OUT, Assumptions, examine_test_points
from uc_jax.bounds.class_rows import CLASS_CERTIFICATES, limits_by_class
from uc_jax.bounds.formulas import Curve
from uc_jax.bounds.table import Predictions, Report, Row
from uc_jax.data.labels import describe_classes
from uc_jax.losses import baseline_of, zero_one
from uc_jax.measures import Context, NotApplicable, Value

_ASSUMED = (
    "what the data cannot show: the {units} are independent draws from one law, with no hidden "
    "groups or noisy copies; the architecture, the initial weights and any scaling were fixed "
    "without them; no test point helped to train or choose the model{loss}; and whatever an option "
    "vouches for"
)


def assemble(
    context: Context,
    assumed: Assumptions,
    rows: Sequence[Row],
    results: Mapping[str, Value | NotApplicable],
    curves: Mapping[str, Curve],
    facts: Mapping[str, str],
    *,
    is_default_cap: bool,
) -> Report:
    """The report of what `tabulate` gave. It runs the model on no points that the rows did not."""
    loss, on_test = context.loss, context.test_points is not None
    valued = {name for name, result in results.items() if isinstance(result, Value)}
    fields: dict[str, Any] = {"unit": "points" if context.points.groups is None else "groups"}
    facts = {**facts, **_about_the_loss(context, is_default_cap)}
    if any(row.kind == "certificate" for row in rows):
        facts["assumed"] = _ASSUMED.format(
            units=fields["unit"], loss="" if loss == zero_one else ", the loss or its limit"
        )
    if HOLD_OUT.name in valued:
        fields["n"] = context.cached(examine_test_points, assumed)[0].units
    if valued & {bound.name for bound in CLASS_CERTIFICATES}:
        fields |= _by_class(context, assumed)
    tested = on_test and context.has_computed("test_losses")
    has_run = curves or context.has_computed("margins") or context.has_computed("losses")
    if context.targets == "values" and (tested or has_run):
        outputs, y = context.scores(tested).predictions, context.y_test if tested else context.y
        if outputs.size == y.size:
            points = "test" if tested else "training"
            fields["predictions"] = Predictions(outputs, np.array(y).reshape(outputs.shape), points)
    if tested and not loss.is_zero_one:
        at_upper = np.isclose(context.test_losses, loss.upper, rtol=1e-6, atol=0)
        if loss.cap:
            outputs, y, _ = fields["predictions"]
            at_upper = (abs(outputs - y) >= loss.cap).any(axis=1)
        fields["at_upper"] = float(at_upper.mean())
    margins = context.margins.copy() if has_run and context.has_classes else np.empty(0)
    fields |= {"loss": loss, "baseline": context.cached(_baseline, on_test)}
    return Report(tuple(rows), facts, margins, curves, results, **fields)


def no_better_than_a_constant(context: Context) -> str:
    """A warning with the likely causes, if the training loss is that high. Otherwise ""."""
    own, constant = context.mean_loss(False), context.cached(_baseline, False)
    if own < constant or own == context.loss.lower:
        return ""
    other = "the targets' units or scaling" if context.targets == "values" else "the labels' order"
    return (
        f"THE TRAINING LOSS OF {own:.4g} IS NO BETTER THAN A CONSTANT'S, {constant:.4g}: the "
        f"weights may be untrained, as when --params is forgotten, or {other} or the inputs' "
        "layout or scale may not be those of training"
    )


def _baseline(context: Context, on_test: bool) -> float:
    points: Any = context.test_points if on_test else context.points
    y = context.y_test if on_test else context.y
    return baseline_of(y, context.loss, points.groups, context.outputs)


def _about_the_loss(context: Context, is_default_cap: bool) -> dict[str, str]:
    loss, facts = context.loss, {}
    if context.has_classes:
        facts["labels"] = describe_classes(context.classes, context.outputs)
    if loss != zero_one:
        facts["loss"] = f"the {loss.words}, which is at most {loss.upper:.6g}"
        if is_default_cap:
            facts["loss"] += "; the cap was taken from the training targets, and --loss_cap sets it"
    opening, style = "always giving the commonest class errs on {:.4f} of", "{:.4f} of"
    if loss != zero_one or context.points.groups is not None:
        opening, style = "the best constant has a loss of {:.4g} on", "{:.4g} on"
    facts["baseline"] = f"{opening.format(context.cached(_baseline, False))} the points"
    if context.test_points and context.test_inputs is not context.inputs:
        facts["baseline"] += (
            f", and {style.format(context.cached(_baseline, True))} the test points"
        )
    return facts


def _by_class(context: Context, assumed: Assumptions) -> dict[str, Any]:
    limits, labels = context.cached(limits_by_class, assumed), context.classes.tolist()
    errors = np.where(limits.counts > 0, limits.errors, np.array(None))
    columns = {"per_class": limits.per_class, "class_errors": errors, "class_counts": limits.counts}
    found = {name: dict(zip(labels, x.tolist(), strict=True)) for name, x in columns.items()}
    return {**found, "balanced": float(limits.balanced)}
