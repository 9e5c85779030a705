"""What a report is asked for, checked once, and then computed for any weights."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax import _checks, losses
from uc_jax._checks import InputError
from uc_jax.bounds.certificates import Assumptions, Bound
from uc_jax.bounds.chance import diagnose
from uc_jax.bounds.documents import as_documents
from uc_jax.bounds.findings import assemble, no_better_than_a_constant
from uc_jax.bounds.formulas import Curve
from uc_jax.bounds.preparation import Prepared, prepare
from uc_jax.bounds.rows import Entry, chosen, default_names, tabulate
from uc_jax.bounds.table import WARNING, Report, Row
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.image_format import ImageFormat
from uc_jax.data.points import describe_point
from uc_jax.measures import Context, Measure, NotApplicable, Value, norms
from uc_jax.measures.context import as_samples
from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.margins import GAP, QUANTILES, TEST_ERROR, TEST_QUANTILES, TRAIN_ERROR
from uc_jax.measures.terms import TERMS
from uc_jax.networks.function import Classifier
from uc_jax.networks.importing import is_torch_module, load_state
from uc_jax.networks.mlp import Params

Tabulated = tuple[list[Row], dict[str, Value | NotApplicable], dict[str, Curve]]

_COSTLY = "it takes hundreds of passes of 256 points: ask for it with --flatness"
_OF_LAYERS = (
    *TERMS.values(),
    *norms.OVER_LAYERS,
    *norms.PATH_NORMS,
    *norms.LAYER_NORMS.values(),
    norms.KERNEL_DISTANCE,
    norms.LOG_LIPSCHITZ,
)
_LEFT_OUT = (
    "the terms and the layers' norms, which are slow on a large model: name them in --measures, "
    "as with log_product_spectral"
)


class Request:
    """The checked points and the chosen measures. The arguments are those of `bounds.report`.

    Attributes:
        entries: the certificates and measures to compute.
        assumed: δ, and what the caller vouches for.
        given: the points.
    """

    def __init__(
        self,
        *,
        x: Any,
        y: Any,
        delta: float,
        x_test: Any,
        y_test: Any,
        groups: Any,
        groups_test: Any,
        flatness: bool | None,
        natural_repeats: bool,
        pretrained: bool,
        measures: Iterable[str | Measure] | None,
        keep_columns: Sequence[str | int],
        max_tokens: int | None,
        image_size: int | tuple[int, int] | None,
        image_format: ImageFormat | None,
        **of_context: Any,
    ) -> None:
        self._kind = kind = losses.declared_targets(of_context["loss"])
        names = default_names(with_test=x_test is not None, targets=kind)
        entries = chosen(names if measures is None else measures)
        if measures is None and x is None and kind == "classes":
            entries = [x for x in entries if x not in QUANTILES] + [*TEST_QUANTILES]
        delta = _checks.real("delta", delta, 1e-300, 1)
        self.entries, self.assumed = entries, Assumptions(delta, natural_repeats, pretrained)
        certifies, keys = any(isinstance(entry, Bound) for entry in entries), ()
        if kind == "tokens":
            keys = tuple(first) if isinstance(first := x_test if x is None else x, Mapping) else ()
            x, y, x_test, y_test = as_documents(x, y, x_test, y_test)
        self.given = given = as_samples(
            *(x, y, groups, x_test, y_test, groups_test),
            natural_repeats=natural_repeats or not certifies,
            targets="none" if kind == "tokens" else kind,
            keep_columns=keep_columns,
        )
        if image_size is not None:
            image_format = dataclasses.replace(image_format or ImageFormat(), size=image_size)
        # Columns of tokens are no table's.
        if certifies and (kind != "tokens" or given.first.raw is not None):
            guard_columns(given.first, given.train and given.test)
        self._prepare = functools.partial(
            prepare, given=given, max_tokens=max_tokens, image_format=image_format, keys=keys
        )
        self.is_default, self._flatness, self._options = measures is None, flatness, of_context

    def context(self, model: Any, params: Params, init_params: Params) -> tuple[Context, Prepared]:
        """Joins a network to the points, and refuses one that cannot be used."""
        ready, given, options = self._prepare(model, params), self.given, dict(self._options)
        if ready.hub and (self._kind == "classes" or given.first.y.dtype.kind == "U"):
            labels = np.concatenate([x.y for x in given if x])
            options["classes"] = list(ready.hub.classes_for(labels, options["classes"]))
        context = Context(
            ready.model, params, ready.samples, None, init_params, guarded=ready.guarded, **options
        )
        # Bad input is refused here, and not in the row of whichever measure meets it first.
        _ = context.init_classifier, context.guarded_points(), context.loss
        return context, ready

    def tabulate(self, context: Context, ready: Prepared, entries: Sequence[Entry]) -> Tabulated:
        """`rows.tabulate`, without what a default report leaves out."""
        if self._omits_layers(ready):
            entries = [x for x in entries if x not in _OF_LAYERS]
        skipped = dict.fromkeys(FLATNESS, "not asked for")
        if self._flatness or self._flatness is None:
            is_costly = not self._flatness and self.is_default and ready.hub and self.given.train
            skipped = dict.fromkeys(FLATNESS, _COSTLY) if is_costly else {}
        rows, results, curves = tabulate(
            context, entries, self.assumed, skipped=skipped, forgiving=True
        )
        if self.is_default:
            optional = TEST_ERROR.name, GAP.name, *norms.LAYER_NORMS
            absent = {name for name in optional if isinstance(results.get(name), NotApplicable)}
            rows = [row for row in rows if row.name not in absent]
        return rows, {row.name: results[row.name] for row in rows}, curves

    def report(
        self, context: Context, ready: Prepared, found: Tabulated, *, warns: bool = True
    ) -> Report:
        """Puts the facts beside the rows. If it `warns`, it asks why a network is at chance."""
        given, (rows, results, curves) = self.given, found
        facts = {"network": _describe(context)} if context.has_computed("graph") else {}
        if self._kind != "tokens":
            count, shape = len(given.first), describe_point(context.any_inputs)
            facts["data"] = f"{count:,} {'test ' * (not given.train)}points of shape {shape}"
        measured = TRAIN_ERROR if given.train else TEST_ERROR
        if warns and measured.name in results and (warning := _warning(context, ready)):
            facts[WARNING] = warning
        if self._omits_layers(ready):
            facts["left out"] = _LEFT_OUT
        return assemble(
            *(context, self.assumed, rows, results, curves, ready.facts | facts),
            is_default_cap=losses.needs_cap(self._options["loss"], self._options["loss_cap"]),
            is_public=bool(ready.hub),
        )

    def _omits_layers(self, ready: Prepared) -> bool:
        return bool(ready.hub) and self.is_default and self._kind != "tokens"


def loaded(model: Any, weights: Params) -> Params:
    """The weights, which for a PyTorch module may be given as a checkpoint's path."""
    if not isinstance(weights, str | os.PathLike):
        return weights
    if not is_torch_module(model):
        raise InputError(f"only a PyTorch module takes a file: give runs.load_weights({weights!r})")
    return load_state(model, weights)


def _warning(context: Context, ready: Prepared) -> str:
    """Says so if the network seems not to have learnt its training points, or else its task."""
    on_test = not context.samples.train
    # One that is trained for rare classes may err more often than a constant, and rightly so.
    if not context.has_classes or context.loss.is_balanced:
        return no_better_than_a_constant(context, on_test)
    model, y = context.classifier, context.y_test if on_test else context.y
    assert isinstance(model, Classifier)
    if not (error := np.mean(context.scores(on_test).margins <= 0)):
        return ""
    return diagnose(
        *(model, context.any_inputs, y, context.classes, error),
        encoder=ready.encoder,
        points="TEST" if on_test else "TRAINING",
    )


def _describe(context: Context) -> str:
    try:
        return context.graph.describe()
    except NotApplicable as error:
        return f"not read: {error.reason}"
