"""Reports with no data, against NumPy's SVD in float64."""

import json
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx, serialization
from safetensors.numpy import save_file

from uc_jax import InputError, bounds
from uc_jax.cli import main
from uc_jax.measures import Measure
from uc_jax.measures.spectra import spectrum_of


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def agree(layer, matrix):
    values = np.linalg.svd(np.asarray(matrix).astype(float), compute_uv=False)
    kind = "reshaped_kernel_" * bool(np.isnan(layer.get("spectral", np.nan)))
    np.testing.assert_allclose(layer["singular_values"], values, rtol=1e-5, atol=1e-6 * values[0])
    found = layer[[f"{kind}spectral", f"{kind}frobenius", "stable_rank"]].tolist()
    squares = np.sum(values**2)
    assert found == pytest.approx([values[0], squares**0.5, squares / values[0] ** 2], rel=1e-6)


def layers(params, **options):
    return bounds.report(None, params, **options).layers()


def test_the_fit_is_the_tail_nearest_to_its_own_power_law():
    stats = pytest.importorskip("scipy.stats")
    w = np.random.default_rng(0).standard_t(3, (90, 150))
    values = np.linalg.svd(w, compute_uv=False) ** 2
    fits = []
    for count in range(5, 91):
        tail = values[:count] / values[count - 1]
        slope = count / np.log(tail).sum()
        fits.append((stats.ks_1samp(tail, stats.pareto.cdf, (slope,)).statistic, slope, count))
    distance, slope, count = min(fits)
    found = layers({"w": w}).filter(like="power_law").iloc[0].tolist()
    assert found == pytest.approx([1 + slope, slope / count**0.5, count, distance], rel=1e-8)


def test_small_singular_values_of_float32_weights_are_accurate():
    left, _, right = np.linalg.svd(normal(40, 60), full_matrices=False)
    w = left * np.geomspace(1, 1e-4, 40, dtype=np.float32) @ right
    exact = np.linalg.svd(w.astype(float), compute_uv=False)
    np.testing.assert_allclose(spectrum_of(w).values, exact, rtol=1e-6)


def test_flax_kernels_are_reshaped_as_their_layers_use_them():
    shapes = {
        "Conv_0": ((3, 3, 4, 6), (6,)),
        "Conv_1": ((5, 4, 6), (6,)),
        "query": ((8, 2, 4), (2, 4)),
        "out": ((2, 4, 8), (8,)),
        "Dense_0": ((3, 8, 5), (3, 5)),
    }
    tree = {k: {"kernel": normal(*w), "bias": normal(*b)} for k, (w, b) in shapes.items()}
    tree["LayerNorm_0"] = {"scale": normal(3, 8)}
    frame = layers({"params": tree, "opt_state": {"mu": tree}, "batch_stats": {"v": normal(3, 8)}})
    assert [*frame.index] == [
        "Conv_0",
        "Conv_1",
        "query",
        "out",
        *(f"Dense_0[{i}]" for i in range(3)),
    ]
    for name, rows in {"Conv_0": 36, "Conv_1": 20, "query": 8, "out": 8}.items():
        agree(frame.loc[name], tree[name]["kernel"].reshape(rows, -1))
    agree(frame.loc["Dense_0[2]"], tree["Dense_0"]["kernel"][2])
    assert frame["spectral"].isna().tolist() == [True] * 2 + [False] * 5


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_projections_name_does_not_make_heads_of_a_stack_or_a_convolution(has_bias):
    shapes = {
        "scan/q_proj": ((2, 8, 6), (2, 6)),
        "scan/o_proj": ((2, 6, 8), (2, 8)),
        "scan/key": ((2, 8, 2, 3), (2, 2, 3)),
        "unet/out": ((3, 3, 8, 4), (4,)),
        "attention/query": ((8, 2, 3), (2, 3)),
        "attention/out": ((2, 3, 8), (8,)),
    }
    tree = {f"{k}/kernel": normal(*w) for k, (w, _) in shapes.items()}
    frame = layers(tree | {f"{k}/bias": normal(*b) for k, (_, b) in shapes.items() if has_bias})
    for name, rows in zip(shapes, (8, 6, 8, 72, 8, 6), strict=True):
        kernel, is_stack = tree[f"{name}/kernel"], name.startswith("scan")
        agree(frame.loc[name + "[1]" * is_stack], kernel[1 if is_stack else ()].reshape(rows, -1))
    assert np.isnan(frame.loc["unet/out", "spectral"])


def test_arrays_with_no_spectrum_say_why_and_spoil_no_other():
    arrays = {"good": normal(12, 12), "zero": np.zeros((12, 12)), "one": np.ones((12, 12))}
    arrays |= {"nan": np.full((12, 12), np.nan), "int": np.ones((12, 12), np.int8)}
    report = bounds.report(None, {name: {"kernel": x} for name, x in arrays.items()})
    frame = report.layers()
    agree(frame.loc["good"], arrays["good"])
    assert frame["spectral"][1:].tolist() == pytest.approx([0, 12, np.nan, np.nan], nan_ok=True)
    for name, why in {"zero": "is 0", "one": "fewer than", "nan": "NaN", "int": "int8"}.items():
        assert why in frame.loc[name, "note"]
    assert "NaN" in report.facts["warning"]
    assert np.isnan(report["parameter_norm"].value)
    assert "needs data" in report["vc_certificate"].note
    assert "These need data" in str(report)


def test_a_users_measure_reads_the_weights_or_says_that_it_needs_data():
    w, start = normal(6, 4), normal(6, 4, seed=1)
    largest = Measure("largest", lambda c: max(map(np.max, jax.tree.leaves(c.weights))))
    margin = Measure("margin", lambda c: c.margins.mean())
    wanted = [largest, margin, "parameter_distance", "layer1_distance_spectral"]
    report = bounds.report(None, {"w": w}, init_params={"w": start}, measures=wanted)
    assert report["largest"].value == w.max()
    assert "needs data" in report["margin"].note
    assert report["parameter_distance"].value == pytest.approx(np.linalg.norm(w - start))
    assert report["layer1_distance_spectral"].value == pytest.approx(np.linalg.norm(w - start, 2))
    with pytest.raises(InputError, match=r"shape \(4, 6\) in init_params"):
        layers({"w": w}, init_params={"w": w.T})
    with pytest.raises(InputError, match=r"report\(None, params\)"):
        bounds.report(nn.Dense(3))


def test_an_nnx_modules_layers_come_in_its_own_order():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.stem, self.norm = nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            self.head = nnx.Linear(4, 3, rngs=rngs)

    report = bounds.report(net := Net(nnx.Rngs(0)))
    assert [*report.layers().index] == ["stem", "head"]
    assert report["parameter_count"].value == 39
    agree(report.layers().loc["head"], net.head.kernel[...])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pytorch_module_and_its_checkpoint_give_the_weights_that_it_uses(tmp_path, monkeypatch):
    monkeypatch.setattr("uc_jax.pretrained.files._MAPPED_BYTES", 500)
    torch = pytest.importorskip("torch")
    from torch.nn.utils import parametrizations, prune, weight_norm

    net = torch.nn.ModuleDict({"tokens": torch.nn.Embedding(9, 6), "c": torch.nn.Conv1d(4, 6, 3)})
    net.update({name: torch.nn.Linear(6, 9) for name in ("pruned", "old", "new", "top", "head")})
    net["norm"], net["head"].weight = torch.nn.LayerNorm((4, 6)), net["tokens"].weight
    prune.l1_unstructured(net["pruned"], "weight", 0.5)
    weight_norm(net["old"])
    parametrizations.weight_norm(net["new"])
    parametrizations.spectral_norm(net["top"])
    state = {name: x.clone() for name, x in net.state_dict().items()}
    optimizer = {"state": {0: {"exp_avg": torch.ones(9, 6)}}, "param_groups": []}
    torch.save({"model": net.state_dict(), "optimizer": optimizer}, tmp_path / "net.pt")
    frames = bounds.report(net).layers(), layers(tmp_path / "net.pt")
    assert net.training
    assert all(x.equal(state[name]) for name, x in net.state_dict().items())
    for frame in frames:
        assert [*frame.index] == [*net][:6]
        assert "tied to head" in frame.loc["tokens", "note"]
        for name, layer in frame.iterrows():
            agree(layer, net[name].eval().weight.detach().flatten(1))


def test_shards_are_read_one_array_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("uc_jax.data.formats.arrays.MAX_BYTES", 1000)
    monkeypatch.setattr("uc_jax.measures.spectra._BLOCK", 2**12)
    w, mask = normal(20_000, 32).astype(jnp.bfloat16), np.ones((1, 1, 8, 8), np.float32)
    for i in range(2):
        arrays = {f"h.{j}.weight": w for j in range(i, 12, 2)} | {f"h.{i}.attn.bias": mask}
        save_file(arrays, tmp_path / f"model-0000{i + 1}-of-00002.safetensors")
    tracemalloc.start()
    report = bounds.report(None, tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * w.nbytes
    assert report["parameter_count"].value == 12 * w.size
    assert [*report.layers().index] == [f"h.{j}" for j in range(12)]
    agree(report.layers().iloc[-1], w)


def test_an_onnx_files_layers_have_their_nodes_names(tmp_path):
    onnx, w = pytest.importorskip("onnx"), normal(6, 4)
    node = onnx.helper.make_node("MatMul", ["x", "onnx::MatMul_7"], ["y"], "/net/net.0/MatMul")
    held = [onnx.numpy_helper.from_array(w, "onnx::MatMul_7")]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [], held))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    agree(layers(tmp_path / "m.onnx").loc["net.0"], w)


def test_a_report_with_data_has_the_same_layers():
    params = {"stem": {"kernel": normal(12, 16)}, "head": {"kernel": normal(16, 2)}}

    def network(p, x):
        return jax.nn.relu(x @ p["stem"]["kernel"]) @ p["head"]["kernel"]

    wanted = ["frobenius", "spectral", "stable_rank", "power_law_alpha"]
    report = bounds.report(network, params, normal(8, 12), [0, 1] * 4, measures=wanted)
    frames = (x.drop(columns="note") for x in (report.layers(), layers(params)))
    pd.testing.assert_frame_equal(*frames)


@pytest.mark.whole
@pytest.mark.parametrize("ending", ["safetensors", "npz", "msgpack"])
def test_the_command_writes_the_layers_and_their_figures(tmp_path, ending, capsys):
    for name, seed in ("a", 0), ("b", 1):
        flat, path = {"ema/fc/kernel": normal(12, 20, seed=seed)}, tmp_path / f"{name}.{ending}"
        if ending == "msgpack":
            tree = {"ema": {"fc": {"kernel": flat["ema/fc/kernel"]}}}
            path.write_bytes(serialization.to_bytes(tree))
        else:
            np.savez(path, **flat) if ending == "npz" else save_file(flat, path)
    flags = [f"--params={tmp_path}/a.{ending}", f"--init_params={path}", "--subtree=ema"]
    assert not main(["bounds", *flags, f"--out={tmp_path}/out"])
    moved = np.linalg.norm(normal(12, 20) - normal(12, 20, seed=1))
    frame = pd.read_csv(tmp_path / "out/layers.csv", index_col="layer")
    assert frame.loc["fc", "distance_frobenius"] == pytest.approx(moved)
    assert len(pd.read_csv(tmp_path / "out/spectra.csv")) == 12
    assert "fc" in capsys.readouterr().out
    assert {x.stem for x in tmp_path.glob("out/*.png")} == {"depth", "spectra"}
    assert "needs data" in json.loads((tmp_path / "out/bounds.json").read_text())["headline"]


@pytest.mark.whole
def test_the_command_takes_a_module_or_a_hub_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "from flax import nnx\nnet = nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))"
    (tmp_path / "net.py").write_text(code)
    save_file({"fc.weight": normal(12, 20)}, tmp_path / "model.safetensors")
    for model, name in {"hf:.": "fc", "net.py:net": "layers.0"}.items():
        assert not main(["bounds", f"--model={model}", "--measures=frobenius", "--out=out"])
        assert pd.read_csv("out/layers.csv")["layer"].tolist() == [name]
