"""The files that the package writes, in the groups that one function writes together.

A folder's record (see `ownership`) says which files are the package's. Version 0.1 kept no record,
and `cp *` does not copy it. Without one, a file counts as the package's if its first bytes match a
pattern here, and the folder also holds a "witness": a file that only that group would write.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

REPORT, CLAIMS = "report.html", "claims.json"
# A sweep may share its folder with `reproduce`, whose page it must not replace.
SWEEP_PAGE = "sweep.html"
_MOST_READ = 2**24


class Output(NamedTuple):
    """A group of files.

    Attributes:
        files: maps a regular expression of file names to one of their first bytes.
        witnesses: the same, by glob. A file that matches one shows that the group was written.
    """

    files: Mapping[str, bytes]
    witnesses: Mapping[str, bytes]

    def found_in(self, folder: Path) -> Iterator[tuple[Path, bytes]]:
        """Each existing path with one of the group's names, and the pattern of its first bytes."""
        # Some file systems ignore the case of a name.
        names = {path.name.lower() for path in folder.iterdir()} if folder.is_dir() else set()
        for pattern, start in self.files.items():
            for path in sorted(folder / name for name in names if re.fullmatch(pattern, name)):
                if path.exists() or path.is_symlink():
                    yield path, start

    def recognised_in(self, folder: Path) -> list[Path]:
        """The files that look like the group's own."""
        witnessed = any(
            starts_as(path, start)
            for pattern, start in self.witnesses.items()
            for path in folder.glob(pattern)
        )
        return [x for x, start in self.found_in(folder) if witnessed and starts_as(x, start)]


def starts_as(path: Path, pattern: bytes) -> re.Match[bytes] | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return re.match(pattern, file.read(_MOST_READ), re.DOTALL)


def report_owner(folder: Path) -> str | None:
    """The command that wrote the folder's `report.html`."""
    found = starts_as(folder / REPORT, _page(r"(\w+)")[REPORT])
    return found[1].decode() if found else None


def _page(command: str) -> dict[str, bytes]:
    return {REPORT: rb'<!DOCTYPE html>.{,500}"generator" content="uc-jax %b"' % command.encode()}


def _figures(*names: str) -> dict[str, bytes]:
    either = "|".join(names)
    return {rf"({either})\.png": _PNG, rf"({either})\.pdf": _PDF}


def _archive(first_array: bytes) -> bytes:
    return rb"PK\x03\x04.{26}(%b)" % first_array


def _certificate(key: bytes) -> dict[str, bytes]:
    start = rb'(?=.*"data_digest": ).*"%b": ' % key
    return {"certificate.json": start, ".pending/certificate.json": start}


def _runs(experiment: str) -> dict[str, bytes]:
    return {f"runs/{experiment}/*.npz": _archive(b"header")}


def _plain(files: Mapping[str, bytes]) -> Output:
    return Output(files, files)


# Matplotlib's, at 200 or 120 dots per inch; and Matplotlib's, with no date.
_PNG = rb"\x89PNG.{,100}Matplotlib.{,100}pHYs\0\0(\x1e\xc2|\x12\x74)"
_PDF = rb"%PDF(?!.*/CreationDate).*/Creator \(Matplotlib"
_TEX = rb"\\begin\{tabular\}\{\w+\}\n\\toprule\n.*\\end\{tabular\}\n\Z"
_CLAIM = rb'\[\s*\{\s*"id": %b,\s*"statement": '
_BOUNDS = {"bounds.csv": b"name,kind,value,note,source,"}
_SERIES = {"series.json": rb'\{"format": \d+, "settings": '}
_SCORES = {"scores.csv": b"measure,kendall_tau,granulated_tau,"}
_CURVE = {"certificates.csv": b"m,seed,certificate,test_error,"}
_BENCHMARK = {"benchmark.json": rb'\{\s*"config": \{\s*"parts": .*"measurements": '}

OUTPUTS = {
    "surrogate": Output({"surrogate.csv": b"series,m,noise_dim,"}, _runs("surrogate")),
    "surrogate figures": Output(
        _figures("figure[123]", "uniform_gap", "surrogate_errors"),
        {"uniform_gap.pdf": _PDF, **_runs("surrogate")},
    ),
    "sweep": Output({"sweep.csv": b"input_dim,stopping,m,seed,[^\n]*,note\n"}, _runs("sweep")),
    "sweep figures": Output(
        {
            **_figures(
                "figure4", "training_curves", "sweep_certificates", "errors", r"measures_\d+"
            ),
            "slopes.csv": b"[^\n]*measure,slope,low,high,",
            "sweep.tex": _TEX,
            SWEEP_PAGE: _page("sweep")[REPORT],
        },
        {"sweep_certificates.pdf": _PDF, **_runs("sweep")},
    ),
    "reproduce report": _plain({CLAIMS: _CLAIM % rb'"(?!tails")\w+"', **_page("reproduce")}),
    "theory": _plain(
        {
            "tails.csv": b"law,bound,n,epsilon,",
            "chain.csv": b"n,gap_mean,gap_quantile,",
            "bias_variance.csv": b"degree,bias_squared,bias_squared_low,",
            "estimation.csv": b"bins,n,bayes_error,approximation,",
            "coverage.csv": b"bound,setting,delta,trials,",
        }
    ),
    "theory figures": Output(
        _figures("tails", "chain", "tradeoffs", "coverage"),
        {"tradeoffs.pdf": _PDF, **_page("theory")},
    ),
    "theory report": _plain({CLAIMS: _CLAIM % b'"tails"', **_page("theory")}),
    "bounds report": Output(
        {
            **_BOUNDS,
            "bounds.tex": _TEX,
            "hessian_spectrum.csv": b"probe,node,weight\n",
            "learning_coefficient.csv": b"step,chain_0,",
            **_figures("hessian_spectrum", "learning_coefficient"),
            "layers.csv": b"layer,",
            "spectra.csv": b"layer,singular_value\n",
            **_figures("spectra"),
            "bounds.json": rb'\{\s*"headline": ',
            **_figures("margins", "certificates", "depth", "predictions", "classes"),
            **_page("bounds"),
        },
        _BOUNDS | _page("bounds"),
    ),
    "series report": Output(
        {
            **_SERIES,
            "series.csv": b"step,file,",
            **_figures(r"(errors|terms|measures|layers)_by_step(_\d+)?"),
            **_page("bounds"),
        },
        _SERIES,
    ),
    "certificate": Output(
        {
            "certificate.json": rb'.*"data_digest": ',
            "history.csv": b"step,error,kl,bound\n",
            "(prior|posterior).npz": _archive(b"mean/"),
            "split.npz": _archive(b"prior"),
            "transform.npz": _archive(b"shift|scale|rotation") + rb"|PK\x05\x06",
        },
        _certificate(b"settings"),
    ),
    "drawn network": Output(
        {"(drawn|head_posterior).npz": b"PK", "drawn.safetensors": rb'.{8}\{"__metadata__"'},
        _certificate(b"draw"),
    ),
    "certify report": Output(
        _figures("certificate", "training", "predictions", "classes") | _page("certify"),
        _page("certify") | _certificate(b"settings"),
    ),
    "curve": _plain(_CURVE),
    "curve figure": Output(
        _figures("certificate_curve"), {"certificate_curve.pdf": _PDF, **_CURVE}
    ),
    "study": Output(
        {"study.csv": b"[^\n]*,status,[^\n]*test_size,", **_SCORES, "scores.tex": _TEX},
        _runs("study"),
    ),
    "study report": Output(
        {
            **_SCORES,
            "scores.tex": _TEX,
            **_figures("ranking", "by_hyperparameter", "sign_errors", r"against_gap_\d+"),
            **_page("study"),
        },
        _SCORES | _page("study"),
    ),
    "benchmark report": _plain(_BENCHMARK | _page("benchmark")),
}
