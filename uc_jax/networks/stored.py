"""A model's arrays by name, from any framework, each read only when it is needed."""

import copy
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax._sharding import unsharded
from uc_jax.networks.frameworks import from_module, holds_weights
from uc_jax.networks.importing.source import failing_as
from uc_jax.networks.importing.torch_module import is_torch_module, unwrapped
from uc_jax.networks.statistics import framework_marks, path_name, without_box

_ONNX_LAYERS = {"Conv": 0, "ConvTranspose": 1, "Gemm": None, "MatMul": None, "Einsum": None}
_STEM = re.compile(r"(?i)^(\w+[./])?(\w*embed(?!_out)|wte|wpe|stem)")
_HEAD = re.compile(r"(\w+_)?head\b|classifier|score\b|embed_out|fc[./]")
_ONNX_MADE_UP = re.compile(r"onnx::|val_\d|\d+$|/|_v_\d")


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array that is not yet read, with what its source tells of it.

    Attributes:
        shape: its shape.
        dtype: the name of its type.
        read: gives it on the host.
        is_trained: False for a buffer or a constant, and None where the source does not tell.
        outputs: for a convolution's kernel, the axis of its output channels, if the source tells.
        tied: its other names.
        note: how it differs from what is stored.
    """

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    is_trained: bool | None = None
    outputs: int | None = None
    tied: tuple[str, ...] = ()
    note: str = ""

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype and "float4" not in self.dtype


def stored_arrays(source: Any) -> dict[str, Stored]:
    """The arrays of a module or a tree, by their paths, and in the model's order if it has one."""
    if is_torch_module(source):
        return _of_torch_module(unwrapped(source))
    is_equinox = holds_weights(source) and dataclasses.is_dataclass(source)
    if holds_weights(source) and not is_equinox:
        parts = from_module(source)[1]
        # nnx sorts a module's attributes. A pair is an Equinox module and its state.
        names = list(parts["params"])
        if not isinstance(source, tuple):
            names.sort(key=lambda name: list(_place(source, name.split("."))))
        found = {f"params/{name}": _of_array(parts["params"][name], True) for name in names}
        fixed = parts.get("batch_stats", {})
        return found | {f"batch_stats/{name}": _of_array(x, False) for name, x in fixed.items()}
    marks = framework_marks(source)
    leaves = {name: x for name, x in _leaves(source, "") if hasattr(x, "shape")}
    found = _once_each(leaves, lambda name: False if marks.get(without_box(name)) else None)
    return {f"params/{k.replace('/', '.')}": x for k, x in found.items()} if is_equinox else found


def onnx_arrays(path: Path) -> dict[str, Stored]:
    """An ONNX file's initializers, in the order of their use. No operator needs to be known."""
    onnx = require("onnx", "this model")
    with failing_as(f"{path} cannot be read as ONNX"):
        graph = onnx.load(str(path), format="protobuf", load_external_data=False).graph
    left, found = {x.name: x for x in graph.initializer}, dict[str, Stored]()

    def read(tensor: Any) -> np.ndarray:
        # The tensor would keep any external data that it reads.
        with failing_as(f"{tensor.name!r} of {path} cannot be read"):
            return onnx.numpy_helper.to_array(copy.copy(tensor), str(path.parent))

    for node in graph.node:
        for place, name in enumerate(node.input):
            if (tensor := left.pop(name, None)) is None:
                continue
            is_kernel = node.op_type in _ONNX_LAYERS and place < 2
            is_trained = False if node.op_type == "BatchNormalization" and place > 2 else None
            if _ONNX_MADE_UP.match(name) and is_kernel:
                # An exporter renames a kernel that it transposes or folds, and names its node.
                scopes = (x.value for x in node.metadata_props if x.key.endswith("name_scopes"))
                own = (
                    re.findall(r"'([^']*)'", next(scopes, ""))[-2:-1] or node.name.split("/")[1:-1]
                )
                own = [x for x, y in zip(own, [*own[1:], ""], strict=False) if f"{x}." not in y]
                if any(own) and (readable := f"{'.'.join(own)}.weight") not in {*found, *left}:
                    name = readable
            elif _ONNX_MADE_UP.match(name) and node.op_type not in _ONNX_LAYERS:
                is_trained = False
            found[name] = Stored(
                tuple(tensor.dims),
                onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name,
                functools.partial(read, tensor),
                is_trained,
                _ONNX_LAYERS[node.op_type] if is_kernel else None,
            )
    return found


def _natural(name: Any) -> list[Any]:
    """A key that sorts layer.2 before layer.10, with embeddings first and a head last."""
    stage = bool(_HEAD.match(str(name))) - bool(_STEM.search(str(name)))
    return [stage, *(int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", str(name))))]


def _leaves(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, Mapping):
        for path, leaf in jax.tree.leaves_with_path(tree):
            yield (prefix + path_name(path)).rstrip("/"), leaf
        return
    # Keys in alphabetical order were sorted by JAX or by a file format. Others are the model's.
    names = [str(key) for key in tree]
    for key in sorted(tree, key=_natural) if names == sorted(names) else tree:
        yield from _leaves(tree[key], f"{prefix}{key}/")


def _place(node: Any, path: Sequence[str]) -> Iterator[Any]:
    """Where each attribute on the way to an array was defined among its module's."""
    for part in path:
        own = node if isinstance(node, Mapping) else getattr(node, "__dict__", {})
        yield list(own).index(part) if part in own else -1, _natural(part)
        is_item = isinstance(node, Sequence) and part.isdecimal()
        node = node[int(part)] if is_item else own.get(part)


def _once_each(arrays: Mapping[str, Any], is_trained: Callable[[str], Any]) -> dict[str, Stored]:
    """Tensors that share their memory are one weight, under its first name."""
    names: dict[Any, list[str]] = {}
    for name, x in arrays.items():
        is_tensor = hasattr(x, "data_ptr") and not x.is_sparse and x.data_ptr()
        names.setdefault((x.data_ptr(), x.shape, x.stride()) if is_tensor else name, []).append(
            name
        )
    found = {}
    for name, *others in names.values():
        x = _of_array(arrays[name], is_trained(name))
        found[name] = dataclasses.replace(x, tied=(*x.tied, *others))
    return found


def _of_array(x: Any, is_trained: bool | None) -> Stored:
    if isinstance(x, Stored):
        return x
    if getattr(x, "is_meta", False) or isinstance(x, jax.ShapeDtypeStruct):
        raise InputError("the weights have shapes and no values: load them, or name their file")
    dtype = x.dtype.name if isinstance(x.dtype, np.dtype) else str(x.dtype).removeprefix("torch.")
    return Stored(tuple(x.shape), dtype, lambda: _on_host(x), is_trained)


def _on_host(x: Any) -> np.ndarray:
    if not hasattr(x, "detach"):
        return np.asarray(unsharded(x))
    torch, x = sys.modules["torch"], x.detach().to_dense().cpu()
    if (kind := str(x.dtype).removeprefix("torch.")).startswith(("bfloat", "float8")):
        return x.view(torch.int16 if x.itemsize == 2 else torch.int8).numpy().view(jnp.dtype(kind))
    return x.numpy()


def _of_torch_module(module: Any) -> dict[str, Stored]:
    torch = sys.modules["torch"]
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise InputError("the module has lazy layers with no weights yet: call it once first")
    tensors, buffers, outputs = dict[str, Any](), set[str](), dict[str, Any]()
    for path, layer in module.named_modules(remove_duplicate=False):
        if "parametrizations" in path.split(".") or "_packed_params" in path:
            continue
        own = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
        for name, steps in getattr(layer, "parametrizations", {}).items():
            # In training mode, spectral normalisation would change its own state.
            with torch.no_grad():
                own[name] = copy.deepcopy(steps).eval()()
        if hasattr(layer, "_packed_params") and callable(getattr(layer, "weight", None)):
            own["weight"] = layer.weight().dequantize()
        prefix, fixed = f"params/{path}{'.' * bool(path)}", dict(layer.named_buffers(recurse=False))
        tensors |= {prefix + name: x for name, x in (own | fixed).items()}
        buffers |= {prefix + name for name in fixed}
        if isinstance(layer, torch.nn.modules.conv._ConvNd):
            outputs |= {prefix + name: int(layer.transposed) for name in own if "weight" in name}
    found = _once_each(tensors, lambda name: name not in buffers)
    return {name: dataclasses.replace(x, outputs=outputs.get(name)) for name, x in found.items()}
