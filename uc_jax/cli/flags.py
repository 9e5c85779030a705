"""absl flags made from the fields of config dataclasses, and their strict parsing."""

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Sequence
from typing import Any, TypeVar

from absl import flags

from uc_jax import InputError
from uc_jax.storage.destination import Destination

Config = TypeVar("Config")

# The flags that apply whatever a command is asked to do.
EVERY_MODE = {"out", "cores", "compile_cache"}
_HELP = {"-h", "--help", "--helpshort", "--helpfull"}
_OUT_HELP = (
    "The folder to write to. A command never replaces your own files, or other results: it refuses "
    "a folder that you name, and moves from the default to {0}-2, {0}-3 and so on."
)


class _Parser(flags.ArgumentParser):
    """Reads a value of a field's type. A tuple is typed with commas, and an int may be 1e5."""

    def __init__(self, kind: Any) -> None:
        self._many = typing.get_origin(kind) is tuple
        self._kind = typing.get_args(kind)[0] if self._many else kind

    def parse(self, argument: Any) -> Any:
        if not isinstance(argument, str):
            return argument
        if self._many:
            return tuple(self._one(item.strip()) for item in argument.split(","))
        return self._one(argument.strip())

    def _one(self, text: str) -> Any:
        if self._kind is str:
            # A colon marks file.py:name, whose case matters.
            return text if ":" in text else text.lower()
        try:
            # The config refuses a fraction where it needs a whole number.
            return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(text)
        except ValueError:
            advice = ": separate values with commas" if self._many else ""
            raise ValueError(f"{text!r} is not a number{advice}") from None


class _Serializer(flags.ArgumentSerializer):
    def serialize(self, value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def define(*configs: Any, out: str = "results", without: Sequence[str] = ()) -> flags.FlagValues:
    """Defines `--out`, and a flag for each field. Configs that share a name share its flag."""
    values = flags.FlagValues()
    flags.DEFINE_string("out", out, _OUT_HELP.format(out), flag_values=values)
    for field in (field for config in configs for field in dataclasses.fields(config)):
        name, help = field.name, field.metadata["help"]
        default: Any = field.default
        if name in values or name in without:
            continue
        kind = _without_none(field.type)
        if kind is bool:
            flags.DEFINE_bool(name, default, help, flag_values=values)
        elif kind is str and "verbatim" in field.metadata:
            flags.DEFINE_string(name, default, help, flag_values=values)
        elif "verbatim" in field.metadata:
            flags.DEFINE_list(name, [], help, flag_values=values)
        else:
            flags.DEFINE(_Parser(kind), name, default, help, values, _Serializer())
    return values


def _without_none(annotation: Any) -> Any:
    """`float` for `float | None`. Such a field stays None unless its flag is given."""
    is_union = isinstance(annotation, types.UnionType)
    return typing.get_args(annotation)[0] if is_union else annotation


def build(config: type[Config], values: flags.FlagValues, without: Sequence[str] = ()) -> Config:
    """The config with each field set from its flag. Those in `without` keep their defaults."""
    fields = dataclasses.fields(config)  # type: ignore[arg-type]
    return config(**{x.name: values[x.name].value for x in fields if x.name not in without})


def destination(values: flags.FlagValues, *outputs: str) -> Destination:
    """Where these `storage.outputs.OUTPUTS` go. A folder that was typed is checked at once."""
    texts = tuple(x for name in values if isinstance(x := values[name].value, str))
    if not values["out"].present:
        # Caching `print` says each reason for a move only once.
        return Destination(values.out, outputs, texts, functools.cache(print))
    named = Destination(values.out, outputs, texts)
    named.folder()
    return named


def typed(values: flags.FlagValues) -> set[str]:
    """The names of the flags that the user gave."""
    return {name for name in values if values[name].present}


def refuse(names: set[str], reason: str) -> None:
    """Refuses flags that were given, and would be ignored."""
    if names:
        raise InputError(f"--{min(names)} has no meaning {reason}")


def gathered(arguments: Sequence[str], name: str) -> list[str]:
    """Joins the words after `--name`, as a shell makes of a pattern, into one value's lines."""
    found: list[str] = []
    for word in arguments:
        flag, has_value, _ = (found[-1] if found else "").partition("=")
        if flag == f"--{name}" and not word.startswith("-"):
            found[-1] += ("\n" if has_value else "=") + word
        else:
            found.append(word)
    return found


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> bool:
    """Sets the flags, or returns False if the user asked for help."""
    if _HELP & set(arguments):
        return False
    try:
        expanded = values.read_flags_from_files(list(arguments), force_gnu=True)
        for argument in expanded:
            if argument not in arguments:
                _check_flagfile_line(argument)
        _, *stray = values(["uc-jax", *expanded])
    except flags.Error as error:
        raise InputError(str(error).removeprefix("ERROR:: ")) from error
    except UnicodeDecodeError as error:
        raise InputError("a flagfile is not UTF-8 text: save it as UTF-8") from error
    if stray:
        raise InputError(f"unexpected argument {stray[0]!r}: write each flag as --name=value")
    if not values["out"].value:
        raise InputError("--out is empty: name a folder")
    return True


def _check_flagfile_line(argument: str) -> None:
    """absl takes a flagfile's line whole, so a comment or quotes would become part of the value."""
    if argument.startswith("\ufeff"):
        raise InputError("a flagfile starts with a byte-order mark: save it as UTF-8 without one")
    if re.search(r"""\s#|\s--|=['"]|\s=|^--\w+\s""", argument):
        raise InputError(
            f"cannot read the flagfile line {argument!r}: write one --name=value a line, "
            "with no quotes, and comments on lines of their own"
        )
