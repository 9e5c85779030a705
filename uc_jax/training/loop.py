"""Training one network: for an epoch, or until a rule stops it."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import optax

from uc_jax import _checks
from uc_jax._jax import is_outermost
from uc_jax._optax import with_slow_weights
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.data import Dataset
from uc_jax.networks import sigmoid_loss
from uc_jax.networks.mlp import Params
from uc_jax.training.batches import Epoch, key_or_default, padded, padded_rows
from uc_jax.training.checks import checked_data
from uc_jax.training.optimizers import constant_rate, has_line_search
from uc_jax.training.snapshots import Snapshot, TrainResult
from uc_jax.training.steps import (
    Method,
    TrainingLoss,
    compiled_form,
    rounded_like,
    trained_part,
    whole_epoch,
    widened,
)
from uc_jax.training.stopping import MAX_EPOCHS, StoppingRule, held_out
from uc_jax.training.trainer import Trainee, train_runs
from uc_jax.training.versions import as_of_now, optimizer_as_of


@host_only("training.train_epoch")
@on_one_device
def train(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    params: Params,
    data: Dataset,
    stopping: StoppingRule,
    *,
    max_epochs: int = 10_000,
    loss: TrainingLoss = sigmoid_loss,
    batch_size: int | None = None,
    on_epoch: Callable[[int, Params], None] | None = None,
    key: jax.Array | None = None,
    shuffle: bool = False,
) -> TrainResult:
    """Trains a network, epoch by epoch, until a stopping rule ends the run.

    Steps run the module in training mode, so dropout is on and BatchNorm updates its statistics.
    The rule sees it in inference mode: `networks.inference_fn` says how the mode is passed. A run
    has diverged when a weight is not finite or the watched loss exceeds 1000.

    Args:
        model: any linen module from a batch of inputs to logits. With one logit, its sign is the
            class.
        optimizer: any optax optimizer. It is given the tree `{"params": ...}`, and the batch's
            `value`, `grad` and `value_fn` if it takes them, as a line search or Polyak's step does.
        params: the initial variables, all that `model.init` returns. Half precision is trained in
            float32, and rounded for the rule and the result.
        data: inputs of shape (points, ...), and class indices. The held-out points are the last
            ones, so data that is sorted must be shuffled first.
        stopping: a `ValidationStopping`, a `MarginStopping`, a `LossStopping`, an `EpochStopping`,
            or your own `StoppingRule`.
        max_epochs: a run that has not stopped by then is marked `epoch_limit`.
        loss: a function of one example's logits and label, such as `networks.softmax_loss` or one
            of optax's. A step follows its mean over a batch.
        batch_size: the most examples in a step. By default 1, or all for an optimizer with a line
            search, such as L-BFGS. The last batch may be short, and under BatchNorm one of a single
            example is left out.
        on_epoch: is called with the epoch's number and variables, unless they have diverged.
        key: the random key of dropout and of shuffling. By default it is a fixed one.
        shuffle: whether each epoch takes the training points in a new order, and not the data's.

    Returns:
        The variables that the rule kept, why the run ended, and its history.

    Examples:
        >>> from uc_jax import data
        >>> from uc_jax.training import MarginStopping
        >>> sample = data.sample_spheres(jax.random.key(0), 200, 2, radii=(0.5, 2.0))
        >>> model = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(2)])
        >>> start, rule = model.init(jax.random.key(1), sample.x), MarginStopping(margin=1)
        >>> train(model, optax.adam(0.05), start, sample, rule, batch_size=50).status
        'ok'
    """
    max_epochs = _checks.whole("max_epochs", max_epochs, 1, MAX_EPOCHS)
    data = checked_data(model, params, data)
    n_train = len(data.y) - held_out(stopping, len(data.y))
    start = Snapshot.initial(optimizer, params)
    batch = _batch(batch_size, n_train, start.state[1])
    method = Method(model, optimizer, loss, batch, max_epochs, shuffle)
    method = as_of_now(method, params, data.x, start.state[1])
    run = _Reporting(data, stopping, start, key, on_epoch=on_epoch)
    last = next(train_runs(method, [run])).snapshot
    return last._replace(kept=jax.device_put(last.kept)).result(n_train)


@on_one_device
def train_epoch(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    params: Params,
    opt_state: optax.OptState,
    data: Dataset,
    *,
    loss: TrainingLoss = sigmoid_loss,
    batch_size: int | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, optax.OptState]:
    """Takes one optimizer step on each batch, in the data's order.

    It works under `jax.jit`, `jax.vmap` and `jax.grad`, in the weights, the optimizer's state, the
    data and the key. There it takes the same steps one by one, and not in the blocked form. Traced
    data cannot be checked, so a label that is out of range gives NaNs.

    Args:
        model: any linen module from a batch to logits.
        optimizer: any optax optimizer, as for `train`.
        params: the module's variables.
        opt_state: the optimizer's state, as from `optimizer.init({"params": params["params"]})`.
        data: inputs of shape (points, ...), and class indices.
        loss: a function of one example's logits and label. A step follows its mean over a batch.
        batch_size: the most examples in a step, with the default of `train`.
        key: the random key of dropout. Give each epoch its own.

    Returns:
        The new variables, and the new state of the optimizer. Half precision is trained in float32,
        and rounded at the end.
    """
    data = checked_data(model, params, data)
    opt_state = with_slow_weights(opt_state, trained_part(params))
    size, state = len(data.y), widened(given := (params, opt_state))
    batch = _batch(batch_size, size, opt_state)
    method = as_of_now(Method(model, optimizer, loss, batch), params, data.x, opt_state)
    method, rate = compiled_form(method, state[0])
    sample = jax.device_put(
        padded(data, padded_rows(size, data.x[0].size)) if is_outermost() else data
    )
    epoch = Epoch(sample, np.int32(size), None, key_or_default(key))
    return rounded_like(given, whole_epoch(method, rate, state, epoch))


def uses_blocked_form(optimizer: optax.GradientTransformation, params: Params) -> bool:
    """Tells whether an `MLP` with batches of one takes the fast, blocked form of SGD.

    Args:
        optimizer: any optax optimizer.
        params: the parameters that it would update.

    Returns:
        True for SGD at a constant rate, with no momentum, decay or clipping.

    >>> params = {"kernel": np.ones((2, 2), np.float32)}
    >>> uses_blocked_form(optax.sgd(0.2), params), uses_blocked_form(optax.sgd(0.2, 0.9), params)
    (True, False)
    """
    return constant_rate(optimizer_as_of(optimizer, object()), params) is not None


def _batch(batch_size: int | None, points: int, opt_state: optax.OptState) -> int:
    if batch_size is None:
        return points if has_line_search(opt_state) else 1
    return min(_checks.whole("batch_size", batch_size, 1, 2**31 - 1), points)


@dataclasses.dataclass
class _Reporting(Trainee):
    """A run that reports each epoch's variables to `on_epoch`, if there is one."""

    on_epoch: Callable[[int, Params], None] | None = None

    def next_look(self, epoch: int) -> int:
        return epoch + 1 if self.on_epoch else super().next_look(epoch)

    def see(self, snapshot: Snapshot) -> None:
        super().see(snapshot)
        if self.on_epoch and snapshot.status != "diverged":
            variables = rounded_like(snapshot.kept, snapshot.state[0])
            self.on_epoch(snapshot.epoch, jax.device_put(variables))
