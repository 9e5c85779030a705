"""An imported model is compared with its source on the user's points, on every route."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from uc_jax import InputError, bounds, networks
from uc_jax.measures import Context
from uc_jax.runs.trained import NetworkFlags, load_own_network

torch = pytest.importorskip("torch")
nn = torch.nn
DIFFERS = "outputs differ from the source's"
OFFSETS = np.random.default_rng(0).normal(0, 50, (300, 1))


def threshold(at):
    """Two logits, x and `at`, in double precision."""
    layer = nn.Linear(1, 2).double()
    state = {"weight": [[0.0], [1.0]], "bias": [at, 0.0]}
    layer.load_state_dict({k: torch.tensor(x, dtype=torch.float64) for k, x in state.items()})
    return layer


class Hashing(nn.Module):
    def __init__(self, mix=lambda a, b: a * b * 1000003 // 7):
        super().__init__()
        self.table, self.mix = nn.Embedding(97, 2), mix

    def forward(self, ids):
        return self.table(self.mix(ids[:, 0], ids[:, 1]) % 97)


def error_of(*model, x, y, **more):
    return bounds.report(*model, x, y, measures=["train_error"], **more)["train_error"].value


def test_a_model_that_needs_doubles_is_refused_on_each_route():
    x, y = 1.7e9 + OFFSETS, OFFSETS[:, 0] > 0
    apply_fn, params = networks.from_torch(threshold(1.7e9), np.ones((1, 1)))
    blank = nn.Linear(1, 2).double(), threshold(1.7e9).state_dict()
    for model in (apply_fn, params), (jax.jit(apply_fn), params), (threshold(1.7e9), None), blank:
        with pytest.raises(InputError, match=DIFFERS):
            error_of(*model, x=x, y=y)
    with pytest.raises(InputError, match=DIFFERS):
        apply_fn(params, x)
    # A table is in float32 once it is read.
    with pytest.raises(InputError, match=DIFFERS):
        error_of(apply_fn, params, x=np.float32(x), y=y)


def test_an_ordinary_double_model_is_taken():
    for x in 3 + OFFSETS, np.float32(3 + OFFSETS):
        assert error_of(threshold(3.0), None, x=x, y=OFFSETS[:, 0] > 0) == 0


def test_a_float32_module_that_rejects_doubles_is_given_floats():
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x[..., None])[0][:, -1]

    module = Recurrent(1, 2, batch_first=True)
    y = module(torch.tensor(np.float32(OFFSETS / 50))).argmax(1).numpy()
    assert error_of(module, None, x=OFFSETS / 50, y=y) == 0


@pytest.mark.whole
def test_the_command_refuses_a_table_that_needs_doubles(tmp_path):
    torch_file = pytest.importorskip("safetensors.torch")
    torch_file.save_model(threshold(1.7e9), tmp_path / "w.safetensors")
    (tmp_path / "net.py").write_text("import torch\nnet = torch.nn.Linear(1, 2).double()")
    rows = np.hstack([1.7e9 + 5 * OFFSETS, OFFSETS > 0])
    np.savetxt(tmp_path / "a.csv", rows, ["%.3f", "%d"], ",", header="level,label", comments="")
    flags = ["--model=net.py:net", "--params=w.safetensors", "--data=a.csv", "--out=out"]
    command = [sys.executable, "-m", "uc_jax", "bounds", *flags, "--keep_columns=level"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode
    assert DIFFERS in done.stderr


def test_one_overflow_among_many_points_is_found():
    torch.manual_seed(0)
    module, ids = Hashing(), np.random.default_rng(0).integers(40, size=(20_000, 2))
    # These have the largest entries, and do not overflow.
    ids[:50] = 2000, 1
    model = networks.from_torch(module, ids[:2])
    y = module(torch.tensor(ids)).argmax(1).numpy()
    assert error_of(*model, x=ids, y=y, natural_repeats=True) == 0
    rare = ids.copy()
    rare[12_345] = 60, 60
    with pytest.raises(InputError, match=f"{DIFFERS} .* point 12345 of x:"):
        Context(*model, rare, y)
    with pytest.raises(InputError, match="point 12345 of x_test:"):
        Context(*model, ids, y, x_test=rare, y_test=y)
    with pytest.raises(InputError, match="point 5:"):
        model[0](model[1], rare[12_340:12_350])


@pytest.mark.parametrize(
    "mix",
    [
        lambda a, b: a * 1000003 + b,
        lambda a, b: (a * b * 31 - b * 2654435761) % (2**31 - 1) * 1000003 % 100_003,
    ],
)
def test_a_polynomial_hash_is_exact_past_32_bits(mix):
    module, ids = Hashing(mix), np.random.default_rng(0).integers(-(10**6), 10**6, size=(200, 2))
    apply_fn, params = networks.from_torch(module, ids[:2] % 9)
    np.testing.assert_array_equal(
        jax.jit(apply_fn)(params, ids), module(torch.tensor(ids)).detach()
    )


def test_an_onnx_file_in_doubles_with_several_inputs(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 10, opset_import: ["": 18]>
        net (double[N,1] start, double[N,1] end) => (double[N,1] y) <double[1,1] w = {2.0}> {
            length = Sub(end, start)
            y = MatMul(length, w)
        }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    model, y = networks.from_onnx(path), OFFSETS[:, 0] > 0
    own = load_own_network(
        NetworkFlags(model=str(path)), {"start": OFFSETS[:2], "end": OFFSETS[:2]}
    )
    path.unlink()
    assert error_of(*model, x={"start": 2 * OFFSETS, "end": 3 * OFFSETS}, y=y) == 0
    for each in model, own:
        with pytest.raises(InputError, match=DIFFERS):
            error_of(*each, x={"start": 1.7e9 + 0 * OFFSETS, "end": 1.7e9 + OFFSETS}, y=y)
