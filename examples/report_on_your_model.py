"""Trains a small CNN with BatchNorm and dropout, and prints its measures and certificates."""

import flax.linen as nn
import jax
import numpy as np
import optax

from uc_jax import bounds, data, networks, training


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Conv(4, (3, 3))(x))
        x = nn.max_pool(nn.relu(x), (2, 2), strides=(2, 2)).reshape(len(x), -1)
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(x))


# Noisy images with one bright row (class 0) or one bright column (class 1).
generator = np.random.default_rng(0)
y = generator.integers(2, size=3000, dtype=np.int32)
x = generator.normal(0, 0.5, (3000, 8, 8, 1)).astype(np.float32)
x[np.arange(3000), generator.integers(8, size=3000)] += 1
x[y == 1] = x[y == 1].swapaxes(1, 2)
sample, test = data.Dataset(x, y).split(2000)

model, (for_weights, for_training) = CNN(), jax.random.split(jax.random.key(0))
initial = model.init(for_weights, x[:1], train=False)
result = training.train(
    model,
    optax.adam(0.01),
    initial,
    sample,
    training.ValidationStopping(patience=3),
    loss=networks.softmax_loss,
    batch_size=50,
    key=for_training,
)

trained_on, _ = sample.split(result.n_train)
table = bounds.report(
    model, result.params, *trained_on, initial, x_test=test.x, y_test=test.y, flatness=False
)
print(table)
assert table["test_error"].value < table["holdout_certificate"].value < 0.2
