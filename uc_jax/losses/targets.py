"""Fits a loss to the data and the model: the kind of its targets, a default cap, and its limit."""

import math
from typing import Any

import jax
import numpy as np

from uc_jax._checks import InputError, first_line
from uc_jax.losses.loss import Loss, Targets
from uc_jax.losses.naming import SMOOTHED, named, needs_cap

# In mean absolute deviations. For a Gaussian target it is 3.2 standard deviations.
_CAP_WIDTH = 4


def declared_targets(loss: Loss | str | None) -> Targets | None:
    """The kind of targets that a loss, or a value of `--loss`, takes. None if it does not say."""
    return "values" if needs_cap(loss, None) else named(loss).targets


def kind_of_targets(loss: Loss | str | None, y: Any, outputs: int | None = None) -> Targets:
    """The kind of targets that a loss declares, or else the one that fits it and the data.

    Whole numbers are classes if the function tells one logit from another, and values otherwise.
    Either way it gets the numbers that were given: where it would not, the user is asked.

    Args:
        loss: a loss, or a value of `--loss`.
        y: the targets, as the user gave them.
        outputs: how many the user's model gives for an example. None if it is yet to be built.
    """
    if declared := declared_targets(loss):
        return declared
    loss = named(loss)
    try:
        values = np.asarray(y).astype(np.float64)
    except (TypeError, ValueError):
        return "classes"
    if values.ndim > 1 and values.size > len(values):
        if not np.isin(values, (0, 1)).all():
            return "values"
        if not (values.sum(axis=1) == 1).all():
            return "labels"
    else:
        seen = np.unique(values[np.isfinite(values)])
        if outputs == 1:
            return "classes" if np.isin(seen, (0, 1)).all() else "values"
        classes = outputs or max(len(seen), 2)
        if (seen != np.floor(seen)).any() or not _tells_logits_apart(loss, classes):
            return "values"
        if np.isin(seen, np.arange(classes)).all():
            return "classes"
    raise InputError(
        f'the loss {loss.name} does not say what its targets are: give Loss(..., targets="classes")'
        ' for the index of the class, from 0, or targets="values" for the numbers as they are'
    )


def refuse_probabilities(loss: Loss | str | None) -> None:
    """For outputs that are probabilities. A loss must then declare that it takes their logits."""
    if not declared_targets(loss):
        raise InputError(
            f"the outputs are probabilities, and the loss {named(loss).name} would get their "
            'logits: write it for logits, and say so with Loss(..., targets="classes") or "labels"'
        )


def _tells_logits_apart(loss: Loss, classes: int) -> bool:
    """A regression's loss reads only the first output, or treats all outputs alike."""
    rising = np.linspace(-2, 2, classes, dtype=np.float32)
    probes = np.stack([rising, np.append(rising[:-1], np.float32(-4)), rising[::-1]])
    # A loss may ignore one of the classes, as a rate of false alarms does.
    labels = np.array([0, classes - 1], np.int32).repeat(3)
    try:
        with jax.numpy_dtype_promotion("standard"):
            found = np.asarray(loss(np.tile(probes, (2, 1)), labels)).reshape(2, 3)
    except Exception:
        # `for_model` reports a function that fails on its real arguments too.
        return False
    is_same = np.isclose(found[:, :1], found[:, 1:], rtol=1e-4, atol=0, equal_nan=True)
    return bool((~is_same).all(axis=1).any())


def for_model(loss: Loss, outputs: int, y: np.ndarray) -> Loss:
    """Checks that the loss can be traced on a model's outputs, and gives the log loss its limit.

    Args:
        loss: any loss.
        outputs: how many the model gives for an example.
        y: the targets, as `loss.function` takes them. Only their shape and type are read.
    """
    if "smoothing" in (arguments := dict(loss.arguments)):
        loss = SMOOTHED[loss.name](arguments["smoothing"], max(outputs, 2))
        if loss.targets == "tokens":
            return loss
    if loss.targets == "tokens":
        raise InputError('targets="tokens" is for losses.next_token alone')
    target = np.zeros((1, *y.shape[1:]), np.float32 if y.dtype.kind == "f" else np.int32)
    try:
        with jax.numpy_dtype_promotion("standard"):
            jax.eval_shape(lambda *x: loss(*x), np.zeros((1, outputs), np.float32), target)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the loss {loss.name} must be a JAX function of {outputs:,} outputs and a target of "
            f"type {target.dtype} and shape {y.shape[1:]} (targets={loss.targets!r}), but it fails "
            f"with {first_line(error)}"
        ) from error
    return loss


def default_cap(targets: np.ndarray) -> float:
    """A cap on |y - f(x)| that even a constant seldom reaches, from targets that leave n.

    It is four times their mean absolute deviation from the median (for vectors, in the widest
    column), rounded up to two digits.
    """
    spread = len(targets) and np.max(abs(targets - np.median(targets, axis=0)).mean(axis=0))
    if not 0 < spread < math.inf:
        raise InputError(
            "the rows that a default cap may be taken from have no spread in their targets: give "
            "--loss_cap"
        )
    exponent = math.floor(math.log10(_CAP_WIDTH * spread)) - 1
    return float(f"{math.ceil(_CAP_WIDTH * spread / 10.0**exponent)}e{exponent}")
