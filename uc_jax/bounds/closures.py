"""The arrays and numbers that a Python function can reach besides its arguments."""

import dis
import functools
import inspect
import logging
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from uc_jax.data.inputs import to_numpy

# Stands for what cannot be listed: a file's contents, or the rest of a very large object.
UNKNOWN = object()
_MOST_OBJECTS = 100_000
_READS_A_FILE = re.compile(r"open|loads?|loadtxt|load_file|fromfile|genfromtxt|read_\w+")


def held_by(function: Any) -> Iterator[Any]:
    """Searches a function's closure, globals and defaults, and the state of any object in them.

    Args:
        function: any callable. Of a library's function, only the closure is searched.

    Yields:
        Each array of numbers and each float, and `UNKNOWN` where the search cannot follow.
    """
    waiting, seen = [function], dict[int, Any]()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        # Keeping the value keeps its id from being used again.
        seen[id(value)] = value
        if len(seen) > _MOST_OBJECTS:
            yield UNKNOWN
            return
        if value is UNKNOWN or isinstance(value, float | np.floating) or sparse.issparse(value):
            yield value
        elif isinstance(value, type | types.ModuleType | logging.Logger | str | bytes):
            continue
        elif hasattr(value, "__array__"):
            yield from [value] * (to_numpy(value).dtype.kind in "biuf")
        else:
            waiting += _parts_of(value)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return list(value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value) or inspect.isbuiltin(value):
        return [value.__self__, getattr(value, "__func__", None)]
    if inspect.isfunction(value):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return closure + ([] if _is_library(value.__module__) else _named_in(value))
    own_class = [] if _is_library(type(value).__module__) else vars(type(value)).values()
    return [getattr(value, "__wrapped__", None), value.__getstate__(), *own_class]


def _named_in(function: types.FunctionType) -> list[Any]:
    """Its defaults, the globals that its code names, and what it takes from the user's modules."""
    codes, instructions = [function.__code__], list[dis.Instruction]()
    for code in codes:
        codes += [x for x in code.co_consts if inspect.iscode(x)]
        instructions += dis.get_instructions(code)
    found = [function.__globals__.get(x.argval) for x in instructions if x.opname == "LOAD_GLOBAL"]
    names = {name for code in codes for name in code.co_names}
    modules = [x for x in found if inspect.ismodule(x) and not _is_library(x.__name__)]
    found += [getattr(module, name, None) for module in modules for name in names]
    found += [UNKNOWN for name in names if _READS_A_FILE.fullmatch(name)]
    return [*found, function.__defaults__, function.__kwdefaults__]


def _is_library(module: str | None) -> bool:
    """A library's own tables have not seen the user's points."""
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in ("uc_jax", *sys.stdlib_module_names) or "-packages" in path
