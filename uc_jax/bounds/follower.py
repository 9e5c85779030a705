"""Follows a model's weights through training, with one import, one trace and one set of guards."""

import os
import sys
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.bounds.preparation import Prepared
from uc_jax.bounds.request import Request, loaded
from uc_jax.measures import Context
from uc_jax.networks.frameworks import by_name, holds_weights, snapshot, traced_constants
from uc_jax.networks.function import weight_leaves, with_weights
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.importing.torch_module import unwrapped
from uc_jax.networks.mlp import Params


class Follower:
    """Gives the `Context` of each step's weights. All that it keeps between steps is a copy.

    Args:
        request: the points and the options.
        model: the user's function or module.
        init_params: the true initial weights, or None.
        always_checks: whether the layers that are read are checked at each step, for a certificate.

    Attributes:
        first: the first weights by their paths, if they stand in for `init_params`.
        ready: the model with its inputs, after the first context.
        has_read_graph: the caller sets it once a context's `graph` has passed its check.
    """

    ready: Prepared

    def __init__(
        self, request: Request, model: Any, init_params: Params, *, always_checks: bool
    ) -> None:
        self._request, self._model, self._always_checks = request, model, always_checks
        self._init = snapshot(loaded(model, init_params))
        self._template = snapshot(model) if _is_jax_module(model) else model
        self._fixed = traced_constants(model) if holds_weights(model) else {}
        self._closed_over: list[np.ndarray] = []
        self._has_own_weights = False
        self._zeros: set[str] = set()
        self.restart(None)

    def restart(self, first: dict[str, Any] | None) -> None:
        """Takes these as the first weights, and builds the next context anew."""
        self.first = first if self._init is None else None
        self._base: Context | None = None
        self.has_read_graph = False

    def context(self, params: Params) -> Context:
        """That of a tree, a module, a state_dict or a path. None takes the model's own weights."""
        if params is None and holds_weights(self._model):
            params = self._model
        if isinstance(params, str | os.PathLike):
            params = loaded(self.ready.model if self._base else self._model, params)
        params = self._completed(params)
        if self._has_other_constants(params):
            self.restart(self.first)
            self._template = self._template_with(params)
        if (params is None and not self._has_own_weights) or self._closes_over_others():
            self.restart(self.first)
        if not (base := self._base):
            return self._built(params)
        tree = base.params if params is None else params
        tree = by_name(base.params, tree) if holds_weights(self.ready.model) else tree
        # A function may compute in the type of its weights.
        types = {name: getattr(x, "dtype", None) for name, x in weight_leaves(tree).items()}
        if any(dtype != self._types.get(name, dtype) for name, dtype in types.items()):
            self.restart(self.first)
            return self._built(params)
        context = base.having(tree)
        weights = context.classifier.weights
        # An array of zeros, as at the start of training, may have hidden a fault from the checks.
        if woken := {name for name in self._zeros if np.asarray(weights[name]).any()}:
            context.check_again()
            self._zeros, self.has_read_graph = self._zeros - woken, False
        context.trusts_graph = self.has_read_graph and not self._always_checks
        return context

    def _built(self, params: Params) -> Context:
        base, self.ready = self._request.context(self._template, snapshot(params), self._init)
        weights, base = base.classifier.weights, base.placed()
        self._types = {k: getattr(x, "dtype", None) for k, x in weight_leaves(base.params).items()}
        self._zeros = {name for name, x in weights.items() if not np.asarray(x).any()}
        if self._init is None:
            self.first = self.first or weights
            if other := sorted(self.first.keys() ^ weights.keys()):
                raise InputError(
                    f"{other[0]!r} is in only one of these weights and the first: track one model"
                )
            base = base.starting_at(with_weights(base.params, self.first))
        model = self.ready.model
        is_closed = holds_weights(model) or isinstance(model, nn.Module) or source_of(model)
        self._closed_over = [] if is_closed else base.classifier.closed_over()
        self._base, self._has_own_weights = base, params is None
        return base.having(base.params)

    def _has_other_constants(self, params: Params) -> bool:
        """Whether anything that was traced as a constant, such as a pruning mask, has changed."""
        # A state_dict lacks some of them, which its module then supplies.
        is_state = is_torch_module(self._model) and not is_torch_module(params)
        now = (traced_constants(self._model) if is_state else {}) | traced_constants(params)
        before, self._fixed = self._fixed, self._fixed | now
        return not all(_equal(x, self._fixed[name]) for name, x in before.items())

    def _template_with(self, params: Params) -> Any:
        """The model to trace, with the constants of `params`."""
        if is_torch_module(self._model):
            kind = type(unwrapped(self._model))
            is_same = is_torch_module(params) and isinstance(unwrapped(params), kind)
            return params if is_same else self._model
        if not _is_jax_module(self._model):
            return self._model
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(params, nnx.State):
            nnx.update(self._template, snapshot(params))
        return snapshot(params) if _is_jax_module(params) else self._template

    def _completed(self, params: Params) -> Params:
        """An Equinox module's partition has the arrays alone, and takes the rest from the model."""
        equinox, trees = sys.modules.get("equinox"), (params, self._template)
        if not (equinox and all(isinstance(x, equinox.Module) for x in trees)):
            return params
        own, whole = (len(jax.tree.leaves(x)) for x in trees)
        is_part = own < whole and type(params) is type(self._template)
        # A weight that it lacks may have changed since, so that is refused later.
        rest = equinox.filter(self._template, equinox.is_inexact_array, inverse=True)
        return equinox.combine(params, rest) if is_part else params

    def _closes_over_others(self) -> bool:
        """Whether a function reads other arrays than it did, such as BatchNorm's statistics."""
        if not (self._base and (before := self._closed_over)):
            return False
        now = self._base.classifier.closed_over()
        return len(now) != len(before) or not all(map(_equal, now, before))


def _equal(x: np.ndarray, y: np.ndarray) -> bool:
    """By their bytes, so that a NaN equals itself."""
    return (x.dtype, x.shape) == (y.dtype, y.shape) and x.tobytes() == y.tobytes()


def _is_jax_module(model: Any) -> bool:
    return holds_weights(model) and not is_torch_module(model)
