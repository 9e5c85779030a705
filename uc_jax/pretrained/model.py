"""`HubModel`: a Hugging Face model, with where it came from and what it expects."""

import dataclasses
import functools
import inspect
import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._files import digest_of
from uc_jax.data.labels import find_classes, flat_labels
from uc_jax.pretrained import loading
from uc_jax.pretrained.labels import match_labels
from uc_jax.pretrained.preprocessing import InputFiles, Preprocessor
from uc_jax.pretrained.source import PROCESSOR, TOKENIZER, Source, find_model, is_hub_name

# What marks each task in a class's name, or in an adapter's `task_type`.
_TASKS = {
    "classifier": r"For(Sequence|Image)Classification|SEQ_CLS",
    "causal_lm": r"ForCausalLM|LMHeadModel|CAUSAL_LM",
    "encoder": "",
}
_HEAD = re.compile(r"(^|\.)(classifier|score)(\.out_proj|\.\d+)?\.weight$")


class _Loaded(NamedTuple):
    module: Any
    untrained: tuple[str, ...]
    lacking: tuple[str, ...]
    # Hashes of the tensors that came from the hub, or were drawn in loading.
    known: set[str]


@dataclasses.dataclass(frozen=True, eq=False)
class HubModel:
    """A model from `load` or `of`. Its weights are read on the first use of `module`.

    Attributes:
        source: its files, or None for a module in memory.
        inputs: its tokenizer or image processor.
        task: "classifier", "causal_lm" or "encoder".
        outputs: the number of logits of a new head, or None to keep the model's own.
        given: the module in memory.
    """

    source: Source | None
    inputs: InputFiles
    task: str
    outputs: int | None = None
    given: Any = None

    @property
    def name(self) -> str:
        """The name on the hub, the folder's path, or the class of a module in memory."""
        return self.source.name if self.source else type(self.given).__name__

    @property
    def module(self) -> Any:
        """The PyTorch module. One that was loaded here is float32, in eval mode."""
        return self._loaded.module

    @property
    def is_loaded(self) -> bool:
        """Whether `module` is in memory, where its weights may have changed."""
        return self.source is None or "_loaded" in vars(self)

    @property
    def untrained(self) -> tuple[str, ...]:
        """The names of the weights that the files lack, such as a new head's. They are random."""
        return self._loaded.untrained

    @property
    def lacking(self) -> tuple[str, ...]:
        """`untrained`, and the random head that peft keeps beside an adapter's own."""
        return self._loaded.lacking

    @property
    def local_weights(self) -> tuple[str, ...]:
        """The names in `module.state_dict()` whose values are neither the hub's nor `untrained`.

        These are all of a folder's, a local adapter's own, and any that changed since loading.
        """
        state, known = self.module.state_dict(), self._loaded.known
        return tuple(x for x in state if not known or _named_digest(x, state[x]) not in known)

    @property
    def is_from_hub(self) -> bool:
        """Whether all the weights are a public model's, which implies `pretrained`."""
        if not (
            self.source and self.source.revision and (self.source.base or self.source).revision
        ):
            return False
        return not (self.is_loaded and self.local_weights)

    @property
    def base_name(self) -> str:
        """The name on the hub of the model under a local adapter, or else ""."""
        base = self.source and not self.source.revision and self.source.base
        return base.name if base and base.revision else ""

    @property
    def has_base_inputs(self) -> bool:
        """Whether any tokenizer or processor of a local adapter acts as that of its hub base."""
        base = self.source.base if self.source and self.base_name else None
        if not base or self.inputs.source is base:
            return True
        if not base.files(TOKENIZER + PROCESSOR):
            return False
        return self.inputs.behaviour == InputFiles(base.name, base, self.inputs.config).behaviour

    @property
    def pin(self) -> dict[str, Any]:
        """JSON values that identify the model. `load` takes them, and refuses any other."""
        source = self.source
        if source:
            weights = source.weights_digest
        else:
            weights = digest_of(map(_tensor_digest, self.given.state_dict().values()))
        return {
            "name": self.name,
            "origin": "memory" if not source else "hub" if source.revision else "folder",
            "revision": source and source.revision,
            "base_revision": source and source.base and source.base.revision,
            "weights": weights,
            "preprocessing": self.inputs.digest,
            "task": self.task,
            "outputs": self.outputs,
        }

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        """The names of a trained classifier's outputs, in order. Another model has none."""
        if self.outputs or _own_task(self.source, self.given) != "classifier":
            return ()
        config = loading.read_config(self.source) if self.source else self.given.config
        names = tuple(str(config.id2label[index]) for index in sorted(config.id2label))
        if self.source and self.source.base:
            saved = loading.adapter_weights(self.source)
            heads = [len(weight) for name, weight in saved.items() if _HEAD.search(name)]
            if heads and heads[-1] != len(names):
                return tuple(f"LABEL_{index}" for index in range(heads[-1]))
        return names

    def classes_for(
        self, labels: Any, classes: Sequence[Any] | None = None, *, new_head: bool = False
    ) -> np.ndarray:
        """The data's label for each logit, matched to the model's names if `classes` is empty.

        Args:
            labels: the data's labels, or the distinct ones.
            classes: the user's own list, which is checked and returned.
            new_head: whether a head will be trained. The model then needs none of its own, and
                `classes` may list another number of classes: pass that to `with_outputs`.
        """
        seen, names = np.unique(flat_labels("y", labels)), self.labels
        listed = None if classes is None or not len(classes) else classes
        if not names and not new_head:
            self.require_head()
        if listed is not None or not names:
            is_new = new_head and self.source and (listed is None or len(listed) == len(seen))
            return find_classes([seen], None if is_new or not names else len(names), listed)
        advice = ". For a new head, list just your own" * (new_head and len(seen) != len(names))
        return match_labels(names, seen, self.name, advice)

    def with_outputs(self, count: int) -> Self:
        """This classifier if it has `count` classes, and else one with a new head that has."""
        if self.labels and count == max(len(self.labels), 2):
            return self
        if not self.source:
            raise InputError(f"this {self.name} is no classifier of {count} classes: build one")
        return dataclasses.replace(self, task="classifier", outputs=count)

    def require_head(self) -> None:
        """Refuses a model whose outputs would come from random weights."""
        if (self.task != "causal_lm" and not self.labels) or self.untrained:
            is_lm = _own_task(self.source, self.given) == "causal_lm" != self.task
            raise InputError(
                f"{self.name} has no trained head for this task: "
                + ("pass --loss=next_token, " * is_lm)
                + "name a fine-tuned model, or train a head with uc-jax certify --backbone"
            )

    def encoder(self, max_tokens: int | None = None, image_size: int | None = None) -> Preprocessor:
        """The function from raw text or images to the module's inputs."""
        return Preprocessor(self.inputs, max_tokens, image_size, is_lm=self.task == "causal_lm")

    @functools.cached_property
    def _loaded(self) -> _Loaded:
        if not (source := self.source):
            return _Loaded(self.given, (), (), set())
        source.require_unchanged()
        config, takes = loading.read_config(source), self.inputs.takes
        if self.task == "classifier":
            if (count := self.outputs or len(self.labels) or 2) != config.num_labels:
                config.num_labels = count
            if takes == "text" and getattr(config, "pad_token_id", None) is None:
                config.pad_token_id = self.inputs.pad_token
        module, untrained = loading.build(source, config, self.task, takes)
        lacking = untrained
        known = _tensor_digests(module) if (source.base or source).revision else set()
        if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(_allow_any_size, with_kwargs=True)
        if source.base:
            module, untrained, lacking = loading.add_adapter(module, source, untrained)
            known = _tensor_digests(module) if known and source.revision else known
        return _Loaded(module, untrained, lacking, known)


def load(model: Any, task: str | None = None) -> HubModel:
    """Finds a model, and downloads it if need be. No code of the model's is ever run.

    Args:
        model: "hf:NAME", a name on the hub, NAME@revision, or a folder that `save_pretrained`
            wrote, of a peft adapter too. A name that is also a folder is that folder. It may
            also be a `HubModel.pin`, a `HubModel`, or a module as for `of`.
        task: "classifier", "causal_lm" or "encoder". By default, what the model was saved as.

    Returns:
        The model.
    """
    if isinstance(model, Mapping):
        require_findable(model)
        source, inputs = _files(
            find_model(model["name"], model["revision"], model["base_revision"])
        )
        found = HubModel(source, inputs, model["task"], model["outputs"])
        require_pin(found.pin, model)
        return found
    if isinstance(model, str | Path):
        source, inputs = _files(find_model(model))
        task = _checks.one_of("task", task or _own_task(source, None), _TASKS)
        return HubModel(source, inputs, task)
    found = model if isinstance(model, HubModel) else of(model)
    if not task or task == found.task:
        return found
    if found.is_loaded:
        raise InputError(f"{found.name} is built as a {found.task} model, and not {task}")
    return dataclasses.replace(found, task=_checks.one_of("task", task, _TASKS))


def of(module: Any, preprocessor: Any = None) -> HubModel:
    """Wraps a transformers or peft module in memory. Nobody vouches for its weights.

    Args:
        module: the module.
        preprocessor: its tokenizer or image processor, or a name or folder that has one. By
            default, that of the model which the module was loaded from.

    Returns:
        The model.
    """
    if not _is_module(module):
        raise InputError(
            f"a {type(module).__name__} is no transformers model: give a name on the hub, a "
            "folder, or a transformers or peft module. For another network, use `trainable`"
        )
    config = json.loads(module.config.to_json_string(use_diff=False))
    takes = "images" if module.main_input_name == "pixel_values" else "text"
    origin = module.name_or_path if preprocessor is None else preprocessor
    inputs = InputFiles(type(module).__name__, origin, config, takes)
    return HubModel(None, inputs, _own_task(None, module), given=module)


def is_hub_model(model: Any) -> bool:
    """Whether it is `hf:NAME`, a `HubModel`, or a transformers or peft module."""
    return is_hub_name(model) or isinstance(model, HubModel) or _is_module(model)


def require_findable(pin: Mapping[str, Any]) -> None:
    if pin["origin"] == "memory" or (pin["origin"] == "folder" and not Path(pin["name"]).is_dir()):
        raise InputError(f"the model {pin['name']} is not on the hub or here: give it as the model")


def require_pin(found: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    for part, words in ("weights", "weights"), ("preprocessing", "tokenizer or processor files"):
        if part in stored and found[part] != stored[part]:
            raise InputError(
                f"{found['name']} has other {words} than those that were certified (SHA-256 "
                f"{found[part][:12]}, not {stored[part][:12]}): give the original model"
            )


def _files(source: Source) -> tuple[Source, InputFiles]:
    config = (source.base or source).read("config.json")
    return source, InputFiles(source.name, source.of_inputs, config)


def _is_module(model: Any) -> bool:
    # Where a library was never imported, nothing is an instance of its classes.
    peft, models = map(sys.modules.get, ("peft", "transformers.modeling_utils"))
    is_wrapped = isinstance(model, getattr(peft, "PeftModel", ()))
    # peft also wraps plain PyTorch modules.
    inner = model.get_base_model() if is_wrapped else model
    return isinstance(inner, getattr(models, "PreTrainedModel", ()))


def _own_task(source: Source | None, module: Any) -> str:
    if source:
        adapter = source.read("adapter_config.json")
        said = adapter.get("task_type") or adapter.get("auto_mapping")
        said = said or (source.base or source).read("config.json").get("architectures")
    else:
        said = type(module.get_base_model() if hasattr(module, "get_base_model") else module).mro()
    return next(task for task, marks in _TASKS.items() if re.search(marks, str(said)))


def _allow_any_size(module: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """ViT refuses another size of image unless it is told to interpolate its positions."""
    return args, kwargs | {"interpolate_pos_encoding": True}


def _tensor_digests(module: Any) -> set[str]:
    return {_named_digest(*item) for item in module.state_dict().items()}


def _named_digest(name: str, tensor: Any) -> str:
    return loading.plain_name(name) + _tensor_digest(tensor)


def _tensor_digest(tensor: Any) -> str:
    tensor = tensor.detach().cpu()
    return digest_of([(tensor.float() if tensor.is_floating_point() else tensor).numpy()])
