"""`freeze`: which weights are picked, where the model is cut, and what the prior's mean is."""

import copy
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from uc_jax import InputError
from uc_jax.data.inputs import as_inputs
from uc_jax.data.several import Packed
from uc_jax.pac_bayes import Settings, frozen_layers
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.trainable import freeze, patterns_of

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(16, 5)).astype(np.float32)
DEFAULTS = {"steps": 5000, "prior_steps": 6000, "batch_size": 256, "draws": 10**6}
pytestmark = pytest.mark.usefixtures("numpy_semantics")


def frozen(model, patterns, params=None, x=X, *, key=KEY, points=16, **options):
    x = as_inputs("x", Packed("x", x) if isinstance(x, dict) else x)
    return freeze(
        key, model, params, x, patterns_of(patterns), points=points, pretrained=True, **options
    )


def outputs(found, x=X, params=None):
    x = as_inputs("x", Packed("x", x) if isinstance(x, dict) else x)
    return np.asarray(found.apply_fn(params or found.params, found.features(x)))


def layers(*widths):
    generator, names = np.random.default_rng(1), ["body", "pre_classifier", "classifier"]
    return {
        name: {"w": np.float32(generator.normal(size=shape)), "b": np.ones(shape[1], np.float32)}
        for name, shape in zip(names, itertools.pairwise(widths), strict=True)
    }


def network(p, x, xp=jnp):
    for name in "body", "pre_classifier":
        x = xp.tanh(x @ p[name]["w"] + p[name]["b"])
    return x @ p["classifier"]["w"] + p["classifier"]["b"]


@pytest.mark.parametrize(
    ("patterns", "names", "width"),
    [
        ("classifier.*", ["classifier/b", "classifier/w"], 6),
        ("*/b", ["body/b", "classifier/b", "pre_classifier/b"], 7),
        (["pre_classifier/w", "classifier/b"], ["classifier/b", "pre_classifier/w"], 7),
        ("body/w, body/b", ["body/b", "body/w"], 5),
    ],
)
def test_the_parts_give_the_whole_model_for_any_trainable_weights(patterns, names, width):
    params = layers(5, 7, 6, 3)
    found = frozen(network, patterns, params)
    assert sorted(found.params) == names
    assert found.features(X).shape == (16, width)
    moved = {name: np.asarray(x) + 0.3 for name, x in found.params.items()}
    for name, array in moved.items():
        params[name[:-2]][name[-1]] = array
    np.testing.assert_allclose(outputs(found, X, moved), network(params, X * 1.0, np), atol=1e-4)


def a_model_of(kind, folder):
    if kind == "nnx":
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(5, 7, rngs=rngs), nnx.relu, nnx.Linear(7, 3, rngs=rngs))
        return model, None, "layers/2/*", model(X)
    if kind == "equinox":
        model = pytest.importorskip("equinox").nn.MLP(5, 3, 7, 1, key=KEY)
        return model, None, "layers.1.*", jax.vmap(model)(X)
    if kind == "linen":
        model = nn.Sequential([nn.Dense(7), nn.relu, nn.Dense(3)])
        return model, (params := model.init(KEY, X)), "layers_2/*", model.apply(params, X)
    if kind == "onnx":
        onnx, weights = pytest.importorskip("onnx"), layers(5, 7, 3, 3)
        arrays = {f"{x}.{part}": w for x in list(weights)[:2] for part, w in weights[x].items()}
        make = onnx.helper
        nodes = [
            make.make_node("Gemm", ["x", "body.w", "body.b"], ["z"]),
            make.make_node("Relu", ["z"], ["h"]),
            make.make_node("Gemm", ["h", "pre_classifier.w", "pre_classifier.b"], ["y"]),
        ]
        ends = (
            [make.make_tensor_value_info(x, 1, ["n", size])] for x, size in [("x", 5), ("y", 3)]
        )
        given = [onnx.numpy_helper.from_array(x, name) for name, x in arrays.items()]
        graph, opsets = make.make_graph(nodes, "mlp", *ends, given), [make.make_opsetid("", 17)]
        onnx.save(make.make_model(graph, opset_imports=opsets, ir_version=8), folder / "m.onnx")
        expected = np.maximum(X @ arrays["body.w"] + 1, 0) @ arrays["pre_classifier.w"] + 1
        return folder / "m.onnx", None, "pre_classifier.*", expected
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(), torch.nn.Linear(7, 3))
    model[0].requires_grad_(False)
    return model, None, "auto", model(torch.tensor(X)).detach()


@pytest.mark.parametrize("kind", ["nnx", "equinox", "linen", "onnx", "torch"])
def test_a_head_is_one_dense_layer_in_every_framework(kind, tmp_path):
    with jax.default_matmul_precision("highest"):
        model, params, patterns, expected = a_model_of(kind, tmp_path)
    found = frozen(model, patterns, params)
    np.testing.assert_allclose(outputs(found), expected, atol=1e-4)
    tail = RandomisedNetwork(found.apply_fn, found.params, found.features(X), ())
    assert found.rotates
    assert tail.is_first(tail.head())
    assert not tail.drawn
    assert found.limits(DEFAULTS) == DEFAULTS


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("classifier", "matches no weight's whole name.*'classifier/w'"),
        ("classifier/*,head/*", r"lists 'head/\*'"),
        ("auto", "requires_grad, which this model lacks"),
        ("unused", "do not depend on 'unused'"),
        ("bn/running_mean", "matches no weight"),
        (",", "must be 'auto', or patterns"),
        ([1], "must be 'auto', or patterns"),
    ],
)
def test_patterns_that_pick_nothing_are_refused(patterns, message):
    others = {"unused": np.ones(2, np.float32), "bn": {"running_mean": np.ones(2, np.float32)}}
    with pytest.raises(InputError, match=message):
        frozen(network, patterns, layers(5, 7, 6, 3) | others)


def test_a_model_that_mixes_its_batch_is_refused():
    with pytest.raises(InputError, match="rest of its batch"):
        frozen(lambda p, x: network(p, x - x.mean(axis=0)), "classifier/*", layers(5, 7, 6, 3))


def test_a_cut_that_is_too_large_to_keep_moves_toward_the_input():
    params = layers(5, 800, 6000, 3)
    assert frozen(network, "classifier/*", params).layers.cut.width == 6000
    found = frozen(network, "classifier/*", params, points=10**6)
    assert found.layers.cut.width == 5
    np.testing.assert_allclose(outputs(found), network(params, X * 1.0, np), atol=0.02)
    # Its frozen weights are arguments of a program, and its cost lowers the defaults.
    assert len(str(jax.make_jaxpr(found.apply_fn)(found.params, X).jaxpr)) < 5000
    assert all(x < DEFAULTS[name] for name, x in found.limits(DEFAULTS).items())
    assert any("too large to keep" in note for note in found.notes)


def test_each_distinct_point_is_computed_once():
    found, told = frozen(network, "classifier/*", layers(5, 7, 6, 3)), []
    rows = np.random.default_rng(2).permutation(np.arange(1000) % 16)
    features = found.features(X[rows], lambda *x: told.append(x))
    assert told == [("frozen layers", 16, 16)]
    assert len(np.unique(features, axis=0)) == 16
    np.testing.assert_allclose(features, found.features(X)[rows], atol=1e-6)


def test_an_integer_that_float32_would_round_is_refused():
    table, x = {"w": np.ones((5, 2), np.float32)}, np.array([[1], [2**24 + 1]], np.int32)
    found = frozen(lambda p, x: p["w"].at[x[:, 0]].get(mode="clip"), "w", table, x)
    with pytest.raises(InputError, match="whole number past 16,777,216"):
        found.features(x)


@pytest.mark.parametrize(("uses_mask", "lengths"), [(True, 3), (False, 1)])
def test_short_texts_run_at_short_lengths_unless_padding_counts(uses_mask, lengths, monkeypatch):
    def model(p, x, xp=jnp):
        mask = x["attention_mask"] if uses_mask else 1 + 0 * x["attention_mask"]
        total = (p["words"][x["input_ids"]] * mask[..., None]).sum(axis=1)
        return xp.tanh(total / mask.sum(axis=1, keepdims=True)) @ p["head"]

    monkeypatch.setattr(frozen_layers, "_COMPILATION", 0)
    generator = np.random.default_rng(3)
    params = {"words": generator.normal(size=(9, 4)), "head": generator.normal(size=(4, 2))}
    mask = np.int32(np.arange(40) < np.array([[3], [40], [15], [8], [16], [1]]))
    x = {"input_ids": np.int32(generator.integers(1, 9, mask.shape) * mask), "attention_mask": mask}
    found, told = frozen(model, "head", jax.tree.map(jnp.float32, params), x), []
    features = found.features(as_inputs("x", Packed("x", x)), lambda *x: told.append(x))
    assert len(told) == lengths
    np.testing.assert_allclose(found.apply_fn(found.params, features), model(params, x, np), 1e-4)


@pytest.mark.parametrize(
    ("pattern", "longest", "tokens"),
    [("mix", 16, 16), ("mix", 17, 24), ("mix", 99, 40), ("head", 3, 40)],
)
def test_a_tail_on_every_token_gets_the_least_length_that_cuts_no_text(pattern, longest, tokens):
    def model(p, x, xp=jnp):
        mixed = xp.tanh(p["words"][x["input_ids"]] @ p["mix"])
        return (mixed * x["attention_mask"][..., None]).sum(axis=1) @ p["head"]

    generator = np.random.default_rng(4)
    shapes = {"words": (9, 4), "mix": (4, 4), "head": (4, 2)}
    params = {name: generator.normal(size=shape) for name, shape in shapes.items()}
    mask = np.int32(np.arange(40) < np.array([[3], [15], [8]]))
    x = {"input_ids": np.int32(generator.integers(1, 9, mask.shape)), "attention_mask": mask}
    found = frozen(model, pattern, jax.tree.map(jnp.float32, params), x, longest=lambda: longest)
    assert found.layers.tokens == tokens
    assert found.layers.lengths == [16, 24, 32, 40] * (pattern == "mix")
    cut = {name: part[:, :tokens] for name, part in x.items()}
    np.testing.assert_allclose(outputs(found, cut), model(params, x, np), atol=1e-4)


def test_the_prefix_is_copied_to_the_host_by_stretches_of_batches(monkeypatch):
    monkeypatch.setattr(frozen_layers, "default_batch_size", lambda: 2)
    monkeypatch.setattr(frozen_layers, "_FETCHED_ENTRIES", 8 * 6)
    found, copies = frozen(network, "classifier/*", params := layers(5, 7, 6, 3)), []
    monkeypatch.setattr(jax, "device_get", lambda x: copies.append(len(x)) or x)
    np.testing.assert_allclose(outputs(found, X[:15]), network(params, X[:15], np), atol=1e-4)
    assert copies == [4, 4]


def test_an_adapter_of_nnx_is_drawn_afresh():
    model = nnx.LoRALinear(5, 3, lora_rank=2, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision("highest"):
        expected = model(X)
    model.lora.lora_b[...] += 1
    found = frozen(model, "lora.*")
    np.testing.assert_allclose(outputs(found), expected, atol=1e-5)
    assert not np.allclose(found.params["lora.lora_a"], model.lora.lora_a[...])


def with_adapter(seed=0, **options):
    """A base model, and a copy with an adapter in which every trainable weight has changed."""
    torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        sizes = (5, 6), (6, 6), (6, 3)
        base = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
        config = peft.LoraConfig(r=2, target_modules=["0", "1"], modules_to_save=["2"], **options)
        model = peft.get_peft_model(copy.deepcopy(base), config)
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.data += torch.randn_like(weight) * weight.requires_grad
    return base(torch.tensor(X)).detach().numpy(), model


@pytest.mark.parametrize(("patterns", "dora"), [("auto", True), ("1.lora_*", False)])
@pytest.mark.slow
def test_nothing_that_a_loaded_adapter_holds_enters_the_prior(patterns, dora):
    (expected, model), (_, other) = with_adapter(1, use_dora=dora), with_adapter(2, use_dora=dora)
    first, second = frozen(model, patterns), frozen(other, patterns)
    np.testing.assert_allclose(outputs(first), expected, atol=1e-5)
    np.testing.assert_equal(first.weights(first.params), second.weights(second.params))
    assert first.digest == second.digest
    assert first.is_pretrained
    name = "base_model.model.1.lora_A.default.weight"
    assert not np.allclose(
        first.params[name], frozen(model, patterns, key=jax.random.key(1)).params[name]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"init_lora_weights": "pissa"}, "pissa"), ({"bias": "all"}, "biases"), ({}, "merged")],
)
@pytest.mark.slow
def test_an_adapter_that_changed_its_base_is_refused(options, message):
    _, model = with_adapter(**options)
    if not options:
        model.merge_adapter()
    with pytest.raises(InputError, match=f"cannot be drawn afresh.*{message}"):
        frozen(model, "auto")


@pytest.mark.slow
def test_defaults_follow_a_costly_tail_and_explicit_settings_are_obeyed(problem_of):
    given = KEY, network, layers(5, 2000, 4000, 3), X, np.arange(16) % 3
    problem = problem_of(*given, Settings(pretrained=True), trainable="*/b")
    assert sorted(problem.initial) == ["body/b", "classifier/b", "pre_classifier/b"]
    assert all(getattr(problem.settings, name) < x for name, x in DEFAULTS.items())
    explicit = problem_of(*given, Settings(pretrained=True, **DEFAULTS), trainable="*/b").settings
    assert {name: getattr(explicit, name) for name in DEFAULTS} == DEFAULTS
