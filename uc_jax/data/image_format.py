"""Turns images into the inputs of a model that brings no processor of its own."""

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._options import option
from uc_jax.data.formats.pictures import pillow
from uc_jax.data.raw import Images
from uc_jax.data.spool import MAX_BYTES, Spool

FIRST, LAST = "channels_first", "channels_last"
_LAYOUTS = dict.fromkeys([FIRST, "first", "chw", "nchw"], FIRST)
_LAYOUTS |= dict.fromkeys([LAST, "last", "hwc", "nhwc"], LAST)
_MAX_SIDE, _BATCH = 4096, 16


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """How images become a model's inputs.

    An image is made grey or RGB, and then resized to `size` by Pillow's bilinear filter, with no
    crop. That is what torchvision's `Resize((height, width))` does to a PIL image. Each input is
    then (byte / 255 - mean) / std, in float32. Arrays of floats are rounded to bytes first.

    Attributes:
        size: one number for a square, (height, width), or "HxW". By default, the size that all
            the images have.
        layout: "channels_first" or "channels_last". By default, first for a PyTorch or ONNX model.
        mean: one for all channels or one for each, on the scale where white is 1.
        std: the standard deviation, likewise.
        grey: whether an image has one channel, and not three. By default it has one if the model
            takes that, and all the images are stored as grey.
        flat: whether each image is then flattened to a vector. By default it is, for a model that
            takes only vectors.

    Examples:
        >>> ImageFormat(8, "channels_first", grey=False)(np.zeros((5, 28, 28))).shape
        (5, 3, 8, 8)
    """

    size: Any = None
    layout: str | None = None
    mean: Any = 0.0
    std: Any = 1.0
    grey: bool | None = None
    flat: bool = False

    def __post_init__(self) -> None:
        mean, std = _per_channel("image_mean", self.mean), _per_channel("image_std", self.std)
        if max(map(abs, mean)) > 1 or not 0 < min(std) <= max(std) <= 10:
            raise InputError(
                f"image_mean {mean} and image_std {std} must be on the scale where white is 1, and "
                "a deviation positive: divide them by 255"
            )
        if (in_colour := len(mean) + len(std) > 2) and self.grey:
            raise InputError("grey images take one image_mean and one image_std")
        layout = self.layout and _LAYOUTS.get(self.layout.lower(), self.layout)
        layout = _checks.one_of("image_layout", layout, (FIRST, LAST)) if layout else None
        size, grey = image_size(self.size), False if in_colour else self.grey
        _checks.assign(self, size=size, layout=layout, mean=mean, std=std, grey=grey)

    @classmethod
    def read(cls, description: Mapping[str, Any]) -> Self:
        """The format whose `describe` gave this."""
        return cls(**{name: x for name, x in description.items() if name != "kind"})

    def describe(self) -> dict[str, Any]:
        """Its fields as JSON values, with the `kind` "image_format"."""
        fields = {k: list(x) if isinstance(x, tuple) else x for k, x in vars(self).items()}
        return {"kind": "image_format", **fields}

    def choices(self, x: Any, layout: str = LAST) -> list[Self]:
        """The formats with no field left open that suit the images `x`, the likeliest first.

        Only the images' sizes and modes are looked at. `layout` serves if this format has none.
        """
        size, greys = self.size, [self.grey]
        if size is None or self.grey is None:
            images = Images.of_array(x)
            # An array's images all have one form.
            facts = (images if images is x else images[:1]).facts()
            if size is None and (odd := (facts["size"] != facts["size"][0]).any(axis=1)).any():
                pair = images[np.array([0, odd.argmax()])]
                sizes = zip(pair.names, pair.facts()["size"], strict=True)
                raise InputError(
                    "the images differ in size, so give the model's with --image_size: "
                    + " and ".join(f"{name} is {h}x{w}" for name, (h, w) in sizes)
                )
            size = size or facts["size"][0].tolist()
            if self.grey is None:
                greys = [True, False] if facts["grey"].all() else [False, True]
        layout = self.layout or layout
        return [dataclasses.replace(self, size=size, layout=layout, grey=grey) for grey in greys]

    def arranged(self, x: np.ndarray) -> np.ndarray:
        """Puts pixels of shape (..., height, width, channels) in this layout."""
        x = np.ascontiguousarray(np.moveaxis(x, -1, -3)) if self.layout == FIRST else x
        return x.reshape(*x.shape[:-3], math.prod(x.shape[-3:])) if self.flat else x

    def fitted(self, x: Any, layout: str = LAST) -> Self:
        """The first of the `choices`. Test points must be given the training points' format."""
        return self.choices(x, layout)[0]

    def __call__(self, x: Any) -> "Pixels":
        """Decodes `Images`, or an array of images, once into a temporary file of bytes."""
        return Pixels(Images.of_array(x), self.fitted(x))


class Pixels:
    """Images in a format, as an array whose rows are read from disk and normalised on request.

    `prepare` is applied to each PIL image first, as a model's own way to resize and crop it.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self, images: Images, form: ImageFormat, prepare: Callable[[Any], Any] | None = None
    ) -> None:
        self._form, self._stored = form, (*form.size, 1 if form.grey else 3)
        self._point = form.arranged(np.empty(self._stored, np.uint8)).shape
        self.ndim = 1 + len(self._point)
        self._rows, self._spool = np.arange(len(images)), Spool("the resized images")
        size, advice = len(images) * math.prod(self._stored), ": give a smaller --image_size"
        _checks.at_most("the size of the resized images in bytes", size, MAX_BYTES, advice)
        bilinear = pillow().Resampling.BILINEAR

        def resized(image: Any) -> bytes:
            image = prepare(image) if prepare else image
            image = image.convert("L") if form.grey else image
            return image.resize(form.size[::-1], bilinear).tobytes()

        for batch in images.batches(_BATCH, resized):
            for record in batch:
                self._spool.append(record)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._point

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        chosen = self._rows[rows]
        stored = b"".join(map(self._spool.read, chosen.ravel().tolist()))
        x = np.frombuffer(stored, np.uint8).reshape(*chosen.shape, *self._stored) / np.float32(255)
        x -= np.float32(self._form.mean)
        x /= np.float32(self._form.std)
        return self._form.arranged(x)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def view_of(self, rows: slice | np.ndarray) -> Self:
        """These rows, with none of them read."""
        part = copy.copy(self)
        part._rows = self._rows[rows]
        return part


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The flags that state an `ImageFormat`."""

    image_size: str = option(
        "",
        "The size that images are resized to: 224, or HEIGHTxWIDTH. By default, one that suits "
        "the model, which the report states.",
    )
    image_layout: str = option(
        "", f"{FIRST} or {LAST}. By default, first for a PyTorch or ONNX model, and else last."
    )
    image_mean: tuple[float, ...] = option(
        (0.0,), "What is subtracted from pixels in [0, 1]: one number, or one for each channel."
    )
    image_std: tuple[float, ...] = option((1.0,), "What the pixels are then divided by.")
    image_channels: int = option(
        0, "1 for grey or 3 for RGB. With 0, the images and the model decide."
    )

    def __post_init__(self) -> None:
        form = self.image_format() or ImageFormat()
        size = "x".join(map(str, form.size or ()))
        spelt = {"image_size": size, "image_layout": form.layout or ""}
        _checks.assign(self, image_mean=form.mean, image_std=form.std, **spelt)

    def image_format(self) -> ImageFormat | None:
        """The format that these flags state, or None if they state nothing."""
        if self.image_channels not in (0, 1, 3):
            raise InputError(f"image_channels must be 1 or 3, not {self.image_channels!r}")
        grey = self.image_channels == 1 if self.image_channels else None
        form = ImageFormat(
            self.image_size, self.image_layout, self.image_mean, self.image_std, grey
        )
        return None if form == ImageFormat() else form


def image_size(size: Any) -> tuple[int, int] | None:
    """(height, width), from one number, a pair or "HxW". None and "" give None."""
    if size is None or (isinstance(size, str) and not size):
        return None
    sides = size
    if isinstance(size, str):
        sides = [int(x) if x.strip().isdecimal() else x for x in re.split("[xX×,]", size)]
    sides = list(sides) if isinstance(sides, Sequence | np.ndarray) else [sides]
    if len(sides) not in (1, 2):
        raise InputError(f"image_size must be one number or HEIGHTxWIDTH, not {size!r}")
    height, width = (_checks.whole("image_size", sides[i], 1, _MAX_SIDE) for i in (0, -1))
    return height, width


def _per_channel(name: str, values: Any) -> tuple[float, ...]:
    found = tuple(_checks.real(name, x, -math.inf) for x in np.ravel(values).tolist())
    if len(found) not in (1, 3):
        raise InputError(f"{name} must be one number, or three for RGB, not {len(found)}")
    return found
