"""Writes measures.md from the catalogue. Run it after adding a measure."""

from pathlib import Path

from uc_jax import measures
from uc_jax.bounds.certificates import CERTIFICATES

_HEAD = r"""# The catalogue of measures

<!-- Written by docs/catalogue.py. -->

`bounds.report(..., measures=[...])` and `uc-jax bounds --measures=...` take these names, and compute only
those. [Your own measure](bounds.md#your-own-measures) goes in the same list. By default a report has
every certificate and term, and the first table's measures. `measures.ALL` has all the measures and terms.

| Symbol | Meaning |
|---|---|
| $M$ | a point's margin: its label's logit less the largest other |
| $w$, $w^0$ | all trained weights and biases as one vector, and its initial value |
| $K_i$, $K^0_i$, $\Delta_i$ | layer $i$'s (in, out) matrix with BatchNorm folded in, its initial value, and their difference. A convolution counts as its Jacobian |
| $g_i$ | in a chain, the product of the other layers' spectral norms and of all activations' Lipschitz constants; in a graph, [its counterpart](graphs.md#norms-and-terms-on-a-graph) |
| $\lVert K\rVert_{2,1}$ | the $\ell_2$ norm over inputs, summed over outputs |
| $L$, $h$ | the number of layers, and the width of the widest hidden one |
| $\ell$ | a point's softmax cross-entropy |
| $n$, $B$, $\gamma$ | the number of training points, the length of the longest, and the median margin |

Without initial weights, distances are from zero. [How a network is read](graphs.md) lists the nodes that have a
Lipschitz constant. A chain is a network of such nodes, with no branches. A random estimate reports its
standard error, and a row that does not apply says why. A matrix that is used twice [counts once in a sum, and twice in a product](graphs.md#what-counts-as-a-layer).
In the gradients and the Hessian, a norm or a square root has the slope 0 where its input is 0.
"""
_JIANG = r"""
These are `measures.JIANG`. BatchNorm is folded in, and biases are left out, except in the path norm and the noise.
A kernel that is used twice counts once in $N$ and in the plain sums of squares and of stable ranks. Where BatchNorm comes before its layer, the noisy
passes run in NumPy, on the host.

| Symbol | Meaning |
|---|---|
| $s_i$ | $\lVert K_i\rVert_2$, which for a large convolution is [an upper limit](graphs.md#the-norm-of-a-convolution) |
| $f_i$, $d_i$ | the Frobenius norm of layer $i$'s kernel, and of its change. A convolution's kernel counts once |
| $N$, $w_j$ | the number of entries in the kernels, and one of them |
| $m$ | the 10th percentile of the margins. If it is not positive, a row that needs it has no value |
| $p$ | the $\ell_2$ path norm |
| $\sigma$, $\sigma'$ | those of `flatness` and `flatness_magnitude_aware`, for noise on the folded kernels and biases |

The code of Dziugaite et al. (github.com/nitarshan/robust-generalization-measures) gives other values in three ways. It passes
$\sigma^2$ as the noise's standard deviation, it takes $\lvert m\rvert$, and its spectral norms are those of the reshaped kernel or
of a circular convolution. `log_product_spectral`, `log_sum_spectral` and their like are other quantities than these.
"""


def _table(title: str, entries: list, text: str = "") -> str:
    rows = [
        f"| `{x.name}` | {x.formula} | {x.cost} | {x.needs or 'any model'} | {x.source} |"
        for x in entries
    ]
    head = "| Name | Definition | Cost | Needs | Source |\n|---|---|---|---|---|"
    return "\n".join([f"\n## {title}\n{text}", head, *rows, ""])


def page() -> str:
    """The text of measures.md."""
    further = [x for x in measures.ALL if x not in measures.DEFAULT + measures.JIANG]
    return (
        _HEAD
        + _table("Measures", [x for x in measures.DEFAULT if x.kind == "measure"])
        + _table("Further measures", further)
        + _table("The measures of Jiang et al.", list(measures.JIANG), _JIANG)
        + _table("Terms", [x for x in measures.ALL if x.kind == "term"])
        + _table("Certificates", list(CERTIFICATES))
        + "\n[Their formulas](certificates.md) have a page of their own.\n"
    )


if __name__ == "__main__":
    Path(__file__).with_name("measures.md").write_text(page(), encoding="utf-8")
