"""The results folder: a manifest of settings, and one file for each finished run.

docs/files.md describes the format.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uc_jax._checks import InputError
from uc_jax._files import atomic_write
from uc_jax.data.formats.arrays import read_npz
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.environment import describe_environment
from uc_jax.storage.files import remove_leftovers
from uc_jax.storage.formats import FORMAT_VERSION, require_readable
from uc_jax.storage.ownership import TakenError, locked, register

MANIFEST = "uc_jax.json"

RunSettings = Mapping[str, Any]


class DamagedRunError(InputError):
    """A run file that cannot be read."""


class Record(NamedTuple):
    """One run's results.

    Attributes:
        row: the values that JSON can hold, such as the run's row of a table.
        arrays: NumPy arrays, by name.
    """

    row: dict[str, Any]
    arrays: dict[str, np.ndarray]


# A run file's header, and its results.
RunFile = tuple[dict[str, Any], Record]


@dataclasses.dataclass(frozen=True)
class Store:
    """One experiment's runs in a results folder, all made with the same settings.

    Attributes:
        folder: the results folder.
        experiment: the experiment's name, which is also its subdirectory's.
        settings: the settings that affect a run's results. Every stored run must match them.
        assumed: values for settings that older results do not record.
        part: the folder, within `folder`, that holds a directory of runs for each experiment.
        digests: gives the hash of each part of the user's code that a run uses, by the run's name.
            A stored run or checkpoint must match them too.
    """

    folder: Path
    experiment: str
    settings: RunSettings
    assumed: RunSettings
    part: str = "runs"
    digests: Callable[[str], Mapping[str, str]] = lambda name: {}

    @property
    def directory(self) -> Path:
        return self.folder / self.part / self.experiment

    @property
    def unfinished(self) -> "Store":
        """The store for checkpoints of runs that are still in progress."""
        return dataclasses.replace(self, part="runs/unfinished")

    def path(self, name: str) -> Path:
        return self.directory / f"{name}.npz"

    def check(self) -> dict[str, RunSettings]:
        """Refuses a folder made with other settings. Returns each experiment's stored settings."""
        stored = _read_manifest(self.folder / MANIFEST)
        if self.experiment in stored:
            self._require_same(self.folder, stored[self.experiment])
            return stored
        # If the manifest was deleted, compare with the settings in a run file instead.
        for path in [*self.directory.glob("*.npz"), *self.unfinished.directory.glob("*.npz")]:
            with contextlib.suppress(DamagedRunError, FileNotFoundError):
                self._require_same(self.folder, read_run_file(path)[0]["settings"])
                break
        return stored

    def claim(self) -> None:
        """Records these settings in the folder's manifest. Call it before any other write."""
        # The tasks of a job array start together, so the manifest is written under a lock.
        with locked(self.folder):
            if self.experiment not in (stored := self.check()):
                settings = {self.experiment: self.settings, **stored}
                manifest = {"format_version": FORMAT_VERSION, "settings": settings}
                with atomic_write(self.folder / MANIFEST) as file:
                    file.write(f"{json.dumps(manifest, indent=2, allow_nan=False)}\n".encode())
                # From here on, a file that the record lacks is a user's.
                register(self.folder, {})
        self.directory.mkdir(parents=True, exist_ok=True)
        remove_leftovers(self.directory)
        remove_leftovers(self.unfinished.directory)

    def save(self, name: str, record: Record, environment: dict[str, str] | None = None) -> RunFile:
        """Writes a run's file atomically, with its settings, its environment and a checksum.

        It returns what `load` would, so that a resumed job gives the table of an undisturbed one.
        """
        header = {
            "format_version": FORMAT_VERSION,
            "name": name,
            "settings": self.settings,
            "environment": environment or describe_environment(),
            "row": record.row,
        }
        header |= {"digests": digests} if (digests := self.digests(name)) else {}
        arrays: dict[str, Any] = {key: np.asarray(x) for key, x in record.arrays.items()}
        text = json.dumps(header | {"checksum": _checksum(header, arrays)}, allow_nan=False)
        with atomic_write(self.path(name)) as file:
            np.savez(file, header=text, **arrays)
        header = json.loads(json.dumps(header))
        return header, Record(header["row"], arrays)

    def load(self, name: str) -> RunFile | None:
        """The header and results of a run, or None if its file is missing or damaged."""
        path = self.path(name)
        if not path.exists():
            return None
        try:
            header, record = read_run_file(path)
        except DamagedRunError as error:
            if not path.is_file() or isinstance(error.__cause__, KeyError):
                raise InputError(f"{path} is not a run file: move it away") from error
            logging.getLogger(__name__).warning("%s: running it again", error)
            return None
        if header["name"] != name:
            raise InputError(f"{path} holds the run {header['name']}: move it away")
        self._require_same(path, header["settings"])
        self.require_same_parts(header, self.digests(name))
        return header, record

    def read(self, name: str) -> RunFile:
        """The header and results of a run that is known to be stored."""
        if not (found := self.load(name)):
            raise OSError(f"the run {name} cannot be read back from {self.directory}")
        return found

    def require_same_parts(self, header: Mapping[str, Any], digests: Mapping[str, str]) -> None:
        """Refuses the run with this header if other code than that of `digests` made it."""
        stored = header.get("digests", {})
        if changed := [x for x in {**stored, **digests} if stored.get(x) != digests.get(x)]:
            then, now = (x["jax"] for x in (header["environment"], describe_environment()))
            doubt = f", or jax {now} traces it otherwise than {then} did" * (then != now)
            raise TakenError(
                f"{self.folder} holds results for another {' and '.join(changed)} (yours changed "
                f"after the run {header['name']}{doubt}): choose another output folder"
            )

    def _require_same(self, path: Path, settings: RunSettings) -> None:
        # In JSON a tuple is a list.
        stored, wanted = json.loads(json.dumps([{**self.assumed, **settings}, self.settings]))
        differences = [
            f"{name}={stored.get(name)}, not {wanted.get(name)}"
            for name in sorted(stored.keys() | wanted.keys())
            if stored.get(name) != wanted.get(name)
        ]
        if differences:
            raise TakenError(
                f"{path} holds results for other settings ({'; '.join(differences)}): "
                "choose another output folder"
            )


def open_store(
    path: PathLike, experiment: str, settings: RunSettings, assumed: RunSettings
) -> Store:
    """Opens an experiment's `Store`, if its settings are these and its tables may be replaced."""
    store = Store(output_folder(path, experiment), experiment, settings, assumed)
    output_folder(store.directory)
    store.check()
    return store


def read_run_file(path: PathLike) -> RunFile:
    """Reads a whole run file, and checks it against its checksums."""
    try:
        arrays = read_npz(Path(path))
        header = json.loads(str(arrays.pop("header")))
        version, row = header["format_version"], header["row"]
    except (KeyError, TypeError, ValueError) as error:
        reason = error.__cause__ or error
        raise DamagedRunError(f"{path} is damaged or not a run file ({reason})") from error
    require_readable(path, version)
    # The first release's files have only the archive's CRC of each array.
    if "checksum" in header and header.pop("checksum") != _checksum(header, arrays):
        raise DamagedRunError(f"{path} is damaged: its contents do not match its checksum")
    return header, Record(row, arrays)


def _checksum(header: Mapping[str, Any], arrays: Mapping[str, Any]) -> str:
    found = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(arrays):
        array = np.asarray(arrays[name])
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        found.update(repr((name, array.dtype.str, array.shape)).encode())
        found.update(array.tobytes())
    return found.hexdigest()


def _read_manifest(path: Path) -> dict[str, RunSettings]:
    if not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        require_readable(path, manifest["format_version"])
        return {name: dict(settings) for name, settings in manifest["settings"].items()}
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        advice = "move it away, and it will be written again"
        raise TakenError(f"{path} is damaged, or not from uc-jax: {advice}") from error
