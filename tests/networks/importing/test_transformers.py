"""Tiny models of the transformers library, against their own outputs at other lengths and sizes."""

import jax
import numpy as np
import pytest

from uc_jax import InputError, networks
from uc_jax._jax import jit
from uc_jax.networks.importing.torch_state import state_dict_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.whole

LIMIT, PAD = 40, 1
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"vocab_size": 50, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 0}


def built(kind, task="SequenceClassification", **settings):
    torch.manual_seed(0)
    width = {"distilbert": {"hidden_dim": 8}, "gpt2": {}}.get(kind, {"intermediate_size": 8})
    config = transformers.AutoConfig.for_model(
        kind, initializer_range=0.5, **SIZES, **width, **settings
    )
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def text_model(kind, task="SequenceClassification"):
    # RoBERTa's positions start after its padding token.
    positions = LIMIT + (PAD + 1) * (kind == "roberta")
    return built(kind, task, max_position_embeddings=positions, **TEXT)


def texts(lengths, padded):
    mask = np.arange(padded) < np.array(lengths)[:, None]
    ids = np.random.default_rng(0).integers(2, 50, (len(lengths), 2 * LIMIT))[:, :padded]
    return {"input_ids": np.where(mask, ids, PAD), "attention_mask": mask.astype(int)}


def logits(module, x):
    with torch.no_grad():
        return module(**{name: torch.tensor(rows) for name, rows in x.items()}).logits.numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(
    ("kind", "task", "adapted"),
    [
        ("distilbert", "SequenceClassification", "q_lin"),
        ("bert", "SequenceClassification", ""),
        ("roberta", "SequenceClassification", ""),
        ("gpt2", "SequenceClassification", ""),
        ("gpt2", "CausalLM", "c_attn"),
    ],
)
def test_one_import_serves_every_padded_length(kind, task, adapted):
    module = text_model(kind, task)
    if adapted:
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM" if task == "CausalLM" else "SEQ_CLS",
            target_modules=[adapted],
            fan_in_fan_out=kind == "gpt2",
            init_lora_weights=False,
        )
        module = peft.get_peft_model(module, lora).eval()
    apply_fn, params = networks.from_torch(module, texts([9], 9))
    assert params["params"].keys() == dict(module.named_parameters()).keys()
    full = texts([LIMIT, 5, 1], LIMIT)
    found = jit()(apply_fn)(params, full)
    assert_close(found, logits(module, full))
    for row, length in (1, 5), (2, 1):
        alone = {name: x[row : row + 1, :length] for name, x in full.items()}
        expected = found[row, :length] if task == "CausalLM" else found[row]
        assert_close(jit()(apply_fn)(params, alone)[0], expected)
    if kind != "roberta":  # Its padding takes no position.
        with pytest.raises(InputError, match="cut the texts"):
            jax.eval_shape(apply_fn, params, texts([3], LIMIT + 3))
    with pytest.raises(InputError, match="pad them alike"):
        apply_fn(params, full | {"attention_mask": full["attention_mask"][:, :7]})
    trainable = [name for name, x in module.named_parameters() if x.requires_grad]
    moved = {name: 1.1 * params["params"][name] for name in trainable}
    module.load_state_dict(state_dict_of(module, {"params": moved}))
    found = jit()(apply_fn)(params | {"params": params["params"] | moved}, full)
    assert_close(found, logits(module, full))


@pytest.mark.parametrize(("kind", "size"), [("dinov2", 8), ("dinov2", 28), ("vit", 16)])
def test_vision_transformers(kind, size):
    module = built(kind, "ImageClassification", image_size=16, patch_size=4)
    x = {"pixel_values": np.random.default_rng(0).normal(size=(4, 3, size, size)).astype("f")}
    apply_fn, params = networks.from_torch(module, {"pixel_values": x["pixel_values"][:1]})
    assert_close(jit()(apply_fn)(params, x), logits(module, x))
