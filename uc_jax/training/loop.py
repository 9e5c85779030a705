"""Training one run until a rule stops it."""

from collections.abc import Callable, Iterator
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax

from uc_jax import _checks
from uc_jax._sharding import on_one_device
from uc_jax.data import Dataset
from uc_jax.networks import sigmoid_loss
from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Params
from uc_jax.training.chunks import CHUNK, checked_data, to_chunks
from uc_jax.training.epochs import epoch_function, epoch_order
from uc_jax.training.evaluation import Evaluation, evaluate_chunks
from uc_jax.training.snapshots import STATUSES, Snapshot, TrainResult
from uc_jax.training.steps import Recipe, rounded_like, widened
from uc_jax.training.stopping import MAX_EPOCHS, StoppingRule, end_of_epoch


@on_one_device
def train(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    params: Params,
    data: Dataset,
    stopping: StoppingRule,
    *,
    max_epochs: int = 10_000,
    loss: Loss = sigmoid_loss,
    batch_size: int = 1,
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
        optimizer: any optax optimizer. It is given the tree `{"params": ...}`.
        params: the initial variables, all that `model.init` returns. Half precision is trained in
            float32, and rounded for the rule and the result.
        data: inputs of shape (points, ...), and class indices. The held-out points are the last
            ones, so data that is sorted must be shuffled first.
        stopping: a `ValidationStopping`, a `MarginStopping` or a `LossStopping`.
        max_epochs: a run that has not stopped by then is marked `epoch_limit`.
        loss: a function of one example's logits and label, such as `networks.softmax_loss` or one
            of optax's. A step follows its mean over a batch.
        batch_size: examples in a step. The last batch may be short, and under BatchNorm one of a
            single example is left out.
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
    batch_size = _checks.whole("batch_size", batch_size, 1, 2**31 - 1)
    data = checked_data(model, params, data)
    n_train = len(data.y) - stopping.held_out(len(data.y))
    recipe = Recipe(model, optimizer, loss, min(batch_size, max(n_train, CHUNK)), max_epochs)
    start, rounded = Snapshot.initial(optimizer, widened(params)), partial(rounded_like, params)
    for snapshot in epochs_from(start, recipe, data, stopping, key, shuffle, rounded):
        if on_epoch and snapshot.status != "diverged":
            on_epoch(snapshot.epoch, jax.device_put(rounded(snapshot.state[0])))
    return snapshot._replace(kept=jax.device_put(rounded(snapshot.kept))).result(n_train)


def epochs_from(
    now: Snapshot,
    recipe: Recipe,
    data: Dataset,
    stopping: StoppingRule,
    key: jax.Array | None = None,
    shuffle: bool = False,
    rounded: Callable[[Params], Params] = lambda params: params,
) -> Iterator[Snapshot]:
    """Yields the run after each further epoch. The snapshots share their list of records.

    The rule sees the `rounded` weights, which are those that the caller is given.
    """
    held_out = stopping.held_out(len(data.y))
    training, validation = data.split(len(data.y) - held_out)
    chunks = to_chunks(training, recipe.batch_size)
    watched_chunks = to_chunks(validation) if held_out else chunks
    run_epoch = epoch_function(recipe, now.kept, key)

    while not now.status:
        if shuffle:
            order = epoch_order(key, now.epoch, len(training.y))
            chunks = to_chunks(training.take(order), recipe.batch_size)
        now = now._replace(state=run_epoch(now.state, chunks, now.epoch))
        seen = rounded(now.state[0])
        watched = evaluate_chunks(recipe.model, seen, watched_chunks, recipe.loss)
        yield (now := judged(now, stopping, watched, _finite(seen), recipe.max_epochs))


def judged(
    now: Snapshot, stopping: StoppingRule, watched: Evaluation, finite: bool, max_epochs: int
) -> Snapshot:
    """Records the epoch that has just led to `now.state`, and applies the rule."""
    score, loss = stopping.score(watched), float(watched.losses.mean(dtype=np.float64))
    now.records.append((score, watched.error, loss))
    keeps, status = end_of_epoch(
        stopping,
        np,
        score=score,
        loss=loss,
        finite=finite,
        epoch=now.epoch,
        kept_epoch=now.kept_epoch,
        kept_score=now.kept_score,
        max_epochs=max_epochs,
    )
    if keeps:
        now = now._replace(kept=now.state[0], kept_epoch=now.epoch)
    return now._replace(status=STATUSES.get(int(status)))


def _finite(params: Params) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(params))
