"""Hugging Face models: loading, labels, inputs, features, the store and the pin."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest

from uc_jax import InputError, pretrained
from uc_jax.data.raw import Images
from uc_jax.pretrained import backbone, labels, pooling, store

torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers")
hub, Image = pytest.importorskip("huggingface_hub"), pytest.importorskip("PIL.Image")

COMMIT = "c0ffee" + "0" * 34
RANDOM = np.random.default_rng(0)
TEXTS = [" ".join(f"w{x}" for x in RANDOM.integers(43, size=1 + n)) for n in range(40)]
GREY = RANDOM.integers(256, size=(20, 12, 12), dtype=np.uint8)
MEAN, STD = np.array([0.5, 0.4, 0.3]), np.array([0.2, 0.25, 0.3])


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    """Lists the files of an empty store, and leaves JAX's own cache where it is."""
    values = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": str(tmp_path)}
    config = types.SimpleNamespace(values=values)
    monkeypatch.setattr(store, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return lambda: sorted(tmp_path.glob("uc_jax_features/*"))


@pytest.fixture
def copy_of(tiny_models, tmp_path):
    """Copies a tiny model, with changes to its config."""

    def copy(kind, **changes):
        folder = shutil.copytree(tiny_models(kind), tmp_path / kind)
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    return copy


@pytest.fixture
def on_hub(tiny_models, tmp_path, monkeypatch):
    """A stand-in for the hub, whose owner/tiny is the text encoder. Gives the cached folder."""
    repo = tmp_path / "models--owner--tiny"
    folder = shutil.copytree(tiny_models("text_encoder"), repo / "snapshots" / COMMIT)
    (repo / "blobs").mkdir()
    (
        repo / "blobs" / hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    ).touch()

    def download(name, revision, allow_patterns):
        assert name == "owner/tiny"
        assert revision in (None, COMMIT)
        return folder

    monkeypatch.setattr(hub, "snapshot_download", download)
    return folder


@pytest.fixture
def rows_run(monkeypatch):
    """The size of each batch of images that a model has run."""
    sizes, run = [], pooling.of_images
    monkeypatch.setattr(pooling, "of_images", lambda m, x: sizes.append(len(x)) or run(m, x))
    return sizes


def hidden_states(folder, text, limit=32):
    ids = hf.AutoTokenizer.from_pretrained(folder)(text, truncation=True, max_length=limit)
    with torch.no_grad():
        model = hf.AutoModel.from_pretrained(folder)
        return model(torch.tensor([ids["input_ids"]])).last_hidden_state[0].numpy()


def pixels_of(grey, size):
    resized = [Image.fromarray(x).convert("RGB").resize((size, size), 2) for x in grey]
    return ((np.array(resized) / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


def save_adapter(base, folder, layer="query"):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=[layer], init_lora_weights=False)
    module = pretrained.load(base).with_outputs(3).module
    # The saved head must differ from the one that loading draws.
    module.classifier.weight.data += torch.linspace(-1, 1, 3)[:, None]
    module = peft.get_peft_model(module, config).eval()
    module.save_pretrained(folder, save_embedding_layers=False)
    return module


def test_the_class_follows_the_config_and_loading_is_quiet(tiny_models, copy_of, capfd):
    folders = [tiny_models(kind) for kind in ("classifier", "causal_lm", "vit")]
    folders.append(copy_of("text_encoder", dtype="bfloat16"))
    capfd.readouterr()
    models = [pretrained.load(f"hf:{folder}") for folder in folders]
    assert [type(model.module).__name__ for model in models] == [
        "DistilBertForSequenceClassification",
        "GPT2LMHeadModel",
        "ViTForImageClassification",
        "BertModel",
    ]
    assert all(x.module.dtype == torch.float32 and not x.module.training for x in models)
    assert not any(model.is_from_hub or model.untrained for model in models)
    assert capfd.readouterr() == ("", "")


def test_a_new_head_is_the_same_at_each_loading(tiny_models):
    folder, before = tiny_models("text_encoder"), torch.get_rng_state()
    first = pretrained.load(folder).with_outputs(3)
    again = pretrained.load(json.loads(json.dumps(first.pin)))
    heads = [model.module.classifier.weight for model in (first, again)]
    assert first.untrained == ("classifier.bias", "classifier.weight")
    assert heads[0].shape == (3, 16)
    assert torch.equal(heads[0], heads[1])
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(InputError, match="no trained head"):
        first.require_head()
    assert pretrained.load(tiny_models("vit")).with_outputs(5).untrained == first.untrained
    pretrained.load(tiny_models("vit")).with_outputs(3).require_head()


def test_no_code_in_a_models_files_runs(copy_of, tmp_path):
    mark, auto = tmp_path / "ran", {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    named = {"attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"}
    known = copy_of("text_encoder", auto_map=auto, **named)
    unknown = copy_of("classifier", auto_map=auto, model_type="own")
    for folder in known, unknown:
        (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    module = pretrained.load(known).module
    assert module.config._attn_implementation == "sdpa"
    with pytest.raises(InputError, match="remote code"):
        _ = pretrained.load(unknown).module

    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    (known / "model.safetensors").unlink()
    torch.save(module.state_dict(), known / "pytorch_model.bin")
    assert not pretrained.load(known).untrained
    torch.save({"weight": Marks()}, known / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than tensors"):
        _ = pretrained.load(known).module
    assert not mark.exists()


def test_unusable_models_and_inputs_are_refused(tiny_models, copy_of):
    text, vit, bare = tiny_models("classifier"), tiny_models("vit"), copy_of("causal_lm")
    (bare / "tokenizer.json").unlink()
    deeper = copy_of("text_encoder", num_hidden_layers=2)
    for message, call in {
        "neither a folder": lambda: pretrained.load("hf:./absent"),
        "lacks config.json": lambda: pretrained.load(bare.parent),
        "timm model": lambda: pretrained.load(copy_of("vit", pretrained_cfg={})),
        "no tokenizer": lambda: pretrained.load(bare),
        "lack 16 weights": lambda: pretrained.load(deeper).module,
        "next token": lambda: pretrained.load(tiny_models("text_encoder"), "causal_lm").module,
        "--loss=next_token": pretrained.load(tiny_models("causal_lm"), "classifier").require_head,
        "takes text": lambda: pretrained.Backbone(text)(GREY),
        "takes images": lambda: pretrained.Backbone(vit)(TEXTS),
        "--image_size is for images": lambda: pretrained.Backbone(text, image_size=8),
        "--max_tokens is for text": lambda: pretrained.Backbone(vit, max_tokens=8),
        "from 1 to 32": lambda: pretrained.Backbone(text, max_tokens=33),
        "no room": lambda: pretrained.Backbone(text, max_tokens=2)(TEXTS),
        "no transformers model": lambda: pretrained.Backbone(torch.nn.Identity()),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "check the name"),
        ("RevisionNotFoundError", "no revision v2"),
        ("ConnectError", "check the network"),
    ],
)
def test_the_hubs_refusals_take_one_line(error, message, monkeypatch):
    def download(*_, **__):
        raise FileNotFoundError("not cached\nat all") from type(error, (OSError,), {})("a\nb")

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(InputError, match=rf"^owner/tiny [^\n]*{message}[^\n]*$"):
        pretrained.load("hf:owner/tiny@v2")


def test_local_weights_never_pass_for_the_hubs(on_hub, tmp_path, monkeypatch):
    model = pretrained.load("hf:owner/tiny")
    pin, module = model.pin, model.module
    assert (model.is_from_hub, pin["revision"], model.local_weights) == (True, COMMIT, ())
    assert not pretrained.of(module).is_from_hub
    assert not pretrained.load(on_hub).is_from_hub
    original = pretrained.Backbone(model)(TEXTS)

    module.embeddings.LayerNorm.bias.data += 1
    assert (model.is_from_hub, model.local_weights) == (False, ("embeddings.LayerNorm.bias",))
    changed = pretrained.Backbone(model)
    assert not changed.is_from_hub
    assert not np.allclose(changed(TEXTS), original)

    monkeypatch.chdir(tmp_path)
    module.save_pretrained(shutil.copytree(on_hub, "owner/tiny"))
    assert not pretrained.load("hf:owner/tiny").is_from_hub
    assert pretrained.load(pin).is_from_hub
    module.save_pretrained(on_hub)
    with pytest.raises(InputError, match="not those that the hub sent"):
        pretrained.load(pin)


def test_an_adapter_brings_its_head_and_is_not_vouched_for(on_hub, tmp_path):
    saved = save_adapter("owner/tiny", tmp_path / "adapter")
    model = pretrained.load(tmp_path / "adapter")
    tokens = {name: torch.from_numpy(x) for name, x in model.encoder()(TEXTS[:3]).items()}
    assert torch.equal(model.module(**tokens).logits, saved(**tokens).logits)
    assert (model.is_from_hub, model.base_name, len(model.labels)) == (False, "owner/tiny", 3)
    assert not model.untrained
    assert [".original_module." in name for name in model.lacking] == [True, True]
    trainable = {name for name, x in model.module.named_parameters() if x.requires_grad}
    assert {x for x in trainable if x.endswith("weight")} == set(model.local_weights)
    plain, adapted = (pretrained.Backbone(x)(TEXTS[:3]) for x in ("owner/tiny", model.name))
    assert not np.allclose(plain, adapted, atol=1e-3)
    np.testing.assert_allclose(pretrained.Backbone(saved)(TEXTS[:3]), adapted, atol=1e-6)


def test_an_adapter_says_how_to_install_peft(on_hub, tmp_path, monkeypatch):
    save_adapter("owner/tiny", tmp_path / "adapter")
    monkeypatch.setitem(sys.modules, "peft", None)
    for use in (lambda x: x.module, lambda x: x.labels, lambda x: pretrained.Backbone(x)(TEXTS)):
        with pytest.raises(InputError, match=r"adapter .* needs peft: pip install .* peft$"):
            use(pretrained.load(tmp_path / "adapter"))


def test_an_adapters_classes_are_those_of_its_last_layer(tiny_models, tmp_path):
    save_adapter(tiny_models("classifier"), tmp_path, "q_lin")
    model = pretrained.load(tmp_path)
    assert (len(model.labels), model.untrained) == (3, ())


@pytest.mark.parametrize(
    ("names", "seen", "expected"),
    [
        (
            ["NEGATIVE", "Very_positive"],
            ["very positive", "negative"],
            ["negative", "very positive"],
        ),
        (["tench, Tinca", "crane", "crane"], ["Tinca"], ["Tinca", "crane (1)", "crane (2)"]),
        (["NEGATIVE", "POSITIVE"], [0, 1], [0, 1]),
        (["1", "10", "2"], [1, 2, 10], [1, 10, 2]),
        (["a", "b", "c", "d"], [0, 3], [0, 1, 2, 3]),
        (["NEGATIVE", "POSITIVE"], ["great", "other"], None),
        (["NEGATIVE", "POSITIVE"], [1, 2], None),
        (["negative", "neutral", "positive"], [0, 1], None),
        (["tench", "crane", "crane"], ["crane", "tench"], None),
    ],
)
def test_labels_are_matched_by_name_or_index(names, seen, expected):
    if expected:
        assert labels.match_labels(names, np.unique(seen), "m", "").tolist() == expected
    else:
        with pytest.raises(InputError, match=rf"{names[0]}', '{names[1]}.* --classes"):
            labels.match_labels(names, np.unique(seen), "m", "")


def test_only_a_new_head_may_change_the_number_of_classes(tiny_models):
    vit, bare = (pretrained.load(tiny_models(kind)) for kind in ("vit", "image_encoder"))
    assert vit.classes_for(["Dog", "Cat"]).tolist() == ["Cat", "Dog", "bird"]
    assert vit.classes_for(["a", "b"], ["b", "a"], new_head=True).tolist() == ["b", "a"]
    assert bare.classes_for(["b", "a"], new_head=True).tolist() == ["a", "b"]
    with pytest.raises(InputError, match="must be 3"):
        vit.classes_for(["a", "b"], ["b", "a"])
    with pytest.raises(InputError, match="no trained head"):
        bare.classes_for(["a", "b"])


def test_texts_are_cut_counted_and_padded_on_the_right(tiny_models):
    encoder = pretrained.load(tiny_models("classifier")).encoder(max_tokens=4)
    found = encoder(["good", "bad film", "bad film plot"])
    assert found["input_ids"].tolist() == [[2, 5, 3, 0], [2, 6, 9, 3], [2, 6, 9, 3]]
    assert found["attention_mask"].sum(1).tolist() == [3, 4, 4]
    assert encoder.notes == ["1 of 3 texts were cut to 4 tokens."]
    encoder = pretrained.load(tiny_models("causal_lm")).encoder()
    found = pretrained.encoder_from(json.loads(json.dumps(encoder.describe())))(["bad film", ""])
    assert encoder.max_tokens == 32
    assert found["input_ids"].tolist() == [[6, 9], [3, 3]]
    assert found["attention_mask"].tolist() == [[1, 1], [0, 0]]


def test_images_get_the_processors_pixels_at_any_size(tiny_models):
    model = pretrained.load(tiny_models("vit"))
    np.testing.assert_allclose(model.encoder()(GREY / 255)[:], pixels_of(GREY, 16), atol=1e-5)
    larger = model.encoder(image_size=24)(GREY)[:]
    np.testing.assert_allclose(larger, pixels_of(GREY, 24), atol=1e-5)
    assert model.module(torch.from_numpy(larger)).logits.shape == (20, 3)


@pytest.mark.parametrize("name", ["BitImageProcessorPil", "MobileViTImageProcessorPil"])
def test_a_processors_crop_and_order_of_channels_are_kept(name, tiny_models):
    processor = getattr(hf, name)(size={"shortest_edge": 20}, crop_size=16)
    model = pretrained.of(pretrained.load(tiny_models("vit")).module, processor)
    images = [Image.fromarray(np.moveaxis(x, 0, -1)) for x in (GREY[:3, :7], GREY[3:6, :, :9])]
    np.testing.assert_allclose(
        model.encoder()(images)[:], processor(images).pixel_values, atol=1e-5
    )
    whole = processor(images, size={"height": 8, "width": 8}, do_center_crop=False).pixel_values
    np.testing.assert_allclose(model.encoder(image_size=8)(images)[:], whole, atol=1e-5)


@pytest.mark.parametrize("kind", ["text_encoder", "classifier", "causal_lm"])
def test_text_features_are_the_mean_over_each_texts_own_tokens(kind, tiny_models):
    encoder, rows = pretrained.Backbone(tiny_models(kind)), [0, 7, 39]
    features = encoder([*TEXTS, TEXTS[39], ""])
    expected = [hidden_states(tiny_models(kind), TEXTS[row]).mean(0) for row in rows]
    np.testing.assert_allclose(features[rows], expected, atol=1e-4)
    assert (features[39] == features[40]).all()
    assert encoder.notes == [
        f"{9 if kind == 'causal_lm' else 11} of 42 texts were cut to 32 tokens."
    ]


def test_a_sentence_transformers_own_modules_are_run(copy_of):
    folder, weight = copy_of("text_encoder"), torch.linspace(-0.2, 0.3, 288).reshape(3, 96)
    paths = ["", "1_Pooling", "2_Dense", "3_Normalize"]
    modules = [{"path": x, "type": f"models.{x[2:] or 'Transformer'}"} for x in paths]
    keys = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 9},
        "1_Pooling/config.json": {f"pooling_mode_{key}": True for key in keys.split()},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save = pytest.importorskip("safetensors.torch").save_file
    save({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    for row, found in zip((1, 20), pretrained.Backbone(folder)(TEXTS)[[1, 20]], strict=True):
        h = hidden_states(folder, TEXTS[row], 9)
        weighted = np.average(h, 0, np.arange(len(h)) + 1)
        parts = h[0], h.max(0), h.mean(0), h.sum(0) / len(h) ** 0.5, weighted, h[-1]
        dense = np.tanh(weight.numpy() @ np.concatenate(parts))
        np.testing.assert_allclose(found, dense / np.linalg.norm(dense), atol=1e-4)
    (folder / "modules.json").write_text(json.dumps([{"path": "1_LSTM", "type": "models.LSTM"}]))
    with pytest.raises(InputError, match="LSTM"):
        pretrained.Backbone(folder)(TEXTS)


def test_the_encoder_of_a_sharded_t5_gives_the_features(copy_of):
    folder = copy_of("text_encoder")
    (folder / "model.safetensors").unlink()
    config = hf.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    (module := hf.T5EncoderModel(config).eval()).save_pretrained(folder, max_shard_size=2500)
    with torch.no_grad():
        expected = module(torch.tensor([[2, 5, 3]])).last_hidden_state.mean(1)
    found = pretrained.Backbone(folder)(["good", "a long film"])
    np.testing.assert_allclose(found[:1], expected, atol=1e-4)
    min(folder.glob("model-*")).unlink()
    with pytest.raises(InputError, match="lacks the shard model-00001"):
        pretrained.load(folder)


def test_a_model_that_sees_its_padding_gets_none(tiny_models):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    module = hf.FNetModel(hf.FNetConfig(vocab_size=64, pad_token_id=0, **sizes))
    encoder = pretrained.Backbone(pretrained.of(module, tiny_models("text_encoder")))
    np.testing.assert_allclose(encoder(TEXTS[:9])[2], encoder(TEXTS[2:3])[0], atol=1e-5)
    assert module.training


def test_image_features_follow_the_architecture(tiny_models):
    folder, x = tiny_models("image_encoder"), torch.from_numpy(pixels_of(GREY[:3], 24))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    image = sizes | {"image_size": 16, "patch_size": 8}
    registers = hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**image)).eval()
    resnet = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    resnet = hf.ResNetForImageClassification(resnet).eval()
    text = sizes | {"vocab_size": 64, "bos_token_id": 2, "eos_token_id": 3}
    clip = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=image)).eval()
    vit = hf.ViTForImageClassification.from_pretrained(tiny_models("vit")).vit
    with torch.no_grad():
        h, g = vit(x, interpolate_pos_encoding=True)[0], registers(x)[0]
        towers = clip.visual_projection(clip.vision_model(x, interpolate_pos_encoding=True)[1])
        cases = [
            (tiny_models("vit"), torch.cat([h[:, 0], h[:, -9:].mean(1)], 1)),
            (pretrained.of(registers, folder), torch.cat([g[:, 0], g[:, -9:].mean(1)], 1)),
            (pretrained.of(resnet, folder), resnet.resnet(x)[0].mean((2, 3))),
            (pretrained.of(clip, folder), towers),
        ]
        words = clip.text_projection(clip.text_model(torch.tensor([[2, 5, 3]]))[1])
    for model, expected in cases:
        found = pretrained.Backbone(model, image_size=24)(GREY[:3])
        np.testing.assert_allclose(found, expected, atol=1e-4)
    found = pretrained.Backbone(pretrained.of(clip, tiny_models("text_encoder")))(["good", "a a a"])
    np.testing.assert_allclose(found[:1], words, atol=1e-4)


def test_batches_halve_when_memory_runs_out(tiny_models, monkeypatch):
    encoder, run = pretrained.Backbone(tiny_models("image_encoder")), pooling.of_images
    expected = encoder.using_store(keep=False)(GREY)

    def scarce(base, x):
        if len(x) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(base, x)

    monkeypatch.setattr(pooling, "of_images", scarce)
    np.testing.assert_allclose(encoder(GREY), expected, atol=1e-4)


def test_features_are_computed_once_and_kept(tiny_models, kept, rows_run, monkeypatch):
    monkeypatch.setattr(backbone, "_CHUNK", 8)
    folder, x = tiny_models("image_encoder"), np.concatenate([GREY, GREY[:5]])

    def interrupt(done, total):
        if done > 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pretrained.Backbone(folder)(x, interrupt)
    features = pretrained.Backbone(folder)(x)
    assert (features[:5] == features[20:]).all()
    assert (pretrained.Backbone(folder)(x) == features).all()
    assert rows_run == [8, 8, 8, 4]
    assert [path.stat().st_mode & 0o777 for path in kept()] == [0o600] * 3

    damaged = bytearray(kept()[0].read_bytes())
    damaged[len(damaged) // 2] ^= 1
    kept()[0].write_bytes(damaged)
    assert (pretrained.Backbone(folder)(x) == features).all()
    assert len(rows_run) == 5

    pretrained.Backbone(folder)(255 - GREY[:3])
    pretrained.encoder_from(pretrained.Backbone(folder).describe())(255 - GREY)
    assert len(kept()) == 3
    assert not np.allclose(pretrained.Backbone(folder, image_size=8)(x), features)
    monkeypatch.setattr(store, "MAX_BYTES", 2 * max(path.stat().st_size for path in kept()))
    pretrained.Backbone(folder)(Images.of_array(x))
    assert len(kept()) == 2


def test_the_store_has_a_switch_and_a_spot_check(tiny_models, kept):
    encoder = pretrained.Backbone(tiny_models("image_encoder"))
    features = encoder(GREY)
    store.write(key := kept()[0].stem, store.read(key) | {"features": features + 1})
    assert not np.allclose(encoder(GREY), features)
    assert (encoder.using_store(keep=False, check=True)(GREY) == features).all()
    store.jax.config.values["jax_enable_compilation_cache"] = False
    encoder(GREY)
    assert not kept()


def test_a_description_pins_the_weights_and_the_preprocessing(copy_of, tmp_path):
    folder = copy_of("text_encoder")
    encoder = pretrained.Backbone(folder, max_tokens=8)
    stored, features = json.loads(json.dumps(encoder.describe())), encoder(TEXTS[:9])
    assert pretrained.describe_encoder(stored) == f"the features of {folder}, on up to 8 tokens"
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="give it as the model"):
        pretrained.encoder_from(stored)
    assert (pretrained.encoder_from(stored, moved)(TEXTS[:9]) == features).all()
    module = pretrained.load(moved).module
    in_memory = pretrained.Backbone(module).describe()
    assert pretrained.encoder_from(in_memory, module).pin == in_memory["pin"]
    assert pretrained.encoder_from(in_memory, moved).pin == in_memory["pin"]
    pinned_earlier = pretrained.Backbone(moved)
    (moved / "added_tokens.json").write_text("{}")
    with pytest.raises(InputError, match="other tokenizer"):
        pretrained.encoder_from(stored, moved)
    module.embeddings.LayerNorm.bias.data += 1
    module.save_pretrained(moved)
    with pytest.raises(InputError, match="has changed"):
        pinned_earlier(TEXTS)
    for description, model in (stored, moved), (in_memory, module):
        with pytest.raises(InputError, match="other weights"):
            pretrained.encoder_from(description, model)


@pytest.mark.whole
def test_a_second_run_needs_no_network_pytorch_or_transformers(on_hub, tmp_path):
    name = f"owner/tiny@{COMMIT}"
    total = pretrained.Backbone(name)(TEXTS).sum()
    script = f"""if True:
        import sys
        from uc_jax import pretrained
        total = pretrained.Backbone({name!r})({TEXTS}).sum()
        print(total, {{"torch", "transformers"}} & sys.modules.keys())"""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert found == f"{total!s} set()\n"


@pytest.mark.slow
def test_real_models_give_the_features_that_their_makers_describe():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A fine film.", "Too long. " * 100]
    encoder = pretrained.Backbone(name)
    means = np.array([hidden_states(name, text, 256).mean(0) for text in texts])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(encoder(texts), expected, atol=1e-5)
    assert encoder.is_from_hub

    name = "facebook/dinov2-small"
    processor = hf.AutoImageProcessor.from_pretrained(name, backend="pil")
    images = [Image.fromarray(x) for x in GREY[:2]]
    for size, options in (None, {}), (56, {"size": {"shortest_edge": 56}, "do_center_crop": False}):
        with torch.no_grad():
            inputs = processor(images, return_tensors="pt", **options)
            h = hf.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
        found = pretrained.Backbone(name, image_size=size)(GREY[:2])
        np.testing.assert_allclose(found, torch.cat([h[:, 0], h[:, 1:].mean(1)], 1), atol=2e-3)
