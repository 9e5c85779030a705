"""Tells from names and shapes alone which arrays are layers, and which matrices they stand for."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from uc_jax.networks.statistics import find_statistics, without_box
from uc_jax.networks.stored import Stored

_KERNEL = re.compile(r"[/.](weight|kernel|embedding|embeddings|w)$")
_OPTIMIZER = re.compile(r"(^|[/.])(opt_state|optimizer(?!.target)\w*|exp_avg\w*|momentum_buffer)\b")
_CONSTANT = re.compile(r"(\w*_)?mask|masked_bias|tril|inv_freq|(cos|sin)_cached|freqs_cis")
_VECTOR = re.compile(r"(?i)(\w*_)?(bias(es)?|scales?(_inv)?|q?zeros)|b|gamma|beta|offset")
_NORM = re.compile(r"(?i)\w*norm[\d_]*|(\w*_)?(ln|bn)(_f|[\d_]*)")
_STACK = re.compile(r"(?i)scan|vmap|stack|experts|dense|linear|(^|\.)(layers|blocks)\.(?!\d)")
# The longest side of a convolution's window that is told by its shape.
_TAPS = 32


class Layout(NamedTuple):
    """How an array is read as matrices.

    Attributes:
        stacked: the number of leading axes that count separate matrices.
        split: the number of the other axes that make up the rows.
        is_conv: whether it is a convolution's kernel.
        swap: whether its first two axes are exchanged first, as a transposed convolution's are.
        note: what was assumed.
    """

    stacked: int = 0
    split: int = 1
    is_conv: bool = False
    swap: bool = False
    note: str = ""

    def matrix(self, array: np.ndarray, index: tuple[int, ...]) -> np.ndarray:
        own = array.swapaxes(0, 1) if self.swap else array[index]
        return own.reshape(math.prod(own.shape[: self.split]), -1)


def plain_name(path: str) -> str:
    """An array's name, the same in a module, a tree and a file."""
    dotted = without_box(path).replace("/", ".")
    return re.sub(r"^(params\.|module\.)+|_orig_mod\.", "", dotted)


def layer_names(paths: Sequence[str]) -> list[str]:
    """Each kernel's layer, as the user calls it: `fc1` for `params/fc1.weight`. None repeats."""
    arrays = [re.sub("^(params/)+", "", without_box(path)) for path in paths]
    short = {x: _KERNEL.sub("", x) for x in arrays}
    owners, seen = collections.Counter(short.values()), collections.Counter[str]()
    names = []
    for array in arrays:
        seen[name := short[array] if owners[short[array]] == 1 else array] += 1
        names.append(name if seen[name] == 1 else f"{name} (use {seen[name]})")
    return names


def trained_arrays(
    arrays: Mapping[str, Stored], statistics: Sequence[str] | None
) -> tuple[dict[str, Stored], list[str]]:
    """The weights as the layers use them, and the names of the other arrays."""
    arrays = _as_used(arrays)
    fixed = set(find_statistics({}, arrays, statistics))

    def is_weight(name: str, x: Stored) -> bool:
        leaf = plain_name(name).rpartition(".")[2]
        if name in fixed or _OPTIMIZER.search(name) or not math.prod(x.shape):
            return False
        if not x.is_float:
            # It may be a quantised kernel, which gets a row that says so.
            is_kernel = "weight" in leaf or "kernel" in leaf or x.dtype.endswith("int8")
            return is_kernel and len(x.shape) > 1 and not _CONSTANT.fullmatch(leaf)
        is_mask = leaf == "bias" and len(x.shape) == 4 and x.shape[2] == x.shape[3] > 1
        return not (is_mask or _CONSTANT.fullmatch(leaf)) if x.is_trained is None else x.is_trained

    kept = {name: x for name, x in arrays.items() if is_weight(name, x)}
    return kept, [name for name in arrays if name not in kept]


def layout_of(name: str, arrays: Mapping[str, Stored]) -> Layout | None:
    """None for a bias, a norm's scale or another vector. `arrays` are by their `plain_name`."""
    owner, _, leaf = name.rpartition(".")
    stored, parent = arrays[name], owner.rpartition(".")[2].lower()
    shape, axes = stored.shape, len(stored.shape)
    is_kernel = bool(_KERNEL.search(f".{leaf}"))
    if stored.outputs is not None and axes > 2:
        return Layout(is_conv=True, swap=bool(stored.outputs))
    if axes < 2 or (
        _VECTOR.fullmatch(leaf) and (axes > 2 or leaf not in "bB" or _beside(name, arrays))
    ):
        return None
    bias = getattr(arrays.get(_in(owner, "b" if leaf == "w" else "bias")), "shape", ())
    bias = bias if is_kernel else ()
    if leaf == "weight" and (bias == shape or (_NORM.fullmatch(parent) and not bias)):
        return None
    if axes == 2:
        return Layout(note="a LoRA factor, not merged" * ("lora_" in name.lower()))
    if not is_kernel and sum(size > 1 for size in shape) < 3 and shape[0] == 1:
        return Layout(split=axes - 1) if sum(size > 1 for size in shape) == 2 else None
    return _of_many_axes(name, parent, leaf, shape, bias)


def _of_many_axes(name: str, parent: str, leaf: str, shape: Any, bias: Any) -> Layout:
    """PyTorch and Equinox put the outputs first, and Flax, Haiku and Keras last."""
    is_last = leaf in ("kernel", "w") or (leaf != "weight" and max(shape[:2]) < min(shape[2:]))
    is_heads = is_last and bool(re.fullmatch(r"(query|key|value|[qkv]|qkv)(_proj)?", parent))
    is_merge = is_last and bool(re.fullmatch(r"(out|o|attention_output)(_proj)?", parent))
    is_projection = is_heads or is_merge
    if is_projection and not _has_axis_of_heads(name, shape, bias, is_merge=is_merge):
        is_heads = is_merge = False
    # A stack's bias has the stack's axis too. Equinox gives a convolution's bias axes of length 1.
    while not is_last and len(bias) > 1 and bias[-1] == 1:
        bias = bias[:-1]
    if is_heads or is_merge:
        stacked = len(shape) - 3
    elif bias:
        stacked = 0 if bias == shape[1:] and shape[0] != shape[1] else len(bias) - 1
        is_heads = len(bias) > 1 and not stacked
    else:
        taps = shape[0] if is_last else shape[-1]
        is_window = "conv" in name.lower() or (taps <= _TAPS and not _STACK.search(name))
        is_window &= not is_projection
        stacked = int(len(shape) == 3 and not (is_window and leaf in ("weight", "kernel", "w")))
    own = shape[stacked:]
    notes = [f"one of {math.prod(shape[:stacked])} that the leading axis stacks"] * bool(stacked)
    is_conv = len(own) > 2 and not (is_heads or is_merge)
    if is_conv:
        notes.append(f"a convolution with its outputs {'last' if is_last else 'first'}")
    elif len(own) > 2:
        notes.append("attention heads side by side")
    split = len(own) - 1 if is_last and not is_heads else 1
    return Layout(stacked, split, is_conv, note=f"taken as {' and '.join(notes)}")


def _has_axis_of_heads(name: str, shape: Any, bias: Any, *, is_merge: bool) -> bool:
    """A convolution, or a stack of dense layers, may have the name of an attention's projection."""
    if bias:
        return bias == (*shape[:-3], *shape[-1 if is_merge else -2 :])
    in_stack = bool(_STACK.search(name))
    if len(shape) > 3:
        return in_stack or not shape[0] == shape[1] <= 7
    # There are fewer heads than inputs, and a head is narrower than the outputs.
    if not is_merge:
        return shape[0] >= shape[1]
    return shape[1] < shape[2] and (not in_stack or shape[0] * shape[1] == shape[2])


def _in(owner: str, leaf: str) -> str:
    return f"{owner}.{leaf}".lstrip(".")


def _beside(name: str, arrays: Mapping[str, Stored]) -> bool:
    """Whether `b` is the bias of a `w`, and not a matrix of that name."""
    kernel = arrays.get(_in(name.rpartition(".")[0], "w"))
    return kernel is not None and len(kernel.shape) > len(arrays[name].shape)


def _normalised(v: np.ndarray, g: np.ndarray) -> np.ndarray:
    axes = tuple(i for i in range(v.ndim) if not g.ndim or g.shape[i] == 1)
    return g * v / np.sqrt(np.square(v).sum(axes, keepdims=True))


def _over_top_value(w: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return w / (u @ (w if len(w) == len(u) else w.swapaxes(0, 1)).reshape(len(u), -1) @ v)


# The endings under which PyTorch stores the parts of a weight, and how it combines them.
_PARTS: list[tuple[tuple[str, ...], Callable[..., np.ndarray], str]] = [
    (("_orig", "_mask"), np.multiply, "with its pruning mask"),
    (("_orig", "_u", "_v"), _over_top_value, "with its spectral normalisation"),
    ((".original", ".0._u", ".0._v"), _over_top_value, "with its spectral normalisation"),
    (("_v", "_g"), _normalised, "with its weight normalisation"),
    ((".original1", ".original0"), _normalised, "taken as weight normalisation"),
    ((".original",), np.asarray, "as stored, before a parametrisation that only the module knows"),
]


def _as_used(arrays: Mapping[str, Stored]) -> dict[str, Stored]:
    found, used = {}, set[str]()
    for name, x in arrays.items():
        for endings, combine, note in _PARTS:
            parts = [(stem := name.removesuffix(endings[0])) + end for end in endings]
            is_own = re.search(r"(weight\w*|bias\w*|parametrizations\.\w+)$", stem)
            if name == parts[0] and is_own and all(part in arrays for part in parts):
                read = functools.partial(_combined, combine, [arrays[part] for part in parts])
                name, x = stem.replace("parametrizations.", ""), dataclasses.replace(x, read=read)
                x = dataclasses.replace(x, note=note)
                used |= set(parts)
                break
        if x.dtype.startswith("float8") and {f"{name}_scale", f"{name}_scale_inv"} & arrays.keys():
            x = dataclasses.replace(x, dtype="8-bit codes with scales")
        found[name] = x
    return {name: x for name, x in found.items() if name not in used}


def _combined(combine: Callable[..., np.ndarray], parts: Sequence[Stored]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return combine(*(part.read().astype(float) for part in parts))
