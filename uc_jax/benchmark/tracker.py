"""A `Tracker.log` against the work that it cannot avoid: one forward pass, and the layers' SVDs."""

import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax import bounds
from uc_jax.benchmark.measurement import Measurement
from uc_jax.benchmark.timing import mean_seconds
from uc_jax.measures import Context, operators
from uc_jax.networks import MLP
from uc_jax.networks.frameworks import as_function

MEASURES = "train_error", "test_error", "spectral", "frobenius", "parameter_norm"
_SIDE, _CLASSES = 28, 10
# The width of each network's two hidden layers. The CNN has none.
_WIDTHS = {"small_mlp": 64, "wide_mlp": 1024, "cnn": 0}


class _CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in 16, 32:
            x = nn.relu(nn.Conv(channels, (3, 3), 2, padding=1)(x))
        return nn.Dense(_CLASSES)(x.reshape(len(x), -1))


def measurements(rounds: int, points: int = 10_000) -> Iterator[Measurement]:
    """The ratio for each network, from JAX and, if it is installed, from PyTorch."""
    for framework in ["jax", *["torch"] * bool(importlib.util.find_spec("torch"))]:
        for name, width in _WIDTHS.items():
            seconds = mean_seconds(contenders(framework, width, points), rounds)
            ratio = seconds["log"] / (seconds["forward"] + seconds["svd"])
            details = {f"{part}_seconds": time for part, time in seconds.items()}
            yield Measurement(f"log_{name}_{framework}", ratio, "×", "at most", 1.5, details)


def contenders(framework: str, width: int, points: int) -> dict[str, Callable[[], Any]]:
    """A `log`, a `forward` pass, and an `svd` of each dense kernel with each convolution's norm.

    A fifth of the points are test points. All are on the device for the forward pass.
    """
    image = (1, _SIDE, _SIDE) if framework == "torch" else (_SIDE, _SIDE, 1)
    x = np.random.default_rng(0).random((points, *((_SIDE**2,) if width else image)), np.float32)
    y, n = np.arange(points) % _CLASSES, points * 4 // 5
    model, params = _in_torch(width) if framework == "torch" else _in_jax(width, x[:1])
    tracker = bounds.Tracker(model, x[:n], y[:n], None, x[n:], y[n:], MEASURES)
    tracker.log(params, 0)
    apply_fn, tree, _ = as_function(model, params, None, x[:2])
    forward, tree, placed = jax.jit(apply_fn), jax.device_put(tree), jax.device_put(x)
    layers = Context(apply_fn, tree, x[:2], y[:2]).graph.layers

    def svd(layer: Any) -> Any:
        # A convolution's kernel is not its matrix, whose SVD would take far longer than this.
        is_dense = layer.kernel.ndim == 2
        return np.linalg.svdvals(layer.kernel) if is_dense else operators.spectral(layer)

    return {
        "forward": lambda: forward(tree, placed),
        "svd": lambda: [svd(layer) for layer in layers],
        "log": lambda: tracker.log(params, tracker.looks),
    }


def _in_jax(width: int, example: np.ndarray) -> tuple[Any, Any]:
    model = MLP(width=width, depth=3, outputs=_CLASSES) if width else _CNN()
    return model, model.init(jax.random.key(0), example)


def _in_torch(width: int) -> tuple[Any, Any]:
    layers = importlib.import_module("torch").nn
    if width:
        hidden = [layers.Linear(_SIDE**2, width), layers.Linear(width, width)]
    else:
        hidden = [layers.Conv2d(*channels, 3, 2, 1) for channels in [(1, 16), (16, 32)]]
    last = layers.Linear(width or 32 * (_SIDE // 4) ** 2, _CLASSES)
    steps = [step for layer in hidden for step in (layer, layers.ReLU())]
    module = layers.Sequential(*steps, layers.Flatten(), last)
    return module, module
