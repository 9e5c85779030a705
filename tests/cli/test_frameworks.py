"""`bounds` and `certify` on the files that users of each framework have."""

import json
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax import nnx, serialization

from uc_jax import cli

pytestmark = [pytest.mark.whole, pytest.mark.usefixtures("numpy_semantics")]
GENERATOR = np.random.default_rng(0)
X = np.float32(GENERATOR.normal(size=(1000, 4)))
Y = np.int64(X[:, 0] > 0)
SMALL = "--steps=300", "--draws=20000", "--batch_size=100"
TORCH = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)
        self.norm = torch.nn.BatchNorm1d(4)
    def forward(self, x):
        return self.b(x + self.norm(self.a(x)).relu())
class Text(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 2)
    def forward(self, tokens, mask):
        return (self.table(tokens) * mask[..., None]).sum(1)
"""
NNX = """
from flax import nnx
def build():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.relu,
                          nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
"""
EQUINOX = "import equinox, jax\nmodel = equinox.nn.MLP(4, 2, 4, 1, key=jax.random.key(0))"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("data.npz", x=X[:800], y=Y[:800], x_test=X[800:], y_test=Y[800:])
    for name, source in {"in_torch": TORCH, "in_nnx": NNX, "in_equinox": EQUINOX}.items():
        (tmp_path / f"{name}.py").write_text(source)
    return tmp_path


def bounds(*flags, data="--data=data.npz"):
    assert cli.main(["bounds", data, "--noflatness", "--out=out", *flags]) == 0
    return pd.read_csv("out/bounds.csv").set_index("name")


def certify(model, out, data="--data=data.npz"):
    assert cli.main(["certify", data, f"--model={model}", f"--out={out}", *SMALL]) == 0
    assert cli.main(["certify", data, f"--model={model}", f"--verify={out}"]) == 0
    with np.load(f"{out}/prior.npz") as prior:
        means = {name: prior[name] for name in prior if name.startswith("mean")}
    return json.loads(Path(out, "certificate.json").read_text())["certificate"], means


def test_a_pytorch_module_and_its_onnx_export(folder):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    nets = {name: runpy.run_path("in_torch.py")["Net"]().eval() for name in ("trained", "start")}
    for name, net in nets.items():
        net.norm.running_mean.normal_()
        files.save_model(net, f"{name}.safetensors")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(net, (torch.tensor(X[:1]),), f"{name}.onnx", verbose=False)
    weights = "--params=trained.safetensors", "--init_params=start.safetensors"
    own = bounds("--model=in_torch.py:Net", *weights)
    assert "depth.png" in {path.name for path in (folder / "out").iterdir()}
    assert "'params/b.weight'" in own["note"]["layer2_frobenius"]
    moved = (nets["trained"].b.weight - nets["start"].b.weight).norm().item()
    assert own["value"]["layer2_distance_frobenius"] == pytest.approx(moved, rel=1e-5)
    said = nets["trained"](torch.tensor(X[800:])).argmax(1).numpy()
    assert own["value"]["test_error"] == np.mean(said != Y[800:])
    exported = bounds("--model=trained.onnx", "--init_params=start.onnx")
    same = ["test_error", "log_path_norm_1", "log_lipschitz", "log_sum_distance_spectral"]
    np.testing.assert_allclose(exported["value"][same], own["value"][same], rtol=1e-4)

    # Two sets of weights give one prior, which therefore holds neither.
    (first, prior), (second, other) = (certify(f"{name}.onnx", name) for name in nets)
    assert first == second < 0.45
    np.testing.assert_equal(prior, other)
    found, prior = certify("in_torch.py:Net", "module")
    assert found < 0.45
    assert not prior["mean/batch_stats/norm.running_mean"].any()


def test_tokens_with_a_mask(capsys):
    pytest.importorskip("torch")
    tokens, mask = GENERATOR.integers(4, size=(1000, 9)), GENERATOR.integers(2, size=(1000, 9))
    y = ((tokens < 2) * mask).sum(1) > ((tokens >= 2) * mask).sum(1)
    np.savez("text.npz", **{"x/tokens": tokens, "x/mask": mask}, y=y)
    found = bounds("--model=in_torch.py:Text", data="--data=text.npz")
    assert "embedding 4→2" in found["note"]["layer1_spectral"]
    assert certify("in_torch.py:Text", "text", "--data=text.npz")[0] < 0.45
    for command in "certify", "sweep":
        assert cli.main([command, "--data=text.npz", "--out=no"]) == 2
        said = capsys.readouterr().err.splitlines()[-1]
        assert all(words in said for words in ("several inputs", "tokens", "mask"))


def test_an_onnx_file_with_a_table_that_cannot_be_drawn_afresh_is_not_certified(capsys):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    make = onnx.helper
    nodes = [
        make.make_node("Cast", ["q"], ["w"], to=1),
        make.make_node("Gemm", ["x", "w", "b"], ["z"]),
    ]
    arrays = {"q": np.int8(GENERATOR.integers(-99, 99, (4, 2))), "b": np.ones(2, np.float32)}
    ends = [
        [make.make_tensor_value_info(name, 1, ["n", size])] for name, size in [("x", 4), ("z", 2)]
    ]
    held = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = make.make_graph(nodes, "quantised", *ends, held)
    onnx.save(
        make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 17)]), "q.onnx"
    )
    assert cli.main(["certify", "--data=data.npz", "--model=q.onnx", *SMALL]) == 2
    assert "cannot be drawn afresh" in capsys.readouterr().err


def test_an_nnx_module(folder):
    model = runpy.run_path("in_nnx.py")["build"]()
    model.layers[4].kernel[...] *= 3
    state = nnx.to_pure_dict(nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat)))
    (folder / "w.msgpack").write_bytes(serialization.to_bytes(state))
    own, loaded = (bounds("--model=in_nnx.py:build", *x) for x in ([], ["--params=w.msgpack"]))
    assert loaded["value"]["layer2_spectral"] == pytest.approx(3 * own["value"]["layer2_spectral"])
    assert certify("in_nnx.py:build", "nnx")[0] < 0.45


def test_an_equinox_module():
    equinox = pytest.importorskip("equinox")
    model = runpy.run_path("in_equinox.py")["model"]
    model = equinox.tree_at(lambda x: x.layers[1].weight, model, replace_fn=lambda x: 3 * x)
    equinox.tree_serialise_leaves("w.eqx", model)
    own, loaded = (bounds("--model=in_equinox.py:model", *x) for x in ([], ["--params=w.eqx"]))
    assert loaded["value"]["layer2_spectral"] == pytest.approx(3 * own["value"]["layer2_spectral"])
    assert certify("in_equinox.py:model", "equinox")[0] < 0.45


def test_files_of_logits(capsys):
    np.savez("train.npz", logits=X[:800, :2], labels=Y[:800])
    pd.DataFrame({"no": X[800:, 0], "yes": X[800:, 1], "label": Y[800:]}).to_csv("test.csv")
    assert cli.main(["bounds", "--logits=train.npz", "--test_logits=test.csv", "--out=out"]) == 0
    found, wrong = pd.read_csv("out/bounds.csv").set_index("name")["value"], X[:, :2].argmax(1) != Y
    assert (found["train_error"], found["test_error"]) == (wrong[:800].mean(), wrong[800:].mean())
    assert cli.main(["bounds", "--test_logits=test.csv", "--out=out"]) == 0
    assert pd.read_csv("out/bounds.csv")["value"][0] == found["holdout_certificate"]
    assert cli.main(["bounds", "--logits=train.npz", "--mlp=relu"]) == 2
    assert "--mlp has no meaning" in capsys.readouterr().err
