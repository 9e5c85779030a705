"""Sorts an ONNX graph's arrays into weights, running statistics and constants.

The format marks none of them, so each is judged by what reads it.
"""

import collections
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax.networks import function
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.importing.program import Call, Input, Translation, Variable, read_as_sizes
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import describe_statistics

_LINEAR = {"ai.onnx.ml.LinearClassifier", "ai.onnx.ml.LinearRegressor"}
_PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", *_LINEAR}
_WITH_BIAS = {"Conv", "ConvTranspose", "Gemm"}
_MOVES = {"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_FIRST_STATISTIC = {"BatchNormalization": 3, "ai.onnx.ml.Scaler": 1}
# Attention masks hold minus infinity, or the lowest float.
_MASKED = -1e30


def with_weights(
    inputs: list[Input], arrays: dict[str, np.ndarray], nodes: list[Call], output: str
) -> tuple[Translation, Params]:
    """Builds the program and its `params`, from the initializers and the Constant nodes' arrays."""
    params: Params = {"params": {}, "batch_stats": {}}
    arrays, weights, kept = dict(arrays), {}, []
    for node in nodes:
        sources = [
            x.name if isinstance(x, Variable) and x.name in arrays else "" for x in node.args
        ]
        if node.kind == "Identity" and sources[0] and arrays[sources[0]].ndim < 2:
            # Exporters store equal vectors once, as a new model's biases are. They are not tied.
            arrays[node.writes[0]] = arrays[sources[0]]
            continue
        if (first := _FIRST_STATISTIC.get(node.kind)) and all(sources[first:]):
            # For that reason, one array may also be both a variance and a scale.
            values = [Variable(f"batch_stats/{name}") for name in sources[first:]]
            for value, name in zip(values, sources[first:], strict=True):
                weights[value.name] = "batch_stats", name
                params["batch_stats"][name] = arrays[name]
            node = node._replace(args=[*node.args[:first], *values])
        kept.append(node)
    read, of_layers = {output}.union(*(node.reads for node in kept)), _read_by_layers(kept)
    constants, sizes = {}, read_as_sizes(kept)
    for name, array in arrays.items():
        if name not in read:
            continue
        is_float = array.dtype.kind == "f" and name not in sizes
        is_single = array.size < 2 and (name not in of_layers or not array.size)
        if is_float and not is_single and not (array < _MASKED).any():
            weights[name], params["params"][name] = ("params", name), array
        else:
            constants[name] = array
    return Translation(inputs, weights, constants, kept, output), params


def without_fitted_attributes(node: Call) -> tuple[Call, dict[str, np.ndarray]]:
    """Turns the arrays that scikit-learn's operators hold as attributes into inputs."""
    options = node.options
    if node.kind == "ai.onnx.ml.Scaler":
        arrays = {"offset": options.get("offset", [0]), "scale": options.get("scale", [1])}
    elif node.kind in _LINEAR:
        bias = options.get("intercepts", [0] * options.get("targets", 1))
        arrays = {"coefficients": np.reshape(options["coefficients"], (len(bias), -1))}
        arrays["intercepts"] = bias
    else:
        return node, {}
    kept = {name: x for name, x in options.items() if name == "post_transform"}
    named = {f"{node.scope}.{name}": np.asarray(x, np.float32) for name, x in arrays.items()}
    return node._replace(args=[*node.args, *map(Variable, named)], options=kept), named


def readers_of(program: Translation) -> list[tuple[str, str]]:
    """In order, each place at which an operation reads a weight, and that weight's path.

    The places are the same in any export of one model, whichever equal arrays were merged. A
    bias that a layer lacks has the path "", since an exporter drops one of zeros.
    """
    paths, found = {x: "/".join(path) for x, path in program.weights.items()}, []
    for node in program.nodes:
        for place, x in enumerate(node.args):
            if isinstance(x, Variable) and x.name in paths:
                if node.kind == "Identity":
                    paths[node.writes[0]] = paths[x.name]
                elif node.kind not in ("Shape", "Size"):
                    found.append((f"{node.kind} {place}", paths[x.name]))
        if node.kind in _WITH_BIAS and len(node.args) == 2:
            found.append((f"{node.kind} 2", ""))
    return found


def in_places_of(like: tuple[ApplyFn, Params], other: tuple[ApplyFn, Params]) -> Params:
    """The weights of the `other` export of a model, as a tree for the first, by what reads them.

    If the two graphs differ, or the first merged arrays that differ, the other's tree is returned.
    """
    ours, theirs = (source.readers if (source := source_of(f)) else () for f, _ in (like, other))
    if [place for place, _ in ours] != [place for place, _ in theirs]:
        return other[1]
    own, given = (function.weight_leaves(params) for _, params in (like, other))
    found: dict[str, Any] = {}
    for (_, name), (_, twin) in zip(ours, theirs, strict=True):
        if name:
            array = given[twin] if twin else np.zeros_like(own[name])
            is_same = np.array_equal(found.setdefault(name, array), array)
            if array.shape != own[name].shape or not is_same:
                return other[1]
    return function.with_weights(like[1], found) if found.keys() == own.keys() else other[1]


def count_copies(
    program: Translation, weights: Mapping[str, np.ndarray], modules: Mapping[str, str]
) -> tuple[dict[str, float], str]:
    """Finds the weights that stand for more than one of the model's arrays, or for less.

    Exporters store equal arrays once, and may store a tied weight again, transposed. Arrays that
    hold one value, as a new norm's do, are equal without being tied. Any others are tied.

    Args:
        program: the model.
        weights: its weights, by name.
        modules: the module that each node's output comes from, where the file tells.

    Returns:
        The number of arrays that each such weight stands for, and a note on what is counted.
    """
    uses = collections.defaultdict(set)
    for node in program.nodes:
        for place, x in enumerate(node.args):
            if isinstance(x, Variable) and node.kind not in ("Shape", "Size"):
                uses[x.name].add((modules.get(node.writes[0], node.writes[0]), node.kind, place))
    copies: dict[str, float] = {}
    seen: set[bytes] = set()
    for name, array in weights.items():
        if array.min() == array.max():
            # An attention mask that hides nothing is no parameter.
            is_mask = array.ndim == 4 and not array.any() and array.shape[2] == array.shape[3] > 1
            is_added = all(kind in ("Add", "Attention") for _, kind, _ in uses[name])
            copies[name] = 0 if is_mask and is_added else len(uses[name])
        elif array.ndim > 1 and _digest(array) in seen:
            copies[name] = 0
        elif array.ndim > 2 and len(array) > 1 and (array == array[:1]).all():
            # With a fixed batch size, a class token is stored for each example.
            copies[name] = 1 / len(array)
        elif any(kind.endswith("LinearClassifier") for _, kind, _ in uses[name]):
            # scikit-learn's one score for two classes is stored with both signs.
            copies[name] = 0.5 if len(array) == 2 and not array.sum(axis=0).any() else 1
        seen |= {_digest(array), _digest(array.T)}
    copies = {name: count for name, count in copies.items() if count != 1}
    note = "the ONNX file's arrays, without single numbers and any that were folded or dropped"
    readers = collections.Counter(path.removeprefix("params/") for _, path in readers_of(program))
    if tied := [name for name in weights if readers[name] > 1 and name not in copies]:
        note += f"; read in several places, and counted once: {describe_statistics(tied)}"
    if merged := [name for name, count in copies.items() if count > 1]:
        note += f"; counted for each layer that shares them: {describe_statistics(merged)}"
    if repeated := [name for name, count in copies.items() if count < 1 and weights[name].any()]:
        note += f"; repeated in the file, and counted once: {describe_statistics(repeated)}"
    return copies, note


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(repr(array.shape).encode() + array.tobytes()).digest()


def _read_by_layers(nodes: Sequence[Call]) -> set[str]:
    """The values that are a layer's weight or bias, which may be a single number."""
    products = {name for node in nodes if node.kind in _PRODUCTS for name in node.writes}
    found: set[str] = set()
    for node in reversed(nodes):
        is_layer = node.kind in {*_PRODUCTS, "PRelu"} or node.kind.endswith("Normalization")
        is_bias = node.kind == "Add" and node.reads & products
        if is_layer or is_bias or (node.kind in _MOVES and found.intersection(node.writes)):
            found |= node.reads
    return found
