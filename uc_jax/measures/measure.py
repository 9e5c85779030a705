"""What a measure is, and what it may return."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.graph.structure import StructureError


class NotApplicable(Exception):
    """Raised by a measure that has no value for this network or data.

    Args:
        reason: why not, in a phrase. It becomes the note of the measure's row.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = str(reason)

    @property
    def note(self) -> str:
        """The text that a report shows in place of a value."""
        return f"does not apply: {self.reason}"


#: What leaves a row without a value, and is no failure.
REASONS = NotApplicable, StructureError
#: A built-in measure's name with settings, such as `hessian_spectrum:steps=50:probes=4`.
WITH_SETTINGS = re.compile(r"\w+(:\w+=[^:]*)+")


@dataclasses.dataclass(frozen=True)
class Value:
    """A measure's value, with what a reader should know about it.

    Attributes:
        value: the number.
        note: a remark, shown beside it.
        uncertainty: its standard error, if it is a random estimate.
        log10: its base-10 logarithm, for a value that may overflow.
        margin: the margin γ at which a term was taken.
        details: a table of what it was estimated from, such as a quadrature's nodes and weights.
        related: values from the same work. That of the key `k` gets the row `{name}_{k}`.
    """

    value: float
    note: str = ""
    uncertainty: float = math.nan
    log10: float = math.nan
    margin: float = math.nan
    _: dataclasses.KW_ONLY
    details: pd.DataFrame | None = dataclasses.field(default=None, compare=False, repr=False)
    related: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class PerLayer:
    """A value for each layer. A measure `name` that returns it gets the rows `layer{i}_{name}`.

    Attributes:
        values: numbers or `Value` objects, from the input layer to the output layer.
        overall: a value for the whole network, if there is one. It gets the row `name`.
    """

    values: Iterable[Any]
    overall: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Measure:
    """A named number that is read from a trained network.

    Attributes:
        name: the name of its row in a report.
        compute: a function of a `Context`. It returns a number, a `Value` or a `PerLayer`, or
            raises `NotApplicable`.
        kind: `term` for a bound's leading factor, and otherwise `measure`.
        formula: its definition, in Markdown with LaTeX between dollar signs.
        cost: the costliest part of computing it.
        needs: what it requires of the network or the data.
        source: the publication that it follows.

    Examples:
        >>> Measure("mean_margin", lambda context: context.margins.mean()).kind
        'measure'
    """

    name: str
    compute: Callable[[Any], Any]
    _: dataclasses.KW_ONLY
    kind: Literal["measure", "term"] = "measure"
    formula: str = ""
    cost: str = ""
    needs: str = ""
    source: str = "definition"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip() and callable(self.compute)):
            raise InputError("a Measure takes a name, and then a function of the context")
        if self.kind not in ("measure", "term"):
            raise InputError(f"a Measure's kind is measure or term, not {self.kind!r}")

    def rows(self, context: Any) -> dict[str, Value | NotApplicable]:
        """Computes the measure.

        Args:
            context: the `Context` of a network and its data.

        Returns:
            The result under the measure's name, or one under `layer{i}_{name}` for each layer.
        """
        try:
            found = self.compute(context)
        except REASONS as reason:
            # The one that was raised would keep the context alive, through its traceback.
            found = NotApplicable(str(reason))
        if not isinstance(found, PerLayer):
            related = found.related.items() if isinstance(found, Value) else ()
            beside = {f"{self.name}_{name}": _checked(x) for name, x in related}
            return {self.name: _checked(found)} | beside
        layers = {f"layer{i}_{self.name}": _checked(x) for i, x in enumerate(found.values, 1)}
        if found.overall is not None:
            return {self.name: _checked(found.overall)} | layers
        return layers or {self.name: NotApplicable("there are no layers")}


def with_settings(measure: Any, settings: Iterable[str]) -> Measure:
    """The measure with these `name=number`. They are the fields of its `compute`, a dataclass."""
    known, changes = [*getattr(measure.compute, "__dataclass_fields__", ())], {}
    for name, _, text in (setting.partition("=") for setting in settings):
        if name not in known:
            raise InputError(
                f"{measure.name} has no setting {name!r}: it has {', '.join(known) or 'none'}"
            )
        try:
            changes[name] = int(text) if text.lstrip("-").isdigit() else float(text)
        except ValueError:
            raise InputError(f"{measure.name}'s {name} must be a number, not {text!r}") from None
    return dataclasses.replace(measure, compute=dataclasses.replace(measure.compute, **changes))


def joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))


def _checked(found: Any) -> Value | NotApplicable:
    """The result with a Python number as its value."""
    if isinstance(found, NotApplicable):
        return found
    found = found if isinstance(found, Value) else Value(found)
    number = np.asarray(found.value)
    if number.size != 1 or not np.can_cast(number.dtype, np.float64):
        given = f"shape {number.shape}" if number.size != 1 else type(found.value).__name__
        raise TypeError(
            f"a measure must return one real number, a Value or a PerLayer, not {given}"
        )
    value = number.item() if number.dtype.kind in "iu" else float(number.item())
    numbers = map(float, (found.uncertainty, found.log10, found.margin))
    return Value(value, str(found.note), *numbers, details=found.details)
