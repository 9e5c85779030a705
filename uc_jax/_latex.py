"""A table of texts as LaTeX, in which no cell can be a command."""

import re
from collections.abc import Iterable, Sequence

_GREEK = "α alpha γ gamma δ delta ε varepsilon λ lambda φ varphi σ sigma τ tau Δ Delta"
_SIGNS = "± pm × times → to ≤ leq ≥ geq √ surd · cdot ∞ infty"
_WORDS = f"{_GREEK} {_SIGNS}".split()
_RAISED = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
_LOWERED = str.maketrans(_RAISED, "-0123456789")
_ESCAPES = {
    **{sign: rf"${{\{name}}}$" for sign, name in zip(_WORDS[::2], _WORDS[1::2], strict=True)},
    **{sign: rf"\{sign}" for sign in "#$%&_{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    # After the \\ that ends a row, these would be read as its arguments.
    **{sign: f"{{{sign}}}" for sign in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "−": "$-$",
    "…": r"\dots{}",
}


def escaped(text: str) -> str:
    """The text on one line, with LaTeX's special characters and our symbols spelt out."""
    signed = re.sub(r"(?<![^\s\[(])-(?=\d)", "−", " ".join(text.split()))
    text = signed.translate(str.maketrans(_ESCAPES))
    return re.sub(f"[{_RAISED}]+", lambda power: f"$^{{{power[0].translate(_LOWERED)}}}$", text)


def tabular(header: Sequence[str], rows: Iterable[Sequence[str]], alignment: str) -> str:
    """A `tabular` with the rules of the package booktabs."""
    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in (header, *rows))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
