"""Hashes that tell whether a user's code was edited. They are the same in every process."""

import dis
import hashlib
import importlib
import site
import sys
import sysconfig
import types
import uuid
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from uc_jax._jax import trace_afresh

# Parameters of an equation that name it, or that only a later differentiation would read.
_NOT_COMPUTED = {"name", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def program_digest(function: Callable[..., Any], *arguments: Any) -> str:
    """The hash of what a function computes now, on arguments of these shapes.

    It covers the constants, and no name. It raises whatever tracing the function does.
    """
    return digest(trace_afresh(function, *arguments))


def digest(*values: Any) -> str:
    """The hash of jaxprs, arrays, or any Python objects.

    A Python function counts by its bytecode and by all that this can reach: its defaults, its
    closure, and the globals and modules that it names. An installed package counts by its version.
    What a function reads from a file is not seen. An object whose state cannot be read gets a hash
    that never repeats, so that nothing stale passes for current.
    """
    try:
        return _digest(values, {})
    except RecursionError:
        return uuid.uuid4().hex


def _digest(value: Any, known: dict[int, tuple[str, Any]]) -> str:
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()[:32]
    if id(value) not in known:
        # The value is held, so that no other object gets its id.
        known[id(value)] = "a cycle", value
        parts = [_digest(part, known) for part in _parts(value)]
        parts = sorted(parts) if isinstance(value, Set) else parts
        known[id(value)] = _digest(repr(parts).encode(), known), value
    return known[id(value)][0]


def _parts(value: Any) -> Iterator[Any]:
    """All that decides how a value behaves."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        yield from _of_jaxpr(value)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, tuple | list | Set):
        yield type(value)
        yield from value
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from (str(value.dtype), jax.random.key_data(value))
    elif isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        yield str(array.dtype), array.shape
        yield array.tolist() if array.dtype.hasobject else array.tobytes()
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif isinstance(value, types.ModuleType | type):
        yield from _of_namespace(value)
    elif isinstance(value, property):
        yield value.fget
    elif callable(inner := getattr(value, "__wrapped__", None)):
        # As for a jitted or a cached function, and a static method.
        yield inner
    else:
        yield from _state_of(value)


def _of_jaxpr(program: Any) -> Iterator[Any]:
    jaxpr, numbers = getattr(program, "jaxpr", program), dict[Any, int]()

    def array(x: Any) -> Any:
        return x if isinstance(x, jax.Array) else np.asarray(x)

    def atom(x: Any) -> tuple[Any, str]:
        value = array(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
        return value, x.aval.str_short()

    def atoms(given: Any) -> list[Any]:
        return [*map(atom, given)]

    yield [*map(array, getattr(program, "consts", ()))]
    yield atoms([*jaxpr.constvars, *jaxpr.invars])
    for equation in jaxpr.eqns:
        params = {x: equation.params[x] for x in sorted(equation.params.keys() - _NOT_COMPUTED)}
        yield equation.primitive.name, params, atoms(equation.invars), atoms(equation.outvars)
    yield atoms(jaxpr.outvars)


def _of_function(function: Any) -> Iterator[Any]:
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            yield cell.cell_contents
    if _is_installed(function.__globals__.get("__name__", "")):
        return
    yield vars(function)
    for instruction in _instructions(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield function.__globals__.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            try:
                yield importlib.import_module(instruction.argval)
            except (ImportError, ValueError):
                yield uuid.uuid4().hex


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _of_namespace(value: Any) -> Iterator[Any]:
    """A module or a class."""
    is_class = isinstance(value, type)
    if _is_installed(value.__module__ if is_class else value.__name__):
        yield value.__name__, vars(value).get("__version__")
        return
    yield value.__bases__ if is_class else None
    for name, member in list(vars(value).items()):
        if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_")):
            yield name, member


def _is_installed(module: str) -> bool:
    """Whether the module of this name is a library's, and not the user's own."""
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = package in {"uc_jax", *sys.builtin_module_names} or path.startswith(_INSTALLED)
    return is_library and package != "__main__"


def _state_of(value: Any) -> Iterator[Any]:
    """What pickling would keep of an object."""
    try:
        state = value.__reduce_ex__(4)
        yield from (list(x) if isinstance(x, Iterator) else x for x in state)
    except Exception:
        text = repr(value)
        yield uuid.uuid4().hex if "0x" in text else text
