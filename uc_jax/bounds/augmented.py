"""A chain rewritten as the theorems want it: no biases, and links that are 1-Lipschitz and 0 at 0.

The input is (x, 1), a hidden matrix is [[K, 0], [b, 1]], and the last is [[K], [b]]. A link's value
at 0 moves into the next bias, and its Lipschitz constant into the layer before it.
"""

import functools
from collections.abc import Sequence

import numpy as np

from uc_jax.graph.affine import Affine, Dense
from uc_jax.graph.chain import Chain
from uc_jax.graph.steps import lipschitz, through
from uc_jax.measures import operators
from uc_jax.measures.convolution import spectral_norm


class Augmented:
    """The shapes and norms of those matrices, as arrays with an entry for each layer."""

    def __init__(self, chain: Chain, references: Sequence[Affine]) -> None:
        self.chain, self.references = chain, references
        self._layers: list[tuple[Affine, int]] = []
        rows: list[tuple[float, ...]] = []
        offset = np.zeros((1, chain.layers[0].inputs))
        for link, *pair in zip(chain.links, chain.layers, references, strict=True):
            hidden, slope = int(len(rows) < len(chain.layers) - 1), lipschitz(link)
            layer, start = (x.having(slope * x.kernel, slope * x.apply(offset)[0]) for x in pair)
            own, moved = (
                operators.column_squares(x) + x.bias**2
                for x in (layer, operators.difference(layer, start))
            )
            sizes = np.sqrt(own.sum() + hidden), np.sqrt(moved.sum()), np.sqrt(moved).sum()
            rows.append((layer.inputs + 1, layer.outputs + hidden, *sizes))
            self._layers.append((layer, hidden))
            offset = through(link, np.zeros((1, layer.outputs)))
        columns = np.array(rows).T
        self.inputs, self.outputs, self.frobenius, self.distance, self.distance_2_1 = columns

    @property
    def depth(self) -> int:
        return len(self._layers)

    def log_output(self, log_norms: np.ndarray, log_radius: float) -> float:
        """ln of the longest logits, on inputs within that radius and layers within those norms."""
        return log_radius + log_norms.sum()

    @functools.cached_property
    def spectral(self) -> np.ndarray:
        """The costly norm, computed on first use."""
        return np.array([_spectral(*layer) for layer in self._layers])


def _spectral(layer: Affine, corner: int) -> float:
    if isinstance(layer, Dense):
        matrix = np.pad(layer.kernel, [(0, 1), (0, 1)])
        matrix[-1] = *layer.bias, corner
    else:
        # A block matrix is no larger than the matrix of its blocks' norms.
        matrix = np.array([[operators.spectral(layer), 0], [np.linalg.norm(layer.bias), corner]])
    return spectral_norm(matrix)
