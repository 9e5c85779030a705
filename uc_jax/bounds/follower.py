"""Follows a model's weights through training, with one import, one trace and one set of guards."""

import os
from typing import Any

import numpy as np

from uc_jax.bounds.preparation import Prepared
from uc_jax.bounds.request import Request, loaded
from uc_jax.measures import Context
from uc_jax.networks.frameworks import by_name, fixed_arrays, holds_weights, snapshot
from uc_jax.networks.function import weight_leaves, with_weights
from uc_jax.networks.importing import is_torch_module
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
        self._fixed = fixed_arrays(model) if _is_jax_module(model) else {}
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
        if self._has_other_constants(params):
            self.restart(self.first)
            self._template = snapshot(params) if _is_jax_module(params) else self._template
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
            base = base.starting_at(with_weights(base.params, self.first))
        self._base = base
        return base.having(base.params)

    def _has_other_constants(self, params: Params) -> bool:
        """Whether an array that was traced as a constant, such as a pruning mask, has changed."""
        before, self._fixed = self._fixed, self._fixed | fixed_arrays(params)
        return any(not np.array_equal(x, self._fixed[name]) for name, x in before.items())


def _is_jax_module(model: Any) -> bool:
    return holds_weights(model) and not is_torch_module(model)
