"""Chooses a job's folder before any work: a writable one, where the job would destroy nothing."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from uc_jax._checks import InputError
from uc_jax.storage.outputs import OUTPUTS
from uc_jax.storage.ownership import TakenError, require_replaceable

PathLike = str | os.PathLike[str]
T = TypeVar("T")

_MOST_NAMES = 10_000


def output_folder(out: PathLike, *outputs: str, inputs: Iterable[PathLike] = ()) -> Path:
    """Checks a folder, without creating it.

    Args:
        out: the folder.
        outputs: the keys of `OUTPUTS` that will be written to it.
        inputs: the files that the job reads, none of which it may replace.

    Returns:
        Its path.
    """
    folder = _writable(Path(out).expanduser())
    present = [path for x in outputs for path, _ in OUTPUTS[x].found_in(folder)]
    for path, given in itertools.product(present, inputs):
        if _is_same(path, given):
            raise TakenError(f"{path} is an input, and would be replaced: choose another folder")
    require_replaceable(folder, list(outputs))
    return folder


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where a job is to write.

    Attributes:
        out: the folder.
        outputs: the keys of `OUTPUTS` that the job writes.
        inputs: the files that it reads.
        on_move: called with a message if `out` is taken and another folder is used. If it is None,
            a taken `out` is refused.
    """

    out: PathLike
    outputs: tuple[str, ...]
    inputs: tuple[PathLike, ...] = ()
    on_move: Callable[[str], None] | None = None

    def open(self, start: Callable[[Path], T]) -> T:
        """Calls `start` on `out`, or on the first of `out-2`, `out-3`, ... that is not taken.

        The order is fixed, so the same job finds the same folder again, and resumes.

        Args:
            start: makes the job's own checks of a folder, and raises `TakenError` if one fails.

        Returns:
            What `start` returns.
        """
        others = range(2, _MOST_NAMES) if self.on_move else ()
        refusal = None
        for out in itertools.chain([self.out], (f"{self.out}-{number}" for number in others)):
            try:
                started = start(output_folder(out, *self.outputs, inputs=self.inputs))
            except TakenError as error:
                refusal = refusal or error
                continue
            if refusal and self.on_move:
                # The remedy follows the last colon.
                self.on_move(f"Writing to {out}, since {str(refusal).rpartition(': ')[0]}.")
            return started
        assert refusal
        raise refusal

    def folder(self, check: Callable[[Path], object] = lambda folder: None) -> Path:
        """The folder that `open` picks for a job with these checks."""

        def checked(folder: Path) -> Path:
            check(folder)
            return folder

        return self.open(checked)


def _writable(folder: Path) -> Path:
    try:
        nearest = next(x for x in (folder, *folder.parents) if x.exists() or x.is_symlink())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        is_file = isinstance(error, NotADirectoryError)
        reason = "it is a file, or in one" if is_file else error.strerror
        # If the trouble is in a parent, another name would not help.
        kind = TakenError if os.path.lexists(folder) else InputError
        message = f"cannot write to the folder {str(folder)!r}: {reason}: choose another folder"
        raise kind(message) from error
    return folder


def _is_same(path: Path, given: PathLike) -> bool:
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        return path.samefile(Path(given).expanduser())
    return False
