"""The measures that need no function and no data. They read one array at a time."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.measures.context import Context
from uc_jax.measures.measure import NotApplicable, PerLayer, Value, joined
from uc_jax.measures.spectra import (
    NO_SPECTRUM,
    READERS,
    Layer,
    Spectrum,
    blocks,
    over_layers,
    spectrum_of,
)
from uc_jax.measures.unlabelled_context import WeightContext
from uc_jax.networks.matrices import layer_names, layout_of, plain_name, trained_arrays
from uc_jax.networks.stored import Stored, stored_arrays

NEEDS_DATA = "it needs data"
#: What the name of a convolution's norm starts with, as it is not the layer's own.
RESHAPED = "reshaped_kernel_"
NORMS = "frobenius", "spectral", "distance_frobenius", "distance_spectral"
_ZERO = "the reference is zero"


@jax.tree_util.register_pytree_node_class
class _OnDemand(Mapping[str, jax.Array]):
    """Arrays that are read when they are looked up. `jax.tree.map` gives a dict."""

    def __init__(self, arrays: Mapping[str, Stored]) -> None:
        self._arrays = {name: x for name, x in arrays.items() if x.is_float}

    def __getitem__(self, name: str) -> jax.Array:
        array = self._arrays[name].read()
        return jax.device_put(array if array.itemsize > 1 else array.astype(np.float32))

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def tree_flatten(self) -> tuple[list[jax.Array], tuple[str, ...]]:
        return list(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], leaves: Any) -> dict[str, Any]:
        return dict(zip(names, leaves, strict=True))


class StoredContext(WeightContext):
    """A context with no data. The parts of a `Context` that need some raise `NotApplicable`."""

    def __init__(self, params: Any, init_params: Any, **options: Any) -> None:
        super().__init__(params, init_params, **options)
        found = stored_arrays(params)
        self.arrays, self.others = trained_arrays(found, self._statistics)
        if not self.arrays:
            raise InputError("there are no weights: give a module, or a tree of arrays as params")
        self.start = {} if init_params is None else self._matched(stored_arrays(init_params))
        if not isinstance(params, Mapping | list | tuple) or any(
            isinstance(x, Stored) or hasattr(x, "detach") for x in jax.tree.leaves(params)
        ):
            self.params, self.init_params = _OnDemand(found), _OnDemand(self.start) or None

    def _matched(self, initial: Mapping[str, Stored]) -> dict[str, Stored]:
        given = trained_arrays(initial, ())[0]
        named = {plain_name(y): x for name, x in given.items() for y in (name, *x.tied)}
        found = {}
        for name, x in self.arrays.items():
            twin = next(filter(None, (named.get(plain_name(y)) for y in (name, *x.tied))), None)
            if twin is None or twin.shape != x.shape or twin.is_float != x.is_float:
                theirs = f"is {twin.dtype} of shape {twin.shape}" if twin else "is missing"
                raise InputError(
                    f"{name!r} has shape {x.shape} in params, but {theirs} in init_params"
                )
            found[name] = twin
        return found

    @property
    def weights(self) -> Any:
        return _OnDemand(self.arrays)

    @property
    def init_weights(self) -> Any:
        zeros = {
            name: Stored(x.shape, x.dtype, functools.partial(np.zeros, x.shape, np.float32))
            for name, x in self.arrays.items()
        }
        return _OnDemand(self.start or zeros)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (hasattr(Context, name) or name in ("apply_fn", "targets")):
            raise NotApplicable(NEEDS_DATA)
        raise AttributeError(f"a context has no attribute {name!r}")


class Survey(NamedTuple):
    """The layers, each measure's result by its name, and why any array could not be measured."""

    layers: list[Layer]
    results: dict[str, Any]
    faults: dict[str, str]


def survey(context: StoredContext, wanted: Collection[str]) -> Survey:
    """One pass over the arrays. A spectrum is taken only if a `wanted` measure needs it."""
    arrays, note = context.arrays, _ZERO * (not context.start)
    named = {plain_name(name): x for name, x in arrays.items()}
    layouts = {name: x for name in arrays if (x := layout_of(plain_name(name), named))}
    titles = dict(zip(layouts, layer_names(list(layouts)), strict=True))
    of_distance = any(x.endswith("distance_spectral") for x in wanted)
    of_weights = bool({*READERS, "spectral", f"{RESHAPED}spectral"} & {*wanted})
    of_weights |= of_distance and not context.start
    layers, norms, lengths, faults = [], list[dict[str, Any]](), [], {}
    for name, stored in context.tracked("measures: the weights", arrays.items(), len(arrays)):
        array = start = own = origin = None  # The last ones are freed before the next are read.
        if stored.is_float:
            array, start = stored.read(), context.start[name].read() if context.start else None
            lengths.append(whole := _lengths(array, start))
            if not np.isfinite(whole).all():
                where = " in init_params" * math.isfinite(whole[0])
                faults[name] = f"holds a NaN or an infinity{where}"
        else:
            faults[name] = f"is quantised, as {stored.dtype}"
        if not (layout := layouts.get(name)):
            continue
        tied = f"tied to {', '.join(layer_names(stored.tied))}" * bool(stored.tied)
        for index in np.ndindex(stored.shape[: layout.stacked]):
            spectrum: Spectrum | NotApplicable = NO_SPECTRUM
            if array is None or name in faults:
                spectrum = NotApplicable(f"it {faults[name]}")
                found: dict[str, Any] = dict.fromkeys(NORMS, spectrum)
            else:
                own = layout.matrix(array, index)
                origin = None if start is None else layout.matrix(start, index)
                spectrum = spectrum_of(own) if of_weights else spectrum
                moved = spectrum_of(own, origin) if of_distance and context.start else spectrum
                size, distance = _lengths(own, origin) if index else whole
                tops = (getattr(x, "largest", math.nan) for x in (spectrum, moved))
                values = size, next(tops), Value(distance, note), Value(next(tops), note)
                found = dict(zip(NORMS, values, strict=True))
            norms.append({RESHAPED * layout.is_conv + x: y for x, y in found.items()})
            about = joined(
                layout.note, stored.note, tied, f"it {faults[name]}" if name in faults else ""
            )
            title = titles[name] + str(list(index)) * bool(index) or "weights"
            layers.append(Layer(title, name, stored.shape[layout.stacked :], about, spectrum))
    results = _over_all(context, lengths, faults, note)
    for kind, other in [("", "the operator's norm needs an input size"), (RESHAPED, "it is dense")]:
        for norm in NORMS:
            results[kind + norm] = PerLayer(
                [x.get(kind + norm, NotApplicable(other)) for x in norms]
            )
    for measure, read in READERS.items():
        results[measure] = over_layers(read, [x.spectrum for x in layers], [True] * len(layers))
    return Survey(layers, results, faults)


def _lengths(array: np.ndarray, start: np.ndarray | None) -> tuple[float, float]:
    """The l2 norm of an array, and its distance from `start`."""

    def length(*parts: np.ndarray) -> float:
        each = blocks(*(x.reshape(-1) for x in parts))
        return math.sqrt(sum(np.vdot(block, block) for block in each))

    own = length(array)
    return own, own if start is None else length(array, start)


def _over_all(context: StoredContext, lengths: Any, faults: Any, note: str) -> dict[str, Any]:
    count = sum(math.prod(x.shape) for x in context.arrays.values())
    packed = "a quantised entry may pack several weights" * (len(lengths) < len(context.arrays))
    norm: Any
    distance: Any
    if faults:
        norm = distance = NotApplicable("{!r} {}".format(*next(iter(faults.items()))))
    else:
        own, moved = (math.hypot(*column) for column in zip(*lengths, strict=True))
        norm, distance = (
            Value(own, "l2, with biases"),
            Value(moved, joined("l2, with biases", note)),
        )
    return {
        "parameter_count": Value(count, packed),
        "parameter_norm": norm,
        "parameter_distance": distance,
        "distance_from_init": distance,
    }
