"""Writes measures.md from the catalogue. Run it after adding a measure."""

import itertools
import re
from pathlib import Path

from uc_jax import measures
from uc_jax.bounds.certificates import CERTIFICATES
from uc_jax.bounds.class_rows import CLASS_CERTIFICATES

# Costs and needs that many rows share, and the labels that the page defines for them.
_LABELS = {
    "a sum over the weights": "sum",
    "the top singular value of each layer": "SVD",
    "a forward pass": "pass",
    "a forward pass, and the top singular value of each layer": "pass, SVD",
    "passes of 256 points, until the standard error is 5% or there are 4096 draws": "noise",
    "no weights in an opaque node": "layers",
    "no normalisation but BatchNorm, and no attention, gate or opaque node": "paths",
    "a function that JAX can differentiate": "gradients",
    "definition": "",
    "a forward pass of one point": "one point",
    "a Lipschitz constant at every node": "Lipschitz",
}
# What many definitions say, and the page says once.
_SAID_ONCE = re.compile(r", in the rows `layer1_\w+` and so on|^\S.{5,14}\$ for (?=\$v = )")
_HEAD = r"""# The catalogue of measures

<!-- Written by docs/catalogue.py. -->

[`bounds.report(measures=...)`](bounds.md) and `--measures` take these names. By default a report has the first table,
the terms and the certificates. `measures.ALL` has every measure and term but the costly ones.

- $M$ is a point's margin: its label's logit minus the largest other. $\ell$ is its softmax cross-entropy, or
  [without classes](losses.md) its squared error or binary cross-entropy.
- $w$ is the vector of all weights and biases, and $w^0$ its initial value, or zero if none is given.
- $K_i$ is layer $i$'s (in, out) matrix with BatchNorm folded in, or a convolution's Jacobian, and
  $\Delta_i = K_i - K^0_i$. $\lVert K\rVert_{2,1}$ is the $\ell_2$ norm over inputs, summed over outputs.
- There are $n$ training points and $L$ layers.

The **cost** is a *sum* over the weights, each layer's top singular value (*SVD*), a forward *pass* over the data, or
passes of 256 points with *noise* on the weights, until the standard error is 5% or there are 4096 draws.

A row may **need** all weights to be in [known *layers*](graphs.md), *gradients* from JAX, a *Lipschitz* constant at
every node, or *paths*: no attention, gate, opaque node or normalisation other than BatchNorm. Derivatives take a norm's slope
at 0 to be 0. A norm of layer $i$ gives the rows `layer1_spectral` and so on. A source of ″ is the one above.
"""
_COSTLY = """
These are `measures.ON_REQUEST`. Each is computed only when it is named, so not by a default report or study, nor by `all`.
Settings follow the name, in Python and on the command line: `hessian_spectrum:steps=50:probes=4`.
The table behind a value is `report.results[name].details`, which `uc-jax bounds` draws, and writes to `name.csv`.
"""
_JIANG = r"""
These are `measures.JIANG`, from Jiang et al. (2020) and Dziugaite et al. (2020). Each is $\sqrt{v/n}$, or for
`jiang_log_` names its logarithm. Biases count only in the path norm and the noise.

- $s_i = \lVert K_i\rVert_2$. $f_i$ and $d_i$ are the Frobenius norms of layer $i$'s kernel and of its change.
- The kernels have $N$ entries $w_j$, and $p$ is the $\ell_2$ path norm.
- $m$ is the 10th percentile of the margins, and must be positive.
- $\sigma$ and $\sigma'$ are those of `flatness` and `flatness_magnitude_aware`, with BatchNorm folded in.

[The code of Dziugaite et al.](https://github.com/nitarshan/robust-generalization-measures) differs in three ways: it
passes $\sigma^2$ as the noise's standard deviation, takes $\lvert m\rvert$, and uses the spectral norm of the reshaped
kernel or of a circular convolution.
"""
_TERMS = r"""
Terms drop constants, logarithms and biases, as in Nagarajan and Kolter's notebook. $B$ is the largest input norm, $h$ the
largest hidden width, and $\gamma$ the median training margin, which must be positive.
In a chain, the [gain](graphs.md#norms-and-terms-on-a-graph) $g_i$ is the product of the other
layers' spectral norms and all activations' Lipschitz constants.
"""
_CERTIFICATES = """
[Their formulas and proofs](certificates.md) have their own page. A *chain* is a network without branches.
"""


def _table(title: str, entries: list, text: str = "") -> str:
    """A section with a row for each entry. If all share a source, `text` names it."""
    columns = {"name": "Name", "formula": "Definition", "cost": "Cost", "needs": "Needs"}
    if len({entry.source for entry in entries}) > 1:
        columns["source"] = "Source"
    rows = [list(columns.values()), ["---"] * len(columns)]
    before = None
    for _, group in itertools.groupby(entries, lambda x: re.sub(r"_q\d+$", "", x.name)):
        first, *others = alike = list(group)
        _, formula, *cells = (getattr(first, field) for field in columns)
        formula = formula.replace("the 0%", "that percent") if others else formula
        if "source" in columns and first.source and first.source == before:
            cells[-1] = "″"
        names, before = ", ".join(f"`{x.name}`" for x in alike), first.source
        rows.append([names, _SAID_ONCE.sub("", formula), *(_LABELS.get(x, x) for x in cells)])
    return "\n".join([f"\n## {title}\n{text}", *(f"| {' | '.join(row)} |" for row in rows), ""])


def page() -> str:
    """The text of measures.md."""
    further = [x for x in measures.ALL if x not in measures.DEFAULT + measures.JIANG]
    return (
        _HEAD
        + _table("Default measures", [x for x in measures.DEFAULT if x.kind == "measure"])
        + _table("Further measures", further)
        + _table("Costly measures", list(measures.ON_REQUEST), _COSTLY)
        + _table("The measures of Jiang et al.", list(measures.JIANG), _JIANG)
        + _table("Terms", [x for x in measures.ALL if x.kind == "term"], _TERMS)
        + _table("Certificates", [*CERTIFICATES, *CLASS_CERTIFICATES], _CERTIFICATES)
    )


if __name__ == "__main__":
    Path(__file__).with_name("measures.md").write_text(page(), encoding="utf-8")
