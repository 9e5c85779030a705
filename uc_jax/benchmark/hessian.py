"""The Hessian's spectral density beside PyHessian's, on the same PyTorch model and points."""

import copy
import importlib.util
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from uc_jax import bounds
from uc_jax.benchmark.measurement import Measurement, speedup
from uc_jax.benchmark.timing import mean_seconds

_POINTS, _STEPS, _PROBES = 512, 100, 4


def against_pyhessian(rounds: int) -> Iterator[Measurement]:
    """The speed-ups on an MLP and on a small CNN, and how far the two densities differ."""
    if not all(map(importlib.util.find_spec, ("torch", "pyhessian"))):
        print("hessian is skipped: run pip install torch pyhessian", file=sys.stderr)
        return
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    nn, relu = torch.nn, torch.nn.ReLU()
    dense = nn.Linear(784, 128), relu, nn.Linear(128, 128), relu, nn.Linear(128, 10)
    yield from _compared("mlp", nn.Sequential(nn.Flatten(), *dense), rounds)
    first, second = (
        [nn.Conv2d(*sizes, 3, padding=1), relu, nn.MaxPool2d(2)] for sizes in [(1, 8), (8, 16)]
    )
    cnn = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(784, 10))
    yield from _compared("cnn", cnn, rounds)


def _compared(name: str, model: Any, rounds: int) -> Iterator[Measurement]:
    """A whole report against `density` on one batch, whose graph PyHessian keeps: its fastest way.

    The ratio leaves out compiling. The details have the first report's time, which includes it.
    """
    torch, peer = map(importlib.import_module, ("torch", "pyhessian"))
    generator, rules = np.random.default_rng(0), dict[str, Any]()
    x, y = generator.random((_POINTS, 1, 28, 28), np.float32), generator.integers(10, size=_POINTS)
    cuda = jax.default_backend() == "gpu" and torch.cuda.is_available()
    own, times = copy.deepcopy(model).to("cuda" if cuda else "cpu"), list[float]()

    def eig(matrix: Any, eigenvectors: bool) -> tuple[Any, Any]:
        values, vectors = torch.linalg.eigh(matrix)
        return values[:, None], vectors

    def theirs() -> None:
        own.zero_grad()
        # PyHessian calls `torch.eig`, which PyTorch has removed.
        with mock.patch.object(torch, "eig", eig, create=True), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data = torch.tensor(x), torch.tensor(y)
            found = peer.hessian(own, torch.nn.CrossEntropyLoss(), data=data, cuda=cuda)
            rules["pyhessian"] = np.array(found.density(_STEPS, _PROBES), float)

    def ours() -> None:
        started, wanted = time.perf_counter(), f"hessian_spectrum:steps={_STEPS}:probes={_PROBES}"
        report: Any = bounds.report(model.eval(), None, x, y, measures=[wanted])
        table = report.results["hessian_spectrum"].details
        rules["ours"] = np.reshape([table["node"], table["weight"] * _PROBES], (2, _PROBES, -1))
        times.append(time.perf_counter() - started)

    seconds = mean_seconds({"pyhessian": theirs, "ours": ours}, rounds)
    result = speedup(f"hessian_{name}_vs_pyhessian", 1.5, seconds)
    yield result._replace(details=result.details | {"ours_with_compiling_seconds": times[0]})
    ends = np.array([[nodes.min(), nodes.max()] for nodes, _ in rules.values()])
    off = float(abs(ends[1] - ends[0]).max() / abs(ends[0]).max())
    yield Measurement(f"hessian_{name}_extremes_error", off, "", "at most", 1e-3, {})
    # Each side draws its own probes, so the moments agree only within their standard errors.
    moments = np.array([[(w * z**k).sum(axis=1) for k in (1, 2)] for z, w in rules.values()])
    errors = np.sqrt(moments.var(axis=2, ddof=1).sum(axis=0) / _PROBES)
    off = float((np.ptp(moments.mean(axis=2), axis=0) / errors).max())
    yield Measurement(f"hessian_{name}_moments_error", off, " s.e.", "at most", 6, {})
