"""Imports a user's models and measures, by `file.py:name` or `module:name`."""

import inspect
import operator
import pkgutil
import re
import runpy
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flax import linen

from uc_jax import InputError
from uc_jax._checks import first_line
from uc_jax._extras import require
from uc_jax.data.formats.arrays import existing
from uc_jax.losses import Loss
from uc_jax.measures import Measure
from uc_jax.measures.measure import WITH_SETTINGS
from uc_jax.networks.frameworks import holds_weights
from uc_jax.pretrained.source import is_hub_name

_EXTRAS = ("PIL", "peft", "torch", "transformers")


def import_model(name: str) -> Any:
    """Imports a function or a module of any framework. An ONNX file gives its `Path`.

    A class or function that needs no argument is called, and must give a module. `hf:NAME` is
    returned as it is, since the loss decides which head it is loaded with.
    """
    if is_hub_name(name):
        return name
    if name.lower().endswith(".onnx"):
        return existing(name)
    found = import_named(name)
    if not _is_module(found) and _needs_no_argument(found):
        try:
            built = found()
        except Exception as error:
            # A function of (params, x) may have defaults for both.
            if isinstance(found, type) or len(inspect.signature(found).parameters) < 2:
                raise InputError(f"{name}() fails with {first_line(error)}") from error
            return found
        found = built if _is_module(built) else found
    if not _is_module(found) and (isinstance(found, type) or not callable(found)):
        source, _, attribute = name.rpartition(":")
        advice = f": add `model = {attribute}(...)` to {source}, and give --model={source}:model"
        raise InputError(
            f"{name} must be a function of (params, x), or a module's instance, "
            f"or build one with no argument{advice * isinstance(found, type)}"
        )
    return found


def _is_module(found: Any) -> bool:
    return isinstance(found, linen.Module) or holds_weights(found)


def _needs_no_argument(found: Any) -> bool:
    try:
        parameters = inspect.signature(found).parameters.values()
    except (TypeError, ValueError):
        return False
    # A function of `*args` is a wrapper of the model, and a class of them may be a bare module.
    return all(
        x.default is not x.empty
        or (isinstance(found, type) and x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        for x in parameters
    )


def import_measures(names: Iterable[str]) -> Iterator[str | Measure]:
    """Built-in names as they are, and the `Measure` objects at each `file.py:name`."""
    for name in names:
        is_code = ":" in name and not WITH_SETTINGS.fullmatch(name.strip())
        found = import_named(name) if is_code else name
        yield from found if isinstance(found, tuple | list) else [found]


def import_loss(name: str) -> Loss | str:
    """A built-in loss's name as it is, or the `Loss` at `file.py:name`."""
    if ":" not in name:
        return name
    if not isinstance(found := import_named(name), Loss):
        raise InputError(
            f"{name} is a {type(found).__name__}, and --loss needs its upper limit too: name a "
            "losses.Loss(function, upper, name)"
        )
    return found


def names_code(text: str) -> bool:
    """Whether it is `file.py:name` or `module:name`, and not the path of a file."""
    is_named = re.fullmatch(r"(?i)(.+\.py|[a-z_][\w.]*):[a-z_][\w.]*", text)
    return bool(is_named) and not Path(text).exists()


def is_linen(model: Any) -> bool:
    """Whether it is a linen module or its `apply`, perhaps with some keywords set."""
    return isinstance(getattr(getattr(model, "func", model), "__self__", model), linen.Module)


def import_named(name: str) -> Any:
    """Imports the object at `module:name` or `file.py:name`."""
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise InputError(
            f"model must be module:function, file.py:name, file.onnx or hf:NAME, not {name!r}"
        )
    path = Path(source).expanduser()
    # An installed command, unlike `python -m`, does not look in the working folder.
    sys.path.insert(0, str(path.resolve().parent if path.suffix == ".py" else Path.cwd()))
    # A training script may parse its flags on import, and must not see ours.
    arguments, sys.argv = sys.argv, [source]
    try:
        if path.suffix != ".py":
            return pkgutil.resolve_name(name)
        defined = runpy.run_path(str(path))
        if attribute.partition(".")[0] not in defined:
            own = [k for k, x in defined.items() if getattr(x, "__module__", "") == "<run_path>"]
            raise AttributeError(f"it defines {', '.join(own) or 'nothing'}, and no {attribute}")
        return operator.attrgetter(attribute)(types.SimpleNamespace(**defined))
    except SystemExit as error:
        raise InputError(
            f"{source} exits when it is imported: put all but its definitions under "
            '`if __name__ == "__main__":`'
        ) from error
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
            require(error.name, source)
        raise InputError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
