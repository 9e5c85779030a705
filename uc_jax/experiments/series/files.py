"""Finds the checkpoints that `--params` names, and reads each one's step from its name."""

import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from uc_jax._checks import InputError
from uc_jax.data.formats.arrays import existing
from uc_jax.networks.weight_files import shards_of

_ENDING = re.compile(r"(\.(pt|pth|tar|bin|ckpt|safetensors|msgpack|flax|npz|eqx|onnx))+$")
_SHARD = re.compile(r"-\d+-of-\d+(?=\.)|\.index\.json$")
# Files that lie beside weights, or are still being written.
_BESIDE = re.compile(r"\.(data|json|ya?ml|txt|csv|log|md|py|png|lock|tmp|partial)$|\.tfevents\.")
_DATE = re.compile(
    r"(?<!\d)20\d\d([-_.]?)(0[1-9]|1[0-2])\1(0[1-9]|[12]\d|3[01])"
    r"([-_t ]\d\d([-_:.]?)\d\d\5\d\d|[-_t ]\d\d[-:]\d\d)?(?!\d)"
)
# A number, with the word before it, and a plural after it, as in 500_steps.
_NUMBER = re.compile(
    r"(?P<word>[a-z]*)[-_= ./]?(?P<digits>\d+(?:\.\d+)?(?:e[-+]?\d\d?(?!\d))?)"
    r"(?P<factor>[km](?![a-z]))?"
    r"(?:[-_]?(?P<unit>steps|iters|epochs)(?![-_=]?\d))?"
)
_THOUSANDS = re.compile(r"(?:step|iter)[a-z]*[-_=]?\d{1,3}([_,]\d00)+(?!\d)")
_STEP, _EPOCH = "(global)?steps?|iter(s|ation)?|it|updates?|ba", "epochs?|ep|e"
_METRIC = (
    "[a-z]*(loss|acc|accuracy)|val|valid|test|err|error|score|auc|map|m?iou|ppl|bleu|best|top|f1"
    "|[wc]er|r?mse|dice"
)
_SETTING = "seed|fold|v|version|rank|run|trial|lr|bs|wd|width|depth|resnet|vgg"
_NO_STEP = f"{_METRIC}|{_SETTING}"


class Series(NamedTuple):
    """Checkpoints by their steps, in order.

    Attributes:
        paths: each step's file or folder.
        unit: "step" or "epoch".
        unnumbered: the files whose names have no step.
        show_a_metric: whether the names suggest that a metric chose which ones were kept.
    """

    paths: dict[int, Path]
    unit: str
    unnumbered: list[Path]
    show_a_metric: bool


def find_series(params: str, initial: str = "") -> Series | None:
    """The series that `params` names, or None if it is one checkpoint.

    Args:
        params: a pattern, a folder of steps, or paths between commas or on lines of their own.
        initial: the initial weights' path, which needs no step.
    """
    if not params:
        return None
    if _exists(params):
        found = _steps_in(Path(params).expanduser())
    elif "\n" in params or ("," in params and not _matches(params)):
        found = [
            x for item in re.split("\n" if "\n" in params else ",", params) for x in _named(item)
        ]
    else:
        found = _named(params)
    # All shards of one checkpoint are named by the first.
    whole = {(x.parent, _SHARD.sub("", x.name)): x for x in sorted(found, reverse=True)}
    if not (paths := sorted(whole.values())):
        return None
    series = _in_order(paths)
    start = Path(initial).expanduser().resolve()
    return series._replace(unnumbered=[x for x in series.unnumbered if x.resolve() != start])


def _exists(text: str) -> bool:
    """Unlike `Path.exists`, it takes a list that is too long to be a name."""
    return os.access(Path(text).expanduser(), os.F_OK)


def _named(item: str) -> list[Path]:
    """The file of that name, or else the pattern's matches."""
    is_pattern = not _exists(item) and re.search(r"[*?[]", item)
    if not (found := _matches(item) if is_pattern else [existing(item)]):
        raise InputError(f"no checkpoint matches {item!r}")
    return found


def _matches(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    # A folder that exists is no pattern, whatever is in its name.
    root = next((x for x in path.parents if os.access(x, os.F_OK)), Path())
    try:
        found = [x for x in root.glob(str(path.relative_to(root))) if not x.name.startswith(".")]
    except ValueError as error:
        raise InputError(f"cannot read the pattern {pattern!r}: {error}") from error
    return [x for x in found if not _BESIDE.search(_SHARD.sub("", x.name))]


def _steps_in(folder: Path) -> list[Path]:
    """The checkpoints in a folder, unless it is one itself or holds only one."""
    if not folder.is_dir() or any(folder.glob("*_METADATA")):
        return []
    try:
        if shards_of(folder):
            return []
    except InputError:
        pass
    inside = [x for x in folder.glob("[!.]*") if not _BESIDE.search(x.name)]
    inside = [x for x in inside if _ENDING.search(x.name.lower()) or _numbers(x.name)]
    return inside if len({_SHARD.sub("", x.name) for x in inside}) > 1 else []


def _numbers(name: str) -> list[tuple[str, float]]:
    """Each number in a name, with the word that labels it. Dates and times are left out."""
    text = _DATE.sub("date", _ENDING.sub("", _SHARD.sub("", name.lower())))
    text = _THOUSANDS.sub(lambda found: re.sub("[_,]", "", found[0]), text)
    numbers = []
    for x in _NUMBER.finditer(text):
        value = int(x["digits"]) if x["digits"].isdigit() else float(x["digits"])
        if x["factor"]:
            value = round(value * (1000 if x["factor"] == "k" else 1_000_000))
        numbers.append((x["unit"] or x["word"], value))
    return numbers


def _in_order(paths: list[Path]) -> Series:
    # Orbax marks a step that it has not finished by the folder's name.
    left_out = [x for x in paths if ".orbax-checkpoint-tmp" in str(x)]
    names = _telling_names([x for x in paths if x not in left_out])
    numbers = {path: _numbers(name) for path, name in names.items()}
    by_step, by_epoch = (_labelled(numbers, label) for label in (_STEP, _EPOCH))
    # A count of steps that restarts with each epoch, or is a setting, gives no order.
    both = sorted((by_epoch[x], by_step[x]) for x in by_step.keys() & by_epoch.keys())
    restarts = any(later[1] <= step for (_, step), later in itertools.pairwise(both))
    if by_step and by_epoch and not both:
        raise InputError(
            f"{min(by_step)} counts steps, and {min(by_epoch)} epochs: name only one kind"
        )
    is_epoch = bool(by_epoch) and (restarts or len(by_epoch) > len(by_step))
    steps = by_epoch if is_epoch else by_step or _unlabelled(numbers)
    if not steps:
        raise InputError(
            f"the name of {paths[0]} has no step: name a series as in step_100, or one file in full"
        )
    ordered: dict[int, Path] = {}
    for path in sorted(steps, key=steps.__getitem__):
        if ordered.setdefault(step := steps[path], path) != path:
            raise InputError(
                f"{ordered[step]} and {path} are both of {'epoch' if is_epoch else 'step'} {step}: "
                "move one away, or narrow the pattern"
            )
    fractions = {tuple(x for _, x in numbers[path] if x % 1) for path in steps}
    words = {word for path in steps for word in re.findall(r"f1(?!\d)|[a-z]+", names[path].lower())}
    show_a_metric = len(fractions) > 1 or any(re.fullmatch(_METRIC, word) for word in words)
    if len(steps) == 1:
        # The best one alone may have been kept, and no other name shows that its number varies.
        (pairs,) = (numbers[path] for path in steps)
        show_a_metric |= any(x % 1 and not re.fullmatch(_SETTING, word) for word, x in pairs)
    left_out += [path for path in numbers if path not in steps]
    return Series(ordered, "epoch" if is_epoch else "step", left_out, show_a_metric)


def _telling_names(paths: list[Path]) -> dict[Path, str]:
    """Each path without the folders that all share. One alone keeps its last part with a number."""
    if len(paths) == 1:
        return {paths[0]: next((x for x in paths[0].parts[::-1][:2] if _numbers(x)), "")}
    shared = os.path.commonpath([x.absolute() for x in paths] or [Path()])
    return {x: x.absolute().relative_to(shared).as_posix() for x in paths}


def _labelled(numbers: dict[Path, list[tuple[str, float]]], label: str) -> dict[Path, int]:
    found: dict[Path, int] = {}
    for path, pairs in numbers.items():
        values = {x for word, x in pairs if re.fullmatch(label, word)}
        if len(values) > 1 or any(x % 1 for x in values):
            raise InputError(f"cannot tell a whole step from the name of {path}: rename it")
        found |= {path: int(values.pop())} if values else {}
    return found


def _unlabelled(numbers: dict[Path, list[tuple[str, float]]]) -> dict[Path, int]:
    """The one whole number in which the names differ."""
    whole = {
        path: [x for word, x in pairs if isinstance(x, int) and not re.fullmatch(_NO_STEP, word)]
        for path, pairs in numbers.items()
    }
    most = max(map(len, whole.values()), default=0)
    full = {path: values for path, values in whole.items() if values and len(values) == most}
    varying = [i for i in range(most) if len({x[i] for x in full.values()}) > 1] or [most - 1]
    # A name with fewer numbers has no step only if it has just those that all share.
    shared = [x for i, x in enumerate(next(iter(full.values()), [])) if i != varying[0]]
    odd = [
        path for path, values in whole.items() if values not in ([], shared) and path not in full
    ]
    if len(varying) > 1 or odd:
        raise InputError(
            f"cannot tell which number in the name of {(odd or [*full])[-1]} is the step: "
            "mark it in each name, as in step_100"
        )
    return {path: values[varying[0]] for path, values in full.items()}
