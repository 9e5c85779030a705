"""Records what a release documents and stores, for the tests beside this file.

With a checkout of the release first on the path, `python record.py FOLDER` writes the programs,
calls and commands in its docs, the values of some reports, and results of every kind, with what
they predict and verify. A recorded folder is never made again.
"""

import contextlib
import importlib
import inspect
import itertools
import json
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import uc_jax
from uc_jax import bounds, cli, data, experiments
from uc_jax.cli.dispatch import COMMANDS

_SMALL = "--steps=150 --prior_steps=100 --batch_size=32 --draws=3000"
_GRID = "--sizes=50 --seeds=1 --width=4 --test_size=100 --max_epochs=20"
_TABLE = "--data=table.csv --categorical=colour --drop_columns=note"
_OWN = "--params=trained.npz --mlp=relu --unlabelled=more.csv"
# Each folder's command. They run beside the files of `_store_inputs`.
_STORED = {
    "sweep": f"sweep --input_dims=2 {_GRID}",
    "file_sweep": f"sweep --data=points.csv {_GRID}",
    "surrogate": "surrogate --trials=4 --repeats=1 --fixed_m=10 --fixed_noise_dim=100 "
    "--sample_sizes=10 --noise_dims=100 --margin_dims=100 --noise_ratios=3",
    "study": "study --data=points.csv --widths=4,8 --depths=2 --learning_rates=0.01,0.03 "
    "--sizes=64 --seeds=2 --test_fraction=0.2 --measures=parameter_norm,margin_q50",
    "bounds": "bounds --data=points.csv --params=trained.npz --mlp=relu --noflatness",
    "data_free": f"certify {_TABLE} --hidden=4 {_SMALL}",
    "learnt": f"certify --data=points.csv --hidden=4 --prior=learnt {_SMALL}",
    "own_model": f"certify --data=points.csv --model=own.py:model {_SMALL}",
    "own_network": f"certify --data=points.csv --hidden=0 {_OWN} {_SMALL}",
    "channels_first": f"certify --data=images.npz --hidden=0 --norotate {_SMALL}",
    "data_free_x64": f"certify --data=points.csv --hidden=4 {_SMALL}",
    "learnt_x64": f"certify --data=points.csv --hidden=4 --prior=learnt {_SMALL}",
    "own_model_x64": f"certify --data=points.csv --model=own.py:model {_SMALL}",
}
_OWN_MODEL = """import flax.linen as nn


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x - self.param("mean", nn.initializers.zeros, (1, 3), "float32")
        return nn.Dense(2)(nn.BatchNorm(use_running_average=True)(x))


model = Model()
"""


def programs(root):
    """The Python of each page and example of the checkout at `root`."""
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    found = {
        page.name: "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
        for page in pages
    }
    found |= {path.name: path.read_text() for path in sorted(root.glob("examples/*.py"))}
    return {name: code for name, code in found.items() if code}


def is_possible(call):
    """Whether a call such as `bounds.report(apply_fn, params, delta=)`, or a bare name, works."""
    path, _, arguments = call.removesuffix(")").partition("(")
    given = [x for x in arguments.split(", ") if x not in ("", "...")]
    named = dict.fromkeys(x.partition("=")[0] for x in given if "=" in x)
    try:
        found = pkgutil.resolve_name(f"uc_jax.{path}")
        if given:
            inspect.signature(found).bind_partial(*given[: len(given) - len(named)], **named)
    except (AttributeError, ImportError, TypeError):
        return False
    return True


def documented(root):
    """What the docs show a user: programs, calls, command lines, and flags with their defaults."""
    text = "".join(x.read_text() for x in [root / "README.md", *sorted(root.glob("docs/*.md"))])
    calls = set()
    for package in filter(str.islower, uc_jax.__all__):
        for name in importlib.import_module(f"uc_jax.{package}").__all__:
            shown = re.findall(rf"`(?:{package}\.)?{name}(\([\w =,.]*\))?`", text)
            calls |= {f"{package}.{name}{arguments}" for arguments in shown}
    lines = re.findall(r"(?m)^uc-jax ([^#\n$\\]*?) *(?:#.*)?$", text)
    flags = {}
    for command in COMMANDS:
        values = importlib.import_module(f"uc_jax.cli.{command}").define_flags()
        shown = (name for name in values if re.search(rf"--(no)?{name}\b", text))
        flags[command] = {name: values[name].serialize() for name in shown}
    code = {name: program.splitlines() for name, program in programs(root).items()}
    return {
        "programs": code,
        "calls": sorted(filter(is_possible, calls)),
        "commands": lines,
        "flags": flags,
    }


def reports():
    """The rows of a report on each of some small networks."""
    found = {}
    for name, (apply_fn, shapes, point) in _NETWORKS.items():
        generator = np.random.RandomState(0)
        params, initial = (_weights(generator, shapes) for _ in range(2))
        x = np.float32(generator.normal(size=(400, *point)))
        logits = np.asarray(apply_fn(params, x))
        y = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1)
        y = np.where(generator.random(400) < 0.1, 0, y)
        test = {"x_test": x[300:], "y_test": y[300:]}
        table = bounds.report(apply_fn, params, x[:300], y[:300], initial, **test, flatness=False)
        found[name] = table.to_frame().drop(columns=["note", "source"])
    return pd.concat(found, names=["network", None]).reset_index(0).reset_index(drop=True)


def _weights(generator, shapes):
    def draw(path, shape):
        name = jax.tree_util.keystr(path)
        fresh = np.full(shape, "var" in name)
        return np.float32(fresh if "batch_stats" in name else generator.normal(0, 0.5, shape))

    return jax.tree.map_with_path(draw, shapes, is_leaf=lambda node: isinstance(node, tuple))


def _mlp(*widths, activation=jax.nn.relu, residual=False):
    def apply_fn(params, x):
        for index, (kernel, bias) in enumerate(params):
            out = (activation(x) if index else x) @ kernel + bias
            x = out + x if residual and not index else out
        return x

    return apply_fn, [[(a, b), (1, b)] for a, b in itertools.pairwise(widths)], widths[:1]


def _cnn():
    def pooled(x):
        return nn.max_pool(nn.relu(x), (2, 2), strides=(2, 2)).reshape(len(x), -1)

    model = nn.Sequential([nn.Conv(2, (3, 3)), nn.BatchNorm(True), pooled, nn.Dense(2)])
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 4, 4, 1), np.float32))
    return model.apply, jax.tree.map(np.shape, shapes), (4, 4, 1)


_NETWORKS = {
    "two layers": _mlp(5, 8, 2),
    "one output": _mlp(5, 8, 1),
    "three classes": _mlp(5, 8, 8, 3),
    "tanh": _mlp(5, 8, 2, activation=jnp.tanh),
    "residual": _mlp(5, 5, 2, residual=True),
    "cnn": _cnn(),
}


def _store_inputs():
    generator = np.random.RandomState(0)
    y = generator.randint(2, size=400)
    x = (generator.normal(size=(400, 3)) + 3 * y[:, None]) * [1, 2, 0.5]
    rows = pd.DataFrame(x.round(3), columns=list("abc")).assign(label=np.array(["no", "yes"])[y])
    # Real tables repeat a few rows.
    pd.concat([rows[:240], rows[:3]]).to_csv("points.csv", index=False)
    rows[240:].drop(columns="label").to_csv("more.csv", index=False)
    colour, note = (generator.choice(xs, 240) for xs in (["red", "green", "blue"], ["ok", "late"]))
    rows[:240].assign(colour=colour, note=note).to_csv("table.csv", index=False)
    pixels = generator.randint(200, size=(80, 1, 8, 8)) + 50 * y[:80, None, None, None]
    np.savez_compressed("images.npz", x=np.uint8(pixels), y=y[:80])
    Path("own.py").write_text(_OWN_MODEL)
    weights = {
        "Dense_0/kernel": [[1, -1], [0.5, -0.5], [2, -2]],
        "Dense_0/bias": [-4.5, 4.5],
        "Dense_1/kernel": [[0, 1], [1, 0]],
        "Dense_1/bias": [0, 0],
    }
    np.savez("trained.npz", **{name: np.float32(array) for name, array in weights.items()})


def _store_results():
    for name, command in _STORED.items():
        with x64_for(name):
            assert cli.main([*command.split(), f"--out={name}"]) == 0
    _store_a_checkpoint()
    for pattern in "*.png", "*.pdf", "*.html", ".lock":
        for path in Path().rglob(pattern):
            path.unlink()


@contextlib.contextmanager
def x64_for(name):
    """Turns on 64-bit types, in every thread, for a folder that is named so."""
    jax.config.update("jax_enable_x64", name.endswith("_x64"))
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def predictions(name):
    """The labels that a folder's drawn network gives to the points of its data file."""
    stored = experiments.load_certificate(name)
    settings = json.loads(Path(name, "certificate.json").read_text())["settings"]
    reading = {option: settings[option] for option in ("categorical", "drop_columns")}
    x = data.load_data(settings["data"], **reading).x
    names = {}
    exec(Path("own.py").read_text(), names)
    return stored.predict(x, model=names["model"] if "own_model" in name else None).tolist()


def verifying(name, command):
    """The command that verifies the folder that `command` wrote."""
    again = r"--(data|model|params|mlp|unlabelled)="
    return ["certify", f"--verify={name}", *(x for x in command.split() if re.match(again, x))]


def _findings(name):
    with x64_for(name):
        assert cli.main(verifying(name, _STORED[name])) == 0
        quoted = experiments.load_certificate(name).summary().certificate
        return {"quoted": quoted, "predictions": " ".join(map(str, predictions(name)))}


def _store_a_checkpoint():
    """`unfinished` is `sweep` as a kill leaves it: one run is done, and one has a checkpoint."""
    unlink = Path.unlink
    config = experiments.SweepConfig(
        input_dims=(2,), sizes=(50,), seeds=1, width=4, test_size=100, max_epochs=20
    )
    Path.unlink = lambda path, **options: "_margin_" in path.name or unlink(path, **options)
    try:
        eager = experiments.Execution(checkpoint_seconds=0)
        experiments.run_sweep(config, "unfinished", execution=eager)
    finally:
        Path.unlink = unlink
    Path("unfinished/runs/sweep/d2_margin_m50_seed0.npz").unlink()
    Path("unfinished/sweep.csv").unlink()


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]):
        reports().to_csv("reports.csv", index=False)
        _store_inputs()
        _store_results()
        certificates = (name for name, command in _STORED.items() if command.startswith("certify"))
        records = {
            "documented": documented(Path(uc_jax.__file__).parents[1]),
            "commands": _STORED,
            "certificates": {name: _findings(name) for name in certificates},
        }
        for name, record in records.items():
            Path(f"{name}.json").write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")
        shutil.rmtree("__pycache__", ignore_errors=True)
