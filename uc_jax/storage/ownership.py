"""The rule for what may be overwritten: only a file that is as the package wrote it.

Each folder keeps a record of the SHA-256 digests of those files.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import filelock

from uc_jax._checks import InputError
from uc_jax._files import atomic_write, file_digest
from uc_jax.storage.outputs import CLAIMS, OUTPUTS, REPORT, report_owner, starts_as

RECORD, LOCK = ".uc_jax.files.json", ".uc_jax.lock"


class TakenError(InputError):
    """A folder holds something that this job may not replace."""


def locked(folder: Path) -> filelock.BaseFileLock:
    """The folder's lock among threads and processes. The thread that holds it may take it again."""
    folder.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(str(folder.resolve() / LOCK), is_singleton=True)


def is_ours(path: Path) -> bool:
    """Whether the file is as the package wrote it."""
    return path.is_file() and file_digest(path) in _record_of(path.parent).get(path.name, ())


def require_replaceable(folder: Path, outputs: list[str]) -> None:
    """Refuses a folder in which a name of these `OUTPUTS` is a user's, or another command's."""
    # A check writes nothing, so it creates no lock.
    if not (folder / LOCK).exists():
        try:
            return _check(folder, outputs)
        except (TakenError, FileNotFoundError):
            # Another job may have begun to write since.
            if not (folder / LOCK).exists():
                raise
    with locked(folder):
        return _check(folder, outputs)


def _check(folder: Path, outputs: list[str]) -> None:
    record = _record_of(folder)
    for path, start in (found for x in outputs for found in OUTPUTS[x].found_in(folder)):
        _require_recorded(path, record)
        # Several commands write these two names.
        if path.name in (REPORT, CLAIMS) and not starts_as(path, start):
            owner = report_owner(folder)
            command = f"uc-jax {owner}" if owner else "another command"
            raise TakenError(f"{path} is from {command}: choose another folder")


def register(folder: Path, sources: Mapping[str, Path]) -> None:
    """Records files that are about to move into the folder, unless one would replace a user's.

    Args:
        folder: the destination, whose lock the caller holds until the files are in place.
        sources: where each file is now, by the name that it will have.
    """
    record = _record_of(folder)
    for name, source in sources.items():
        # If the job is killed before the move, the earlier file is still its own.
        record[name] = [*_require_recorded(folder / name, record), file_digest(source)]
    with atomic_write(folder / RECORD) as file:
        file.write(json.dumps(record, indent=2).encode())


def _require_recorded(path: Path, record: Mapping[str, list[str]]) -> list[str]:
    """The digest of the package's file at `path`, or nothing if the name is free."""
    if not (path.exists() or path.is_symlink()):
        return []
    if (
        path.name in record
        and path.is_file()
        and (digest := file_digest(path)) in record[path.name]
    ):
        return [digest]
    cause = "has changed since uc-jax wrote it" if path.name in record else "is not from uc-jax"
    raise TakenError(f"{path} {cause}, and would be replaced: move it, or choose another folder")


def _record_of(folder: Path) -> dict[str, list[str]]:
    with contextlib.suppress(OSError, TypeError, ValueError):
        return dict(json.loads((folder / RECORD).read_bytes()))
    found = (path for output in OUTPUTS.values() for path in output.recognised_in(folder))
    return {path.name: [file_digest(path)] for path in found}
