"""Config fields that carry their own help, from which the commands make their flags."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from uc_jax import _checks

T = TypeVar("T")

ROOT_SEED_HELP = "The seed of all random draws. Change it for an independent replication."
DELTA_HELP = "The failure probability δ of certificates and of the uniform-convergence gap."
MAX_SEED = 2**63 - 1
_MAX_AXIS = 1000


def option(default: T, help: str, *, grid: bool = False, before: T | None = None) -> T:
    """A config field.

    Args:
        default: its value unless one is given.
        help: what `--help` says of its flag.
        grid: whether it only selects or judges runs, and changes no run's result. Such a field
            may differ between jobs that share a results folder.
        before: the value to assume for results that were stored before the field existed, if that
            is not the default.
    """
    metadata = {"help": help, "grid": grid} | ({} if before is None else {"before": before})
    return dataclasses.field(default=default, metadata=metadata)


def text_option(help: str, default: str = "", *, grid: bool = False) -> str:
    """A field whose letter case matters, such as a path."""
    metadata = {"help": help, "grid": grid, "verbatim": True}
    return dataclasses.field(default=default, metadata=metadata)


def names_option(help: str, *, grid: bool = False) -> tuple[str, ...]:
    """A list of names, which is empty by default."""
    return dataclasses.field(default=(), metadata={"help": help, "grid": grid, "verbatim": True})


def run_settings(config: Any) -> dict[str, Any]:
    """The fields that determine a run's result. All runs in a results folder share them."""
    return {field.name: getattr(config, field.name) for field in _tied_fields(config)}


def assumed_settings(config: Any, *, tied_only: bool = True) -> dict[str, Any]:
    """The value of each field in results that were stored before the field was added."""
    fields = _tied_fields(config) if tied_only else dataclasses.fields(config)
    return {field.name: field.metadata.get("before", field.default) for field in fields}


def require_known(config: Any, settings: Iterable[str], what: str) -> None:
    """Refuses stored settings that a later release added."""
    if unknown := set(settings) - {field.name for field in dataclasses.fields(config)}:
        raise _checks.InputError(f"{what} has the unknown setting {min(unknown)}: upgrade uc_jax")


def _tied_fields(config: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(config) if not field.metadata.get("grid")]


def axis(name: str, values: Iterable[T], check: Callable[[str, T], T]) -> tuple[T, ...]:
    """The checked values of one axis of a grid."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise _checks.InputError(f"{name} must be a sequence of values, not {values!r}")
    checked = tuple(check(f"each of {name}", value) for value in values)
    _checks.whole(f"the length of {name}", len(checked), 1, _MAX_AXIS)
    if len(set(checked)) < len(checked):
        raise _checks.InputError(f"{name} repeats a value: {','.join(map(str, checked))}")
    return checked


def whole_axis(name: str, values: Iterable[int], low: int, high: int) -> tuple[int, ...]:
    return tuple(sorted(axis(name, values, lambda each, n: _checks.whole(each, n, low, high))))
