"""Tracks a network that learns two classes, and then memorises its wrong labels."""

import flax.linen as nn
import jax
import numpy as np
import optax

from uc_jax import bounds, figures

# The class is the sign of the first input, and a fifth of all labels are flipped.
generator = np.random.default_rng(0)
inputs = generator.normal(size=(4500, 10)).astype(np.float32)
labels = ((inputs[:, 0] > 0) ^ (generator.random(4500) < 0.2)).astype(np.int32)
x, y, x_test, y_test = inputs[:500], labels[:500], inputs[500:], labels[500:]

model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
params = model.init(jax.random.key(0), x)
optimizer = optax.adam(1e-3)
state = optimizer.init(params)


@jax.jit
def train_step(params: dict, state: optax.OptState) -> tuple[dict, optax.OptState]:
    def loss(params: dict) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


measures = ["holdout_certificate", "train_error", "test_error", "covering_term", "spectral"]
tracker = bounds.Tracker(model, x, y, params, x_test, y_test, measures)
# The steps to log are fixed beforehand, so the certificates hold at all of them together.
logged = set(np.geomspace(1, 2000, 30).astype(int))
for step in range(1, 2001):
    params, state = train_step(params, state)
    if step in logged:
        tracker.log(params, step)  # a dict of floats, as wandb.log takes

curves = tracker.to_frame()[["train_error", "test_error", "holdout_certificate"]]
print(curves.iloc[::3].round(3))
print("The least certificate is at step", curves["holdout_certificate"].idxmin())
for name, figure in figures.figures_of(tracker).items():
    figure.savefig(f"{name}.png", dpi=150)
