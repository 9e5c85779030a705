"""Puts beside a report's rows what is needed to read them: the loss, a constant's, the classes."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax.bounds.certificates import HOLD_OUT, Assumptions, examine_test_points
from uc_jax.bounds.class_rows import CLASS_CERTIFICATES, limits_by_class
from uc_jax.bounds.formulas import Curve
from uc_jax.bounds.table import Predictions, Report, Row
from uc_jax.data.labels import describe_classes
from uc_jax.data.raw import Images
from uc_jax.losses import baseline_of, zero_one
from uc_jax.measures import Context, NotApplicable, Value
from uc_jax.measures.spectra import SPECTRA, layers_of

_ASSUMED = (
    "what the data cannot show: the {units} are independent draws from one law, with no hidden "
    "groups or noisy copies; the architecture, the initial weights and any scaling were fixed "
    "without them; no test point helped to train or choose the model{loss}; and whatever an option "
    "vouches for"
)
_UNSEEN = "It assumes that the model never saw the test points."
_PUBLIC = (
    f"{_UNSEEN} For a pretrained model nobody can check that, and public test sets are often in "
    "its training data."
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
    is_public: bool = False,
) -> Report:
    """The report of what `tabulate` gave. It runs the model on no points that the rows did not.

    `is_public` says that others trained the model, on data that the user may not know.
    """
    loss, (train, test), first = context.loss, context.samples, context.samples.first
    on_test = test is not None
    valued = {name for name, result in results.items() if isinstance(result, Value)}
    fields: dict[str, Any] = {"unit": "points" if first.groups is None else "groups"}
    facts = {**facts, **_about_the_loss(context, is_default_cap)}
    if any(row.kind == "certificate" for row in rows):
        facts["assumed"] = _ASSUMED.format(
            units=fields["unit"], loss="" if loss == zero_one else ", the loss or its limit"
        )
    if HOLD_OUT.name in valued:
        fields["n"] = context.cached(examine_test_points, assumed)[0].units
        if is_public or not train:
            fields["caveat"] = _PUBLIC if is_public else _UNSEEN
            facts["assumed"] += f". {fields['caveat']}"
    if valued & {bound.name for bound in CLASS_CERTIFICATES}:
        fields |= _by_class(context, assumed)
    tested = on_test and context.has_computed("test_losses")
    has_run = train and (curves or any(map(context.has_computed, ("margins", "losses"))))
    if context.targets == "tokens" and tested:
        fields["test_losses"] = context.test_losses.copy()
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
    if "test_margin_q50" in valued:
        margins = context.test_margins.copy()
    fields |= {"loss": loss, "baseline": context.cached(_baseline, on_test)}
    if context.has_computed("graph"):
        with contextlib.suppress(NotApplicable):
            of_spectra = any(name.endswith(tuple(SPECTRA)) for name in valued)
            fields["layer_details"] = layers_of(context, with_spectra=of_spectra)
    return Report(tuple(rows), facts, margins, curves, results, **fields)


def no_better_than_a_constant(context: Context, on_test: bool) -> str:
    """A warning with the likely causes, if the mean loss is that high. Otherwise ""."""
    own, constant = context.mean_loss(on_test), context.cached(_baseline, on_test)
    other = "the targets' units or scaling" if context.targets == "values" else "the labels' order"
    other += " or the inputs' layout or scale"
    if isinstance(context.guarded.first.raw, Images):
        other += " (--image_mean and --image_std)"
    if context.targets == "tokens":
        # On few documents, the tokens' own frequencies are hard to beat.
        constant = math.log2(context.outputs)
        other = "its outputs may not be logits for the next token, or the tokens"
    if own < constant or own == context.loss.lower:
        return ""
    return (
        f"THE {'TEST' if on_test else 'TRAINING'} LOSS OF {own:.4g} IS NO BETTER THAN A "
        f"CONSTANT'S, {constant:.4g}: the weights may be untrained, as when --params is "
        f"forgotten, or {other} may not be those of training"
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
    if loss != zero_one or context.samples.first.groups is not None:
        opening, style = "the best constant has a loss of {:.4g} on", "{:.4g} on"
    if context.targets == "tokens":
        uniform = f"the uniform model takes {math.log2(context.outputs):.4g} bits per token"
        opening = f"{uniform}, and the best fixed frequencies of the tokens {{:.4g}} on"
    found = [
        (context.cached(_baseline, on_test), " the test points" if on_test else " the points")
        for on_test in (False, True)
        if context.samples[on_test]
    ]
    facts["baseline"] = ", and ".join(
        words.format(value) + points
        for words, (value, points) in zip((opening, style), found, strict=False)
    )
    return facts


def _by_class(context: Context, assumed: Assumptions) -> dict[str, Any]:
    limits, labels = context.cached(limits_by_class, assumed), context.classes.tolist()
    errors = np.where(limits.counts > 0, limits.errors, np.array(None))
    columns = {"per_class": limits.per_class, "class_errors": errors, "class_counts": limits.counts}
    found = {name: dict(zip(labels, x.tolist(), strict=True)) for name, x in columns.items()}
    return {**found, "balanced": float(limits.balanced)}
