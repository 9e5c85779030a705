"""The version of the stored formats. Raise it if an earlier release could misread a change."""

from typing import Any

from uc_jax._checks import InputError
from uc_jax.storage.destination import PathLike

FORMAT_VERSION = 1
# A certificate takes the lowest format whose readers pass over nothing that it holds.
NEWEST_CERTIFICATE_FORMAT = 3


def require_readable(path: PathLike, version: Any, newest: int = FORMAT_VERSION) -> None:
    if version not in range(FORMAT_VERSION, newest + 1):
        raise InputError(
            f"{path} has format {version!r}, and this version reads format {newest}: upgrade uc_jax"
        )
