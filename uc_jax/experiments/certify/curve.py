"""The certificate against the sample size, on the same spheres as the paper's experiment."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.experiments.certify.config import SPHERES, CertifyConfig
from uc_jax.experiments.certify.run import run_certify
from uc_jax.experiments.certify.stored import load_certificate
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.experiments.sweep.run import SweepResults, run_sweep
from uc_jax.experiments.sweep.sources import open_source
from uc_jax.pac_bayes import Certified
from uc_jax.pac_bayes.design import WIDTH
from uc_jax.pac_bayes.folder import OUTPUTS, SUMMARY
from uc_jax.pac_bayes.stages import check_step
from uc_jax.runs.finishing import Progress
from uc_jax.runs.pool import map_on_devices
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.files import latest, write_table
from uc_jax.storage.ownership import TakenError

_COLUMNS = ("certificate", "test_error", "empirical_error", "kl", "n", "delta")


class CertificateCurve(NamedTuple):
    """The outcome of `run_certificate_curve`.

    Attributes:
        config: the certificates' settings.
        table: a row for each sample size m and seed.
        sweep: the paper's training, on the same samples.
    """

    config: CertifyConfig
    table: pd.DataFrame
    sweep: SweepResults


@host_only()
def run_certificate_curve(
    config: CertifyConfig,
    sizes: Sequence[int],
    seeds: int,
    out: PathLike,
    *,
    progress: Progress | None = None,
) -> CertificateCurve:
    """Certifies a posterior on the spheres at each sample size, and writes `certificates.csv`.

    Args:
        config: the settings of each certificate.
        sizes: the sample sizes m.
        seeds: how many samples to draw at each.
        out: the results folder. Certificates that it already holds are kept.
        progress: is called with the number of certificates that are done, and their total.

    Returns:
        The certificates, beside the sweep on the same samples.
    """
    folder = curve_folder(config, sizes, seeds, out)
    config, paper = _configs(config, sizes, seeds)
    grid = list(itertools.product(paper.sizes, range(paper.seeds)))

    def certify(place: tuple[int, int]) -> dict[str, Any]:
        own = dataclasses.replace(config, m=place[0], seed=place[1])
        path = folder / "runs" / "certify" / _name(own)
        stored = _stored(path, config) or run_certify(own, path)
        found = {name: getattr(stored.certificate, name) for name in _COLUMNS}
        return {"m": own.m, "seed": own.seed, **found}

    sweep, rows = run_sweep(paper, folder), []
    tell = progress or (lambda done, total: None)
    tell(0, len(grid))
    for row in map_on_devices(certify, grid):
        rows.append(row)
        tell(len(rows), len(grid))
    table = pd.DataFrame(rows).sort_values(["m", "seed"], ignore_index=True)
    write_table(folder / "certificates.csv", table)
    return CertificateCurve(config, table, sweep)


def curve_folder(config: CertifyConfig, sizes: Sequence[int], seeds: int, out: PathLike) -> Path:
    """Checks that `out` suits `run_certificate_curve` with these arguments, and writes nothing."""
    config, paper = _configs(config, sizes, seeds)
    check_step(config.batch_size, max(config.hidden))
    folder = output_folder(out, "curve")
    # One stored certificate shows the folder's settings.
    for path in sorted(folder.glob("runs/certify/*")):
        if _stored(path, config):
            break
    open_source(paper).store(folder)
    for m, seed in itertools.product(paper.sizes, range(paper.seeds)):
        path = folder / "runs" / "certify" / _name(dataclasses.replace(config, m=m, seed=seed))
        if not latest(path, SUMMARY).exists():
            output_folder(path, *OUTPUTS)
    return folder


def _configs(
    config: CertifyConfig, sizes: Sequence[int], seeds: int
) -> tuple[CertifyConfig, SweepConfig]:
    """The certificates' config, and that of the paper's training on the same samples."""
    if config.data != SPHERES:
        raise InputError("sizes are for the spheres: a file is used whole")
    if config.trainable:
        raise InputError("sizes are for the built-in network: leave out trainable")
    if config.loss != CertifyConfig.loss:
        raise InputError("sizes compare with the paper's error: leave out the loss")
    # The curve is the randomised predictor's, so by default no network is drawn.
    chosen: dict[str, Any] = {
        x: max(getattr(config, x), 0) for x in ("candidates", "scaling_points")
    }
    hidden = (WIDTH,) if config.hidden == (-1,) else config.hidden
    config = dataclasses.replace(config.with_sizes(), features="none", hidden=hidden, **chosen)
    paper = SweepConfig(
        input_dims=(config.input_dim,),
        sizes=tuple(sizes),
        stopping=("validation",),
        seeds=seeds,
        width=hidden[0] or SweepConfig.width,
        delta=config.delta,
        root_seed=config.root_seed,
    )
    return config, paper


def _name(config: CertifyConfig) -> str:
    return f"m{config.m}_seed{config.seed}"


def _stored(path: Path, config: CertifyConfig) -> Certified | None:
    if not latest(path, SUMMARY).exists():
        return None
    stored = load_certificate(path)
    if not isinstance(held := stored.config, CertifyConfig):
        raise TakenError(f"{path} holds a certificate for other data: choose another folder")
    # No guard applies to the built-in network on the spheres, and more design bits are still valid.
    free = {name: getattr(held, name) for name in ("m", "seed", "natural_repeats", "pretrained")}
    wanted = dataclasses.replace(
        config, design_bits=max(config.design_bits, held.design_bits), **free
    )
    resolved = dataclasses.replace(held, hidden=stored.design.hidden or ())
    if resolved != wanted or path.name != _name(held):
        raise TakenError(f"{path} holds results for other settings: choose another folder")
    return stored
