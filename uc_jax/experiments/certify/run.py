"""Trains, certifies and stores."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from uc_jax.experiments.certify.config import CertifyConfig
from uc_jax.experiments.certify.drawn import StoredDraw
from uc_jax.experiments.certify.problem import (
    architectures,
    key_of,
    problem_of,
    read_points,
    settled,
)
from uc_jax.experiments.certify.stored import (
    SUMMARY,
    StoredCertificate,
    read_summary,
    save_certificate,
)
from uc_jax.pac_bayes import checkpoints
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.posterior_training import Trained
from uc_jax.pac_bayes.solving import check_step, finish, train
from uc_jax.runs import describe_environment
from uc_jax.storage.destination import Destination, PathLike, output_folder
from uc_jax.storage.files import latest, require_own_pending
from uc_jax.storage.ownership import TakenError, is_ours, locked

CERTIFICATE = "certificate", "drawn network"
_CHECKPOINTS = "checkpoints"
# The settings that pick a sample on the spheres.
_SAMPLE = "input_dim", "m", "seed", "root_seed"
_SCATTERED = "The inputs were taken for images: --features=none keeps their overall brightness too."


def run_certify(
    config: CertifyConfig,
    out: PathLike,
    *,
    model: Any = None,
    progress: StageProgress | None = None,
    own_network: Any = None,
) -> StoredCertificate:
    """Trains a posterior on a data file or the spheres, and certifies and stores a draw from it.

    This is `pac_bayes.certify` with the files, the built-in network and the seeds of the command.

    Args:
        config: the data, the network and the settings.
        out: the folder to write to. A certificate in it is replaced if it is for the same data,
            and refused if not. A long training keeps checkpoints there, from which the same call
            resumes.
        model: a module of linen, nnx, Equinox or PyTorch, or an ONNX file's path, in place of the
            built-in ReLU network. Only its architecture is taken: the weights start afresh.
        progress: is called with a stage's name, its steps that are done, and their total.
        own_network: a trained network to certify as it is, on the inputs in `config.unlabelled`:
            `(apply_fn, params)`, or a module that holds its weights.

    Returns:
        The certificates, with all that the folder holds.
    """
    destination = Destination(out, CERTIFICATE, (config.data, config.test_data, config.unlabelled))
    # Most of what would be refused shows before the data is read.
    folder = destination.folder()
    stored = make_certificate(config, model, own_network, destination, progress)
    keep_certificate(stored, folder)
    return stored


def make_certificate(
    config: CertifyConfig,
    model: Any,
    own_network: Any,
    destination: Destination,
    progress: StageProgress | None,
) -> StoredCertificate:
    """Does the work of `run_certify` if the folder suits the data, and writes only checkpoints."""
    check_step(config.batch_size, max(config.hidden))
    points, key = read_points(config), key_of(config, "training")
    digest = points.digest
    folder = destination.folder(lambda folder: require_room(folder, config, digest))
    if progress:
        progress("inputs", 0, 1)
    choices = architectures(settled(config, points.file, model), points.file, model)
    problems = [problem_of(choice, points.file, model, own_network) for choice in choices]
    split = points.in_file(problems[0].split)
    del points
    trained = [
        train(key, problem, choice, _part_of(progress, index, len(choices)), folder / _CHECKPOINTS)
        for index, (problem, choice) in enumerate(zip(problems, choices, strict=True))
    ]
    # The choice comes before any draw that a certificate rests on.
    best = min(range(len(choices)), key=lambda index: _estimate(trained[index]))
    decided, problem = choices[best], problems[best]
    del problems
    found = finish(key, problem, trained[best], decided, progress)
    notes = [_SCATTERED] * (config.features == "auto" and decided.features != "none")
    stored = StoredCertificate(
        found.certificate.noting(*notes),
        decided,
        found.prior,
        found.posterior,
        split,
        found.history,
        problem.transform.arrays(),
        problem.classes.tolist(),
        digest,
        model is not None,
        describe_environment(),
    )
    if found.drawn and found.drawn_network and found.draw:
        stored.drawn = found.drawn._replace(notes=(*found.drawn.notes, *notes))
        stored.own_network = found.own_network
        stored.drawn_params = found.drawn_network.params
        stored.record = StoredDraw.of(
            found.draw, found.drawn_network, problem.comparison, own_model=stored.own_model
        )
    return stored


def require_room(folder: Path, config: CertifyConfig, digest: str) -> None:
    """Refuses a folder that cannot take a certificate for these points, or its checkpoints."""
    require_own_pending(folder, SUMMARY)
    if (folder / _CHECKPOINTS).exists():
        output_folder(folder / _CHECKPOINTS)
    require_same_data(folder, config, digest)


def require_same_data(folder: Path, config: CertifyConfig, digest: str) -> None:
    """Refuses a folder with a certificate for other points. The spheres have no `digest`."""
    if not is_ours(folder / SUMMARY) and latest(folder, SUMMARY) == folder / SUMMARY:
        return
    summary = read_summary(folder)
    held = summary["settings"]
    other = [] if digest else [f"{x}={held[x]}" for x in _SAMPLE if held[x] != getattr(config, x)]
    if other or summary["data_digest"] != digest:
        data = held["data"] if summary["data_digest"] else " ".join([held["data"], *other])
        raise TakenError(
            f"{folder} holds a certificate for other data ({data}): choose another folder"
        )


def keep_certificate(
    stored: StoredCertificate, folder: Path, add_report: Callable[[Path], Any] | None = None
) -> None:
    """Saves the certificate, and then drops the checkpoints."""
    # Another job may have finished there since this one started.
    with locked(folder):
        require_room(folder, stored.config, stored.data_digest)
        save_certificate(stored, folder, add_report)
    if any((folder / _CHECKPOINTS).glob("*")):
        checkpoints.remove_all(folder / _CHECKPOINTS)
        with contextlib.suppress(OSError):
            (folder / _CHECKPOINTS).rmdir()


def _part_of(progress: StageProgress | None, index: int, count: int) -> StageProgress | None:
    """Reports training `index` of `count` as a part of one stage."""
    if progress is None:
        return None
    return lambda stage, done, total: progress(stage, index * total + done, count * total)


def _estimate(trained: Trained) -> float:
    """The bound by the last tenth of the training batches."""
    return trained.history["bound"].tail(-(-len(trained.history) // 10)).mean()
