"""Counts and norms of the weights that a model trains and uses."""

import copy
import warnings

import flax.linen
import jax
import numpy as np
import pytest

from uc_jax import bounds, networks
from uc_jax.runs.trained import NetworkFlags, load_network

torch = pytest.importorskip("torch")
nn = torch.nn
X = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
ROWS = ["parameter_count", "parameter_norm", "parameter_distance"]


def report(model, params, initial=None, x=X):
    return bounds.report(model, params, x, X[:, 0] > 0, initial, measures=ROWS)


def length(arrays):
    return np.sqrt(sum(np.sum(np.float64(x) ** 2) for x in arrays))


class Upper(nn.Module):
    def forward(self, weight):
        return weight.triu()


def parametrised(seed):
    from torch.nn.utils import parametrizations, parametrize, prune

    torch.manual_seed(seed)
    layers = [nn.Linear(4, 4) for _ in range(4)] + [nn.Linear(4, 6), nn.BatchNorm1d(6)]
    prune.l1_unstructured(prune.l1_unstructured(layers[0], "weight", 0.5), "bias", 0.5)
    parametrizations.weight_norm(layers[1]).parametrizations.weight.original0.data *= 3
    parametrizations.spectral_norm(layers[2])
    parametrize.register_parametrization(layers[3], "weight", Upper())
    parametrizations.orthogonal(layers[4])
    layers[5].running_var.fill_(9)
    module = nn.Sequential(*layers).eval()
    return module, [x.detach().numpy() for layer in layers for x in (layer.weight, layer.bias)]


def test_norms_are_of_the_weights_that_pytorch_uses():
    (module, used), (initial, start) = parametrised(0), parametrised(1)
    found = report(module, None, initial)
    assert found["parameter_count"].value == sum(x.numel() for x in module.parameters())
    assert found["parameter_norm"].value == pytest.approx(length(used), rel=1e-5)
    moves = map(np.subtract, used, start)
    assert found["parameter_distance"].value == pytest.approx(length(moves), rel=1e-5)


def test_the_distance_of_a_pruned_layer_from_its_weights_before_pruning(tmp_path):
    from safetensors.torch import save_model
    from torch.nn.utils import prune

    initial = nn.Linear(4, 2)
    module = prune.l1_unstructured(copy.deepcopy(initial), "weight", 0.5)
    expected = length([(module.weight - initial.weight).detach().numpy()])
    save_model(initial, tmp_path / "initial.safetensors")
    for start in initial, networks.importing.load_state(module, tmp_path / "initial.safetensors"):
        assert report(module, None, start)["parameter_distance"].value == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["cayley", "matrix_exp"])
def test_an_orthogonal_kernel_has_the_norm_of_the_identity(kind):
    module = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4, bias=False), orthogonal_map=kind)
    assert report(module, None)["parameter_norm"].value == pytest.approx(2, rel=1e-5)


def test_flaxs_weight_norm():
    model = flax.linen.WeightNorm(flax.linen.Dense(3))
    params = jax.tree.map(lambda x: 2 * x, model.init(jax.random.key(0), X))
    with jax.numpy_rank_promotion("allow"):
        # Three columns of length 2, and no bias.
        assert report(model, params)["parameter_norm"].value == pytest.approx(12**0.5, rel=1e-5)


def test_the_trained_weights_are_counted_beside_the_frozen_ones():
    module = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2))
    module[0].requires_grad_(False)
    row = report(module, None)["parameter_count"]
    assert (row.value, row.note.partition(",")[0]) == (37, "12 are trained")
    assert "frozen" not in report(module.requires_grad_(False), None)["parameter_count"].note

    def lora(p, x):
        return x @ p["w"] + x @ p["a"] @ p["b"]

    initial = {"w": X[:4, :2], "a": X[:4, :1], "b": 0 * X[:1, :2]}
    params = initial | {"a": X[4:8, :1], "b": X[:1, :2]}
    assert report(lora, params, initial)["parameter_count"].note.startswith("6 are trained")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9, bias=False)
        self.norms = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.norms(self.table(tokens))).mean(1)


@pytest.mark.whole
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_that_merged_equal_arrays_and_stored_tied_ones_twice(tmp_path, dynamo):
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    module, tokens = Tied().eval(), np.random.default_rng(0).integers(9, size=(20, 5))
    with warnings.catch_warnings(action="ignore"):
        example = (torch.tensor(tokens[:2]),)
        torch.onnx.export(copy.deepcopy(module), example, tmp_path / "a.onnx", dynamo=dynamo)
    found = report(*networks.from_onnx(tmp_path / "a.onnx"), x=tokens)
    weights = [x.detach().numpy() for x in module.parameters()]
    assert found["parameter_count"].value == sum(x.size for x in weights)
    assert found["parameter_norm"].value == pytest.approx(length(weights), rel=1e-5)


def test_initial_weights_from_an_export_that_merged_and_dropped_arrays(tmp_path):
    onnx = pytest.importorskip("onnx")

    def save(name, nodes, **arrays):
        header = '<ir_version: 10, opset_import: ["": 18]> net (float[N,4] x) => (float[N,4] y)'
        model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays.values(), arrays))
        onnx.save(model, tmp_path / name)
        return str(tmp_path / name)

    a, b, bias, start = X[:4], X[4:8], X[8], X[9:13]
    trained = save("a.onnx", "h = Gemm(x, a, bias) y = MatMul(h, b)", a=a, b=b, bias=bias)
    initial = save("b.onnx", "c = Identity(b) h = Gemm(x, b) y = MatMul(h, c)", b=start)
    network = load_network(NetworkFlags(model=trained, init_params=initial), X[:2])
    found = report(*network[:3])["parameter_distance"].value
    assert found == pytest.approx(length([a - start, b - start, bias]))
