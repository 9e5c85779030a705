"""The learner and the noise that a config names, and how a results folder knows them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from uc_jax import surrogate
from uc_jax._checks import InputError
from uc_jax.runs.digests import digest, program_digest
from uc_jax.surrogate import Setting
from uc_jax.surrogate.general import is_traceable, sample_shapes, weights_of

Part = str | Callable[..., Any]

BUILT_IN: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "learner": {name: getattr(surrogate, name) for name in ("one_step", "min_norm", "logistic")},
    "noise": surrogate.NOISES,
}


def checked(kind: str, part: Part) -> Part:
    """A built-in part by its name, and any other as it is."""
    known = BUILT_IN[kind]
    if callable(part):
        return next((name for name, function in known.items() if function is part), part)
    if isinstance(part, str) and part.lower() in known:
        return part.lower()
    if isinstance(part, str) and all(part.rpartition(":")):
        return part
    raise InputError(f"{kind} must be {', '.join(known)} or file.py:name, not {part!r}")


def load(kind: str, part: Part) -> Callable[..., Any]:
    if callable(part):
        return part
    if part in BUILT_IN[kind]:
        return BUILT_IN[kind][part]
    # This loads Flax, which the built-in parts do not need.
    from uc_jax.runs.user_code import import_named

    if not callable(found := import_named(part)):
        raise InputError(f"the {kind} {part} must be a function, not a {type(found).__name__}")
    return found


def label(part: Part) -> str:
    return part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__)


def identities(learner: Callable[..., Any], setting: Setting) -> dict[str, str]:
    """Each part's name if it is built in. If not, a hash of its program, or else of its source."""
    found = {"learner": checked("learner", learner), "noise": checked("noise", setting.noise)}
    if callable(found["learner"]):
        shapes, traceable = sample_shapes(setting), is_traceable(learner, setting)
        found["learner"] = program_digest(learner, *shapes) if traceable else digest(learner)
    if callable(found["noise"]):
        shape = setting.m, setting.noise_dim
        key = jax.random.key(0, impl="threefry2x32")
        found["noise"] = program_digest(lambda key: setting.noise(key, shape), key)
    return {kind: str(identity) for kind, identity in found.items()}


def require_working(learner: Callable[..., Any], setting: Setting) -> None:
    """Tries a learner out, so that a broken one does not claim a folder."""
    if is_traceable(learner, setting):
        jax.eval_shape(functools.partial(weights_of, learner), *sample_shapes(setting))
    else:
        weights_of(learner, *map(np.array, surrogate.sample(jax.random.key(0), setting)))
