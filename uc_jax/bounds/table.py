"""A report's rows, and how they print."""

import dataclasses
import decimal
import math
import re
import textwrap
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from uc_jax import _checks, _latex
from uc_jax.bounds.formulas import Curve
from uc_jax.measures import NotApplicable, Value
from uc_jax.measures.measure import joined

MEANINGS = {
    "certificate": "Certificates: upper limits on the true error. Each holds with its own δ.",
    "term": "Terms: leading factors as papers plot them. They bound nothing.",
    "measure": "Measures: numbers read from the network. Logarithms are natural.",
}
# The fact that comes first, if a report has it.
WARNING = "warning"
LAYER_ROW = re.compile(r"layer([1-9]\d*)_(.+)")
# With more rows of single layers than this, the terminal leaves them out.
_MOST_LAYER_ROWS = 48


class Row(NamedTuple):
    """A row of a `Report`. A field that the row does not have is NaN.

    Attributes:
        name: the name of the measure, term or certificate.
        kind: `measure`, `term` or `certificate`.
        value: the number. A certificate is capped at 1.
        note: a remark on the value, or the reason why there is none.
        source: the publication that it follows.
        delta: the probability with which a certificate may be false.
        uncapped: a certificate before the cap.
        log10: of `uncapped`, or of a term. It is finite also where they overflow.
        vacuous: whether a certificate is 1.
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
    """

    rows: tuple[Row, ...]
    facts: Mapping[str, str]
    margins: np.ndarray
    curves: Mapping[str, Curve]
    results: Mapping[str, Value | NotApplicable] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        ordered = sorted(self.facts.items(), key=lambda fact: fact[0] != WARNING)
        _checks.assign(self, facts=dict(ordered))

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def to_frame(self) -> pd.DataFrame:
        """Gives the table as numbers.

        Returns:
            A frame with a column for each field of `Row`, and the `uncertainty` of each estimate.
        """
        frame = pd.DataFrame(self.rows).astype({"value": float, "vacuous": "boolean"})
        errors = [getattr(self.results.get(x.name), "uncertainty", math.nan) for x in self.rows]
        return frame.assign(uncertainty=errors)

    def formatted(self) -> pd.DataFrame:
        """Gives the table as it is printed.

        Returns:
            A frame of text, in which certificates are rounded up.
        """
        columns = ["name", "kind", "value", "uncapped", "δ", "source", "note"]
        return pd.DataFrame(map(_cells, self.rows), columns=columns)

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
        if summary := of_layers.sum() > _MOST_LAYER_ROWS:
            table = table[~of_layers]
        width = table["name"].str.len().max()
        for kind, rows in table.groupby("kind", sort=False):
            lines += ["", MEANINGS[str(kind)]]
            for name, _, value, uncapped, delta, source, note in rows.itertuples(index=False):
                size = f"uncapped {uncapped}, δ = {delta}" if uncapped else ""
                text = f"{joined(size, note)} [{source}]".strip()
                lines.append(_wrapped(f"  {name:{width}} {value:>10}  ", text))
        if summary:
            where = "`to_frame()`, bounds.csv and report.html"
            lines += ["", f"The {of_layers.sum():,} rows of single layers are in {where}."]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        facts = pd.Series(self.facts).to_frame().to_html(header=False)
        return facts + self.formatted().to_html(index=False, justify="left")


def rounded_up(value: float) -> str:
    return str(decimal.Context(4, decimal.ROUND_CEILING).create_decimal_from_float(value))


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
