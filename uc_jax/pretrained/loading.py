"""Builds a PyTorch module from a model's files. Nothing in them is run as code."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax.pretrained.source import Source, reading

# Settings that can name code or kernels to fetch, other weights, or another form of output.
_DROPPED = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|fusion_config|transformers_weights|"
    r"torchscript|return_dict|output_attentions|output_hidden_states"
)
# Parts of a base model that a checkpoint may lack, since the features do not pass through them.
_OPTIONAL = re.compile(r"(^|\.)(pooler\.|mask_token$)|^decoder\.")
_PEFT_PARTS = re.compile(
    r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.default)(?=\.)"
)


def read_config(source: Source) -> Any:
    """The transformers config of a model, or of an adapter's base."""
    source = source.base or source
    transformers = require("transformers", f"the model {source.name}")
    with reading(f"the config of {source.name}"):
        given, _ = transformers.PreTrainedConfig.get_config_dict(source.folder)
        if (kind := given.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{source.name} needs its own remote code, which is never run: choose another model"
                if "auto_map" in given
                else f"transformers does not know {source.name}'s model_type {kind!r}: upgrade it"
            )
        if given.get("quantization_config"):
            raise InputError(f"{source.name} is quantised: name a version with float weights")
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_code(given))
    config.use_cache = False
    if kind == "vit_mae":
        config.mask_ratio = 0.0
    return config


def build(source: Source, config: Any, task: str, takes: str) -> tuple[Any, tuple[str, ...]]:
    """The base module in float32, and the names of the weights that the files did not give."""
    source = source.base or source
    transformers, torch = (require(x, "a hub model") for x in ("transformers", "torch"))
    kind = "Sequence" if takes == "text" else "Image"
    auto = {"classifier": f"For{kind}Classification", "causal_lm": "ForCausalLM", "encoder": ""}
    if task == "causal_lm" and not _is_causal(transformers, config):
        raise InputError(
            f"{source.name} does not predict the next token from those before it: name a causal "
            "language model, such as distilbert/distilgpt2"
        )
    with _loading(source.name):
        module, info = getattr(transformers, f"AutoModel{auto[task]}").from_pretrained(
            source.folder,
            config=config,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            # By default transformers may fetch compiled kernels from the hub.
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # A module's name leads to its tokenizer, and peft writes it into an adapter.
    module.name_or_path = module.config.name_or_path = source.name
    untrained = sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])})
    body = "" if module.base_model is module else f"{module.base_model_prefix}."
    if lost := [x for x in untrained if x.startswith(body) and not _OPTIONAL.search(x)]:
        raise InputError(
            f"the files of {source.name} lack {len(lost)} weights of a {type(module).__name__}, "
            f"such as {lost[0]}: its config and its weights do not match"
        )
    state = module.state_dict()
    for name in untrained:
        # NumPy keeps this stream the same in every release, and transformers its order in none.
        if (weight := state[name]).ndim > 1:
            stream = np.random.RandomState(zlib.crc32(name.encode()))
            weight.copy_(torch.from_numpy(stream.normal(0, 0.02, weight.shape)))
    return module.eval(), tuple(untrained)


def add_adapter(
    module: Any, source: Source, untrained: tuple[str, ...]
) -> tuple[Any, tuple[str, ...], tuple[str, ...]]:
    """Applies a peft adapter, unmerged and trainable. It may bring the head that was missing.

    Returns the module, the names that are still `untrained`, and those that its base lacked.
    """
    peft, saved = require("peft", f"the adapter {source.name}"), adapter_weights(source)
    with _loading(source.name):
        config = peft.PeftConfig.from_pretrained(source.folder)
        # The first adds outputs for tokens that are not in the text. The second names an import.
        if config.is_prompt_learning or getattr(config, "megatron_config", None):
            raise InputError(f"{source.name} is a prompt or Megatron adapter: give one like LoRA")
        module = peft.PeftModel.from_pretrained(
            module, source.folder, config=config, is_trainable=True, torch_device="cpu"
        )
        needed = peft.get_peft_model_state_dict(module, save_embedding_layers=False)
    if lost := needed.keys() - saved.keys():
        raise InputError(f"the adapter {source.name} lacks {min(lost)}: it is for another task")
    left = set(untrained) - {*map(plain_name, saved)}
    names = [name for name in module.state_dict() if plain_name(name) in untrained]
    still = tuple(name for name in names if plain_name(name) in left)
    return module.eval(), still, tuple(x for x in names if x in still or ".original_module." in x)


def plain_name(name: str) -> str:
    """A weight's name as it was before peft wrapped the model."""
    return _PEFT_PARTS.sub("", name)


def adapter_weights(source: Source) -> dict[str, Any]:
    peft = require("peft", f"the adapter {source.name}")
    with reading(source.name):
        return peft.load_peft_weights(str(source.folder), device="cpu")


def _is_causal(transformers: Any, config: Any) -> bool:
    """BERT loads as a language model too, and would then see the token that it predicts."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return (
        type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and not config.is_encoder_decoder
        and getattr(config, "is_causal", True)
        and (getattr(config, "is_decoder", False) or not is_masked)
    )


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return [*map(_without_code, value)] if isinstance(value, list) else value
    return {key: _without_code(x) for key, x in value.items() if not _DROPPED.fullmatch(str(key))}


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """`reading`, with no progress bar, and with a generator that is not the user's."""
    torch, logging = (require(x, "a hub model") for x in ("torch", "transformers.utils.logging"))
    with reading(name), torch.random.fork_rng(devices=[]), contextlib.ExitStack() as undo:
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        torch.default_generator.manual_seed(0)
        yield
