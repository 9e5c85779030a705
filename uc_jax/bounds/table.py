"""A report's rows, and how they print."""

import collections
import dataclasses
import decimal
import html
import math
import re
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from uc_jax import _checks, _latex
from uc_jax.bounds.formulas import Curve
from uc_jax.losses import Loss, zero_one
from uc_jax.measures import NotApplicable, Value
from uc_jax.measures.measure import joined
from uc_jax.measures.spectra import Layer, Spectrum
from uc_jax.measures.weights_alone import NEEDS_DATA

MEANINGS = {
    "certificate": "Certificates: upper limits on the true error. Each holds with its own δ.",
    "term": "Terms: leading factors as papers plot them. They bound nothing.",
    "measure": "Measures: numbers read from the network. Logarithms are natural.",
}
# The fact that comes first, if a report has it.
WARNING = "warning"
# The fact that a report with no data has.
WEIGHTS_ALONE = "weights alone"
LAYER_ROW = re.compile(r"layer([1-9]\d*)_(.+)")
_OF_CLASSES = "balanced_certificate", "worst_class_certificate"
# With more rows of single layers than this, the terminal leaves them out.
_MOST_LAYER_ROWS = 48
_OF_FIT = "power_law_alpha_error", "power_law_tail", "power_law_ks"
_MOST_LAYERS = 100


class Row(NamedTuple):
    """A row of a `Report`. A field that the row does not have is NaN.

    Attributes:
        name: the name of the measure, term or certificate.
        kind: `measure`, `term` or `certificate`.
        value: the number. A certificate is capped at its loss's upper limit, which is 1 for errors.
        note: a remark on the value, or the reason why there is none.
        source: the publication that it follows.
        delta: the probability with which a certificate may be false.
        uncapped: a certificate before the cap.
        log10: of `uncapped`, or of a term. It is finite also where they overflow.
        vacuous: whether a certificate is at that limit.
        margin: the γ of a term, or the best one of a certificate.
    """

    name: str
    kind: Literal["measure", "term", "certificate"]
    value: float = math.nan
    note: str = ""
    source: str = "definition"
    delta: float = math.nan
    uncapped: float = math.nan
    log10: float = math.nan
    vacuous: bool | None = None
    margin: float = math.nan


class Predictions(NamedTuple):
    """A regression's `outputs` and `targets`, and whether the `points` are "test" or "training"."""

    outputs: np.ndarray
    targets: np.ndarray
    points: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The table of `bounds.report`. It prints in a terminal and in a notebook.

    `report["vc_certificate"]` is the `Row` of that name.

    Attributes:
        rows: certificates, then terms, then measures.
        facts: what was read, such as the layers and the labels of the logits, with a constant
            predictor's error and the assumptions. A `warning` leads if the network is at chance.
        margins: each training point's margin. It is empty if no row needed them.
        curves: each margin-based certificate's `margins` γ, and its natural `log_sizes` there.
        results: for each row's name, a `measures.Value`, or a `measures.NotApplicable` with the
            reason why it has none.
        loss: the `losses.Loss` of `holdout_certificate`, `train_error` and `test_error`.
        unit: "points" or "groups": what is independent, and what a certificate is about.
        n: the number of those among the test points, without copies. None with no hold-out.
        baseline: the best constant's loss on the test points, or else on the training points.
        at_upper: the share of the test points that reach the loss's cap. None for a 0-1 loss.
        per_class: each label's upper limit on its true 0-1 error. They hold together, at δ. It is
            empty unless `worst_class_certificate` or `balanced_certificate` has a value.
        class_errors: each label's error on the test points, or None if none has it.
        class_counts: the number of test points, or groups, that have it.
        balanced: the upper limit on the mean of the classes' true errors, or None.
        predictions: a regression's `outputs` and `targets`, each of shape (points, values), on
            the test points if those were scored, and else on the training points.
        test_losses: for a language model, each test document's bits per token.
        caveat: an assumption that the headline repeats, as there is no way to check it.
        layer_details: what `layers()` gives beside the rows' values.
    """

    rows: tuple[Row, ...]
    facts: Mapping[str, str]
    margins: np.ndarray
    curves: Mapping[str, Curve]
    results: Mapping[str, Value | NotApplicable] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    loss: Loss = zero_one
    unit: Literal["points", "groups"] = "points"
    n: int | None = None
    baseline: float | None = None
    at_upper: float | None = None
    per_class: Mapping[Any, float] = dataclasses.field(default_factory=dict)
    class_errors: Mapping[Any, float | None] = dataclasses.field(default_factory=dict)
    class_counts: Mapping[Any, int] = dataclasses.field(default_factory=dict)
    balanced: float | None = None
    predictions: Predictions | None = None
    test_losses: np.ndarray | None = None
    caveat: str = ""
    layer_details: tuple[Layer, ...] = ()

    def __post_init__(self) -> None:
        ordered = sorted(self.facts.items(), key=lambda fact: fact[0] != WARNING)
        _checks.assign(self, facts=dict(ordered))

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def headline(self) -> str:
        """Gives the certificate to quote.

        It is the hold-out certificate if there is one. Otherwise it is the least of those from the
        training points. That choice depends on the data, so it holds with the sum of their δ.

        Returns:
            The claim in words, with its loss and its δ.
        """
        if WEIGHTS_ALONE in self.facts:
            return "These are measures of the weights alone. A certificate needs data."
        known = [x for x in self.rows if x.kind == "certificate" and not math.isnan(x.value)]
        # The classes' limits are on other quantities.
        known = [x for x in known if x.name not in _OF_CLASSES]
        held_out = [x for x in known if x.name == "holdout_certificate"]
        what = f"true {self.loss.words}"
        if not (rows := held_out or known):
            kind = "overall certificate" if self.per_class else "certificate"
            return f"This report has no {kind}, so it sets no limit on the network's {what}."
        new = "group" if self.unit == "groups" else "document" * (self.loss.targets == "tokens")
        what += "," * ("," in what) + f" on a new {new}" * bool(new)
        best, delta = min(rows, key=lambda row: row.value), math.fsum(row.delta for row in rows)
        if best.value < self.loss.upper and delta < 1:
            among = f", the least of {len(rows)}" * (len(rows) > 1)
            # The note may say that the test points are not distributed as the training points are.
            note = best.note.removeprefix(f"the {self.loss.words}").lstrip(", ")
            note = f": {note}" * bool(note)
            return (
                f"The network's {what} is at most {rounded_up(best.value)}, except with "
                f"probability δ = {delta:g} ({best.name}{among}{note}).{self._context(best.value)} "
                f"{self.caveat}"
            ).strip()
        if any(x.value < self.loss.upper for x in known):
            return "Some certificates are below 1. The table gives each with its own δ."
        advice = "" if held_out else " Test points would give a hold-out certificate."
        limit = f"{what} to less than {self.loss.upper:g}"
        return f"Every certificate is vacuous: none limits the {limit}.{advice}"

    def _context(self, certificate: float) -> str:
        """What a reader needs beside a certificate that is not on the plain error."""
        if self._is_plain:
            return ""
        text = ""
        if self.unit == "groups":
            text += " Each group weighs the same, so this is no claim about a single row."
        if is_language := self.loss.targets == "tokens":
            text += (
                " A document's loss is the mean over its tokens after the first, so this is for "
                "documents of two tokens or more, and is not the corpus's mean over tokens. The "
                f"uniform model takes {math.log2(dict(self.loss.arguments)['classes']):.4g} bits."
            )
        if self.at_upper is not None and (self.at_upper or not is_language):
            limit = "cap" if self.loss.cap else f"loss's upper limit, {self.loss.upper:.4g}"
            text += f" {100 * self.at_upper:.3g}% of the test points reach the {limit}."
        if self.baseline is not None:
            text += f" The best constant's loss on the test points is {self.baseline:.4g}"
            text += ", SO THIS DOES NOT SHOW THE NETWORK TO BE BETTER" * (
                certificate >= self.baseline
            )
            text += "."
        return text

    @property
    def _is_plain(self) -> bool:
        return self.loss == zero_one and self.unit == "points"

    @property
    def meanings(self) -> dict[str, str]:
        """:meta private:"""
        what = "error" if self.loss == zero_one else "loss"
        return {kind: text.replace("true error", f"true {what}") for kind, text in MEANINGS.items()}

    def to_frame(self) -> pd.DataFrame:
        """Gives the table as numbers.

        Returns:
            A frame with a column for each field of `Row`, and the `uncertainty` of each estimate.
        """
        frame = pd.DataFrame(self.rows).astype({"value": float, "vacuous": "boolean"})
        errors = [getattr(self.results.get(x.name), "uncertainty", math.nan) for x in self.rows]
        return frame.assign(uncertainty=errors)

    def layers(self) -> pd.DataFrame:
        """Gives the rows of single layers side by side.

        Returns:
            A frame indexed by the layers' names in your model, such as `fc1` or `Dense_0`, in the
            order of the rows `layer1_…`, `layer2_…`. It has each layer's `array` and its `shape`, a
            column for each measure, and a `note`. Beside `power_law_alpha` are its standard error,
            and the fitted tail's size and Kolmogorov-Smirnov distance. `singular_values` has each
            spectrum that was taken, in falling order. A convolution's is its reshaped kernel's.
        """
        lines = collections.defaultdict[int, dict[str, Any]](dict)
        for i, layer in enumerate(self.layer_details, 1):
            lines[i] = {"layer": layer.name, "array": layer.array, "shape": layer.shape}
        for row in self.rows:
            if match := LAYER_ROW.fullmatch(row.name):
                lines[int(match[1])].setdefault("layer", f"layer{match[1]}")
                lines[int(match[1])][match[2]] = row.value
        for i, layer in enumerate(self.layer_details, 1):
            alpha, why = self.results.get(f"layer{i}_power_law_alpha"), ""
            if isinstance(layer.spectrum, Spectrum):
                if isinstance(alpha, Value):
                    fit = alpha.uncertainty, *layer.spectrum.fit[1:]
                    lines[i] |= dict(zip(_OF_FIT, fit, strict=True))
                why = f"no fit: {alpha.reason}" if isinstance(alpha, NotApplicable) else ""
                lines[i]["singular_values"] = layer.spectrum.values.copy()
            lines[i]["note"] = joined(layer.note, why)
        frame = pd.DataFrame([lines[i] for i in sorted(lines)] or {"layer": []}).set_index("layer")
        last = ("stable_rank", "power_law_alpha", *_OF_FIT, "singular_values", "note")
        return frame[sorted(frame, key=lambda name: last.index(name) if name in last else -1)]

    def formatted(self) -> pd.DataFrame:
        """Gives the table as it is printed.

        Returns:
            A frame of text, in which certificates are rounded up.
        """
        columns = ["name", "kind", "value", "uncapped", "δ", "source", "note"]
        table = pd.DataFrame(map(_cells, self.rows), columns=columns)
        # Beside a capped loss, "uncapped" would pass for a limit on the loss without its cap.
        return table if self.loss.is_zero_one else table.assign(uncapped="")

    def to_latex(self) -> str:
        """Gives the printed table as LaTeX, with each estimate's ±, and without the notes.

        Returns:
            A `tabular` that needs the package booktabs. Its text is escaped.
        """
        table, errors = self.formatted().drop(columns="note"), self.to_frame()["uncertainty"]
        table["value"] += ["" if math.isnan(error) else f" ± {error:.2g}" for error in errors]
        return _latex.tabular(list(table.columns), table.to_numpy().tolist(), "llrrrl")

    def __repr__(self) -> str:
        lines = [_wrapped(f"{name}: ", fact) for name, fact in self.facts.items()]
        table = self.formatted()
        of_layers = table["name"].str.fullmatch(LAYER_ROW)
        is_alone, lacking = WEIGHTS_ALONE in self.facts, table["note"].str.contains(NEEDS_DATA)
        if is_alone:
            lines += ["", *self._layer_lines()]
            without, table = table["name"][lacking], table[~of_layers & ~lacking]
        elif of_layers.sum() > _MOST_LAYER_ROWS:
            table = table[~of_layers]
        width = table["name"].str.len().max()
        for kind, rows in table.groupby("kind", sort=False):
            lines += ["", self.meanings[str(kind)]]
            for name, _, value, uncapped, delta, source, note in rows.itertuples(index=False):
                size = f"uncapped {uncapped}, " * bool(uncapped) + f"δ = {delta}" * bool(delta)
                text = f"{joined(size, note)} [{source}]".strip()
                lines.append(_wrapped(f"  {name:{width}} {value:>10}  ", text))
        if is_alone and len(without):
            lines += ["", _wrapped("These need data: ", ", ".join(without))]
        elif not is_alone and of_layers.sum() > _MOST_LAYER_ROWS:
            where = "`to_frame()`, bounds.csv and report.html"
            lines += ["", f"The {of_layers.sum():,} rows of single layers are in {where}."]
        return "\n".join(lines if self._is_plain else [*lines, "", _wrapped("", self.headline())])

    def _layer_lines(self) -> list[str]:
        frame = self.formatted_layers()
        notes = [*dict.fromkeys(filter(None, frame.pop("note") if "note" in frame else ()))]
        if frame.empty:
            return ["No array is a matrix."]
        # A heading of two lines keeps the table narrow.
        frame.columns = pd.MultiIndex.from_tuples([x.rpartition("_")[::2] for x in frame])
        text = frame.rename_axis(index=None).to_string(
            sparsify=False, max_rows=_MOST_LAYERS, min_rows=_MOST_LAYERS
        )
        lines = [text, *(_wrapped("  ", note) for note in notes[:8])]
        return [*lines, "`layers()`, layers.csv and report.html have every layer's fit and note."]

    def formatted_layers(self, *, every_column: bool = False) -> pd.DataFrame:
        """:meta private:"""
        hidden = ["array", "singular_values", *_OF_FIT * (not every_column)]
        frame = self.layers().drop(columns=hidden, errors="ignore")
        for name in frame.columns.drop(["shape", "note"], errors="ignore"):
            frame[name] = [_number(x, False) or "n/a" for x in frame[name].tolist()]
        if "shape" in frame:
            frame["shape"] = ["×".join(map(str, x)) if x == x else "" for x in frame["shape"]]
        return frame.fillna("")

    def _repr_html_(self) -> str:
        facts = pd.Series(self.facts).to_frame().to_html(header=False)
        claim = "" if self._is_plain else f"<p>{html.escape(self.headline())}</p>"
        table = self.formatted()
        if WEIGHTS_ALONE in self.facts:
            facts += self.formatted_layers().to_html(justify="left")
            table = table[~table["name"].str.fullmatch(LAYER_ROW)]
        return claim + facts + table.to_html(index=False, justify="left")


def rounded_up(value: float) -> str:
    rounded = decimal.Context(4, decimal.ROUND_CEILING).create_decimal_from_float(value)
    return f"{rounded:f}" if 1 <= abs(value) < 1e12 else str(rounded)


def _cells(row: Row) -> list[str]:
    certified = not math.isnan(row.delta)
    huge = "" if math.isnan(row.log10) else f"10^{row.log10:.1f}"
    value, uncapped = (_number(x, certified) or huge for x in (row.value, row.uncapped))
    sizes = [uncapped, f"{row.delta:g}"] if certified else ["", ""]
    return [row.name, row.kind, value or "n/a", *sizes, row.source, row.note]


def _number(value: float, up: bool) -> str:
    if math.isnan(value):
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    if up:
        value = float(rounded_up(value))
    return f"{value:.4g}"


def _wrapped(head: str, text: str) -> str:
    return textwrap.fill(text, 120, initial_indent=head, subsequent_indent=" " * len(head))
