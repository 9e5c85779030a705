"""The command's work: it reads files, calls `pac_bayes.certify`, and saves what that returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uc_jax import losses, pac_bayes
from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.data import DataFile, load_data
from uc_jax.data.files import read_unlabelled
from uc_jax.data.formats.arrays import existing
from uc_jax.data.options import Reading
from uc_jax.experiments.certify.config import SPHERES, CertifyConfig
from uc_jax.experiments.sweep.sources import sphere_points
from uc_jax.networks.frameworks import holds_weights
from uc_jax.pac_bayes import Certified, checkpoints
from uc_jax.pac_bayes.certification import refuse_tokens
from uc_jax.pac_bayes.design import Seeds, default_widths
from uc_jax.pac_bayes.folder import OUTPUTS, require_room, save_certificate
from uc_jax.pac_bayes.given_model import refuse_conflicts
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.runs.user_code import import_loss
from uc_jax.storage.destination import Destination, PathLike, output_folder

_CHECKPOINTS = "checkpoints"


@host_only()
def run_certify(
    config: CertifyConfig,
    out: PathLike,
    *,
    model: Any = None,
    progress: StageProgress | None = None,
    own_network: Any = None,
    loss: losses.Loss | None = None,
) -> Certified:
    """Calls `pac_bayes.certify` on a data file or the spheres, and saves the result.

    Args:
        config: the data, the network and the settings.
        out: the folder to write to. A certificate in it is replaced if it is for the same data,
            and refused if not. A long training keeps checkpoints there, from which the same call
            resumes.
        model: a module of linen, nnx, Equinox or PyTorch, an ONNX file's path, or "hf:NAME", in
            place of the built-in ReLU network. Its weights start afresh, unless `config.trainable`
            keeps them. With that it may also be `(apply_fn, params)`.
        progress: is called with a stage's name, its steps that are done, and their total.
        own_network: a trained network to certify as it is, on the inputs in `config.unlabelled`:
            `(apply_fn, params)`, or a module that holds its weights.
        loss: your own loss, in place of `config.loss`.

    Returns:
        The certificates, with the network.
    """
    destination = Destination(out, OUTPUTS, (config.data, config.test_data, config.unlabelled))
    # Most of what would be refused shows before the data is read.
    destination.folder()
    if loss is not None:
        config = dataclasses.replace(config, loss=loss.name)
    chosen = loss or import_loss(config.loss)
    result = certify_files(config, chosen, model, lambda _: own_network, destination, progress)
    save_and_tidy(result, destination)
    return result


def read_files(config: CertifyConfig, targets: str | None, *, missing: bool) -> dict[str, Any]:
    """The data that the config names, as arguments of `certify` and of `Certified.verify`.

    `targets` and `missing` are as for `load_data`. A user's trained network takes no missing cell.
    """
    reading = Reading.of(config, targets=targets, missing=missing and not config.unlabelled)
    if config.data == SPHERES:
        sample, test = sphere_points(config.root_seed, config.input_dim, config.m, config.seed)
        file, like = DataFile(*sample, *test), None
    else:
        file = load_data(config.data, test_path=config.test_data, **dataclasses.asdict(reading))
        like = existing(config.data)
    further = None
    if config.unlabelled:
        further = read_unlabelled(
            existing(config.unlabelled), reading, like, file if like else None
        )
    return file._asdict() | {"unlabelled": further}


def has_natural_repeats(config: CertifyConfig) -> bool:
    """The spheres' points are independent draws, so any that repeat do so by chance."""
    return config.natural_repeats or (config.data == SPHERES and not config.unlabelled)


def certify_files(
    config: CertifyConfig,
    loss: losses.Loss | str,
    model: Any,
    own_network: Callable[[dict[str, Any]], Any],
    out: Destination,
    progress: StageProgress | None,
) -> Certified:
    """Reads the config's files, and certifies them if `out` has room. It writes only checkpoints.

    `own_network` gives any trained network of the user's, for the arguments from `read_files`.
    """
    if model is not None and config.features == "scattering":
        raise InputError("features is for the built-in network, not a model")
    backbone = config.backbone or None
    refuse_conflicts(
        model,
        backbone=backbone,
        trainable=config.trainable,
        features=config.features == "scattering",
        unlabelled=config.unlabelled,
    )
    is_pair = config.trainable and isinstance(model, tuple) and not holds_weights(model)
    model, params = model if is_pair else (model, None)
    targets = config.check_loss(loss) or ("classes" if config.classes else None)
    refuse_tokens(targets)
    files = read_files(config, targets, missing=model is None)
    settings = dataclasses.replace(config, natural_repeats=has_natural_repeats(config))
    hidden = None if config.hidden == (-1,) else config.hidden
    if is_spheres := config.data == SPHERES:
        # They are no table: they get the paper's network, and have no columns in unlike units.
        settings = dataclasses.replace(settings, scaling_points=max(config.scaling_points, 0))
        hidden = hidden or (default_widths("none", learnt=False) if model is None else None)

    def check(digest: str, folder: Path) -> None:
        require_room(folder, dataclasses.asdict(config), "" if is_spheres else digest)
        if (folder / _CHECKPOINTS).exists():
            output_folder(folder / _CHECKPOINTS)

    result = pac_bayes.certify(
        Seeds(config.root_seed, config.seed).as_key(),
        model,
        params,
        settings=settings,
        test_fraction=config.test_fraction,
        classes=config.classes or None,
        loss=loss,
        loss_cap=config.loss_cap,
        smoothing=config.smoothing,
        backbone=backbone,
        trainable=config.trainable or None,
        max_tokens=config.max_tokens,
        image_format=config.image_format(),
        hidden=hidden,
        features=None if backbone else config.features,
        rotate=None if config.rotate else False,
        own_network=own_network(files),
        progress=progress,
        checkpoints=lambda digest: out.folder(functools.partial(check, digest)) / _CHECKPOINTS,
        **files,
    )
    design = result.design
    config = dataclasses.replace(
        config.with_sizes(lambda _: dataclasses.asdict(result.config)),
        features=design.features,
        hidden=config.hidden if design.hidden is None else design.hidden,
        scaling_points=result.config.scaling_points or 0,
    )
    return dataclasses.replace(
        result, config=config, data_digest="" if is_spheres else result.data_digest
    )


def save_and_tidy(
    result: Certified, out: Destination, add_report: Callable[[Path], Any] | None = None
) -> Path:
    """Saves the certificate, and then drops the checkpoints of its training."""
    folder = save_certificate(result, out, add_report)
    if any((folder / _CHECKPOINTS).glob("*")):
        checkpoints.remove_all(folder / _CHECKPOINTS)
        with contextlib.suppress(OSError):
            (folder / _CHECKPOINTS).rmdir()
    return folder
