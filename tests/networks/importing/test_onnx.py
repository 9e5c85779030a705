"""`from_onnx` on small graphs, against ONNX Runtime."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from uc_jax import InputError, networks
from uc_jax._jax import jit
from uc_jax.networks.importing import onnx_operations

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def save(tmp_path):
    """Writes a graph in ONNX's text format, with these initializers."""

    def save(graph, arrays=(), opset=18, name="net.onnx", **options):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> net '
        model = onnx.parser.parse_model(header + graph)
        for key, array in dict(arrays).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), key))
        onnx.save(model, tmp_path / name, **options)
        return tmp_path / name

    return save


def assert_matches(apply_fn, params, path, **x):
    expected = runtime.InferenceSession(path).run(None, x)[-1]
    np.testing.assert_allclose(jit()(apply_fn)(params, x), expected, rtol=1e-4, atol=1e-5)


MAPPING = "coordinate_transformation_mode"
CNN = """(float[{0},2,6,6] x) => (float[{0},3] y) {{
    [stem] c = Conv<pads=[1,0,1,2]>(x, kernel)
    n = BatchNormalization(c, scale, shift, mean, var)
    r = Relu(n)
    p = GlobalAveragePool(r)
    f = Reshape(p, shape)
    h = Mul(f, half)
    [head] g = Gemm<transB=1>(h, weight, bias)
    y = Softmax(g)
}}"""
WEIGHTS = {
    "kernel": normal(4, 2, 3, 3), "scale": normal(4), "shift": normal(5)[1:],
    "weight": normal(3, 4), "bias": normal(3),
}  # fmt: skip
STATISTICS = {"mean": normal(6)[2:], "var": 1 + normal(4) ** 2}
ARRAYS = WEIGHTS | STATISTICS | {"half": np.float32([0.5]), "shape": [-1, 4]}


@pytest.mark.parametrize("batch", ["N", 1, 3])
def test_any_batch_size_works_whatever_the_file_fixes(save, batch):
    external = {"save_as_external_data": True, "location": "net.data", "size_threshold": 100}
    shape = {"shape": [0 if batch == "N" else batch, 4]}
    path = save(CNN.format(batch), ARRAYS | shape, **external)
    assert path.with_suffix(".data").exists()
    apply_fn, params = networks.from_onnx(path)
    np.testing.assert_equal(jax.device_get(params), {"params": WEIGHTS, "batch_stats": STATISTICS})
    x = normal(5, 2, 6, 6)
    assert_matches(apply_fn, params, save(CNN.format("N"), ARRAYS, name="open.onnx"), x=x)
    equations = jax.make_jaxpr(apply_fn)(params, x).eqns
    found = {(str(x.source_info.name_stack), x.primitive.name) for x in equations}
    assert found >= {("stem", "conv_general_dilated"), ("head", "dot_general")}


@pytest.mark.parametrize("batch", [1, 4])
def test_a_batch_size_that_is_merged_into_another_axis(save, batch):
    graph = f"""(float[{batch},2,3] x) => (float[{batch},3] y) {{
        t = Transpose<perm=[1,0,2]>(x)
        merged = Reshape(t, rows)
        product = MatMul(merged, w)
        apart = Reshape(product, parts)
        y = ReduceMax<keepdims=0>(apart, first)
    }}"""
    w, x = normal(3, 3), normal(7, 2, 3)
    arrays = {"w": w, "rows": [2 * batch, 3], "parts": [2, batch, 3], "first": [0]}
    apply_fn, params = networks.from_onnx(save(graph, arrays))
    np.testing.assert_allclose(jit()(apply_fn)(params, x), (x @ w).max(1), rtol=1e-5)


def test_tokens_and_a_mask_of_any_length_with_shape_arithmetic(save):
    graph = """(int64[N,T] tokens, int64[N,T] mask) => (float[N,T,4] hidden, float[N,1] logits) {
        hidden = Gather(table, tokens)
        shape = Shape(mask)
        one = Constant<value_ints=[1]>()
        column = Concat<axis=0>(shape, one)
        reshaped = Reshape(mask, column)
        kept = Cast<to=1>(reshaped)
        masked = Mul(hidden, kept)
        pooled = ReduceMean<keepdims=0>(masked, one)
        product = MatMul(pooled, w)
        logits = Add(product, b)
    }"""
    path = save(graph, {"table": normal(9, 4), "w": normal(4, 1), "b": normal(1)})
    apply_fn, params = networks.from_onnx(path)
    assert jax.tree.map(np.shape, params) == {"params": {"table": (9, 4), "w": (4, 1), "b": (1,)}}
    tokens = np.arange(20).reshape(4, 5) % 9
    assert_matches(apply_fn, params, path, tokens=tokens, mask=tokens % 2)
    with pytest.raises(InputError, match="inputs are 'tokens', 'mask': give a dict or a tuple"):
        networks.from_onnx(path, tokens)
    with pytest.raises(InputError, match=r"ONNX Runtime cannot run .* on the example"):
        networks.from_onnx(path, (tokens + 9, tokens))


def test_equal_vectors_that_an_exporter_merged_are_told_apart(save):
    graph = """(float[N,3] x) => (float[N,3] y) {
        mean = Identity(zeros)
        y = BatchNormalization(x, ones, zeros, mean, ones)
    }"""
    ones = np.ones(3, np.float32)
    apply_fn, params = networks.from_onnx(save(graph, {"ones": ones, "zeros": 0 * ones}))
    assert set(params["batch_stats"]) == {"mean", "ones"}
    params["params"] = {"ones": 4 * ones, "zeros": ones}
    np.testing.assert_allclose(jit()(apply_fn)(params, ones[None]), 5, rtol=1e-4)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (11, "y = Softmax(x)"),
        (11, "p = GlobalMaxPool(x) s = Squeeze(p) y = Unsqueeze<axes=[2,3]>(s)"),
        (9, "s = Slice<starts=[1], ends=[-1], axes=[2]>(x) y = Clip<min=-0.5>(s)"),
        (9, "p = Pad<pads=[0,0,1,0,0,0,0,2], value=2.0>(x) y = ReduceSum<axes=[1]>(p)"),
        (18, 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2], group=2>(x, w)'),
        (18, 'y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2,3], strides=[2,2]>(x)'),
        (18, "a, y = Split<axis=2, num_outputs=2>(x)"),
        (18, "s = Sign(x) i = ArgMax<axis=2, select_last_index=1>(s) y = Cast<to=1>(i)"),
        (9, "y = Pad<pads=[0,0,-7,2,0,0,4,-5], value=2.0>(x)"),
        (18, "y = LRN<size=3, alpha=0.7, beta=0.6, bias=2.0>(x)"),
        (18, 'y = ConvTranspose<auto_pad="SAME_UPPER", strides=[3,2]>(x, t)'),
        (18, 'y = ConvTranspose<auto_pad="SAME_LOWER", strides=[1,2], group=2>(x, t)'),
        (18, "y = ConvTranspose<output_shape=[9,8], strides=[2,2]>(x, t)"),
        (18, "y = GroupNormalization<num_groups=2>(x, g, g)"),
        (9, 'y = Upsample<mode="linear">(x, up)'),
        (10, "y = Resize(x, scales)"),
        (13, "y = Resize(x, , scales)"),
        (13, 'y = Resize<mode="linear">(x, , scales)'),
        (13, 'y = Resize<mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5>(x, , scales)'),
        (13, f'y = Resize<{MAPPING}="asymmetric", nearest_mode="floor">(x, , scales)'),
        (18, f'y = Resize<mode="linear", {MAPPING}="align_corners", axes=[2,3]>(x, , , sizes)'),
        (18, 'y = Resize<mode="linear", antialias=1, axes=[2,3]>(x, , , sizes)'),
        (18, 'y = Resize<keep_aspect_ratio_policy="not_smaller", axes=[2,3]>(x, , , sizes)'),
        (19, f'y = Resize<mode="cubic", {MAPPING}="half_pixel_symmetric">(x, , scales)'),
        (21, "y = GroupNormalization<num_groups=2>(x, v, v)"),
        (23, "y = RMSNormalization<axis=-1>(x, v)"),
        (23, "y = Attention<is_causal=1>(x, x, x)"),
    ],
)
def test_operators_of_old_and_new_opsets(save, opset, nodes):
    arrays = {"w": normal(2, 2, 2, 3), "v": normal(4), "t": normal(4, 2, 2, 3), "g": normal(2)}
    arrays |= {"up": np.float32([1, 1, 2, 1.5]), "scales": np.float32([1, 1, 1.7, 0.6])}
    arrays |= {"sizes": [3, 7]}
    path = save(f"(float[N,4,5,4] x) => (float[N,?,?,?] y) {{ {nodes} }}", arrays, opset)
    assert_matches(*networks.from_onnx(path), path, x=normal(3, 4, 5, 4))


def test_an_opset_before_7(save):
    graph = "(float[2,4] x) => (float[2,3] y) { y = Gemm<broadcast=1, transB=1>(x, weight, bias) }"
    apply_fn, params = networks.from_onnx(save(graph, WEIGHTS, opset=6))
    x = normal(5, 4)
    expected = x @ WEIGHTS["weight"].T + WEIGHTS["bias"]
    np.testing.assert_allclose(apply_fn(params, x), expected, rtol=1e-5)


@pytest.mark.whole
def test_squeezenet_with_logits_of_1e10_under_a_users_own_jit(tmp_path):
    whole = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    model, x = onnx.load(whole), abs(normal(1, 3, 224, 224))
    model.graph.output[0].name = model.graph.node.pop().input[0]
    onnx.save(model, cut := tmp_path / "cut.onnx")
    # The tests' faster compiler has neither the faulty fusions nor fused multiply-adds.
    options = {"xla_backend_optimization_level": 3}
    for path in cut, whole:
        apply_fn, params = networks.from_onnx(path)
        (expected,) = runtime.InferenceSession(path).run(None, {"data_0": x})
        found = jax.jit(apply_fn, compiler_options=options)(params, x)
        np.testing.assert_allclose(found, expected, rtol=1e-4)


SCALED = "(float[N,4] x) => (float[N,4] y) {{ h = MatMul(x, w) {} }}"
ATTENDING = "t = Transpose(w) s = Mul(h, {}) a = Softmax(s) y = MatMul(a, t)"


@pytest.mark.parametrize(
    ("nodes", "value", "learnt"),
    [
        ("y = Div(h, own)", 1.3712345, True),
        ("y = Div(h, own)", 2.5, True),
        ("y = Mul(h, own)", -1, True),
        ("e = Exp(own) y = Mul(h, e)", 2, True),
        ("y = Div(h, val_3)", 1.3712345, True),
        ("c = Constant<value_float=1.3712345>() y = Mul(h, c)", 0, True),
        ("y = Gemm<alpha=1.3712345>(h, w)", 0, True),
        ("y = Div(h, val_3)", 2.5, False),
        ("y = Mul(h, own)", 0.5, False),
        ("y = Pow(h, own)", 3, False),
        ("a = Abs(h) s = Add(a, own) y = Sqrt(s)", 1e-5, False),
        (ATTENDING.format("own"), 24**-0.5, False),
        (ATTENDING.format("val_3"), 8**-0.25, False),
    ],
)
def test_single_numbers_that_may_have_been_learnt_are_listed(save, nodes, value, learnt):
    arrays = {"w": normal(4, 4), "own": np.float32(value), "val_3": np.float32(value)}
    apply_fn, params = networks.from_onnx(save(SCALED.format(nodes), arrays))
    assert len(apply_fn.source.learnt) == learnt
    if "alpha" not in nodes:
        assert len(jax.make_jaxpr(apply_fn)(params, normal(2, 4)).consts) == learnt


@pytest.mark.parametrize(
    ("outputs", "nodes", "message"),
    [
        ("y", "[a] h = Hardmax(x) [b] y = own.Relu(h)", "Hardmax (at a), own.Relu (at b)"),
        ("y z", "y = Relu(x) z = Neg(x)", "outputs are 'y', 'z', and it is not clear"),
        ("y", "y = Softmax<axis=0>(x)", "depends on the rest of its batch"),
        ("y", "t = Constant<value=bool {1}>() y = Dropout(x, , t)", "exported in training mode"),
        ("y", "h = Constant<value=float16 {1}>() y = Relu(x)", "export it in float32"),
    ],
)
def test_what_cannot_be_imported_is_refused(save, outputs, nodes, message):
    outputs = ", ".join(f"float[N,3] {name}" for name in outputs.split())
    with pytest.raises(InputError, match=re.escape(message)):
        networks.from_onnx(save(f"(float[N,3] x) => ({outputs}) {{ {nodes} }}"))


def test_a_wrong_translation_is_refused(save, monkeypatch):
    monkeypatch.setitem(onnx_operations.OPERATIONS, "Relu", lambda x: 1.001 * x)
    with pytest.raises(InputError, match=r"differ from the source's by 1\.0e-03"):
        networks.from_onnx(save("(float[1,3] x) => (float[1,3] y) { y = Relu(x) }"))


def test_files_that_are_missing_or_not_onnx(save, tmp_path):
    save(CNN.format("N"), ARRAYS, save_as_external_data=True, location="data", size_threshold=100)
    (tmp_path / "data").unlink()
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "text.onnx").write_text("not a model")
    for name in "net.onnx", "empty.onnx", "text.onnx", "absent.onnx":
        with pytest.raises(InputError, match=f"{name} (cannot be read as|holds no) ONNX"):
            networks.from_onnx(tmp_path / name)
