"""Scaling and rotation of the inputs, and what the bound pays for them.

A scaling is applied on the device, but fitted on the host. Verification fits it again, and its
powers of two are rounded from sums, whose order must not depend on the device: with two one-hot
columns, for one, a row's length lies exactly between two powers.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from uc_jax import _checks, theory
from uc_jax._jax import compile_ahead, float64, jit
from uc_jax._tracing import host_only
from uc_jax.data.inputs import to_numpy
from uc_jax.networks.function import filled
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.scales import charge
from uc_jax.pac_bayes.split import Split

MAX_ROTATED = 4096
_ROWS = 2048
# The posterior may use any axes, so rough ones will do.
_AXES_POINTS = 20_000


class InputTransform(NamedTuple):
    """The map from inputs as they are given to those that a certified network takes.

    It is `((features(x) - shift) / scale) @ mixing @ rotation`, on each point's entries as one
    vector. A step that is None is left out. A missing cell, which is a NaN, is filled with its
    column's `shift`, or else with 0. Any indicators are appended before the rotation.

    Attributes:
        features: a fixed function of a batch.
        shift: of shape (inputs,).
        scale: of shape (inputs,).
        rotation: an orthogonal matrix, with a row for each input and each indicator.
        indicated: the positions of the inputs that get an indicator of their missing cells.
        mixing: a square matrix that shapes the prior on a backbone's features. It needs a `scale`.
    """

    features: Callable[[np.ndarray], np.ndarray] | None = None
    shift: np.ndarray | None = None
    scale: np.ndarray | None = None
    rotation: np.ndarray | None = None
    indicated: np.ndarray | None = None
    mixing: np.ndarray | None = None

    @host_only()
    def __call__(self, x: Any) -> np.ndarray:
        """Gives the network's float32 inputs for a batch `x`, as a new array."""
        x = to_numpy(x)
        found = to_numpy(self.features(x)) if self.features else x
        copy = True if np.may_share_memory(found, x) or not found.flags.writeable else None
        found = np.array(found, np.float32, copy=copy, order="C")
        # It would pass for a missing cell.
        if self.features and np.isnan(found).any() and not pd.isna(x).any():
            raise _checks.InputError("the features give a NaN on inputs that hold none")
        found = self.completed(found)
        # Batches are padded to a power of two, so that few shapes are compiled.
        size = min(2 ** (len(x) - 1).bit_length(), _ROWS)
        for start in range(0, len(x) if self.arrays() else 0, size):
            part = found[start : start + size]
            padded = filled(part, size)
            part[:] = np.asarray(self.scale_and_rotate(padded))[: len(part)]
        return found

    def completed(self, x: np.ndarray) -> np.ndarray:
        """Appends the indicators to a float32 batch, and fills what the scaling will not.

        :meta private:
        """
        if self.indicated is not None:
            x = np.hstack([x, np.isnan(x[:, self.indicated])], dtype=np.float32)
        if self.scale is None and (gaps := np.isnan(x)).any():
            x = np.where(gaps, np.float32(0), x)
        return x

    def scale_and_rotate(self, batches: Any) -> Any:
        """Applies the steps after `completed` to a tree of float32 batches, on the device.

        :meta private:
        """
        if self.shift is not None and self.scale is not None:
            # An indicator is scaled as `scaling_by_range` scales a column of zeros and ones.
            added = 0, 0 if self.indicated is None else len(self.indicated)
            scale = np.pad(self.scale, added, constant_values=math.sqrt(len(self.scale)) / 4)
            with float64():
                batches = _scale(batches, np.pad(self.shift, added), scale, self.mixing)
        if self.rotation is not None:
            batches = _rotate(batches, np.float32(self.rotation))
        return jax.device_put(batches)

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that are used, by name."""
        return {name: x for name, x in self._asdict().items() if isinstance(x, np.ndarray)}


def fit_scaling(x: Any, split: Split, learnt: bool) -> "Scaling":
    """A scaling for the points `x`, with its charge. It is free if fitted on the prior's split."""
    x = np.asarray(x).reshape(len(x), -1)
    if len(split.prior):
        return (standard_scaling if learnt else scaling_by_range)(x[split.prior])
    return paid_scaling(x)


def indicated_columns(x: np.ndarray, split: Split, learnt: bool) -> tuple[np.ndarray | None, bool]:
    """The columns of `x` that get an indicator, if any, and whether the n points decided that.

    They are those with a missing cell in the prior's split. If the n points have one in another
    column, a data-free prior gives way to a second one, with an indicator for every column.
    """
    gaps = np.isnan(x)
    seen = gaps[split.prior].any(axis=0)
    if not learnt and (gaps.any(axis=0) & ~seen).any():
        return np.arange(x.shape[1]), True
    return np.flatnonzero(seen) if seen.any() else None, False


def rotation_for(x: Any, stored: bool | np.ndarray) -> np.ndarray:
    """The principal axes of the points `x`, or else the `stored` matrix."""
    inputs = math.prod(x.shape[1:])
    _checks.at_most("the number of inputs to rotate", inputs, MAX_ROTATED)
    rotation = stored if isinstance(stored, np.ndarray) else principal_axes(x)
    if len(rotation) != inputs:
        raise _checks.InputError("the stored rotation does not fit the inputs")
    return rotation


def compile_rotation(x: Any, x_test: Any = None) -> None:
    """Starts to compile the principal axes of points of this shape, and their rotation."""
    with float64():
        axes = compile_ahead(_principal_axes, x)
    compile_ahead(_rotate, (x, x_test), jax.ShapeDtypeStruct(axes.shape, np.float32))


def kernel_to_rotate(network: RandomisedNetwork) -> tuple[str, int]:
    if not (first := network.first_layer()):
        raise _checks.InputError("rotate needs a model whose inputs go only into one dense layer")
    return first


def rotated(network: RandomisedNetwork, weights: Weights, rotation: np.ndarray) -> Weights:
    """The weights, with the first kernel rotated as the inputs are.

    Its prior is isotropic, so the prior's law over functions stays the same, and no charge is due.
    """
    name, axis = kernel_to_rotate(network)
    turned = np.tensordot(rotation.T, np.asarray(weights[name]), (1, axis))
    return weights | {name: np.moveaxis(turned, 0, axis).astype(weights[name].dtype)}


class Scaling(NamedTuple):
    """(x - shift)/scale. It is part of the prior, so fitting it to the n points costs `nats`."""

    shift: np.ndarray
    scale: np.ndarray
    nats: float = 0.0


def standard_scaling(x: np.ndarray) -> Scaling:
    """Standardises, for points that are not certified on."""
    mean, std = _moments(x)
    return Scaling(mean, np.where(std > 0, std, 1) * math.sqrt(len(std)))


def scaling_by_range(x: np.ndarray) -> Scaling:
    """Scales by the range: on a few points, a column that is mostly 0 has no reliable variance."""
    x, _ = _with_means(x)
    mean, spans = x.mean(axis=0, dtype=np.float64), np.ptp(x.astype(np.float64), axis=0)
    # A column that is constant here must not drown the others where it is not.
    spans = np.where(spans > 0, spans, np.maximum(abs(mean), spans.max() or 1))
    return Scaling(mean, spans / 4 * math.sqrt(len(spans)))


def paid_scaling(x: np.ndarray) -> Scaling:
    """One power of two for all columns. A column unlike the rest gets its own, and a shift."""
    mean, std = _moments(x)
    # Ranges are compared, since a pixel that is mostly 0 has a small variance but the usual range.
    spans = np.nan_to_num(np.fmax.reduce(x).astype(np.float64) - np.fmin.reduce(x))
    usual = round(math.log2(np.median(spans[spans > 0]))) if spans.any() else 0
    relative = np.where(spans > 0, spans, np.maximum(abs(mean), 2.0**usual)) / 2.0**usual
    unlike = (relative > 4) | (relative < 1 / 8) | (abs(mean) > 2 * 2.0**usual)
    powers = np.round(np.log2(relative)) * unlike
    grain = 2 ** (usual + powers - 3)
    shifts = np.round(mean / grain) * unlike
    length = np.linalg.norm(np.hypot(mean - shifts * grain, std) / 2**powers)
    common = round(math.log2(length or 1))
    nats = charge(common) + charge(count := unlike.sum())
    if count:
        nats += charge(usual) + theory.log_binomial(len(unlike), count)
        nats += np.sum(charge(powers) + charge(shifts), where=unlike)
    return Scaling(shifts * grain, 2 ** (powers + common), float(nats))


def principal_axes(x: Any) -> np.ndarray:
    """The eigenvectors of the points' second moments, as float64 columns, the leading one last."""
    with float64():
        return np.asarray(_principal_axes(x))


def is_orthonormal(matrix: np.ndarray, rows: int) -> bool:
    """Whether it has so many rows, and orthonormal columns."""
    if matrix.ndim != 2 or len(matrix) != rows:
        return False
    return np.allclose(matrix.T @ matrix, np.eye(matrix.shape[1]), rtol=0, atol=1e-10)


def _moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of each column's cells that are not missing."""
    x, counts = _with_means(x)
    mean = x.mean(axis=0, dtype=np.float64)
    parts = (x[start : start + _ROWS] - mean for start in range(0, len(x), _ROWS))
    return mean, np.sqrt(sum(np.square(part).sum(axis=0) for part in parts) / counts)


def _with_means(x: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
    """Fills each column's missing cells with the others' mean, or 0, and counts those others."""
    if not np.isnan(x.min()):
        return x, len(x)
    counts = np.maximum(len(x) - (gaps := np.isnan(x)).sum(axis=0), 1)
    means = np.nansum(x, axis=0, dtype=np.float64) / counts
    return np.where(gaps, means.astype(x.dtype), x), counts


@jit()
def _scale(batches: Any, shift: Any, scale: Any, mixing: Any) -> Any:
    """Computes in float64, and rounds once. A missing cell counts as its column's shift."""

    def scaled(x: jax.Array) -> jax.Array:
        rows = x.reshape(len(x), -1).astype("float64")
        rows = jnp.where(jnp.isnan(rows), 0.0, rows - shift[None])
        rows /= scale[None]
        rows = rows if mixing is None else jnp.matmul(rows, mixing, precision="highest")
        return rows.astype("float32").reshape(x.shape)

    def in_parts(x: jax.Array) -> jax.Array:
        # A product is not fused, so all rows at once would be held in float64, twice.
        return jax.lax.map(lambda row: scaled(row[None])[0], x, batch_size=min(len(x), _ROWS))

    return jax.tree.map(scaled if mixing is None else in_parts, batches)


@jit()
def _rotate(batches: Any, rotation: Any) -> Any:
    def turned(x: jax.Array) -> jax.Array:
        return jnp.matmul(x.reshape(len(x), -1), rotation, precision="highest").reshape(x.shape)

    return jax.tree.map(turned, batches)


@jit(brief=True)
def _principal_axes(x: Any) -> jax.Array:
    """The moments may be rough, but the axes must be orthogonal to float64's precision."""
    rows = x.reshape(len(x), -1)[:: -(-len(x) // _AXES_POINTS)].astype("float32")
    rows /= jnp.maximum(abs(rows).max(), jnp.finfo("float32").tiny)
    moments = jnp.einsum("ni,nj->ij", rows, rows, precision="highest")
    return jnp.linalg.eigh(moments.astype("float64"), symmetrize_input=False)[1]
