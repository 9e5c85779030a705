"""A network with Gaussian weights, where each example gets its own draw.

Dense layers use the local reparameterisation trick: their outputs are sampled from their exact
Gaussian law, at one random number for each unit. Any other weight, such as a convolution's, is
used many times in one example, and is sampled explicitly.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import reduced, unfused
from uc_jax.graph.cuts import cost
from uc_jax.graph.dense import DenseLayer, dense_layers, first_kernel, widest_activation
from uc_jax.graph.program import Operation, flatten
from uc_jax.networks.function import MODEL_FOR, ApplyFn, filled
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.gaussians import Gaussian

Weights = dict[str, Any]
_Shapes = dict[Any, tuple[int, ...]]

_BATCH_ENTRIES, _MAX_BATCH = 2**21, 4096
# An activation takes as long as so many multiplications, and so many of those take about a second.
_FOR_AN_ENTRY, _BRIEF_ENTRIES = 32, 2**28
# The squares of an array's deviations stay within float32 if they span no more than this.
_WIDEST_SPAN = 1e9
# Noise under the first is lost to float32, and matters to a mean under the second.
_LEAST_NOISE, _LEAST_MEAN = 2.0**-120, 2.0**-100


class Head(NamedTuple):
    """A dense last layer: the names of its weights, and its kernel's `axis` over its inputs."""

    kernel: str
    bias: str | None
    axis: int

    def joined(self, weights: Weights) -> np.ndarray:
        """One float64 matrix of shape (inputs, outputs), whose last row is any bias."""
        bias = [np.ravel(weights[self.bias])] if self.bias else []
        return np.vstack([np.moveaxis(weights[self.kernel], self.axis, 0), *bias], dtype=float)

    def parted(self, matrix: np.ndarray, like: Weights) -> Weights:
        """The inverse of `joined`, with the shapes of `like`."""
        kernel = np.moveaxis(matrix[:-1] if self.bias else matrix, 0, self.axis)
        bias = {self.bias: matrix[-1].reshape(np.shape(like[self.bias]))} if self.bias else {}
        return {self.kernel: kernel} | bias


class RandomisedNetwork:
    """`apply_fn` for Gaussians over the trained weights, by name. `params` gives the other leaves.

    Attributes:
        classifier: the model with fixed weights, checked as one for this kind of `targets`.
        drawn: the names of the weights that are sampled explicitly, for each example.
        last: the names of the last layer's weights, if it is dense.
        widest: the size of one example's largest activation.
        cost: an estimate of one example's time, in multiplications.
        batch_size: how many examples to draw for at once.
        programs: those compiled from it, for any module that calls one more than once.
    """

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        x: Any,
        statistics: Sequence[str] | None = None,
        targets: str = "classes",
        *,
        trial: bool = True,
    ) -> None:
        probe = filled(np.asarray(x[:8]), 8)
        self.classifier = MODEL_FOR[targets](apply_fn, params, probe, statistics, trial=trial)
        weights, trained = self.classifier.weights, self.classifier.trained
        if not trained or any(array.dtype.itemsize < 4 for array in trained.values()):
            raise InputError("the model must have weights, in float32")
        self._names, self._program = list(weights), flatten(self.classifier.trace(probe[:1]))
        self.widest = max(probe[0].size, widest_activation(self._program, len(weights)))
        self.cost = cost(self._program.operations)
        values = (x.aval.size for op in self._program.operations for x in op.equation.outvars)
        self._entries = probe[0].size + max(values, default=0)
        free = {index for index, name in enumerate(weights) if name in trained}
        self._draw_locally(dense_layers(self._program, free))

    def replacing(self, changes: Weights) -> "RandomisedNetwork":
        """The same function with the weights of these names replaced."""
        changed = copy.copy(self)
        changed.classifier = self.classifier.replacing(changes)
        changed.programs = {}
        return changed

    def first_layer(self) -> tuple[str, int] | None:
        """The kernel of a dense layer that alone reads the inputs, and its axis over them."""
        found = first_kernel(self._program, len(self._names))
        dense = found and any(layer.kernel == found[0] for layer in self._layers.values())
        return (self._names[found[0]], found[1]) if found and dense else None

    def head(self) -> Head | None:
        """The last layer, if it is dense and its kernel is a matrix."""
        if not self.last:
            return None
        layer, operation = self._last_product()
        summed = operation.params["dimension_numbers"][0][operation.inputs.index(layer.kernel)]
        kernel, *bias = self._weights_of(layer)
        is_matrix = len(summed) == 1 and self.classifier.weights[kernel].ndim == 2
        return Head(kernel, next(iter(bias), None), summed[0]) if is_matrix else None

    def is_first(self, head: Head) -> bool:
        """Whether the head reads the inputs themselves."""
        return self.first_layer() == (head.kernel, head.axis)

    def outputs_and_head_inputs(self, weights: Weights, x: Any) -> tuple[jax.Array, Any]:
        """Each point's outputs under these fixed weights, and what any `head` takes from it."""
        wanted = None
        if self.head():
            layer, product = self._last_product()
            (wanted,) = set(product.inputs) - {layer.kernel}

        def one(x: jax.Array) -> tuple[jax.Array, Any]:
            values = self._arguments(weights, x)
            for operation in self._program.operations:
                results = operation.run(*(values[index] for index in operation.inputs))
                values.update(zip(operation.outputs, results, strict=True))
            return values[self._program.output].ravel(), wanted and values[wanted].ravel()

        return jax.vmap(one)(x)

    def is_brief(self, examples: int) -> bool:
        """Whether a CPU runs so many examples in less time than it takes to compile for them."""
        return examples * (self.cost / _FOR_AN_ENTRY + self.widest) < _BRIEF_ENTRIES

    def convolves(self) -> bool:
        return any(x.name == "conv_general_dilated" for x in self._program.operations)

    def fingerprint(self) -> list[Any]:
        """Texts and arrays that change with the function."""
        operations = [f"{x.name} {x.inputs} {x.result}" for x in self._program.operations]
        return [operations, self._program.constants, self.classifier.weights]

    def exact_for(self, std: Weights) -> "RandomisedNetwork":
        """The same, but sampling explicitly any layer whose variances float32 cannot sum."""

        def is_narrow(name: str) -> bool:
            sizes = abs(np.asarray(std[name], np.float64))
            return bool(sizes.max() <= _WIDEST_SPAN * sizes.min())

        layers = [x for x in self._layers.values() if all(map(is_narrow, self._weights_of(x)))]
        if len(layers) == len(self._layers):
            return self
        changed = copy.copy(self)
        changed._draw_locally(layers)
        return changed

    def logits(self, key: jax.Array, gaussian: Gaussian, x: jax.Array) -> jax.Array:
        """(points, outputs), with independent weights for each point."""
        shapes = self._noise_shapes(with_last=True)
        size = len(x), sum(math.prod(shape) for part in shapes for shape in part.values())
        # One generator serves all the arrays, since each one more is compiled anew.
        noise = unfused(lambda: jax.random.normal(key, size, jnp.float32))

        def one(noise: jax.Array, x: jax.Array) -> jax.Array:
            for_weights, rest = _parted(noise, shapes[0])
            return self._run(gaussian, for_weights, _parted(rest, shapes[1])[0], x)[0]

        return jax.vmap(one)(noise, x)

    def last_layer(
        self, noise: jax.Array, gaussian: Gaussian, x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The logits' means and deviations, given a draw of all but the last layer. For training.

        The draw takes the first `noise_size` numbers of the standard normal `noise`. The points
        share the explicitly sampled weights, and half of them mirror the others' noise, which
        leaves a mean unbiased. Without a dense last layer, the deviations are 0.
        """
        shapes, half = self._noise_shapes(with_last=False), -(-len(x) // 2)
        for_weights, rest = _parted(noise, shapes[0])
        halves, _ = _parted(rest, {name: (half, *shape) for name, shape in shapes[1].items()})
        for_units = jax.tree.map(lambda z: jnp.concatenate([z, -z])[: len(x)], halves)
        return jax.vmap(functools.partial(self._run, gaussian, for_weights))(for_units, x)

    def noise_size(self, points: int) -> int:
        """How many numbers `last_layer` takes for so many points."""
        weights, units = (sum(map(math.prod, x.values())) for x in self._noise_shapes(False))
        return weights + units * -(-points // 2)

    def _draw_locally(self, layers: Iterable[DenseLayer]) -> None:
        trained = self.classifier.trained
        self._layers = {layer.product: layer for layer in layers}
        self.programs: dict[Any, Any] = {}
        local = {name for layer in self._layers.values() for name in self._weights_of(layer)}
        self.drawn = [name for name in trained if name not in local]
        self.last = [
            name for x in self._layers.values() if x.is_last for name in self._weights_of(x)
        ]
        entries = self._entries + sum(trained[name].size for name in self.drawn)
        self.batch_size = min(max(_BATCH_ENTRIES // entries, 1), _MAX_BATCH)

    def _last_product(self) -> tuple[DenseLayer, Operation]:
        layers = ((self._layers.get(x.outputs[0]), x) for x in self._program.operations)
        return next((layer, x) for layer, x in layers if layer and layer.is_last)

    def _arguments(self, changes: Weights, x: jax.Array) -> dict[int, Any]:
        """The program's first values, for one point."""
        # A posterior is kept in float32, whatever the model's own type is.
        weights = self.classifier.weights.items()
        arguments = [*(jnp.asarray(changes.get(name, w), w.dtype) for name, w in weights), x[None]]
        return self._program.constants | dict(enumerate(arguments))

    def _weights_of(self, layer: DenseLayer) -> list[str]:
        return [self._names[index] for index in (layer.kernel, layer.bias) if index is not None]

    def _noise_shapes(self, with_last: bool) -> tuple[_Shapes, _Shapes]:
        """One draw's: of the explicitly sampled weights, and of each dense layer's units."""
        layers = (layer for layer in self._layers.values() if with_last or not layer.is_last)
        weights = {name: self.classifier.weights[name].shape for name in self.drawn}
        return weights, {layer.product: (layer.units,) for layer in layers}

    def _run(
        self, gaussian: Gaussian, for_weights: Weights, noise: Mapping[int, jax.Array], x: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        drawn = {
            name: gaussian.mean[name] + gaussian.std[name] * z.astype(gaussian.std[name].dtype)
            for name, z in for_weights.items()
        }
        values = self._arguments(gaussian.mean | drawn, x)
        left = jnp.zeros(self.classifier.outputs)
        for operation in self._program.operations:
            operands = [values[index] for index in operation.inputs]
            if layer := self._layers.get(operation.outputs[0]):
                side = operation.inputs.index(layer.kernel)
                product = functools.partial(_dense_product, operation, side)
                mean = product(operands[1 - side], operands[side])
                row, kernel, *bias = (
                    jnp.asarray(z, mean.dtype)
                    for z in (operands[1 - side], *map(gaussian.std.get, self._weights_of(layer)))
                )
                std = _deviation(product, row, kernel, bias)
                if layer.product in noise:
                    # A NaN is refused, where a mean that had lost its noise would be certified.
                    lost = (std < _LEAST_NOISE) & (abs(mean) < _LEAST_MEAN) & (mean != 0)
                    own = mean + std * noise[layer.product].astype(std.dtype)
                    mean = jnp.where(lost & kernel.any(), jnp.nan, own)
                else:
                    left = std
                results = [mean.reshape(operation.result.shape)]
            else:
                results = operation.run(*operands)
            values.update(zip(operation.outputs, results, strict=True))
        return values[self._program.output].ravel().astype(left.dtype), left


def _dense_product(operation: Operation, side: int, row: Any, kernel: Any) -> jax.Array:
    """The operation's product as a vector, where the `kernel` is its operand on this `side`.

    The row's axes of size 1 are dropped. With them XLA transposes each gradient, slowly on a CPU.
    """
    summed, _ = operation.params["dimension_numbers"]
    kept = sorted(summed[1 - side])
    row = jnp.reshape(row, [row.shape[axis] for axis in kept])
    axes = (tuple(map(kept.index, summed[1 - side])), summed[side]), ((), ())
    params = operation.params | {"dimension_numbers": axes, "out_sharding": None}
    return operation.equation.primitive.bind(row, kernel, **params).ravel()


def _deviation(
    product: Callable[..., jax.Array], row: jax.Array, kernel: jax.Array, bias: list[jax.Array]
) -> jax.Array:
    """sqrt(row²·kernel² + bias²) of a dense layer's units, for the weights' standard deviations.

    Each array is divided by a power of two near its size, so no square leaves float32's range.
    """
    sizes = _power_of_two(row), _power_of_two(kernel)
    variance = product((row / _or_one(sizes[0])) ** 2, (kernel / _or_one(sizes[1])) ** 2)
    size = sizes[0] * sizes[1]
    common = _or_one(jnp.stack([size, *map(_power_of_two, bias)]).max())
    variance = variance * (size / common) ** 2 + sum((x.ravel() / common) ** 2 for x in bias)
    # The square root has no slope at 0.
    return common * jnp.sqrt(_or_one(variance)) * jnp.sign(variance)


def _power_of_two(array: jax.Array) -> jax.Array:
    """The largest one that is at most the array's largest size, or 0."""
    largest = reduced(jnp.maximum, abs(jax.lax.stop_gradient(array)).ravel())
    # Clears the mantissa. From jax 0.12, a program with `frexp` could not be shared between calls.
    bits, digits = largest.view(f"int{8 * largest.dtype.itemsize}"), jnp.finfo(largest.dtype).nmant
    power = (bits >> digits << digits).view(largest.dtype)
    # A subnormal number has no exponent to keep, and serves as its own unit.
    return jnp.where(power == 0, largest, power)


def _or_one(value: jax.Array) -> jax.Array:
    return jnp.where(value == 0, 1, value)


def _parted(noise: jax.Array, shapes: _Shapes) -> tuple[dict[Any, jax.Array], jax.Array]:
    """Arrays of these shapes from the start of a vector, and the rest of it."""
    parts = {}
    for name, shape in shapes.items():
        parts[name], noise = noise[: math.prod(shape)].reshape(shape), noise[math.prod(shape) :]
    return parts, noise
