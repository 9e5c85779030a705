"""PyTorch's own files, as training scripts and Lightning write them, and the way back to one."""

import argparse
import json
import os
import pickle
import runpy
import subprocess
import sys
import tomllib
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization, traverse_util

from uc_jax import InputError, networks, runs
from uc_jax.networks.importing import load_state, torch_files
from uc_jax.networks.importing.torch_state import state_dict_of
from uc_jax.runs.trained import NetworkFlags, load_network

torch = pytest.importorskip("torch")
nn = torch.nn
X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def net(seed=0, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 3))


def prefixed(prefix, seed=1, width=6):
    return {prefix + name: x for name, x in net(seed, width).state_dict().items()}


def beside_training(**states):
    module = net()
    optimizer = torch.optim.Adam(module.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    module(torch.tensor(X)).sum().backward()
    optimizer.step()
    rest = {"adam": optimizer.state_dict(), "schedule": scheduler.state_dict(), "epoch": 12}
    return rest | {"random": torch.get_rng_state(), "best": torch.tensor(0.3)} | states


def lightning(state):
    extras = {"objective.weight": torch.ones(3), "top1.correct": torch.tensor(4)}
    return beside_training(state_dict=state | extras) | {"pytorch-lightning_version": "2.5.0"}


def assert_read(path, subtree="", seed=1, dtype=torch.float32):
    """Both readers give the weights of `net(seed)`, as they were rounded for the file."""
    expected = net(seed).to(dtype).float().state_dict()
    found = load_state(net(9), path, subtree).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    tree = traverse_util.flatten_dict(runs.load_weights(path, subtree), sep=".")
    found = {name: torch.tensor(x.astype("f")) for name, x in tree.items()}
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.PT", lambda: prefixed("")),
        ("a.pth.tar", lambda: beside_training(state_dict=prefixed("module."))),
        ("a.bin", lambda: beside_training(any_name={"inner": prefixed("_orig_mod.")})),
        ("a.pth", lambda: [prefixed("module._orig_mod."), beside_training()]),
        ("a.ckpt", lambda: lightning(prefixed("model."))),
        ("a.ckpt", lambda: lightning(prefixed("net._orig_mod."))),
        ("no_ending", lambda: lightning(prefixed(""))),
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_the_state_is_found_in_a_checkpoint(tmp_path, name, content, is_zip):
    torch.save(content(), tmp_path / name, _use_new_zipfile_serialization=is_zip)
    assert_read(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "first", "second"),
    [
        (lambda: {"model": prefixed(""), "ema": prefixed("module.", 2)}, "model", "ema"),
        (
            lambda: lightning(prefixed("student.") | prefixed("teacher.", 2)),
            "state_dict/student",
            "state_dict/teacher",
        ),
    ],
)
def test_of_two_states_neither_is_picked(tmp_path, content, first, second):
    torch.save(content(), path := tmp_path / "a.pt")
    for read in runs.load_weights, lambda path: load_state(net(), path):
        with pytest.raises(InputError, match="--subtree") as refusal:
            read(path)
        assert all(repr(name) in str(refusal.value) for name in (first, second))
    assert_read(path, first)
    assert_read(path, second, seed=2)
    with pytest.raises(InputError, match="no weights under 'nothing'"):
        load_state(net(), path, "nothing")


def test_only_what_fits_the_module_counts(tmp_path):
    path, expected = tmp_path / "a.pt", net(1).state_dict()
    torch.save({"model": prefixed("", 2, width=7), "small": expected}, path)
    torch.testing.assert_close(load_state(net(), path).state_dict(), expected)
    torch.save(expected | prefixed("ema.", 2), path)
    with pytest.raises(InputError, match="'/', 'ema'"):
        load_state(net(), path)
    torch.testing.assert_close(load_state(net(), path, "/").state_dict(), expected)
    deeper = prefixed("model.") | {"model.4.weight": torch.ones(3, 3)}
    torch.save(lightning(deeper), path)
    with pytest.raises(InputError, match=r"Not in the module: '4\.weight'"):
        load_state(net(), path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_narrow_floats(tmp_path, dtype):
    torch.save(net(1).to(getattr(torch, dtype)).state_dict(), tmp_path / "a.pt")
    assert_read(tmp_path / "a.pt", dtype=getattr(torch, dtype))


def test_a_file_from_a_gpu_that_was_compressed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    torch.save(prefixed(""), tmp_path / "a.pt")
    assert b"cuda:7" in (tmp_path / "a.pt").read_bytes()
    assert_read(tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_read(tmp_path / "b.pt")


def test_tied_weights_in_a_file_without_checksums(tmp_path):
    def tied():
        module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
        module[1].weight = module[0].weight
        return module

    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save({"model": (source := tied()).state_dict()}, tmp_path / "a.pt")
    loaded = load_state(tied(), tmp_path / "a.pt")
    torch.testing.assert_close(loaded.state_dict(), source.state_dict())
    assert loaded[0].weight is loaded[1].weight


def test_shards_and_folders(tmp_path):
    state = prefixed("")
    files = {name: f"pytorch_model-0000{1 + (name > '1')}-of-00002.bin" for name in state}
    for file in files.values():
        torch.save({name: x for name, x in state.items() if files[name] == file}, tmp_path / file)
    (index := tmp_path / "pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": files})
    )
    for path in tmp_path, index, tmp_path / file:
        assert_read(path)
    (folder := tmp_path / "whole").mkdir()
    torch.save(state, folder / "pytorch_model.bin")
    torch.save(argparse.Namespace(), folder / "training_args.bin")
    assert_read(folder)


def test_what_was_read_stays_when_the_file_is_written_again(tmp_path):
    torch.save(prefixed(""), path := tmp_path / "last.pt")
    tree, module = runs.load_weights(path), load_state(net(), path)
    torch.save(prefixed("", 2), path)
    np.testing.assert_array_equal(tree["0"]["bias"], prefixed("")["0.bias"])
    torch.testing.assert_close(module.state_dict(), net(1).state_dict())


def test_the_flags_read_a_checkpoint(tmp_path):
    torch.save(lightning(prefixed("model.")), trained := tmp_path / "a.ckpt")
    torch.save(prefixed("", 2), initial := tmp_path / "b.pt")
    flags = NetworkFlags(params=str(trained), init_params=str(initial), mlp="relu")
    for model in None, net():
        network = load_network(flags, X[:2], None, model)
        for params, seed in (network.params, 1), (network.init_params, 2):
            expected = net(seed)(torch.tensor(X)).detach()
            np.testing.assert_allclose(network.apply_fn(params, X), expected, atol=1e-6)


@pytest.mark.parametrize("how", ["zip", "legacy", "pickle"])
def test_no_code_of_a_file_runs(tmp_path, monkeypatch, how):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path, content = tmp_path / "a.pt", {"model": prefixed(""), "hook": Trap()}
    torch.save(content, path, _use_new_zipfile_serialization=how == "zip")
    if how == "pickle":
        path.write_bytes(pickle.dumps(content))
    for read in runs.load_weights, lambda path: load_state(net(), path):
        with pytest.raises(InputError, match=r"a\.pt"):
            read(path)
    assert not (tmp_path / "ran").exists()


def test_an_old_pytorch_and_a_damaged_file_are_refused(tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"] == ["torch>={}.{}".format(*torch_files.OLDEST)]
    torch.save(prefixed(""), path := tmp_path / "a.pt")
    content, bias = path.read_bytes(), prefixed("")["0.bias"].numpy().tobytes()
    for damaged in content[:-200], content.replace(bias, bias[::-1]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="cut short, damaged"):
            runs.load_weights(path)
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    with pytest.raises(InputError, match="too old"):
        runs.load_weights(path)


@pytest.mark.parametrize("name", ["flax_model.bin", "last.ckpt"])
def test_flaxs_file_may_have_the_same_ending(tmp_path, name):
    (tmp_path / name).write_bytes(serialization.msgpack_serialize({"w": X}))
    np.testing.assert_array_equal(runs.load_weights(tmp_path / name)["w"], X)


@pytest.mark.whole
@pytest.mark.parametrize("kind", ["objects", "module", "class of a script", "TorchScript"])
def test_the_line_in_a_refusal_converts_the_file(tmp_path, monkeypatch, kind):
    path, blank = tmp_path / "it's best.pt", net()
    if kind == "objects":
        objects = {"args": argparse.Namespace(lr=1), "top": np.float64(1), "ids": np.arange(2)}
        torch.save(beside_training(model=prefixed(""), **objects), path)
    elif kind == "TorchScript":
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(net(1), torch.tensor(X)).save(path)
    elif kind == "module":
        torch.save({"model": net(1)}, path)
    else:
        source = "import torch\nclass Net(torch.nn.Sequential):\n    def forward(self, x): ..."
        (script := tmp_path / "net.py").write_text(source)
        blank = runpy.run_path(str(script))["Net"](*blank)
        saved = runpy.run_path(str(script), run_name="__main__")["Net"]
        monkeypatch.setattr(sys.modules["__main__"], "Net", saved, raising=False)
        torch.save(saved(*net(1)), path)
    with pytest.raises(InputError, match="runs the file's code") as refusal:
        load_state(blank, path)
    line = "python -c" + str(refusal.value).partition("python -c")[2]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    subprocess.run(line, shell=True, check=True)
    assert_read(tmp_path / "it's best_weights.pt")


def test_pytorch_predicts_the_same_with_an_imported_tree():
    torch.manual_seed(0)
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)
    layers[2].weight = layers[0].weight
    nn.utils.parametrizations.weight_norm(layers[4])
    module = nn.DataParallel(nn.Sequential(*layers)).cpu().eval()
    apply_fn, params = networks.from_torch(module, X)
    moved = jax.tree.map(
        lambda x: x + np.linspace(0, 1, x.size, dtype="f").reshape(x.shape), params
    )
    part = {"params/0.weight": moved["params"]["0.weight"]}
    mixed = params | {"params": params["params"] | {"0.weight": part["params/0.weight"]}}
    states = [state_dict_of(module, tree) for tree in (moved, part)]
    for state, tree in zip(states, (moved, mixed), strict=True):
        module.load_state_dict(state)
        found = module.module(torch.tensor(X)).detach()
        np.testing.assert_allclose(found, apply_fn(tree, X), rtol=1e-4, atol=1e-5)
    with pytest.raises(InputError, match="has no 'head'"):
        state_dict_of(module, {"params": {"head": X}})


def test_layers_beside_the_modules_own_are_named(tmp_path, caplog):
    torch.save(lightning(prefixed("model.")), path := tmp_path / "a.pt")
    load_state(net(), path)
    assert not caplog.text
    torch.save({"model": prefixed("backbone.") | {"head.weight": torch.ones(2, 3)}}, path)
    torch.testing.assert_close(load_state(net(), path).state_dict(), net(1).state_dict())
    assert "from 'model/backbone'" in caplog.text
    assert "'model/head.weight'" in caplog.text
