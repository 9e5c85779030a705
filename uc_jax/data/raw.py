"""Images and texts, which an encoder turns into a model's inputs."""

import copy
import hashlib
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data import stand_ins
from uc_jax.data.formats.pictures import decoded, is_image_name, pillow
from uc_jax.data.inputs import to_numpy

NUMBERS = "numbers"
_THREADS, _IMAGES_A_TASK, _TEXTS_A_BATCH = 8, 8, 1024


class Encoder(Protocol):
    """Turns `Images`, `Texts` or an array into numeric inputs. Equal points give equal rows."""

    def __call__(self, x: Any) -> Any: ...

    def describe(self) -> dict[str, Any]:
        """JSON values, from which the same encoder can be built again."""
        ...


class Raw:
    """A sequence of images or texts. A slice or an array of indices gives another.

    Attributes:
        where: what messages call them.
        classes: the labels in the order that their file gives them, if it gives one.
        cells: row for row, the file's other columns, which may show groups.
    """

    kind: ClassVar[str]
    classes: tuple[str, ...] = ()
    cells: pd.DataFrame | None = None
    # If `classes` are the names of folders, those that hold no image.
    empty_folders: frozenset[str] | None = None

    def __init__(self, items: Iterable[Any], where: str = "x") -> None:
        self._items, self.where = np.fromiter(items, object), where
        self._facts: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, rows: Any) -> Any:
        return self._item(rows) if isinstance(rows, int | np.integer) else self.take(rows)

    def __iter__(self) -> Iterator[Any]:
        return map(self._item, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self):,} {self.kind} of {self.where}>"

    def take(self, rows: Any) -> Self:
        """The points in these rows, in that order. Nothing is read."""
        part = copy.copy(self)
        part._items = self._items[rows]
        part._facts = None if self._facts is None else self._facts[rows]
        part.cells = None if self.cells is None else self.cells.iloc[rows]
        return part

    def batches(self, size: int, each: Callable[[Any], Any] | None = None) -> Iterator[list[Any]]:
        """Yields lists of `size` points, and then the rest.

        Args:
            size: the number of points in a list.
            each: applied to each point as it is read, for images on threads. Unless it shrinks
                an image, a batch holds them all at full size.
        """
        values = self._mapped(each or (lambda item: item))
        while batch := list(itertools.islice(values, size)):
            yield batch

    def facts(self) -> np.ndarray:
        """Each point's `hash` and `stand_in`. The first call reads, and so checks, every point."""
        if self._facts is None:
            self._facts = self._surveyed()
        return self._facts

    def digest(self) -> str:
        """The SHA-256 hex digest of the pixels or the texts, in order. Paths have no part in it."""
        return hashlib.sha256(self.kind.encode() + self.facts()["hash"].tobytes()).hexdigest()

    def ids(self) -> np.ndarray:
        """An integer for each point, which is equal for equal pixels or equal texts."""
        return np.frombuffer(self.facts()["hash"].tobytes(), "<i8")[::4].copy()

    def classes_for(self, outputs: int) -> tuple[str, ...] | None:
        """The label of each of a trained model's logits, if the file has so many classes.

        Raises:
            InputError: if the classes are numbers that sort otherwise as text.
        """
        count, names = max(outputs, 2), self.classes
        if self.empty_folders is None:
            return names if len(names) == count else None
        if len(names) != count:
            names = tuple(name for name in names if name not in self.empty_folders)
        if all(map(str.isdecimal, names)):
            # If some classes are absent, the model's are taken to count from 0.
            is_padded = len({*map(len, names)}) == 1 and min(names)[0] == "0" != min(names)
            every = names if len(names) == count or is_padded else sorted(map(str, range(count)))
            if (by_size := sorted(every, key=int)) != list(every):
                raise InputError(
                    f"the class folders of {self.where} may be in either of two orders: give "
                    f"--classes={_listed(every)} for a model that ImageFolder or Keras fed, which "
                    f"sort them as text, or --classes={_listed(by_size)}"
                )
        return names if len(names) == count else None

    def _item(self, row: Any) -> Any:
        return self._items[row]

    def _mapped(self, each: Callable[[Any], Any]) -> Iterator[Any]:
        return map(each, self)

    def _surveyed(self) -> np.ndarray:
        raise NotImplementedError


class Texts(Raw):
    """Texts, as `load_data` gives them for a `text_column`. Iteration yields each `str`.

    Args:
        items: the texts.
        where: what messages call them.
    """

    kind = "texts"

    def __init__(self, items: Iterable[str], where: str = "x") -> None:
        super().__init__(items, where)
        for row, text in enumerate(self._items):
            if not isinstance(text, str):
                raise InputError(f"{where} has {text!r:.50} for a text, in point {row}")
            # JSON can hold half of a surrogate pair, which no tokenizer takes.
            if not text.isascii():
                text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            self._items[row] = str(text)

    def _surveyed(self) -> np.ndarray:
        found = np.zeros(len(self), [("hash", "V32"), ("stand_in", "f4", stand_ins.TEXT_SHAPE)])
        found["hash"] = [hashlib.sha256(text.encode()).digest() for text in self]
        for start in range(0, len(self), _TEXTS_A_BATCH):
            rows = slice(start, start + _TEXTS_A_BATCH)
            found["stand_in"][rows] = stand_ins.of_texts(self._items[rows].tolist())
        return found


class StoredImage(NamedTuple):
    """An image with no file of its own. `read(index)` gives its file's bytes, or its pixels."""

    name: str
    read: Callable[[int], Any]
    position: int


class Images(Raw):
    """Images that are decoded as they are read. Iteration yields each as a PIL image in RGB.

    An image is turned as its EXIF data says. An animation gives its first frame, an alpha channel
    is dropped, and 16-bit values keep their high byte.

    Args:
        items: paths, PIL images, or the bytes of image files.
        where: what messages call them.
    """

    kind = "images"

    @classmethod
    def of_array(cls, x: Any, where: str = "x") -> "Images":
        """A view of an array of images.

        Args:
            x: of shape (points, height, width), or with up to 4 channels before or after the
                height and the width. It holds whole numbers up to 255, or floats in [0, 1], which
                are rounded to 256 levels.
            where: what messages call it.
        """
        if isinstance(x, Images):
            return x
        shape = tuple(getattr(x, "shape", ()))
        if len(shape) not in (3, 4) or (len(shape) == 4 and min(shape[1], shape[3]) > 4):
            found = x.kind if isinstance(x, Raw) else f"points of shape {shape[1:]}"
            raise InputError(f"{where} must hold images, and has {found}")

        def read(row: int) -> np.ndarray:
            return to_numpy(x[row : row + 1])[0]

        return cls((StoredImage("", read, row) for row in range(shape[0])), where)

    @property
    def names(self) -> list[str]:
        """Each image's path, or else its place."""
        return list(map(self._name, range(len(self))))

    def _name(self, row: int) -> str:
        if isinstance(item := self._items[row], str | os.PathLike):
            return os.fspath(item)
        if isinstance(item, StoredImage):
            return item.name or f"image {item.position} of {self.where}"
        return f"image {row} of {self.where}"

    def _decoded(self, row: int) -> Any:
        if isinstance(item := self._items[row], StoredImage):
            item = item.read(item.position)
        return decoded(self._name(row), item)

    def _item(self, row: Any) -> Any:
        return _in_colour(self._decoded(row))

    def _mapped(self, each: Callable[[Any], Any]) -> Iterator[Any]:
        return self._on_threads(lambda image: each(_in_colour(image)))

    def _on_threads(self, each: Callable[[Any], Any]) -> Iterator[Any]:
        """`each` of every image, in mode L or RGB, with a bounded number under way."""

        def task(start: int) -> list[Any]:
            return [each(self._decoded(row)) for row in rows[start : start + _IMAGES_A_TASK]]

        pillow().init()
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        rows, threads = range(len(self)), min(cores, _THREADS)
        # One PIL image may stand in several rows, and loading it is not thread-safe.
        threads = 1 if any(getattr(item, "fp", None) for item in self._items) else threads
        with ThreadPoolExecutor(threads) as pool:
            tasks = (pool.submit(task, start) for start in rows[::_IMAGES_A_TASK])
            pending = list(itertools.islice(tasks, threads))
            while pending:
                pending += itertools.islice(tasks, 1)
                yield from pending.pop(0).result()

    def _surveyed(self) -> np.ndarray:
        form = [("size", "i4", 2), ("grey", "?"), ("stand_in", "u1", stand_ins.IMAGE_SHAPE)]
        with warnings.catch_warnings():
            # Pillow warns of odd metadata, and of a size that is refused here by name.
            warnings.filterwarnings("ignore", module="PIL")
            return np.fromiter(self._on_threads(_facts_of), [("hash", "V32"), *form], len(self))


def _listed(classes: Sequence[str]) -> str:
    return ",".join(classes if len(classes) <= 200 else [*classes[:20], "…"])


def _in_colour(image: Any) -> Any:
    return image if image.mode == "RGB" else image.convert("RGB")


def _facts_of(image: Any) -> tuple[Any, ...]:
    found = hashlib.sha256(repr(image.size).encode())
    found.update(_in_colour(image).tobytes())
    return found.digest(), image.size[::-1], image.mode == "L", stand_ins.of_image(image)


def as_raw(x: Any, where: str = "x") -> Raw | None:
    """`Images` or `Texts`, for a list, array or Series of them. Anything else gives None.

    Strings are paths of images if they all have an image's ending, and else texts.
    """
    if isinstance(x, Raw):
        return x
    if hasattr(x, "to_pylist") and not hasattr(x, "columns"):
        x = x.to_pylist()
    shape = getattr(x, "shape", None)
    # A column of the `datasets` package is a Sequence.
    is_list = isinstance(x, Sequence) and not isinstance(x, str | bytes)
    if not (is_list or (shape is not None and len(shape) == 1)):
        return None
    first = next((item for item in x if not _is_missing(item)), None)
    is_pil = isinstance(first, getattr(sys.modules.get("PIL.Image"), "Image", ()))
    if isinstance(first, str):
        are_paths = all(isinstance(item, str | Path) and is_image_name(item) for item in x)
        return Images(x, where) if are_paths else Texts(x, where)
    if isinstance(first, Mapping) and first.keys() == {"bytes", "path"}:
        return Images((item and (item["bytes"] or item["path"]) for item in x), where)
    return Images(x, where) if is_pil or isinstance(first, os.PathLike) else None


def require_numbers(source: Any, x: Any) -> None:
    if isinstance(x, Raw):
        raise InputError(
            f"{source} holds {x.kind}, which only certify and bounds take: give arrays"
        )


def kind_of(x: Any) -> str:
    return x.kind if isinstance(x, Raw) else NUMBERS


def require_same_kind(name: str, own: str, training: str) -> None:
    """Refuses images, texts or numbers beside training inputs of another of the three kinds."""
    if own != training:
        raise InputError(f"the training inputs are {training}, but {name} holds {own}")


def _is_missing(item: Any) -> bool:
    return item is None or item is pd.NA or (isinstance(item, float) and item != item)
