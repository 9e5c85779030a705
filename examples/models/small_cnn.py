"""A small convolutional network for images with pixels in [0, 1], channels last, in linen."""

import flax.linen as nn
import jax


class SmallCNN(nn.Module):
    """Two strided convolutions, and a dense layer."""

    classes: int = 10

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(16, (5, 5), strides=2)(images))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


model = SmallCNN()
