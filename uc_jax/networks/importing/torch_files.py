"""Reads the files of `torch.save`, by PyTorch's `weights_only` loader alone."""

import inspect
import pickle
import re
import shlex
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uc_jax._checks import InputError, first_line, is_out_of_memory
from uc_jax._extras import require
from uc_jax.networks.statistics import describe_statistics
from uc_jax.networks.weight_files import renamed, shards_of

# That of the `torch` extra. In some earlier releases, a file could get round `weights_only`.
OLDEST = (2, 13)
_ENDINGS = (".bin", ".ckpt", ".pt", ".pth", ".pth.tar")
# The pickled number that starts the format from before PyTorch 1.6.
_LEGACY = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_BOOKKEEPING = re.compile(
    r"loss|criteri|metric|accurac|confusion|n_averaged|"
    r"(^|_)(acc\d*|auc|auroc|b?ce|epoch|f1|mae|mse|precision|recall|rng)(_|$)",
    re.IGNORECASE,
)
_CONVERSION = (
    "import sys, torch; {}f = lambda x: f(x.state_dict()) if isinstance(x, torch.nn.Module) "
    "else f(dict(enumerate(x))) if isinstance(x, (list, tuple)) "
    "else {{str(k): f(v) for k, v in x.items()}} if isinstance(x, dict) "
    "else x if torch.is_tensor(x) else None; "
    "torch.save(f(torch.load(sys.argv[1], 'cpu', weights_only=False)), sys.argv[2])"
)


class Checkpoint(NamedTuple):
    """A file's tensors, mapped into memory where the format allows, and not yet read.

    Attributes:
        path: the file.
        tensors: by name, with a slash after each dict that holds one: `state_dict/model.fc.bias`.
        subtree: the part of the file that those names start from.
        is_lightning: whether Lightning wrote it, which saves losses and metrics with the network.
    """

    path: Path
    tensors: dict[str, Any]
    subtree: str = ""
    is_lightning: bool = False

    def without_bookkeeping(self, state: Mapping[str, Any], owners: Iterable[str]) -> Any:
        """A state without those of its top-level `owners` that are losses, metrics or counters."""
        kept = dict(state)
        for owner in set(owners):
            own = {name: x for name, x in state.items() if name.partition(".")[0] == owner}
            is_layer = any(
                is_matrix(x) or name == owner or name.endswith((".bias", ".running_mean"))
                for name, x in own.items()
            )
            if _BOOKKEEPING.search(owner) or (self.is_lightning and not is_layer):
                kept = {name: x for name, x in kept.items() if name not in own}
        return kept

    def ambiguous(self, places: Iterable[str]) -> InputError:
        """The refusal to choose among the states at these prefixes."""
        paths = (re.sub(r"[/.]+", "/", f"{self.subtree}/{x}").strip("/") for x in places)
        names = sorted(re.sub(r"(/module|/_orig_mod)+$", "", x) or "/" for x in paths)
        return InputError(
            f"{self.path} holds several networks, {describe_statistics(names)}: "
            f"pick one, as with --subtree={names[-1]}"
        )

    def only_state(self) -> dict[str, Any]:
        """The one `state_dict` among the tensors, or else all of them, with no module to go by."""
        if self.subtree == "/":
            return self.tensors
        places = [name.rpartition("/") for name, x in self.tensors.items() if is_matrix(x)]
        holders = {a + b for a, b, name in places if "." in name}
        if len(holders) > 1:
            raise self.ambiguous(holders)
        if len(holders := holders or {a + b for a, b, _ in places}) != 1:
            return self.tensors
        (holder,) = holders
        state = under(self.tensors, holder)
        if not any("." in name for name in state):
            return state
        state = renamed({name: x for name, x in state.items() if "/" not in name})
        # One state may hold two networks of the same shapes, as a teacher and its student.
        shapes: dict[str, dict[str, Any]] = {}
        for name, x in state.items():
            owner, _, rest = name.partition(".")
            shapes.setdefault(owner, {}).update({rest: x.shape} if is_matrix(x) else {})
        parts = {owner: x for owner, x in shapes.items() if x}
        first = next(iter(parts.values()), {})
        if len(parts) > 1 and len(first) > 1 and all(x == first for x in parts.values()):
            raise self.ambiguous(holder + owner for owner in parts)
        if holder or self.subtree:
            state = self.without_bookkeeping(state, shapes.keys() - parts.keys())
        # Lightning's names start with the attribute that held the network.
        is_attribute = len({name.partition(".")[0] for name in state}) == 1
        if self.is_lightning and is_attribute and holder == "state_dict/":
            return {name.partition(".")[2] or name: x for name, x in state.items()}
        return state


def is_torch_file(path: Path) -> bool:
    """Whether `torch.save` wrote it, or its shards. Only a damaged file goes by its ending."""
    path = next(iter(shards_of(path)), path)
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(32)
    if not start.startswith(b"PK\x03\x04"):
        return start.startswith(b"\x80") and _LEGACY in start
    if entries := _entries(path):
        return any(entry.filename.endswith("/data.pkl") for entry in entries)
    return path.name.lower().endswith(_ENDINGS)


def read_checkpoint(
    path: Path, subtree: str = "", module: Any = None, *, checksums: bool = True
) -> Checkpoint:
    """The tensors under `subtree` in a file or its shards, without any optimizer's state.

    `module` is the network that they are for, whose class a whole pickled module would need.
    """
    contents = [_loaded(shard, module, checksums) for shard in shards_of(path) or [path]]
    prefix = re.sub(r"[/.]+", ".", f"{subtree}.").lstrip(".")
    everything = {name: x for content in contents for name, x in _flat(content, "", prefix)}
    if not (tensors := under(everything, prefix)):
        names = dict.fromkeys(re.split("[/.]", name)[0] for name in everything)
        raise InputError(
            f"{path} has no weights under {subtree!r}: it has {describe_statistics(list(names))}"
            if everything
            else f"{path} holds no array of weights"
        )
    if empty := [name for name, x in tensors.items() if x.is_meta or x.is_quantized]:
        raise InputError(f"{empty[0]!r} in {path} is quantised or has no values: save it as floats")
    is_lightning = isinstance(contents[0], dict) and "pytorch-lightning_version" in contents[0]
    return Checkpoint(path, tensors, subtree, is_lightning)


def under(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those whose names start with `prefix`, without it. A dot and a slash are alike."""
    start = prefix.replace("/", ".")
    return {k[len(start) :]: x for k, x in tensors.items() if k.replace("/", ".").startswith(start)}


def is_matrix(tensor: Any) -> bool:
    """Whether it may be a layer's kernel, which a loss, a metric or a counter is not."""
    return tensor.ndim > 1 and tensor.is_floating_point()


def _flat(part: Any, name: str, wanted: str) -> Iterator[tuple[str, Any]]:
    if hasattr(part, "is_meta"):
        yield name[:-1], part.detach().to_dense() if part.is_sparse else part
    elif isinstance(part, dict | list | tuple) and name.count("/") < 16:  # It may hold itself.
        is_optimizer = isinstance(part, dict) and "param_groups" in part
        if not is_optimizer or (wanted and wanted.startswith(name.replace("/", "."))):
            for key, x in part.items() if isinstance(part, dict) else enumerate(part):
                yield from _flat(x, f"{name}{key}/", wanted)


def _entries(path: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []


def _loaded(path: Path, module: Any, checksums: bool) -> Any:
    torch = require("torch", f"{path}, a file of torch.save,")
    is_own = is_torch_file(path)
    if is_own and tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
        raise InputError(
            f"PyTorch {torch.__version__} is too old to be trusted with {path}: "
            f"pip install 'torch>={OLDEST[0]}.{OLDEST[1]}'"
        )
    try:
        if not is_own:
            return require("safetensors.torch", str(path)).load_file(path)
        entries = _entries(path)
        if any(entry.filename.endswith("/constants.pkl") for entry in entries):
            raise _needs_code(path, "TorchScript", module)
        # PyTorch reads past a wrong checksum. It writes zeros if it was told to compute none.
        if checksums and any(entry.CRC for entry in entries):
            with zipfile.ZipFile(path) as archive:
                if damaged := archive.testzip():
                    raise ValueError(f"{damaged} fails its checksum")
        # A mapping would take compressed bytes for the weights.
        mmap = {entry.compress_type for entry in entries} == {zipfile.ZIP_STORED}
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (InputError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL ([\w.]+)", str(error))
        raise _needs_code(path, named[1] if named else "more than tensors", module) from error
    except Exception as error:
        if is_out_of_memory(error, ignoring=str(path)):
            raise MemoryError(f"out of memory while reading {path}") from error
        raise InputError(
            f"{path} cannot be read: it is cut short, damaged, or neither a file of torch.save "
            f"nor safetensors ({first_line(error)})"
        ) from error


def _needs_code(path: Path, what: str, module: Any) -> InputError:
    """The refusal of a file that `weights_only` cannot read, with the line that converts it."""
    classes, where = "", "where its classes can be imported"
    if what.startswith("__main__."):
        # The training script's classes must be in the line's own `__main__`.
        code = getattr(inspect.unwrap(getattr(type(module), "forward", len)), "__code__", None)
        if code and type(module).__module__ != "__main__" and what[9:] == type(module).__name__:
            classes = f"import runpy; globals().update(runpy.run_path({code.co_filename!r})); "
        else:
            classes, where = "from SCRIPT import *; ", f"with the module of {what[9:]} for SCRIPT"
    program = re.sub(r'(["$`\\])', r"\\\1", _CONVERSION.format(classes))
    files = shlex.join([str(path), str(path.with_name(f"{path.stem}_weights.pt"))])
    return InputError(
        f"{path} holds {what}, which PyTorch's weights_only loader does not read. This line "
        f"converts it, and runs the file's code, so use it only on a file that you trust, {where}: "
        f'python -c "{program}" {files}'
    )
