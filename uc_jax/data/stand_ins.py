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

_SIDE, _THUMBNAIL = 32, 16
IMAGE_SHAPE = 2, _SIDE, _SIDE
_GRAM, _BUCKETS, _DIRECTIONS = 5, 1024, 64
# The leading axis tells the guards that these are no columns of a table.
TEXT_SHAPE = 1, _DIRECTIONS


def of_image(image: Any) -> np.ndarray:
    """Two planes of bytes: the middle of the image, and a thumbnail's three channels.

    The middle keeps its pixels, so a flipped or shifted copy shares runs of values with its
    source. The thumbnail tells apart images whose middles are blank, and survives a resizing.
    """
    found, side = np.zeros(IMAGE_SHAPE, np.uint8), _THUMBNAIL
    left, top = ((x - _SIDE) // 2 for x in image.size)
    found[0] = image.crop((left, top, left + _SIDE, top + _SIDE)).convert("L")
    small = image.resize((side, side), pillow().Resampling.BOX).convert("RGB").convert("YCbCr")
    found[1, :side, :side], found[1, :side, side:], found[1, side:, :side] = np.moveaxis(
        np.asarray(small), 2, 0
    )
    return found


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
    runs = np.zeros(len(codes) - _GRAM + 1, np.uint32)
    for start in range(_GRAM):
        runs = (runs ^ codes[start : start + len(runs)]) * np.uint32(0x9E3779B1)
    # The whole text counts as one more run, since two texts may have the same runs.
    runs = np.append(np.unique(runs), np.uint32(zlib.crc32(spelt))) >> 21
    return np.bincount(runs >> 1, (runs & 1) * 2.0 - 1, _BUCKETS)


@functools.cache
def _directions() -> np.ndarray:
    bits = np.random.PCG64(0).random_raw((_BUCKETS, _DIRECTIONS))
    return (bits >> np.uint64(48)).astype(float) - 2**15
