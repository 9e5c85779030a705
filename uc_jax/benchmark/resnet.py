"""A report on ResNet-18, and how the time to read a ResNet grows with its depth."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax import serialization

from uc_jax.benchmark.timing import mean_seconds
from uc_jax.graph.reading import read_graph
from uc_jax.networks.function import Classifier
from uc_jax.networks.mlp import Params


class ResNet(nn.Module):
    """He et al.'s (2016) network of basic blocks, in inference mode. By default it is ResNet-18."""

    width: int = 64
    blocks: int = 2

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, channels: int, taps: int, stride: int) -> jax.Array:
            conv = nn.Conv(channels, (taps, taps), stride, taps // 2, use_bias=False)
            return nn.BatchNorm(use_running_average=True)(conv(x))

        x = nn.max_pool(nn.relu(layer(x, self.width, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, block in np.ndindex(4, self.blocks):
            channels, stride = self.width << stage, 2 if stage and not block else 1
            branch = layer(nn.relu(layer(x, channels, 3, stride)), channels, 3, 1)
            x = nn.relu(branch + (layer(x, channels, 1, 2) if stride == 2 else x))
        return nn.Dense(1000)(x.mean((1, 2)))


def write_files(folder: Path, images: int) -> list[str]:
    """Writes ResNet-18's weights and 224 × 224 images, and returns the flags that read them."""
    x = np.random.default_rng(0).random((images, 224, 224, 3), np.float32)
    files = {name: folder / name for name in ("params", "init_params")}
    for seed, path in enumerate(files.values()):
        path.write_bytes(serialization.to_bytes(_random_weights(ResNet(), x[:1], seed)))
    files["data"] = folder / "data.npz"
    np.savez(files["data"], x=x, y=np.arange(images))
    return [f"--model={__name__}:ResNet", *(f"--{name}={path}" for name, path in files.items())]


def seconds_per_reading(depths: dict[str, int], rounds: int) -> dict[str, float]:
    """The time to trace and read a narrow ResNet, for each number of blocks in a stage."""
    x, contenders = np.random.default_rng(0).random((2, 64, 64, 3), np.float32), {}
    for name, blocks in depths.items():
        model = ResNet(width=8, blocks=blocks)
        contenders[name] = functools.partial(_read_afresh, model, _random_weights(model, x, 0), x)
    return mean_seconds(contenders, rounds)


def _read_afresh(model: ResNet, params: Params, x: np.ndarray) -> None:
    read_graph(Classifier(model.apply, params, x), x)


def _random_weights(model: ResNet, x: np.ndarray, seed: int) -> Params:
    """Vectors near 1, and kernels that keep a deep network's activations in range."""
    generator = np.random.default_rng(seed)

    def drawn(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.ndim == 1:
            return generator.uniform(0.5, 1, like.shape).astype(np.float32)
        deviation = (like.shape[-1] / like.size) ** 0.5
        return generator.normal(0, deviation, like.shape).astype(np.float32)

    return jax.tree.map(drawn, jax.eval_shape(model.init, jax.random.key(0), x))
