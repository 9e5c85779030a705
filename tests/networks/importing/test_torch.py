"""`from_torch` and `load_state`, against PyTorch's own outputs."""

import collections
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from uc_jax import InputError, networks
from uc_jax._jax import jit
from uc_jax.networks import importing
from uc_jax.networks.frameworks import by_name
from uc_jax.networks.importing import torch_module, torch_operations

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
nn, F = torch.nn, torch.nn.functional


class Net(nn.Module):
    """`forward(self, *inputs)` and its layers, as a module."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def assert_close(found, expected):
    expected = expected.detach().numpy()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())


def residual(self, x):
    hidden = self.norm(self.conv(x))
    hidden += self.inner[0](hidden.relu())
    return self.head(self.dropout(F.max_pool2d(hidden.relu_(), 2).mean((2, 3))))


@pytest.fixture(scope="module")
def imported():
    """A small ResNet that was left in training mode, and its import from one blank image."""
    torch.manual_seed(0)
    module = Net(
        residual,
        conv=nn.Conv2d(2, 4, 3),
        norm=nn.BatchNorm2d(4),
        inner=nn.Sequential(nn.Conv2d(4, 4, 3, padding=1)),
        dropout=nn.Dropout(),
        head=nn.Linear(4, 3),
    )
    module.norm(3 * torch.randn(5, 4, 2, 2) + 1)
    return module, *networks.from_torch(module, torch.zeros(1, 2, 6, 6))


def test_the_module_is_left_as_it_was(imported):
    module, *_ = imported
    assert all(layer.training for layer in module.modules())
    assert module.norm.num_batches_tracked == 1
    assert torch.backends.mha.get_fastpath_enabled()


def test_params_keep_the_modules_names(imported):
    module, _, params = imported
    assert set(params["params"]) == dict(module.named_parameters()).keys()
    assert set(params["batch_stats"]) == {"norm.running_mean", "norm.running_var"}
    np.testing.assert_array_equal(params["params"]["head.weight"], module.head.weight.detach())


def test_outputs_and_gradients_are_those_of_eval_mode_under_jit_and_vmap(imported):
    module, apply_fn, params = imported
    module, x = torch_module.copied(module).eval(), normal(2, 5, 2, 6, 6)

    def loss(params):
        logits = jax.vmap(apply_fn, (None, 0))(params, x)
        return (logits**2).sum(), logits.reshape(10, 3)

    gradients, logits = jit()(jax.grad(loss, has_aux=True))(params)
    expected = module(torch.tensor(x).flatten(0, 1))
    expected.square().sum().backward()
    assert_close(logits, expected)
    for name, weight in module.named_parameters():
        assert_close(gradients["params"][name], weight.grad)


def test_each_layer_is_one_primitive_under_its_own_name(imported):
    _, apply_fn, params = imported
    equations = jax.make_jaxpr(apply_fn)(params, normal(4, 2, 6, 6)).eqns
    found = {(str(x.source_info.name_stack), x.primitive.name) for x in equations}
    convolutions = {(name, "conv_general_dilated") for name in ("conv", "inner.0")}
    assert found >= convolutions | {("norm", "rsqrt"), ("head", "dot_general")}


def test_inputs_of_another_shape_are_refused(imported):
    _, apply_fn, params = imported
    with pytest.raises(InputError, match=r"shape \(batch, 2, 6, 6\), not \(4, 6, 6, 2\)"):
        apply_fn(params, normal(4, 6, 6, 2))


def test_a_dict_of_tokens_and_a_mask_with_tied_weights_and_constant_buffers():
    def forward(self, tokens, mask):
        hidden = (self.table(tokens) + self.position) * mask[..., None]
        return {"hidden": hidden, "logits": self.head(hidden.sum(1))[:, self.order]}

    module = Net(forward, table=nn.Embedding(7, 4), head=nn.Linear(4, 7, bias=False))
    module.head.weight = module.table.weight
    module.register_buffer("position", torch.randn(5, 4), persistent=False)
    module.register_buffer("order", torch.tensor([3, 1]))
    tokens = torch.randint(7, (6, 5))
    x = {"tokens": tokens, "mask": (tokens > 1).long()}
    apply_fn, params = networks.from_torch(module, x)
    assert jax.tree.map(np.shape, params) == {"params": {"table.weight": (7, 4)}}
    arrays = {name: tensor.numpy() for name, tensor in x.items()}
    assert_close(jit()(apply_fn)(params, arrays), module(**x)["logits"])
    with pytest.raises(InputError, match="inputs are 'tokens', 'mask', not 'tokens'"):
        apply_fn(params, {"tokens": arrays["tokens"]})
    with pytest.raises(InputError, match="'tokens' must hold integers"):
        apply_fn(params, arrays | {"tokens": normal(6, 5)})


def test_unknown_operations_are_all_named():
    module = Net(lambda _, x: torch.lgamma(x) + x.sort().values)
    with pytest.raises(InputError, match=r"cannot be imported: aten\.lgamma.*aten\.sort"):
        networks.from_torch(module, normal(2, 3))


def test_a_wrong_translation_is_refused_even_on_a_blank_example(monkeypatch):
    monkeypatch.setitem(torch_operations.OPERATIONS, "tanh", lambda x: 1.001 * jax.numpy.tanh(x))
    with pytest.raises(InputError, match=r"differ from the source's by 1\.0e-03"):
        networks.from_torch(nn.Tanh(), np.zeros((1, 3)))


def test_the_logits_are_found_only_where_that_is_unambiguous():
    logits, features, maps = torch.ones(2, 3), torch.ones(2, 8), torch.ones(2, 4, 4)
    pair = collections.namedtuple("Pair", "aux logits")(features, logits)
    for output in (logits,), [maps, logits, None], {"scores": logits}, pair:
        assert torch_module.logits_of(output) is logits
    for output in (logits, features), {"hidden": maps, "pooled": features}, (maps, maps[:, 0, 0]):
        with pytest.raises(InputError, match="not clear what the logits are"):
            torch_module.logits_of(output)


@pytest.mark.whole
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.head(x.view(len(x), -1)),
        lambda self, x: self.head(
            (x + torch.ones(len(x), 1, 1))
            .transpose(0, 1)
            .reshape(2, -1, 3)
            .permute(1, 0, 2)
            .flatten(1)
        ),
        lambda self, x: self.head(x.reshape(-1, 6, 1, 1).squeeze()).log_softmax(1),
    ],
    ids=["len", "len-in-a-constant", "squeeze"],
)
def test_code_that_assumes_a_batch_size_works_for_any(forward):
    module, x = Net(forward, head=nn.Linear(6, 4)), normal(7, 2, 3)
    apply_fn, params = networks.from_torch(module, x)
    for size in 1, 7:
        assert_close(apply_fn(params, x[:size]), module(torch.tensor(x))[:size])


@pytest.mark.whole
def test_a_tuple_is_given_as_arguments_or_whole():
    class Packed(nn.Module):
        def forward(self, pair):
            return pair[0] - 2 * pair[1]

    x = normal(4, 3), normal(4, 1)
    for module in Packed(), Net(lambda _, a, b: a - 2 * b):
        apply_fn, params = networks.from_torch(module, x)
        assert_close(apply_fn(params, x), torch.tensor(x[0] - 2 * x[1]))


@pytest.mark.whole
def test_a_pruned_and_wrapped_module_in_bfloat16_is_imported_in_float32():
    from torch.nn.utils import prune

    layer, x = prune.l1_unstructured(nn.Linear(3, 4).bfloat16(), "weight", 0.5), normal(5, 3)
    apply_fn, params = networks.from_torch(nn.DataParallel(layer), torch.tensor(x).bfloat16())
    assert set(params["params"]) == {"weight_orig", "bias"}
    assert layer.bias.dtype == torch.bfloat16
    assert_close(
        apply_fn(params, x), F.linear(torch.tensor(x), layer.weight.float(), layer.bias.float())
    )


def test_tensors_of_one_number_that_may_have_been_learnt_are_listed():
    def forward(self, x):
        return x * self.gain / self.temperature + self.epsilon + torch.tensor(2.5) * 0.12345678

    module = Net(forward, gain=torch.tensor(2.5), epsilon=torch.tensor(1e-6))
    module.register_buffer("temperature", torch.tensor(0.7312345), persistent=False)
    apply_fn, _ = networks.from_torch(module, normal(2, 3))
    assert sorted(apply_fn.source.learnt) == ["'gain'", "'temperature'"]


def test_a_module_on_another_device_is_copied_straight_to_the_host():
    from torch.utils._python_dispatch import TorchDispatchMode

    made = []

    class Device(TorchDispatchMode):
        """Lets meta tensors be copied to the host, and notes where each new tensor lies."""

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten._to_copy.default and kwargs["device"].type == "cpu":
                result = torch.ones(args[0].shape)
            else:
                result = operation(*args, **kwargs or {})
            made.extend([] if operation.is_view else [result.device.type])
            return result

    with torch.device("meta"):
        module = Net(None, layer=tied(), tables=[torch.ones(3)])
    with Device():
        host = torch_module.copied(module)
    assert set(made) == {"cpu"}
    assert host.layer[2].weight is host.layer[0].weight
    assert host.tables[0].tolist() == [1, 1, 1]


def counting(self, x):
    self.calls += 1
    return x


@pytest.mark.whole
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Net(lambda _, x: F.dropout(x)), "dropout stays on in eval mode"),
        (nn.BatchNorm1d(3, track_running_stats=False), "the batch's own statistics"),
        (Net(lambda _, x: x - x.mean(0)), "depends on the rest of its batch"),
        (Net(counting, calls=nn.Buffer(torch.zeros(()))), "changes its buffer 'calls'"),
        (Net(lambda _, x: x if x.sum() > 0 else -x), "torch.export cannot trace the module"),
        (Net(lambda _, x: x.sum(0, keepdim=True)), "its first axis must be the batch"),
        (Net(lambda _, x: x / 0), "a NaN or an infinity"),
        (nn.Linear(5, 2), "the module fails on 3 examples like those given: RuntimeError"),
        (Net(lambda _, x: x.long() * 2654435761 // 97), "needs 64-bit integers"),
        (nn.LazyLinear(2), "lazy layers"),
        (len, "must be a torch.nn.Module"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_fixed_function_of_one_example_is_refused(module, message):
    with pytest.raises(InputError, match=re.escape(message)):
        networks.from_torch(module, normal(4, 3))


def tied():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    return module


def stored(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def test_load_state_fills_a_copy_and_keeps_weights_tied(tmp_path):
    source, module, path = tied(), tied(), tmp_path / "weights.safetensors"
    before, state = stored(module), stored(source)
    del state["0.weight"], state["1.num_batches_tracked"]
    safetensors.save_file(state, path)
    loaded = importing.load_state(module, path)
    torch.testing.assert_close(stored(loaded), stored(source))
    torch.testing.assert_close(stored(module), before)
    assert loaded[2].weight is loaded[0].weight


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_a_wrappers_prefix_is_ignored(tmp_path, prefix):
    source = tied()
    state = {prefix + name: x for name, x in stored(source).items()}
    safetensors.save_file(state, tmp_path / "weights.safetensors")
    loaded = importing.load_state(tied(), tmp_path / "weights.safetensors")
    torch.testing.assert_close(stored(loaded), stored(source))
    like = {"params": {"0.bias": np.zeros(3)}}
    np.testing.assert_array_equal(
        by_name(like, state)["params"]["0.bias"], state[f"{prefix}0.bias"]
    )


@pytest.mark.whole
def test_what_save_pretrained_writes_in_shards_or_as_an_adapter(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    source, blank = (transformers.ViTForImageClassification(config) for _ in range(2))
    source.save_pretrained(tmp_path / "whole", max_shard_size="2KB")
    loaded = importing.load_state(Net(None, inner=blank), tmp_path / "whole")
    torch.testing.assert_close(stored(loaded.inner), stored(source))
    lora = peft.LoraConfig(r=2, target_modules=["classifier"], init_lora_weights=False)
    source, blank = (peft.get_peft_model(x, lora) for x in (source, loaded.inner))
    source.save_pretrained(tmp_path / "adapter")
    loaded = importing.load_state(blank, tmp_path / "adapter")
    torch.testing.assert_close(stored(loaded), stored(source))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.bias": None, "b": torch.ones(3)}, "from the file: '0.bias'. Not in the module: 'b'"),
        ({"1.running_var": None}, "from the file: '1.running_var'"),
        ({"0.bias": torch.ones(4)}, "'0.bias' has shape (4,)"),
        ({"2.weight": torch.ones(3, 3)}, "but they differ"),
    ],
)
def test_load_state_names_what_does_not_fit(tmp_path, changes, message):
    state = {name: x for name, x in (stored(tied()) | changes).items() if x is not None}
    safetensors.save_file(state, tmp_path / "weights.safetensors")
    with pytest.raises(InputError, match=re.escape(message)):
        importing.load_state(tied(), tmp_path / "weights.safetensors")


@pytest.mark.whole
def test_a_length_that_takes_another_path_is_refused():
    def forward(self, input_ids):
        return self.table(input_ids).mean(1) * (2 if input_ids.shape[1] > 40 else 1)

    ids, module = np.arange(150).reshape(3, 50) % 7, Net(forward, table=nn.Embedding(7, 2))
    apply_fn, params = networks.from_torch(module, {"input_ids": ids[:, :8]})
    expected = module(torch.tensor(ids[:, :40]))
    assert_close(apply_fn(params, {"input_ids": ids[:, :40]}), expected)
    with pytest.raises(InputError, match="tokens <= 40, and not for 50"):
        apply_fn(params, {"input_ids": ids})
    # The short probe takes the other path, so this import keeps the example's length.
    apply_fn, params = networks.from_torch(module, {"input_ids": ids})
    assert_close(apply_fn(params, {"input_ids": ids}), module(torch.tensor(ids)))
    with pytest.raises(InputError, match=re.escape("(batch, 50)")):
        apply_fn(params, {"input_ids": ids[:, :8]})


@pytest.mark.parametrize(
    "options",
    [
        {"size": (3, 11)},
        {"size": (4, 9), "align_corners": True},
        {"scale_factor": (1.3, 0.7)},
        {"size": (3, 11), "antialias": True},
    ],
)
def test_bicubic_resizing(options):
    x, name = normal(1, 2, 7, 6), "upsample_bicubic2d.vec"
    name = "_upsample_bicubic2d_aa.vec" if "antialias" in options else name
    settings = map(options.get, ("size", "align_corners", "scale_factor"))
    expected = F.interpolate(torch.tensor(x), mode="bicubic", **options)
    assert_close(torch_operations.OPERATIONS[name](x, *settings), expected)


def test_a_missing_package_says_how_to_install_it(monkeypatch):
    assert importing.is_torch_module(nn.ReLU())
    assert not importing.is_torch_module(nn.ReLU)
    for name in "torch", "onnx":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match="pip install torch"):
        networks.from_torch(None, None)
    with pytest.raises(InputError, match="pip install onnx onnxruntime"):
        networks.from_onnx("net.onnx")


@pytest.mark.whole
def test_neither_framework_is_imported_until_it_is_needed():
    script = """if True:
        import sys
        from uc_jax.networks import importing
        print(importing.is_torch_module(len), {"torch", "onnx"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False set()\n"


@pytest.mark.whole
def test_the_example_in_the_docs():
    # It is fenced as `py`, so that the test of all the docs' examples needs no PyTorch.
    page, names = Path(__file__).parents[3] / "docs" / "frameworks.md", {}
    exec(re.findall(r"```py\n(.*?)```", page.read_text(), re.DOTALL)[0], names)
    assert_close(names["logits"], names["module"](torch.ones(100, 8)))
