"""The version of the stored formats. Raise it if an earlier release could misread a change."""

from typing import Any

from uc_jax._checks import InputError
from uc_jax.storage.destination import PathLike

FORMAT_VERSION = 1


def require_readable(path: PathLike, version: Any) -> None:
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version!r}, and this version reads format {FORMAT_VERSION}: "
            "upgrade uc_jax"
        )
