"""Folders of IDX files, in which MNIST and Fashion-MNIST come."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.formats.arrays import check_bytes, outline_of, reading

_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_KEYS = {"images": "x", "labels": "y"}


def read_idx_folder(folder: Path) -> dict[str, np.ndarray]:
    """`x`, `y` and any test pair. Images get a channel axis, and lie in [0, 1]."""
    paths = find_idx_files(folder)
    if not {"x", "y"} <= paths.keys():
        raise InputError(
            f"{folder} needs train-images-idx3-ubyte and train-labels-idx1-ubyte, or x.npy and "
            "y.npy, or a subfolder of images for each class, or Parquet files of images or text"
        )
    arrays = {key: read_idx(path) for key, path in paths.items()}
    return {key: as_images(array) if key[0] == "x" else array for key, array in arrays.items()}


def as_images(pixels: np.ndarray) -> np.ndarray:
    """Bytes as images that have a channel axis, and lie in [0, 1]."""
    return np.divide(pixels[..., None], 255, dtype=np.float32)


def as_training_array(pixels: np.ndarray, like: np.ndarray) -> np.ndarray:
    """IDX images with the axes of the training array `like`. They stay bytes if it holds those."""
    x = pixels[..., None] if like.dtype.kind in "iu" else as_images(pixels)
    if x.ndim > like.ndim:
        return x[..., 0]
    return np.moveaxis(x, 3, 1) if like.shape[1] == 1 else x


def as_idx_images(path: Path, x: np.ndarray) -> np.ndarray:
    """An array of images in the form that `read_idx_folder` gives. Whole numbers are bytes."""
    is_bytes = x.dtype.kind in "iu"
    if x.min() < 0 or x.max() > (255 if is_bytes else 1):
        raise InputError(
            f"{path} has values from {x.min()} to {x.max()}, but the training images lie in "
            "[0, 1]: save it in that range, or as bytes from 0 to 255"
        )
    if x.ndim == 4 and 1 in (x.shape[1], x.shape[3]):
        x = x[..., 0] if x.shape[3] == 1 else x[:, 0]
    return as_images(x) if is_bytes else x[..., None].astype(np.float32)


def find_idx_files(folder: Path) -> dict[str, Path]:
    """The file of each of `x`, `y`, `x_test` and `y_test` that the folder has."""
    paths: dict[str, Path] = {}
    # torchvision keeps the files in ROOT/MNIST/raw.
    for pattern in "*", "raw/*", "*/raw/*":
        for path in sorted(folder.glob(pattern)):
            name = _NAME.search(path.name)
            if not name or not path.is_file() or path.name.startswith("."):
                continue
            key = _KEYS[name[2].lower()] + ("" if name[1].lower() == "train" else "_test")
            first = paths.setdefault(key, path)
            # Downloaders leave the archive beside the unpacked file.
            if str(path).removesuffix(".gz") != str(first).removesuffix(".gz"):
                both = " and ".join(str(x.relative_to(folder)) for x in (first, path))
                raise InputError(f"{folder} holds both {both}: name a folder with one data set")
        if paths:
            break
    return paths


def read_idx(path: Path, *, outline: bool = False) -> np.ndarray:
    """The bytes in their shape. With `outline`, only the shape is read."""
    kind = "an IDX file of bytes"
    with reading(path, kind), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] != b"\0\0\x08":
            raise ValueError("it starts with other bytes")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3]).tolist()
        check_bytes(path, 4 * math.prod(shape))
        if outline:
            return outline_of(shape, np.uint8)
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
