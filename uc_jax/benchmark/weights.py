"""A report on weights alone against WeightWatcher's `analyze`, on pretrained models."""

import contextlib
import importlib
import io
import sys
import time
import warnings
from collections.abc import Iterator

from uc_jax import InputError, bounds
from uc_jax._extras import require
from uc_jax.benchmark.measurement import Measurement, speedup
from uc_jax.pretrained.source import locate, reading

MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "gpt2": "openai-community/gpt2"}


def against_weightwatcher() -> Iterator[Measurement]:
    """Each model's measurements, or none if the peer or the model cannot be had."""
    for title, name in MODELS.items():
        try:
            yield from compare(title, name)
        except (ImportError, InputError) as error:
            print(f"skipped {name}, which needs weightwatcher: {error}", file=sys.stderr)


def compare(title: str, name: str) -> Iterator[Measurement]:
    """Times one call of each on a loaded module. Ours gets only the layers that the peer took."""
    peer = importlib.import_module("weightwatcher")
    with reading(name):
        module = require("transformers", name).AutoModel.from_pretrained(locate(name).folder)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        theirs = peer.WeightWatcher(model=module).analyze().set_index("longname")
        seconds = {"weightwatcher": time.perf_counter() - started}
    arrays = {key: x for key, x in module.state_dict().items() if x.ndim > 1}
    same = {key: x for key, x in arrays.items() if key.removesuffix(".weight") in theirs.index}
    started = time.perf_counter()
    ours = bounds.report(None, same).layers()
    seconds["uc_jax"] = time.perf_counter() - started
    print(f"WeightWatcher skips {sorted(arrays.keys() - same.keys())} of {name}", file=sys.stderr)
    result = speedup(f"weights_{title}_vs_weightwatcher", 2, seconds)
    yield result._replace(details=result.details | {"layers": len(same), "of": len(arrays)})
    # Its spectral norm is the square of ours.
    theirs["spectral"], theirs["power_law_alpha"] = theirs["spectral_norm"] ** 0.5, theirs["alpha"]
    for column in "spectral", "stable_rank", "power_law_alpha":
        off = (ours[column] / theirs[column] - 1).abs()
        details = {"median": off.median(skipna=False), "largest": off.max(skipna=False)}
        # Its Kolmogorov-Smirnov distance looks at one side of each step, so some tails differ.
        kind, limit = ("median", 0.02) if "alpha" in column else ("largest", 1e-3)
        label = f"weights_{title}_{column}_{kind}_difference"
        yield Measurement(label, float(details[kind]), "", "at most", limit, details)
