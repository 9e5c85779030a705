"""What has been measured of a series, and how often its test points were looked at."""

import dataclasses
import hashlib
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from uc_jax._checks import InputError
from uc_jax._files import digest_of
from uc_jax.bounds.table import Row
from uc_jax.experiments.series.files import Series
from uc_jax.networks.weight_files import shards_of
from uc_jax.storage.files import write_text
from uc_jax.storage.formats import FORMAT_VERSION, require_readable
from uc_jax.storage.ownership import TakenError

_FILE, _COPY = "series.json", ".uc_jax.reference-"
_ERRORS = "train_error", "test_error"
# Takes a checkpoint, the reference for distances, and a function that counts a look and gives its
# t. It gives the rows.
Measuring = Callable[[Path, Path | None, Callable[[], int]], Sequence[Row]]


@dataclasses.dataclass
class Measured:
    """One checkpoint's results, with its hash and its reference's. `look` is its t."""

    file: str
    digest: str
    stamp: str
    reference: str
    look: int
    values: dict[str, float]
    log10: dict[str, float]
    notes: dict[str, str]

    def keep(self, names: Iterable[str]) -> None:
        kept = set(names)
        for part in self.values, self.log10, self.notes:
            for name in part.keys() - kept:
                del part[name]


@dataclasses.dataclass
class Record:
    """A folder's `series.json`.

    Attributes:
        settings: all that the results depend on besides the weights, by what messages call it.
        looks: the last t that was given out. It is stored before the test points are scored.
        selected: whether a metric may have chosen the checkpoints. It is never unset.
        reference: the hash of the checkpoint from which distances are measured.
        steps: each step's results. They outlast their files.
        kinds: whether each name is a measure, a term or a certificate.
        about: the loss's words and the facts, which the page shows.
    """

    settings: dict[str, Any]
    looks: int = 0
    selected: bool = False
    reference: str = ""
    steps: dict[int, Measured] = dataclasses.field(default_factory=dict)
    kinds: dict[str, str] = dataclasses.field(default_factory=dict)
    about: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, settings: dict[str, Any]) -> Self:
        """The folder's record, or a new one. One with other settings is refused."""
        settings = json.loads(json.dumps(settings))
        if not (path := folder / _FILE).exists():
            return cls(settings)
        stored = json.loads(path.read_bytes())
        require_readable(path, stored.pop("format"))
        steps = {int(step): Measured(**x) for step, x in stored["steps"].items()}
        other = [name for name, x in stored["settings"].items() if settings.get(name, x) != x]
        if other and steps:
            raise TakenError(
                f"{folder} holds a series that differs in {other[0]}: choose another folder"
            )
        return cls(**stored | {"settings": settings, "steps": steps})

    def save(self, folder: Path) -> None:
        stored = {"format": FORMAT_VERSION, **vars(self)}
        write_text(folder / _FILE, json.dumps(stored, default=vars) + "\n")

    def named(self, kind: str) -> list[str]:
        return [name for name, x in self.kinds.items() if x == kind]


def update(
    record: Record, folder: Path, series: Series, measure: Measuring, *, has_reference: bool
) -> Iterator[tuple[Path, str]]:
    """Measures what is new or has changed, one checkpoint at a time, and stores each.

    Args:
        record: is changed in place.
        folder: where it is stored. The caller holds the folder's lock.
        series: the checkpoints.
        measure: computes one checkpoint's rows.
        has_reference: whether there are initial weights. If not, the first checkpoint is the
            reference, and is copied into the folder, as trainers delete their oldest.

    Yields:
        Each checkpoint, with the reason why it could not be measured, or with "".
    """
    for step, path in series.paths.items():
        known = record.steps.get(step)
        if known and Path(known.file).exists() and not _is_in(known.file, series):
            raise TakenError(
                f"{folder} holds {known.file} as {series.unit} {step}, and {path} is another "
                "file: choose another folder"
            )
    record.selected |= series.show_a_metric
    for step, known in record.steps.items():
        if record.selected and known.look <= step:
            known.keep(known.values.keys() - record.named("certificate"))
            known.digest = known.stamp = ""
    for step, path in series.paths.items():
        try:
            _update_one(record, folder, step, path, measure, has_reference)
        except (InputError, FileNotFoundError) as error:
            if isinstance(error, TakenError):
                raise
            yield path, str(error) if path.name in str(error) else f"{path}: {error}"
        else:
            yield path, ""
    # A file that is gone cannot be measured from a new reference.
    for known in record.steps.values():
        if known.reference != record.reference:
            known.keep([*record.named("certificate"), *_ERRORS])
    record.save(folder)
    for copy in folder.glob(f"{_COPY}*"):
        if copy.name != _COPY + record.reference:
            shutil.rmtree(copy)


def _is_in(file: str, series: Series) -> bool:
    return any(
        x.name == Path(file).name and x.exists() and x.samefile(file) for x in series.paths.values()
    )


def _update_one(
    record: Record, folder: Path, step: int, path: Path, measure: Measuring, has_reference: bool
) -> None:
    known, stamp, file = record.steps.get(step), _stamp(path), str(path.absolute())
    digest = known.digest if known and known.stamp == stamp else content_digest(path)
    # Further files may show that another number in this one's name is its step.
    for other in [x for x, found in record.steps.items() if found.file == file and x != step]:
        del record.steps[other]
    copy = next((folder / (_COPY + record.reference)).glob("*"), None)
    is_first = not has_reference and (not copy or step <= min(record.steps, default=step))
    reference = digest if is_first else record.reference
    same = known if known and known.digest == digest else None
    if same and same.reference == reference:
        same.file, same.stamp = file, stamp
        found = same
    else:

        def look() -> int:
            # The same weights on the same points are no new look.
            if not same:
                record.looks = max(record.looks, step * record.selected) + 1
                record.save(folder)
            return same.look if same else record.looks

        start = path if is_first else None if has_reference else copy and _inside(copy)
        rows = measure(path, start, look)
        if _stamp(path) != stamp:
            raise InputError(f"{path} changed while it was read")
        record.kinds |= {row.name: row.kind for row in rows}
        found = Measured(
            *(file, digest, stamp, reference, same.look if same else record.looks),
            {x.name: float(x.value) for x in rows if not math.isnan(x.value)},
            {x.name: float(x.log10) for x in rows if not math.isnan(x.log10)},
            {x.name: x.note for x in rows if x.kind == "certificate" or math.isnan(x.value)},
        )
        for name in record.named("certificate") if same else ():
            found.values |= {name: same.values[name]} if same and name in same.values else {}
    if is_first:
        _copy(path, folder / (_COPY + digest))
    record.reference, record.steps[step] = reference, found
    if found is not same:
        record.save(folder)


def _files(path: Path) -> list[Path]:
    """All that a checkpoint is read from, without a trainer's other state."""
    if shards := shards_of(path):
        folder = path if path.is_dir() else None
        return sorted({*shards, *(folder.glob("*.json") if folder else [path])})
    if path.is_dir():
        if not any(path.rglob("_METADATA")):
            raise InputError(f"{path} holds no weights yet, as safetensors, PyTorch's or Orbax's")
        return sorted(x for x in path.rglob("*") if x.is_file())
    # A large ONNX model keeps its arrays in a second file.
    return [path, *filter(Path.exists, [path.with_name(f"{path.name}.data")])]


def content_digest(path: Path) -> str:
    """The hash of a checkpoint's or another file's bytes."""
    digests = []
    for name in _files(path):
        with name.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest_of(digests)[:32]


def _stamp(path: Path) -> str:
    """Changes with every write, and so spares a resume from reading each file again."""
    facts = (file.stat() for file in _files(path))
    return digest_of(str((x.st_size, x.st_mtime_ns, x.st_ctime_ns, x.st_ino)) for x in facts)[:32]


def _copy(path: Path, place: Path) -> None:
    """Copies a checkpoint into `place`, within a folder that has its name."""
    if place.exists():
        return
    staging = place.with_name(f"{place.name}.partial")
    for file in _files(path):
        target = staging / path.name / file.relative_to(path.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    staging.rename(place)


def _inside(copy: Path) -> Path:
    return copy / copy.name
