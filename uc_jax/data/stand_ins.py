"""A few numbers for each image or text, on which the guards look for copies and near copies.

Each is a fixed function of one point, so independent points have independent stand-ins.
"""

import functools
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from uc_jax.data.formats.pictures import pillow
from uc_jax.data.inputs import Inputs

_SIDE, _THUMBNAIL, _MIDDLE = 32, 16, 32 * 32
_GRAM, _BUCKETS, _DIRECTIONS = 5, 1024, 64
# The guards know stand-ins by these shapes, which are no table's and no image's.
IMAGE_SHAPE, TEXT_SHAPE = SHAPES = (1, 1, 1, _MIDDLE + 3 * _THUMBNAIL**2), (1, 1, 1, _DIRECTIONS)


def of_image(image: Any) -> np.ndarray:
    """The bytes of the image's middle, in grey, and then those of a thumbnail.

    The middle keeps its pixels, so a flipped or shifted copy shares runs of values with its
    source. The thumbnail of a resized or compressed copy lies near its source's.
    """
    left, top = ((x - _SIDE) // 2 for x in image.size)
    middle = image.crop((left, top, left + _SIDE, top + _SIDE)).convert("L")
    small = image.resize((_THUMBNAIL,) * 2, pillow().Resampling.BILINEAR, reducing_gap=3)
    both = middle.tobytes() + small.convert("RGB").tobytes()
    return np.frombuffer(both, np.uint8).reshape(IMAGE_SHAPE)


def for_distances(x: Inputs) -> Inputs:
    """The thumbnails, if `x` stands for images. Any other inputs stay as they are."""
    if x.shape[1:] != IMAGE_SHAPE:
        return x
    return Inputs(np.asarray(x.source)[..., _MIDDLE:], x.dtype)


def for_values(x: Inputs) -> Inputs:
    """The middles, if `x` stands for images. Any other inputs stay as they are."""
    if x.shape[1:] != IMAGE_SHAPE:
        return x
    return Inputs(np.asarray(x.source)[..., :_MIDDLE].reshape(-1, _SIDE, _SIDE), x.dtype)


def of_texts(texts: Sequence[str]) -> np.ndarray:
    """Random projections of each text's runs of five bytes, of about unit length.

    Texts that differ only in letter case or spacing get equal rows.
    """
    # The sums are of whole numbers, so no row depends on the order in which they are added.
    sums = np.array(list(map(_hashed_runs, texts))) @ _directions()
    lengths = np.sqrt((sums**2).sum(axis=1, keepdims=True)).clip(min=1)
    return (sums / lengths).astype(np.float32).reshape(-1, *TEXT_SHAPE)


def _hashed_runs(text: str) -> np.ndarray:
    words = unicodedata.normalize("NFC", text).casefold().split()
    spelt = f" {' '.join(words)} ".encode(errors="replace").ljust(_GRAM)
    codes = np.frombuffer(spelt, np.uint8).astype(np.uint32)
    runs: np.ndarray = np.zeros(len(codes) - _GRAM + 1, np.uint32)
    for start in range(_GRAM):
        runs = (runs ^ codes[start : start + len(runs)]) * np.uint32(0x9E3779B1)
    # The whole text counts as one more run, since two texts may have the same runs.
    runs = np.append(np.unique(runs), np.uint32(zlib.crc32(spelt))) >> 21
    return np.bincount(runs >> 1, (runs & 1) * 2.0 - 1, _BUCKETS)


@functools.cache
def _directions() -> np.ndarray:
    bits = np.random.PCG64(0).random_raw((_BUCKETS, _DIRECTIONS))
    return (bits >> np.uint64(48)).astype(float) - 2**15
