"""Finds the size, the channels and the layout in which a user's model takes images."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.image_format import FIRST, LAST, ImageFormat
from uc_jax.data.raw import Images
from uc_jax.networks.frameworks import as_function
from uc_jax.networks.function import output_shape
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.importing.torch_module import copied, logits_of
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import path_name

_PHOTO = 224
_USUAL = 28, 32, 64, 96, 128, _PHOTO, 256, 299
# A network that halves its images takes a run of sizes, and was made for the roundest.
_OTHERS = *range(16, 513, 16), *range(4, 201, 4), *range(4, 65)


def fitted_format(
    model: Any, params: Params, images: Images, stated: ImageFormat, *, are_counted: bool
) -> tuple[ImageFormat, str]:
    """Fills what `stated` leaves open, by trying the model on each shape.

    Args:
        model: a function or a module, as for `report`.
        params: its weights, or None.
        images: the training images, or else the test images.
        stated: what the user gave.
        are_counted: whether a certificate counts the images. Nothing is then fitted to them.

    Returns:
        The format, and a sentence on what it does to the images.
    """
    takes, sizes = _trial(model, params), images.facts()["size"]
    layouts = (FIRST, LAST) if _has_channels_first(model, params) else (LAST, FIRST)

    def choices(size: Any) -> list[ImageFormat]:
        sized = dataclasses.replace(stated, size=size)
        forms = [x for layout in layouts for x in sized.choices(images, layout)]
        return list(dict.fromkeys([*forms, *(dataclasses.replace(x, flat=True) for x in forms)]))

    def accepted(size: Any) -> ImageFormat | None:
        return next(filter(takes, choices(size)), None)

    own = tuple(sizes[0].tolist()) if (sizes == sizes[0]).all() else None
    if stated.size:
        # The model's own error then says what is wrong.
        return _described(accepted(stated.size) or choices(stated.size)[0], "as stated")
    if own and (form := accepted(own)):
        return _described(form, "which is their own size")
    usual = {side: form for side in _USUAL if (form := accepted(side))}
    median, why = np.median(sizes, axis=0).astype(int), "which the model takes"
    if _PHOTO in usual and 256 in usual:
        why = "WHICH IS ASSUMED, as the model takes many sizes"
        if median.max() > _PHOTO:
            return _described(usual[_PHOTO], why)
        if are_counted:
            raise InputError(
                "the images differ in size, and the model takes many: give the size that it "
                "was trained at with --image_size"
            )
        if form := accepted(median.tolist()):
            return _described(form, f"the median size, {why}")
    if usual:
        side = 0 if are_counted else median.mean()
        return _described(usual[min(usual, key=lambda x: abs(x - side))], why)
    if form := next(filter(None, map(accepted, dict.fromkeys(_OTHERS))), None):
        return _described(form, why)
    raise InputError(
        "the model fails on grey and on RGB images of every size that was tried: give its size "
        "with --image_size, which also shows the model's own error"
    )


def _has_channels_first(model: Any, params: Params) -> bool:
    """The habit of its framework, which decides for a model that flattens its images."""
    if is_torch_module(model) or source_of(model) or "equinox" in str(type(model).mro()):
        return True
    # PyTorch's name for a kernel, as --mlp or a function may be given.
    return any(path_name(x).endswith("weight") for x, _ in jax.tree.leaves_with_path(params))


def _trial(model: Any, params: Params) -> Callable[[ImageFormat], bool]:
    """Whether the model gives a row for each of two images in a format."""
    if is_torch_module(model):
        torch, module = sys.modules["torch"], copied(model).float().eval()

        def run(x: np.ndarray) -> Any:
            # A module may fail in any way on a shape that it was not made for.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                return logits_of(module(torch.from_numpy(x))).shape

        module.requires_grad_(False)
    else:
        run = functools.partial(output_shape, *as_function(model, params, None, None)[:2])

    def takes(form: ImageFormat) -> bool:
        pixels = np.zeros((2, *form.size, 1 if form.grey else 3), np.float32)
        # `x.view(-1, 400)` takes a wrong size too, and gives other rows.
        shape = run(form.arranged(pixels)) or ()
        return shape[:1] == (2,) and len(shape) <= 2

    return takes


def _described(form: ImageFormat, why: str) -> tuple[ImageFormat, str]:
    mean, std = (",".join(f"{x:g}" for x in values) for values in (form.mean, form.std))
    scale = f"less {mean} and divided by {std}"
    if (mean, std) == ("0", "1"):
        scale = "not normalised (--image_mean and --image_std do that)"
    colours, (height, width) = "grey" if form.grey else "RGB", form.size
    return form, (
        f"made {colours} and resized whole to {height}x{width}, {why} (--image_size sets it); "
        f"{str(form.layout).replace('_', ' ')}{', flattened' * form.flat}; "
        f"pixels in [0, 1], {scale}"
    )
