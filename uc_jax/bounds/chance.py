"""Why a trained network may do no better than a constant predictor."""

import math
from collections.abc import Iterator

import numpy as np

from uc_jax.data.inputs import Inputs
from uc_jax.losses import baseline_of
from uc_jax.networks.function import Classifier

_LEAST_POINTS, _MOST_POINTS, _LISTED_CLASSES = 32, 512, 20
# In standard errors of the sample: an error within this of the baseline may be chance.
_SIGNIFICANT = 3
_CAUSES = (
    "the weights may be untrained, as when --params is forgotten, or the classes' order or the "
    "inputs' layout or scale may not be those of training"
)


def diagnose(
    classifier: Classifier,
    x: Inputs,
    y: np.ndarray,
    classes: np.ndarray,
    error: float | None = None,
) -> str:
    """Looks for a mistake that makes a trained network err on its own training points.

    Args:
        classifier: the network. It is run on one batch for each mistake that is tried.
        x: its training inputs.
        y: their class indices.
        classes: the label of each class.
        error: its error on all of them, if that is known.

    Returns:
        A sentence with the likely cause, if the error is at chance or if correcting a mistake
        halves it. Otherwise "".
    """
    count, baseline = min(len(y), classifier.batch_size, _MOST_POINTS), baseline_of(y)
    if not baseline or (error is not None and error < min(baseline, 0.1) / 2):
        return ""
    rows = np.random.default_rng(0).choice(len(y), count, replace=False)
    # An HDF5 array takes its indices in ascending order.
    batch, labels, counted = x[np.sort(rows)][rows.argsort().argsort()], y[rows], len(y)
    predicted = classifier.predicted(batch)
    if error is None:
        error, counted = float(np.mean(predicted != labels)), count
    spread = math.sqrt(baseline * (1 - baseline))
    at_chance = error >= max(baseline - _SIGNIFICANT * spread / math.sqrt(counted), baseline * 0.75)
    # The error that a correction must reach.
    target = min(error / 2, min(error, baseline) - _SIGNIFICANT * spread / math.sqrt(count))
    cause = ""
    if count >= _LEAST_POINTS:
        cause = _other_order(predicted, labels, classes, target)
        for mistake, corrected in _corrections(batch) if error > baseline / 2 and not cause else ():
            if (found := np.mean(classifier.predicted(corrected) != labels)) <= target:
                cause = f"it would be about {found:.2f} with {mistake}"
                break
    if at_chance:
        start = f"THE TRAINING ERROR OF {error:.2f} IS NO BETTER THAN CHANCE"
        return f"{start}, as a constant's is {baseline:.2f}: {cause or _CAUSES}"
    return cause and f"THE TRAINING ERROR OF {error:.2f} LOOKS LIKE A SLIP: {cause}"


def _other_order(predicted: np.ndarray, y: np.ndarray, classes: np.ndarray, target: float) -> str:
    """The order of the classes is chosen on half of the points, and judged on the others."""
    if len(classes) > len(y) // 8:
        return ""
    # A class that does not occur keeps its place.
    counts = np.eye(len(classes)) / 2
    np.add.at(counts, (predicted[::2], y[::2]), 1)
    if (counts.argmax(axis=1) == np.arange(len(classes))).all():
        return ""
    # It takes a while to import.
    from scipy import optimize

    order = optimize.linear_sum_assignment(counts, maximize=True)[1]
    if (found := np.mean(order[predicted[1::2]] != y[1::2])) > target:
        return ""
    listed = ",".join(map(str, classes[order].tolist()))
    flag = f", --classes={listed}" if len(classes) <= _LISTED_CLASSES else ""
    return f"it would be about {found:.2f} with the classes in another order{flag}"


def _corrections(batch: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """For each common mistake in preparing inputs: its remedy, and the batch with that applied."""
    shape = batch.shape
    sides = [axis for axis in range(1, batch.ndim) if shape[axis] > 4]
    if batch.ndim == 4 and len(sides) == 2 and min(shape[1:]) > 1:
        # Images that were reshaped, where their axes should have been moved.
        source, destination = (1, -1) if sides == [1, 2] else (-1, 1)
        stored = batch.reshape(np.moveaxis(batch, destination, source).shape)
        remedy = "the images' channel axis moved, and not reshaped"
        yield remedy, np.moveaxis(stored, source, destination)
    if len(sides) == 2 and shape[sides[0]] == shape[sides[1]]:
        yield "the images' height and width exchanged", batch.swapaxes(*sides)
    if batch.dtype.kind == "f":
        factor = 1 / 255 if abs(batch).max() > 2 else 255
        yield f"the inputs scaled, --input_scale={factor:.6g}", batch * batch.dtype.type(factor)
