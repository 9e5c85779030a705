"""How a data file is read: the options that `load_data` and every command share."""

import codecs
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

from uc_jax import _checks
from uc_jax._options import names_option, option, text_option

DATA_HELP = (
    "Labelled data: an .npz with x and y, a folder of npy or IDX files, a .csv, .jsonl or .parquet."
)
RAW_DATA_HELP = f"{DATA_HELP} Or a folder of images, with a subfolder for each class."
TEST_DATA_HELP = "A second file, of test points that had no part in training."
TEST_FRACTION_HELP = (
    "The fraction of points to hold out at random as a test set, if the data has none."
)
_LISTS = "classes", "categorical", "drop_columns", "keep_columns"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Options for reading a data file, shared by `load_data` and the commands.

    A results folder can be resumed only with options that give the same points and the same
    order of `classes`.
    """

    label_column: str = text_option(
        "The name of the label column, or a,b for several targets. With --noheader, its position "
        "from 0; -1 is the last.",
        "label",
        grid=True,
    )
    encoding: str = text_option(
        "The encoding of a text table, such as cp1252 or utf-16.", "utf-8", grid=True
    )
    header: bool = option(
        True, "Whether a table's first row holds column names. If not, pass --noheader.", grid=True
    )
    classes: tuple[str, ...] = names_option(
        "The class labels, in the order of the logits. A label such as NA, otherwise refused as a "
        "missing value, is accepted if listed here."
    )
    categorical: tuple[str, ...] = names_option(
        "Categorical columns. They are one-hot encoded and placed after the other inputs.",
        grid=True,
    )
    drop_columns: tuple[str, ...] = names_option(
        "Columns to leave out of the inputs, such as an ID.", grid=True
    )
    keep_columns: tuple[str, ...] = names_option(
        "Columns that are real inputs or ordinary categories, though they look like an ID, a sort "
        "order or a group of rows.",
        grid=True,
    )

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding).name)
        except LookupError as error:
            raise _checks.InputError(f"--encoding {self.encoding!r} is no text encoding") from error
        lists = {name: listed_names(getattr(self, name)) for name in _LISTS}
        several = isinstance(label := self.label_column, list | tuple)
        _checks.assign(
            self, label_column=",".join(map(str, label if several else [label])), **lists
        )

    def require_a_file(self) -> None:
        """Refuses file options for synthetic data, where they would be ignored."""
        for name in (*_LISTS, "group_column", "text_column"):
            if getattr(self, name, ""):
                raise _checks.InputError(f"{name} needs data")

    def reading(self) -> dict[str, Any]:
        """Returns these options as keyword arguments of `load_data`."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(DataOptions)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedDataOptions(DataOptions):
    """`DataOptions` for the commands whose certificates can count groups of rows, or texts."""

    group_column: str = text_option(
        "The column, or the array of an .npz, that names each row's group, such as its patient. "
        "It is no input. A group is then one point, in n and in every split.",
        grid=True,
    )
    text_column: str = text_option(
        "The column of a table or of JSON lines that holds texts. No other column is an input.",
        grid=True,
    )

    def reading(self) -> dict[str, Any]:
        """Returns these options as keyword arguments of `load_data`."""
        text = {"text_column": self.text_column} if self.text_column else {}
        return super().reading() | {"group_column": self.group_column} | text


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(GroupedDataOptions):
    """All the options of `load_data`. The loss decides `targets`, and the network `missing`."""

    targets: str | None = "classes"
    missing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {name: getattr(self, name) for name in ("group_column", "text_column")}
        _checks.assign(self, **{k: "" if x is None else str(x) for k, x in given.items()})
        if self.classes and self.targets not in ("classes", None):
            raise _checks.InputError("--classes is for a loss on classes, and this one has none")

    @classmethod
    def of(cls, options: DataOptions, **more: Any) -> Self:
        """The reading that a command's config asks for."""
        return options if isinstance(options, cls) else cls(**options.reading(), **more)


def listed_names(given: Any) -> tuple[str, ...]:
    if isinstance(given, str):
        given = given.split(",") if given else ()
    elif not isinstance(given, Iterable):
        given = () if given is None else [given]
    return tuple(str(name).strip() for name in given)
