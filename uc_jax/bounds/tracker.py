"""A report's rows at each step of a training loop."""

import contextlib
import functools
import hashlib
import inspect
import logging
import math
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from flax import serialization

from uc_jax._checks import InputError
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.bounds.certificates import Bound
from uc_jax.bounds.follower import Follower
from uc_jax.bounds.reporting import report
from uc_jax.bounds.request import Request, Tabulated
from uc_jax.bounds.rows import Entry, is_built_in
from uc_jax.bounds.table import Row
from uc_jax.data.inputs import parts
from uc_jax.losses import Loss, zero_one
from uc_jax.measures import Context, Measure, NotApplicable
from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.terms import TERMS
from uc_jax.networks.function import ApplyFn, NotFinite
from uc_jax.networks.mlp import Params

ASSUMPTION = (
    "The t-th checkpoint's limits from the test points take δ/(t(t+1)), so each holds at all steps "
    "together, and one may stop or pick a step by it. That assumes that nothing computed from the "
    "test points influenced the weights, or which steps were logged or saved."
)
_REFERENCE = "distances and terms are from the first weights; a certificate's reference is zero"


class Tracker:
    """Computes a report's rows along training, with certificates that hold at all steps together.

    It checks and guards the points once, keeps them on the device if they take at most an eighth of
    its memory, and compiles at the first `log`. The model runs in inference mode, and it, its
    gradients and the random generators are left as they were.

    The t-th `log` gives its hold-out certificates δ/(t(t+1)), so that one may stop or pick a step
    by them. Nothing computed from the test points may influence the weights, or which steps are
    logged: logging only improvements is not sound. After a restart, `restore` the count. The
    certificates from the training points hold for all weights at once, and pay nothing.

    Args:
        model: a function or a module, as for `bounds.report`. It is traced again when an array
            that it closes over has changed, or a module's mask or number. A Python number that a
            function closes over is read at the first `log`.
        x: the training inputs.
        y: their targets.
        init_params: the initial weights, or the module that has them. They are copied now. Without
            them, distances and terms are from the first weights that are logged, and a certificate
            measures from zero.
        x_test: inputs that have no part in training.
        y_test: their targets.
        measures: names, or your own `measures.Measure` objects. By default, a report's rows
            without the flatness measures and the certificates from the training points.
        **options: any other argument of `bounds.report`, such as `delta`, `loss` or `groups`.

    Attributes:
        rows: each step's `Row` objects, with their notes.
        looks: the number of checkpoints that were scored.
        delta: the probability with which a certificate may be false at some step.
        loss: the `losses.Loss` of the errors and the hold-out certificate, after the first `log`.
        facts: what was read and what is assumed, as in a `Report`, after the first `log`.
        layer_names: the model's own name for the N of each row `layerN_...`.

    Raises:
        InputError: if the data or a name cannot be used.

    Examples:
        >>> x, y, w = np.float32([[1, 0], [0, 2], [3, 0]]), [0, 1, 1], np.eye(2, dtype=np.float32)
        >>> tracker = Tracker(lambda w, x: x @ w, x, y, measures=["parameter_distance"])
        >>> tracker.log(w, step=0), tracker.log(w + 1, step=10)
        ({'parameter_distance': 0.0}, {'parameter_distance': 2.0})
    """

    @host_only()
    @on_one_device
    def __init__(
        self,
        model: ApplyFn | str,
        x: Any = None,
        y: Any = None,
        init_params: Params | None = None,
        x_test: Any = None,
        y_test: Any = None,
        measures: Iterable[str | Measure] | None = None,
        **options: Any,
    ) -> None:
        given = {"x_test": x_test, "y_test": y_test, "measures": measures}
        bound = inspect.signature(report).bind(model, None, x, y, None, **given, **options)
        bound.apply_defaults()
        weights = "apply_fn", "params", "init_params"
        with _generators_kept(x, x_test):
            self._request = Request(
                **{k: v for k, v in bound.arguments.items() if k not in weights}
            )
        self._entries = self._request.entries
        if measures is None:
            slow = () if options.get("flatness") else FLATNESS
            self._entries = [x for x in self._entries if not _is_uniform(x) and x not in slow]
        certifies = any(map(_is_uniform, self._entries))
        self._follower = Follower(self._request, model, init_params, always_checks=certifies)
        self._keys = set() if measures is None else {entry.name for entry in self._entries}
        self.rows: dict[float, tuple[Row, ...]] = {}
        self.looks, self.delta = 0, self._request.assumed.delta
        self.loss: Loss = zero_one
        self.facts: dict[str, str] = {}
        self.layer_names: dict[int, str] = {}

    @host_only()
    @on_one_device
    def log(self, params: Params, step: Any) -> dict[str, float]:
        """Measures the weights of one step.

        Args:
            params: a parameter tree, a module or a state_dict, with any running statistics. For
                PyTorch it may be a checkpoint's path. None takes the model's own, as they are now.
            step: a number. A step that was logged before is replaced, and pays for a new look.

        Returns:
            A Python float for each row, by its name. A row that you did not name is left out until
            it has a finite value. From then on it is always there, and NaN where it has none.
            Weights that have diverged give NaN for all, and raise nothing.

        Raises:
            InputError: if the weights do not fit the model.
        """
        step, look = _as_step(step), self.looks + 1
        # To undo draws would also undo those of a thread that loads the next batch.
        is_plain = self.facts and all(map(is_built_in, self._entries))
        with contextlib.nullcontext() if is_plain else _generators_kept():
            try:
                context = self._follower.context(params)
                self.looks = look
                rows = self._measured(context)
            except NotFinite as error:
                logging.getLogger(__name__).warning("Step %s has no values: %s.", step, error)
                like = next(reversed(self.rows.values()), None) or map(_blank, self._entries)
                rows = tuple(Row(x.name, x.kind, note=str(error), source=x.source) for x in like)
                self._keys |= set() if self.rows else {row.name for row in rows}
        self.rows[step], self.looks = rows, look
        self._keys |= {row.name for row in rows if math.isfinite(row.value)}
        return {row.name: float(row.value) for row in rows if row.name in self._keys}

    @host_only()
    @on_one_device
    def start(self, params: Params) -> None:
        """Shows the first weights without scoring them, as the reference for distances.

        Args:
            params: as for `log`. They are no reference after an earlier call or a `log`, or beside
                `init_params`.
        """
        with _generators_kept():
            self._follower.context(params)

    def to_frame(self) -> pd.DataFrame:
        """Gives all that was logged.

        Returns:
            A row for each `step`, in order, and a column for each row of the report that you named
            or that ever had a value. `attrs` has the `facts`.
        """
        values = {step: {x.name: x.value for x in self.rows[step]} for step in sorted(self.rows)}
        frame = pd.DataFrame(
            list(values.values()), pd.Index(list(values), name="step"), dtype=float
        )
        frame = frame[[x for x in frame if x in self._keys or frame[x].notna().any()]]
        frame.attrs = dict(self.facts)
        return frame

    def state(self) -> bytes:
        """Gives what `restore` needs, to be stored with each checkpoint of training.

        Returns:
            The rows, the number of looks, the first weights and a digest of the points, as msgpack.
        """
        rows = [[step, [list(row) for row in rows]] for step, rows in self.rows.items()]
        state = {"digest": self._digest, "delta": self.delta, "looks": self.looks, "rows": rows}
        return serialization.msgpack_serialize(
            state | {"first": jax.device_get(self._follower.first)}
        )

    def restore(self, state: bytes) -> None:
        """Continues an earlier run, so that its looks at the test points still count.

        Args:
            state: that run's `state()` after its last `log`, even if training goes back further.

        Raises:
            InputError: if it is no state, is for other points or another δ, or comes after a `log`.
        """
        if self.looks:
            raise InputError("restore a new Tracker, before its first log: this one has looked")
        try:
            stored = serialization.msgpack_restore(state)
            rows = {step: tuple(Row(*row) for row in rows) for step, rows in stored["rows"]}
            digest, delta, looks, first = (stored[x] for x in ("digest", "delta", "looks", "first"))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError("this is no state of a Tracker: give the bytes of state()") from error
        if (digest, delta) != (self._digest, self.delta):
            other = "other points" if digest != self._digest else f"δ = {delta:g}"
            raise InputError(f"the state is for {other}: build the Tracker as it was then")
        self.rows, self.looks = rows, looks
        self._keys |= {x.name for each in rows.values() for x in each if math.isfinite(x.value)}
        self._follower.restart(first)

    def __repr__(self) -> str:
        facts = "".join(f"\n{name}: {fact}" for name, fact in self.facts.items())
        return f"A Tracker of {len(self.rows):,} steps.{facts}"

    @functools.cached_property
    def _digest(self) -> str:
        """That of the test points, or else the training points, in any order, as a loader's."""
        points = self._request.given.test or self._request.given.first
        inputs = (row.tobytes() for part in parts(points.x) for row in part)
        pairs = zip(inputs, points.y.tolist(), strict=True)
        each = sorted(hashlib.sha256(x + repr(y).encode()).digest() for x, y in pairs)
        return hashlib.sha256(b"".join(each)).hexdigest()

    def _measured(self, context: Context) -> tuple[Row, ...]:
        request, ready = self._request, self._follower.ready
        context.share_of_delta = 1 / (self.looks * (self.looks + 1))
        is_from_first = self._follower.first is not None
        apart = [x for x in self._entries if is_from_first and _is_uniform(x)]
        found = request.tabulate(context, ready, [x for x in self._entries if x not in apart])
        if apart:
            # The first weights may have been trained on the points.
            rows, results, curves = request.tabulate(context.starting_at(None), ready, apart)
            found = rows + found[0], results | found[1], curves
        with contextlib.suppress(NotApplicable):
            if context.has_computed("graph"):
                self.layer_names = {i: x.name for i, x in enumerate(context.graph.layers, 1)}
                self._follower.has_read_graph = True
        if not self.facts:
            self._describe(context, found)
            # These passes would otherwise compile once the margins have grown.
            with contextlib.suppress(NotApplicable):
                if any(map(_is_uniform, self._entries)) and context.has_computed("graph"):
                    _ = context.sample
                if set(TERMS.values()) & set(self._entries) and context.has_computed("margin"):
                    _ = context.squared_lengths
        return tuple(found[0])

    def _describe(self, context: Context, found: Tabulated) -> None:
        # A network at the start of training is at chance, and needs no warning.
        table = self._request.report(context, self._follower.ready, found, warns=False)
        self.loss, self.facts = table.loss, dict(table.facts)
        if self._follower.first is not None:
            self.facts["reference"] = _REFERENCE
        if (
            any(isinstance(x, Bound) and x.of_test_points for x in self._entries)
            and context.test_points
        ):
            self.facts["assumed"] = self.facts["assumed"].replace("train or choose", "train")
            self.facts["along training"] = ASSUMPTION


def _is_uniform(entry: Entry) -> bool:
    """Whether it is a certificate from the training points, which holds for all weights at once."""
    return isinstance(entry, Bound) and not entry.of_test_points


def _blank(entry: Entry) -> Row:
    kind = "certificate" if isinstance(entry, Bound) else entry.kind
    return Row(entry.name, kind, source=entry.source)


def _as_step(step: Any) -> float:
    number = step.item() if getattr(step, "shape", None) == () else step
    if isinstance(number, bool) or not isinstance(number, int | float) or not math.isfinite(number):
        raise InputError(f"step must be a finite number, not {step!r:.40}: call log(params, step)")
    return number


@contextlib.contextmanager
def _generators_kept(*loaders: Any) -> Iterator[None]:
    """Undoes the draws of a loader that shuffles, or of a user's model or measure."""
    torch = sys.modules.get("torch")
    own = [getattr(loader, "generator", None) for loader in loaders]
    kept = [x for x in own if isinstance(x, torch.Generator)] if torch else []
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for generator in [torch.default_generator, *kept] if torch else ():
            stack.callback(generator.set_state, generator.get_state())
        yield
