"""Defines two measures, and computes them beside built-in ones."""

import jax
import numpy as np
import optax

from uc_jax import bounds, data, measures, networks, training


def margin_sharpe_ratio(context: measures.Context) -> float:
    """The training margins' mean over their standard deviation."""
    if context.n < 2:
        raise measures.NotApplicable("it needs two points")
    return context.margins.mean() / context.margins.std()


def matrix_rank(context: measures.Context) -> measures.PerLayer:
    """The rank of each dense layer. `graph` raises `NotApplicable` if the layers are not known."""
    return measures.PerLayer(np.linalg.matrix_rank(x.kernel) for x in context.graph.layers)


# `uc-jax bounds --measures=your_own_measure.py:MINE` takes these too.
MINE = [
    measures.Measure("margin_sharpe_ratio", margin_sharpe_ratio),
    measures.Measure("rank", matrix_rank),
]

if __name__ == "__main__":
    model, sample = networks.MLP(width=32), data.sample_spheres(jax.random.key(0), 300, 3)
    initial = model.init(jax.random.key(1), sample.x[0])
    params = training.train(
        model, optax.sgd(0.2), initial, sample, training.MarginStopping()
    ).params

    chosen = ["train_error", "covering_term", *MINE]
    table = bounds.report(model.apply, params, *sample, initial, measures=chosen)
    print(table)
    assert table["layer1_rank"].value == 3
