"""A user's function `sample(key, m, input_dim)` as a law, and tests that its points are i.i.d."""

import copy
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import jit_by_jaxpr, trace_afresh
from uc_jax._keys import host_generator, identity_key
from uc_jax.data import Dataset
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.exchangeable import FALSE_ALARM
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.inputs import as_inputs, in_memory
from uc_jax.data.labels import encode_labels, find_classes, flat_labels
from uc_jax.data.points import as_points
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.data.sketches import Sketch, nearest, sketch
from uc_jax.runs.digests import digest
from uc_jax.runs.laws import Shape

SampleFn = Callable[[jax.Array, int, int], Any]

# The classes are those of about so many points, from at most so many trial draws.
_TRIAL_POINTS, _MOST_TRIALS = 8192, 16
# The guards compare a sample with so many test points, and its rank tests rank so many.
_COMPARED, _RANKED = 2048, 1024
# A stopping rule holds out the last points, so they compare the last one in so many with the rest.
_HELD_OUT = 5
_NUMPY_HINT = "for NumPy, use np.random.default_rng(np.asarray(jax.random.key_data(key)))"
# A function may seed NumPy's global generator, which the runs' threads share.
_HOST = threading.Lock()


class Sampler:
    """The law of a user's function. Trial draws, which no run uses, show its shape and classes.

    A function that can be traced is compiled as one program for each size, and not as one for each
    of its operations. Any other is called as it is.

    Args:
        function: `function(key, m, input_dim)` gives the inputs and the labels.
        input_dim: what the function is given.
        trial_size: a size that it must be able to draw.
        listed: the labels in the order of the logits, if the user gave them.

    Attributes:
        labels: the label of each class.
        shuffles: whether the function lists its points class by class, so that they are shuffled.
    """

    def __init__(
        self, function: SampleFn, input_dim: int, trial_size: int, listed: Sequence[str] = ()
    ) -> None:
        self._function, self._input_dim, self._trial_size = function, input_dim, trial_size
        self._program = functools.cache(self._traced)
        self._compiled = functools.cache(lambda x: jit_by_jaxpr(jaxpr_as_fun(self._program(x))))
        # Outside a trace, `sample_spheres` has one program for all sizes.
        equations = program.eqns if (program := self._program(trial_size)) else []
        self._is_compiled = bool(program) and all(
            x.params.get("name") != "_spheres" for x in equations
        )
        count = int(np.clip(math.ceil(_TRIAL_POINTS / trial_size), 2, _MOST_TRIALS))
        first, second, *rest = (self._raw(_trial_key(i), trial_size) for i in range(count))
        self._require_repeatable(first)
        self._ignores_key = np.array_equal(first.x, second.x)
        labels = [points.y for points in (first, second, *rest)]
        self.labels = find_classes(labels, None, listed or None)
        self._example, self._flat = first.x[:1].copy(), False
        self._findings: dict[tuple[Any, ...], str] = {}
        self.shuffles = _is_grouped(first.y)

    @property
    def classes(self) -> int:
        return len(self.labels)

    @property
    def example(self) -> np.ndarray:
        return self._shaped(self._example)

    def flattened(self) -> "Sampler":
        """The law of the same points as rows of float32."""
        flat = copy.copy(self)
        flat._flat = True
        return flat

    def draw(self, key: jax.Array, size: int, shape: Shape | None = None) -> Dataset:
        x, y = self._raw(key, size)
        if x.shape[1:] != self._example.shape[1:]:
            shapes = f"{x.shape[1:]} for m={size}, and {self._example.shape[1:]} for another m"
            raise InputError(f"sample must give points of one shape, not {shapes}")
        try:
            points = Dataset(self._shaped(x), encode_labels(y, self.labels))
        except InputError as error:
            raise InputError(f"in sample's points, {error}: list them all in classes") from error
        if self.shuffles:
            # The function may have seeded a generator with the same key.
            return points.take(host_generator(key).spawn(1)[0].permutation(size))
        return points

    def program_digest(self, *sizes: int) -> str:
        """The hash of its programs for these sizes, or "" if the function cannot be traced."""
        programs = [*map(self._program, sizes)]
        return digest(programs, self.labels, self.shuffles) if all(programs) else ""

    def dependence(self, size: int, natural_repeats: bool, keep_columns: Sequence[str]) -> str:
        """What shows that so many points are not i.i.d. draws from the test points' law, or "".

        The guards look at trial draws, so what they find does not depend on any run's points.
        """
        if self._ignores_key:
            return "sample gives the same inputs for every key: draw them from the key"
        # A larger sample shows more, and this one serves all smaller sizes.
        options = max(size, self._trial_size), natural_repeats, tuple(keep_columns)
        if options not in self._findings:
            self._findings[options] = self._examined(*options)
        if (found := self._findings[options]) or size < _HELD_OUT:
            return found
        sample, other = (self.draw(_trial_key(size, index), size) for index in range(2))
        first, last = sample.split(size - size // _HELD_OUT)
        # Exact copies have a guard of their own.
        seen, *ids = row_ids(first.x, last.x, other.x, natural_repeats=natural_repeats)
        last, other = (
            points.take(np.flatnonzero(~np.isin(own, seen)))
            for points, own in zip((last, other), ids, strict=True)
        )
        if len(last.y) and len(other.y) and _resemble_more(last, other, first):
            return (
                "the points of one sample resemble each other more than those of another, as noisy "
                "copies do: draw each on its own, and fix the law (a teacher, say) without the key"
            )
        return ""

    def _examined(self, size: int, natural_repeats: bool, keep_columns: Sequence[str]) -> str:
        """What a file's guards find in a sample, and against test points or its own last ones."""
        sample = self.draw(_trial_key(size, 0), size)
        try:
            guard_columns(as_points(*sample, keep_columns=keep_columns))
        except InputError as refusal:
            return str(refusal)
        first, last = sample.split(size - size // _HELD_OUT)
        test = self.draw(_trial_key(0), self._trial_size).split(_COMPARED)[0]
        others = {"test points": test} | ({"last points of a sample": last} if len(last.y) else {})
        seen, *ids = row_ids(
            first.x, *(x for x, _ in others.values()), natural_repeats=natural_repeats
        )

        def rows(points: Dataset, own: np.ndarray, seen: Any = ()) -> Rows:
            return Rows(as_inputs("x", points.x), find_repeats(own, points.y, seen), points.y)

        compared = {name: rows(others[name], x, seen) for name, x in zip(others, ids, strict=True)}
        examination = Examination(rows(first, seen), compared, natural_repeats=natural_repeats)
        evidence = (reason for name in others for reason in examination.against(name))
        return examination.dependence or next(filter(None, evidence), "")

    def _shaped(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(x, np.float32).reshape(len(x), -1) if self._flat else x

    def _called(self, key: jax.Array, size: int) -> tuple[Any, Any]:
        try:
            found = self._function(key, size, self._input_dim)
        except NotImplementedError:
            # `jax.random.poisson` takes only this kind of key.
            other = jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")
            found = self._function(other, size, self._input_dim)
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise InputError(f"sample must return the pair (x, y), not a {type(found).__name__}")
        return found[0], found[1]

    def _traced(self, size: int) -> ClosedJaxpr | None:
        def arrays(key: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(map(jnp.asarray, self._called(key, size)))

        try:
            with _HOST:
                return trace_afresh(arrays, _trial_key())
        except Exception:
            # If the function is at fault, its next call says so.
            return None

    def _raw(self, key: jax.Array, size: int) -> Dataset:
        """The function's points as NumPy arrays, with its own labels."""
        if self._is_compiled and self._program(size):
            # On each thread's own device it would be compiled again.
            with jax.default_device(jax.local_devices()[0]):
                x, y = jax.device_get(self._compiled(size)(key))
        else:
            try:
                with _HOST:
                    # The function may write into the same arrays again.
                    x, y = map(np.array, self._called(key, size))
            except InputError:
                raise
            except Exception as error:
                call, reason = f"sample(key, {size}, {self._input_dim})", _checks.first_line(error)
                hint = f" ({_NUMPY_HINT})" * ("key" in reason.lower() or "seed" in reason.lower())
                raise InputError(f"{call} fails with {reason}{hint}") from error
        x, y = in_memory("sample's x", x), flat_labels("sample's y", y)
        if not len(x) == len(y) == size:
            given = f"{len(x):,} inputs and {len(y):,} labels"
            raise InputError(f"sample must give m points, and for m={size:,} it gives {given}")
        return Dataset(x.astype(np.float32) if x.dtype == np.float64 else x, y)

    def _require_repeatable(self, first: Dataset) -> None:
        """A run's points are drawn again to resume it, and to measure it."""
        size = self._trial_size
        if program := self._program(size):
            repeats = digest(program) == digest(self._traced(size))
        else:
            repeats = digest(first) == digest(self._raw(_trial_key(0), size))
        if not repeats:
            raise InputError(
                f"sample gives other points for the same key: draw only from it ({_NUMPY_HINT})"
            )


def _trial_key(*identity: int) -> jax.Array:
    return identity_key("trial draw", *identity)


def _is_grouped(y: np.ndarray) -> bool:
    """Whether the label changes far less often, from one point to the next, than by chance."""
    shares = np.unique(y, return_counts=True)[1] / len(y)
    expected = (len(y) - 1) * (1 - shares @ shares)
    return bool(np.count_nonzero(y[1:] != y[:-1]) < expected / 2 - math.sqrt(expected))


def _resemble_more(own: Dataset, other: Dataset, pool: Dataset) -> bool:
    """Tests whether the points `own` fit `pool` better than the points `other` do.

    A point's fit is its distance to the nearest in the pool, whether that has its label, or its
    alignment with its class's mean there. If all points are i.i.d., then given the pool so are
    their fits, and a rank test applies.
    """
    # It takes long to import.
    from scipy.stats import mannwhitneyu

    targets, *probes = sketch([as_inputs("x", points.x) for points in (pool, own, other)])
    centre, labels = targets.points.mean(axis=0), pool.y[targets.rows]
    sums = np.zeros((max(points.y.max() for points in (pool, own, other)) + 1, len(centre)))
    np.add.at(sums, labels, targets.points - centre)

    def fits(probe: Sketch, points: Dataset) -> np.ndarray:
        x, y = probe.points[:_RANKED], points.y[probe.rows[:_RANKED]]
        near = nearest(x, targets.points, 1)[:, 0]
        distances = np.linalg.norm(x - targets.points[near], axis=1)
        return np.c_[-distances, labels[near] == y, np.sum((x - centre) * sums[y], axis=1)]

    found = mannwhitneyu(
        *map(fits, probes, (own, other)), alternative="greater", method="asymptotic"
    )
    return bool((found.pvalue < FALSE_ALARM / len(found.pvalue)).any())
