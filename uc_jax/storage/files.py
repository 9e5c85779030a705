"""Atomic writes of text, tables and whole sets of files, which replace only the package's own."""

import contextlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pandas as pd

from uc_jax._files import atomic_write
from uc_jax.storage.ownership import LOCK, RECORD, TakenError, is_ours, locked, register

_PENDING = ".pending"
_LEFTOVER, _LEFTOVER_SECONDS = r"(\..+)?\.[0-9a-f]{32}\.partial", 3600


@contextlib.contextmanager
def atomic_files(folder: Path, summary: str, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Replaces several files in `folder` as one transaction.

    The commit is a single rename, to `.pending`, after which the files are moved into place. If
    the writer is killed in between, `latest` still finds the new files.

    Args:
        folder: the destination.
        summary: the name of the file that is removed first and moved in last, so that it is never
            seen beside files of another transaction. The caller must write it.
        outdated: the names of files in `folder` to delete, if they are the package's own.

    Yields:
        An empty staging folder to write the new files into.
    """
    remove_leftovers(folder)
    staging = folder / f".{uuid.uuid4().hex}.partial"
    staging.mkdir(parents=True)
    try:
        yield staging
        with locked(folder):
            require_own_pending(folder, summary)
            _move_pending(folder, summary)
            for name in RECORD, LOCK:
                (staging / name).unlink(missing_ok=True)
            register(folder, {path.name: path for path in staging.iterdir()})
            staging.rename(folder / _PENDING)
            for path in filter(is_ours, (folder / name for name in outdated)):
                path.unlink()
            _move_pending(folder, summary)
    except OSError as error:
        if error.filename:
            error.filename = str(error.filename).replace(str(staging), str(folder))
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def latest(folder: Path, name: str) -> Path:
    """The path of the newest version of a file written by `atomic_files`, even if still pending."""
    waiting = folder / _PENDING / name
    return waiting if waiting.exists() else folder / name


def require_own_pending(folder: Path, summary: str) -> None:
    """Refuses a `.pending` that `atomic_files` did not leave. Its own is empty or has `summary`."""
    pending = folder / _PENDING
    is_own = pending.is_dir() and ((pending / summary).exists() or not any(pending.iterdir()))
    if os.path.lexists(pending) and not is_own:
        raise TakenError(f"{pending} is not from uc-jax: move it, or choose another folder")


def remove_leftovers(folder: Path) -> None:
    """Deletes temporary files of killed writers. Recent ones may be in use, and are kept."""
    for path in folder.glob(".*.partial"):
        with contextlib.suppress(FileNotFoundError):
            age = time.time() - path.stat().st_mtime
            if age > _LEFTOVER_SECONDS and re.fullmatch(_LEFTOVER, path.name):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def output_file(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Like `atomic_write`, but adds the file to the folder's record, and replaces no user's."""

    def move(partial: Path, path: Path) -> None:
        with locked(path.parent):
            register(path.parent, {path.name: partial})
            partial.replace(path)

    return atomic_write(path, move)


def write_text(path: Path, text: str) -> None:
    with output_file(path) as file:
        # A file name that is not UTF-8 reaches the text as lone surrogates.
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def inert(table: pd.DataFrame) -> pd.DataFrame:
    """The table with a quote before any text that a spreadsheet would run as a formula."""

    def quoted(cell: Any) -> Any:
        return re.sub(r"^(?=\s*[-=+@])", "'", cell) if isinstance(cell, str) else cell

    table = table.rename(columns=quoted)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(quoted)
    return table


def _move_pending(folder: Path, summary: str) -> None:
    pending = folder / _PENDING
    if (pending / summary).exists():
        (folder / summary).unlink(missing_ok=True)
        for path in sorted(pending.iterdir(), key=lambda path: path.name == summary):
            path.replace(folder / path.name)
    shutil.rmtree(pending, ignore_errors=True)
