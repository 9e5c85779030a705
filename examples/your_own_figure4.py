"""Figure 4 with another distribution, another network and a fourth bound."""

import flax.linen as nn
import jax
import numpy as np

from uc_jax import bounds, experiments, figures, measures


def xor(key: jax.Array, m: int, input_dim: int) -> tuple[jax.Array, jax.Array]:
    """Gaussian inputs of length about 1, labelled by the signs of their first two coordinates."""
    x = jax.random.normal(key, (m, input_dim)) / np.sqrt(input_dim)
    return x, x[:, 0] * x[:, 1] > 0


class LeakyNetwork(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(2)(nn.leaky_relu(nn.Dense(128)(x)))


def path_norm_term(context: measures.Context) -> float:
    """The leading term of the l1 path norm's bound (Neyshabur, Tomioka and Srebro 2015)."""
    if (margin := np.median(context.margins)) <= 0:
        raise measures.NotApplicable("the median margin is not positive")
    norm = bounds.path_norm(context.params, p=1, apply_fn=context.apply_fn, example=context.x[:1])
    return norm / (margin * np.sqrt(context.n))


config = experiments.SweepConfig(
    input_dims=(20,), sizes=(256, 1024, 4096), stopping=("validation",), seeds=4
)
results = experiments.run_sweep(
    config, "xor", model=LeakyNetwork(), sample=xor, measures=[path_norm_term]
)
print(experiments.sweep_slopes(results).to_string())
figures.figures_of(results)["figure4"].savefig("your_own_figure4.png", dpi=150)
