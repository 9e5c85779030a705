"""Why a trained network may do no better than a constant predictor."""

import math
from collections.abc import Iterator

import numpy as np

from uc_jax.data.image_format import FIRST, ImageFormat
from uc_jax.data.inputs import Inputs
from uc_jax.data.raw import Encoder
from uc_jax.losses import baseline_of
from uc_jax.networks.function import Classifier

_LEAST_POINTS, _MOST_POINTS, _LISTED_CLASSES = 32, 512, 20
# In standard errors of the sample: an error within this of the baseline may be chance.
_SIGNIFICANT = 3
_CAUSES = (
    "the weights may be untrained, as when --params is forgotten, or the classes' order or the "
    "inputs' layout or scale may not be those of training"
)
_OF_IMAGES = (
    ". If the model was trained on normalised images, give --image_mean and --image_std, and check "
    "--image_size"
)
# ImageNet's, the range [-1, 1], and MNIST's.
_NORMALISATIONS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (0.5, 0.5), (0.1307, 0.3081)


def diagnose(
    classifier: Classifier,
    x: Inputs,
    y: np.ndarray,
    classes: np.ndarray,
    error: float | None = None,
    *,
    encoder: Encoder | None = None,
    points: str = "TRAINING",
) -> str:
    """Looks for a mistake that makes a trained network err on its own training points.

    Args:
        classifier: the network. It is run on one batch for each mistake that is tried.
        x: its training inputs.
        y: their class indices.
        classes: the label of each class.
        error: its error on all of them, if that is known.
        encoder: what made `x` from images or texts, if anything did.
        points: what the sentence calls them.

    Returns:
        A sentence with the likely cause, if the error is at chance or if correcting a mistake
        halves it. Otherwise "".
    """
    form = encoder if isinstance(encoder, ImageFormat) else None
    # Large images come few to a batch.
    count = min(len(y), max(classifier.batch_size, 2 * _LEAST_POINTS * bool(form)), _MOST_POINTS)
    baseline = baseline_of(y)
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
        tried = _corrections(batch) if error > baseline / 2 and not encoder else iter(())
        for mistake, corrected in () if cause else _normalised(batch, form) if form else tried:
            if (found := np.mean(classifier.predicted(corrected) != labels)) <= target:
                cause = f"it would be about {found:.2f} with {mistake}"
                break
    start, causes = f"THE {points} ERROR OF {error:.2f}", _CAUSES + _OF_IMAGES * bool(form)
    if at_chance:
        start += " IS NO BETTER THAN CHANCE"
        return f"{start}, as a constant's is {baseline:.2f}: {cause or causes}"
    if cause and form and "--image_mean" not in cause:
        cause += _OF_IMAGES
    return cause and f"{start} LOOKS LIKE A SLIP: {cause}"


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


def _normalised(batch: np.ndarray, form: ImageFormat) -> Iterator[tuple[str, np.ndarray]]:
    """The same for images, with their own mean and deviation, and with the usual ones."""
    if form.layout == FIRST:
        batch = np.moveaxis(batch.reshape(len(batch), -1, *form.size), 1, -1)
    pixels = batch.reshape(len(batch), *form.size, -1)
    pixels = pixels * np.float32(form.std) + np.float32(form.mean)
    own = pixels.mean(axis=(0, 1, 2)).round(3), pixels.std(axis=(0, 1, 2)).round(3).clip(0.001)
    for pair in *_NORMALISATIONS, own:
        mean, std = (np.array(x, np.float32, ndmin=1) for x in pair)
        if len(mean) <= pixels.shape[-1]:
            flags = (",".join(f"{x:g}" for x in values) for values in (mean, std))
            remedy = "normalised images, as by --image_mean={} --image_std={}".format(*flags)
            yield remedy, form.arranged((pixels - mean) / std)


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
