import contextlib
import dataclasses
import functools
import os

import filelock
import jax
import pytest

from uc_jax import experiments

# The real configs, shrunk. Tests share these shapes, since each new one is compiled anew.
SMALL_SWEEP = experiments.SweepConfig(
    input_dims=(3,), sizes=(100, 300), seeds=2, width=32, test_size=500, max_epochs=300
)
SMALL_SURROGATE = experiments.SurrogateConfig(
    trials=500,
    repeats=2,
    sampler="exact",
    sample_sizes=(20, 100, 400),
    noise_dims=(100, 5000),
    margin_dims=(1000, 100_000),
    noise_ratios=(0.105, 3.0),
)


@pytest.fixture(scope="session")
def small_sweep():
    """Makes the small sweep's config, with changes."""
    return lambda **changes: dataclasses.replace(SMALL_SWEEP, **changes)


@pytest.fixture(scope="session")
def results_folder(tmp_path_factory):
    """Where the `sweep` and `surrogate` fixtures store their runs. Copy it before changing it."""
    # The workers share it, so that one computes the runs and the other reads them.
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "results"


@pytest.fixture(scope="session")
def sweep(results_folder):
    with filelock.FileLock(results_folder.with_name("sweep.lock")):
        return experiments.run_sweep(SMALL_SWEEP, results_folder)


@pytest.fixture(scope="session")
def surrogate_results(results_folder):
    # It is optimised, as the surrogate's tests are, whichever test asks for it first.
    before = jax.config.read(name := "jax_disable_most_optimizations")
    jax.config.update(name, False)
    with filelock.FileLock(results_folder.with_name("surrogate.lock")):
        results = experiments.run_surrogate(SMALL_SURROGATE, results_folder)
    jax.config.update(name, before)
    return results


@pytest.fixture(scope="session")
def as_flags():
    return lambda *configs: [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for config in configs
        for name, value in vars(config).items()
        if value is not None
    ]


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles, on any thread."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def jax_setting():
    """Sets one of JAX's options for every thread, until the test ends."""
    with contextlib.ExitStack() as undo:

        def change(name, value):
            undo.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)

        yield change


@pytest.fixture
def numpy_semantics():
    """Other libraries' layers rely on the promotions that these tests otherwise forbid."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """`tiny_models(kind)` is the folder of a small Hugging Face model with random weights.

    The kinds are classifier (DistilBERT; NEGATIVE and POSITIVE), causal_lm (GPT-2), text_encoder
    (BERT), vit (cat, dog and bird, on 16×16 pixels) and image_encoder (DINOv2). The text models
    have 32 positions, and know the words in `tiny_models.words`. Copy a folder before changing it.
    """
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
    english = "good bad great awful film plot the a is was and not very too long fun"
    words = [*english.split(), *(f"w{index}" for index in range(43))]
    vocab = {x: i for i, x in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    layer = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    layer |= {"initializer_range": 0.3}
    text, image = {"vocab_size": 64, "max_position_embeddings": 32}, {"image_size": 16}
    kinds = {
        "classifier": (
            "DistilBertForSequenceClassification",
            text | {"hidden_dim": 32, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}},
        ),
        "causal_lm": ("GPT2LMHeadModel", text | {"bos_token_id": 3, "eos_token_id": 3}),
        "text_encoder": ("BertModel", text | {"intermediate_size": 32}),
        "vit": (
            "ViTForImageClassification",
            image
            | {"patch_size": 8, "intermediate_size": 32}
            | {"id2label": {0: "cat", 1: "dog", 2: "bird"}},
        ),
        "image_encoder": ("Dinov2Model", image | {"patch_size": 8}),
    }

    @functools.cache
    def build(kind):
        (name, settings), folder = kinds[kind], tmp_path_factory.mktemp(kind)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = getattr(hf, name)(getattr(hf, name).config_class(**layer, **settings))
        model.save_pretrained(folder)
        if "image_size" in settings:
            scaling = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
            inputs = hf.ViTImageProcessorPil(size={"height": 16, "width": 16}, **scaling)
        else:
            inputs = hf.BertTokenizer(vocab=vocab)
        if kind == "causal_lm":
            # Like GPT-2's, it adds no special token, and has none for padding.
            (backend := inputs.backend_tokenizer).post_processor = None
            inputs = hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[SEP]")
        inputs.save_pretrained(folder)
        return folder

    build.words = words
    return build
