"""Opens a certificate's folder, and verifies it on data files."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.data import DataFile
from uc_jax.data.files import read_labelled_table
from uc_jax.data.formats.arrays import existing
from uc_jax.data.formats.tables import is_table_name
from uc_jax.data.labels import flat_labels
from uc_jax.data.options import GroupedDataOptions
from uc_jax.data.recipe import Recipe, recipe_of
from uc_jax.experiments.certify.config import SPHERES, CertifyConfig
from uc_jax.experiments.certify.run import has_natural_repeats, read_files
from uc_jax.losses import Loss
from uc_jax.pac_bayes import Certified, Settings, Verification
from uc_jax.pac_bayes.folder import read_fields, read_summary
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.storage.destination import PathLike

__all__ = ["Verification", "load_certificate", "verify_certificate"]

_VOUCHING = ("natural_repeats", "pretrained")
# The settings that say how to take the data, and not what was trained.
CHANGEABLE = {*_VOUCHING, *(x.name for x in dataclasses.fields(GroupedDataOptions))} - {"classes"}


@host_only()
def load_certificate(
    path: PathLike,
    model: Any = None,
    loss: Loss | str | None = None,
    *,
    features: Any = None,
    backbone: Any = None,
) -> Certified:
    """Reads the folder that `uc-jax certify` or `Certified.save` wrote. It needs no data.

    Functions and frozen weights are never stored, so `predict` and `verify` need yours again. A
    Hugging Face model is fetched by its pinned revision, or read from the folder that it was in.

    Args:
        path: the folder.
        model: your own model, if the certificate is for one: a module or a function, as `certify`
            took it. If its weights are not in plain dicts and lists, give `(apply_fn, params)`.
        loss: your own loss, if the certificate is for one. Only `verify` needs it.
        features: your own feature map, if the certificate is for one.
        backbone: the backbone, if it was a module or its folder has moved. Under the built-in
            network it may be given as `model`. Other weights than the pinned ones are refused.

    Returns:
        The result that was saved.
    """
    folder = existing(Path(path))
    from_files = "data" in read_summary(folder).get("settings", ())
    fields = read_fields(folder, CertifyConfig if from_files else Settings, features, loss)
    if from_files:
        find = functools.partial(_recipe_from_data, fields["config"], fields["data_digest"])
        fields["find_recipe"] = functools.cache(find)
    return Certified(**fields, model=model, backbone=backbone)


@host_only()
def verify_certificate(
    key: jax.Array,
    folder: PathLike,
    data: PathLike = SPHERES,
    *,
    test_data: PathLike = "",
    model: Any = None,
    progress: StageProgress | None = None,
    changes: Mapping[str, Any] | None = None,
    own_network: Any = None,
    unlabelled: PathLike = "",
    loss: Loss | None = None,
    backbone: Any = None,
) -> Verification:
    """Calls `Certified.verify` on a certificate's folder and a data file.

    Args:
        key: the random key of the new draws.
        folder: the certificate's folder.
        data: the file that it was certified on, or `spheres`.
        test_data: a file of test points.
        model: your own model, if the certificate is for one.
        progress: is called with a stage's name, its steps that are done, and their total.
        changes: settings to use in place of the stored ones: how the file is read, as in
            `load_data`, and `natural_repeats` and `pretrained`.
        own_network: your own network, as `run_certify` took it. Without it, the stored count of
            disagreements is taken on trust.
        unlabelled: the file of inputs on which that count was made.
        loss: your own loss, if the certificate is for one.
        backbone: as for `load_certificate`.

    Returns:
        Fresh certificates, and any faults of the stored ones.
    """
    stored = load_certificate(folder, model, loss, backbone=backbone)
    arguments = read_for_verification(stored, data, test_data, unlabelled, changes or {})
    return stored.verify(key, **arguments, own_network=own_network, progress=progress)


def read_for_verification(
    stored: Certified,
    data: PathLike,
    test_data: PathLike,
    unlabelled: PathLike,
    changes: Mapping[str, Any],
) -> dict[str, Any]:
    """Reads these files as the certificate's own were read, into arguments of its `verify`."""
    if fixed := set(changes) - CHANGEABLE:
        raise InputError(f"{min(fixed)} is the folder's own, and cannot be changed")
    is_from_files = isinstance(config := stored.config, CertifyConfig)
    if (str(data) == SPHERES) == bool(stored.data_digest):
        source = getattr(config, "data", "arrays: give their file as --data")
        raise InputError(f"this is a certificate for {source}, not for {data}")
    paths = {"data": str(data), "test_data": str(test_data), "unlabelled": str(unlabelled)}
    classes = {"classes": stored.classes} if stored.data_digest and stored.classes else {}
    options: dict[str, Any] = {**paths, **classes, "natural_repeats": False, **changes}
    if stored.design.grouped and not (is_from_files or changes.get("group_column")):
        raise InputError("this certificate is for groups of rows: give their --group_column")
    if stored.form.column and not is_from_files and is_table_name(Path(data)):
        options = {"text_column": stored.form.column} | options
    reading = dataclasses.replace(config if is_from_files else CertifyConfig(), **options)
    assert isinstance(reading, CertifyConfig)
    vouched = {name: changes.get(name) for name in _VOUCHING}
    if has_natural_repeats(reading):
        vouched["natural_repeats"] = True
    is_built_in = stored.design.hidden is not None
    return read_files(reading, stored.design.targets.kind, missing=is_built_in) | vouched


def _recipe_from_data(config: CertifyConfig, digest: str) -> Recipe | None:
    """The recipe of the data file, or None if its columns had no names."""
    path = Path(config.data).expanduser()
    if not (is_table_name(path) and config.header):
        return None
    with contextlib.suppress(InputError):
        x, y, _ = read_labelled_table(existing(path), config, quiet=True)
        if DataFile(x, flat_labels("y", y)).digest() == digest:
            return recipe_of(x)
    raise InputError(
        f"this folder does not name its columns, and {path} no longer holds its points: give "
        "an array, such as data.load_unlabelled(file, like=training_file), or certify again"
    )
