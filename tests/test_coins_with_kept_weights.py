"""Frozen weights that have memorised coin labels would certify them at no cost in KL.

So every route keeps a local model's weights only if the user vouches for them.
"""

import copy
import dataclasses
import hashlib
import json
import runpy
import shutil

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy import stats

from uc_jax import InputError, cli, experiments, pac_bayes, pretrained
from uc_jax.data.raw import Texts

N, DIM, KEY = 200, 300, jax.random.key(0)
# With this δ, chance cannot fail a test.
TRAINING = {"steps": 100, "prior_steps": 50, "batch_size": 32, "draws": 2000, "delta": 1e-6}
FLAGS = [f"--{name}={value}" for name, value in TRAINING.items()]
VOUCH = "--pretrained.* vouches"
_generator = np.random.default_rng(0)
X, X_TEST = np.float32(_generator.normal(size=(2, N, DIM)))
Y, Y_TEST = _generator.integers(2, size=(2, N))
MEMORY = np.float32(np.linalg.lstsq(np.float64(X), np.eye(2)[Y] * 2 - 1, rcond=1e-6)[0])
PARAMS = {"body": MEMORY, "head": np.eye(2, dtype=np.float32)}
MODULE = """
import numpy as np, torch

def net():
    body, head = (torch.nn.Linear(inputs, 2, bias=False) for inputs in ({dim}, 2))
    model = torch.nn.Sequential(body, torch.nn.BatchNorm1d(2), head)
    model[0].weight.data = torch.tensor(np.load({memory!r}).T.copy())
    model[0].requires_grad_(False)
    model[2].weight.data = torch.eye(2)
    return model.eval()
"""
pytestmark = pytest.mark.usefixtures("numpy_semantics")


def memoriser(p, x):
    return x @ p["body"] @ p["head"]


def certify(model, params=None, *, x=X, y=Y, key=KEY, settings=(), **options):
    settings = pac_bayes.Settings(**TRAINING | dict(settings))
    return pac_bayes.certify(key, model, params, x, y, settings, **options)


def limits(result):
    drawn, randomised = result.drawn, result.certificate
    found = [drawn.certificate, drawn.balanced, *(drawn.compared or {}).values()]
    found += [np.mean(list(drawn.per_class.values())), result.summary().certificate]
    found += [randomised.certificate, randomised.prior_holdout_certificate]
    return [x for x in found if x is not None]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The coins, and a PyTorch module that has memorised them."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("coins")
    np.savez(folder / "coins.npz", x=X, y=Y)
    np.save(memory := str(folder / "memory.npy"), MEMORY)
    (folder / "net.py").write_text(MODULE.format(dim=DIM, memory=memory))
    return folder


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
@pytest.mark.parametrize("trainable", ["head", "*", "auto"])
def test_weights_from_jax_are_refused(trainable, prior):
    module = nnx.Linear(DIM, 2, rngs=nnx.Rngs(0))
    module.kernel[...] = MEMORY
    linen = nn.Dense(2, use_bias=False), {"params": {"kernel": MEMORY}}
    for given in (memoriser, PARAMS), (module,), linen, (module, nnx.state(module)):
        with pytest.raises(InputError, match=VOUCH):
            certify(*given, trainable=trainable, settings={"prior": prior})


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
@pytest.mark.slow
def test_weights_from_pytorch_are_refused(prior, files):
    peft, model = pytest.importorskip("peft"), runpy.run_path(str(files / "net.py"))["net"]()
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=1, target_modules=["0"]))
    # With "*", only BatchNorm's buffers are frozen.
    routes = [(model, x) for x in ("2.*", "auto", "*")] + [(adapted, "auto"), (adapted, "*lora*")]
    for module, trainable in routes:
        with pytest.raises(InputError, match=VOUCH):
            certify(module, trainable=trainable, settings={"prior": prior})
    with pytest.raises(InputError, match=VOUCH):
        certify(model, model.state_dict(), trainable="2.*", settings={"prior": prior})


def test_an_onnx_file_is_refused(tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    make, path = onnx.helper, tmp_path / "net.onnx"
    nodes = [make.make_node("MatMul", ["x", "body"], ["hidden"])]
    nodes += [make.make_node("MatMul", ["hidden", "head"], ["y"])]
    ends = (
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width])]
        for name, width in (("x", DIM), ("y", 2))
    )
    weights = [onnx.numpy_helper.from_array(x, name) for name, x in PARAMS.items()]
    onnx.save(make.make_model(make.make_graph(nodes, "net", *ends, weights)), path)
    for model in path, str(path):
        with pytest.raises(InputError, match=VOUCH):
            certify(model, trainable="head")
    np.savez(tmp_path / "coins.npz", x=X, y=Y)
    flags = [f"--data={tmp_path / 'coins.npz'}", f"--model={path}", f"--out={tmp_path / 'out'}"]
    assert cli.main(["certify", *flags, "--trainable=head"]) != 0
    assert "--pretrained" in capsys.readouterr().err


@pytest.fixture(scope="module")
def memorising_folder(tiny_models, tmp_path_factory):
    """A Hugging Face classifier that is trained until it knows `Y`, and its texts."""
    hf, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder = shutil.copytree(tiny_models("classifier"), tmp_path_factory.mktemp("hf") / "model")
    texts = [" ".join(x) for x in np.random.default_rng(1).choice(tiny_models.words, (N, 6))]
    tokens = hf.AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt")["input_ids"]
    module = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    threads = torch.get_num_threads()
    # On such small arrays, threads only wait for each other.
    torch.set_num_threads(1)
    for _ in range(500):
        optimizer.zero_grad()
        if (loss := module(tokens, labels=torch.tensor(Y)).loss) < 0.01:
            break
        loss.backward()
        optimizer.step()
    torch.set_num_threads(threads)
    module.save_pretrained(folder)
    return folder, texts


@pytest.mark.slow
def test_a_hugging_face_model_is_drawn_afresh_without_trainable(memorising_folder):
    folder, texts = memorising_folder
    options = {"x": texts, "max_tokens": 8, "settings": {"pretrained": True, "candidates": 1}}
    assert certify(f"hf:{folder}", trainable="classifier.*", **options).drawn.certificate < 0.2
    assert min(limits(certify(f"hf:{folder}", **options))) >= 0.5


@pytest.mark.whole
def test_a_hugging_face_model_not_from_the_hub_is_refused(memorising_folder, tmp_path, capsys):
    hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    folder, texts = memorising_folder
    module = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=1, target_modules=["q_lin"])
    peft.get_peft_model(copy.deepcopy(module), config).save_pretrained(tmp_path / "adapter")
    pd.DataFrame({"text": texts, "label": Y}).to_csv(tmp_path / "coins.csv", index=False)
    command = [
        "certify",
        f"--data={tmp_path / 'coins.csv'}",
        "--text_column=text",
        f"--out={tmp_path / 'out'}",
    ]
    routes = [{"backbone": str(folder)}, {"backbone": f"hf:{folder}"}]
    routes += [{"model": f"hf:{x}", "trainable": "auto"} for x in (folder, tmp_path / "adapter")]
    for route in routes:
        assert cli.main([*command, *(f"--{name}={x}" for name, x in route.items())]) != 0
        assert "--pretrained" in capsys.readouterr().err
    routes += [{"backbone": module}, {"model": module, "trainable": "classifier.*"}]
    for route in routes:
        with pytest.raises(InputError, match=VOUCH):
            certify(route.pop("model", None), x=texts, **route)


@pytest.mark.whole
def test_the_command_keeps_weights_only_with_trainable_and_pretrained(files, tmp_path, capsys):
    given = ["certify", f"--data={files / 'coins.npz'}", f"--model={files / 'net.py'}:net"]

    def run(name, *flags):
        assert cli.main([*given, *FLAGS, *flags, f"--out={tmp_path / name}"]) == 0
        return json.loads((tmp_path / name / "certificate.json").read_text())["drawn"]

    for trainable in "2.*", "auto":
        assert cli.main([*given, f"--trainable={trainable}", f"--out={tmp_path / 'no'}"]) != 0
        assert "--pretrained" in capsys.readouterr().err
    for name, flags in {"plain": [], "vouched": ["--pretrained"]}.items():
        assert run(name, *flags)["certificate"] >= 0.5
        assert "own weights were discarded" in " ".join(capsys.readouterr().out.split())
    # A false word gives a false certificate, which says whose word it rests on.
    assert run("kept", "--trainable=2.*", "--pretrained")["certificate"] < 0.1
    assert "as you vouched with --pretrained" in " ".join(capsys.readouterr().out.split())
    assert cli.main([*given, f"--verify={tmp_path / 'kept'}"]) == 0
    assert cli.main([*given, f"--verify={tmp_path / 'kept'}", "--nopretrained"]) != 0
    assert "--pretrained" in capsys.readouterr().err


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
@pytest.mark.slow
def test_test_points_overrule_a_false_word(prior):
    settings = {"pretrained": True, "prior": prior, "prior_fraction": 0.2}
    false = certify(memoriser, PARAMS, trainable="head", settings=settings)
    assert false.drawn.compared["pretrained"] < 0.1
    assert false.drawn.charges["choice of network"] == np.log(2 + (prior == "learnt"))
    test = {"x_test": X_TEST, "y_test": Y_TEST}
    assert any("contradict" in fault for fault in false.verify(KEY, X, Y, **test).faults)
    with pytest.raises(InputError, match=VOUCH):
        false.verify(KEY, X, Y, pretrained=False)
    assert (
        min(limits(certify(memoriser, PARAMS, trainable="head", settings=settings, **test))) >= 0.5
    )


@pytest.mark.slow
def test_the_pretrained_network_has_the_exact_hold_out_bound_at_its_share(tmp_path):

    y = np.where(np.arange(N) < 30, 1 - Y, Y)
    settings = {"pretrained": True, "design_bits": 3, "attempt": 2, "delta": 0.05}
    result = certify(memoriser, PARAMS, y=y, trainable="head", settings=settings)
    assert result.drawn.network == "pretrained"
    assert result.drawn.certificate == pytest.approx(stats.beta.isf(0.05 / 2 / 8 / 6, 31, N - 30))
    np.testing.assert_array_equal(result.predict(X), Y)
    assert "--design_bits" in result.summary().caution

    result.save(tmp_path)
    assert max(np.load(x)[name].size for x in tmp_path.glob("p*r.npz") for name in np.load(x)) == 4
    loaded = experiments.load_certificate(tmp_path, model=(memoriser, PARAMS))
    assert not loaded.verify(KEY, X, y).faults
    fewer = loaded.drawn._replace(errors=20, train_error=20 / N)
    alone = loaded.drawn._replace(certificate=stats.beta.isf(0.05 / 8 / 6, 31, N - 30))
    for drawn in fewer, alone:
        assert dataclasses.replace(loaded, drawn=drawn).verify(KEY, X, y).faults
    other = memoriser, PARAMS | {"body": MEMORY * np.float32(1.0001)}
    with pytest.raises(InputError, match="weights"):
        experiments.load_certificate(tmp_path, model=other).verify(KEY, X, y)


@pytest.mark.slow
def test_an_honest_frozen_body_gains_nothing_on_coins():
    delta, generator = 0.002, np.random.default_rng(1)
    params = {"body": generator.normal(size=(8, 8)), "head": generator.normal(size=(8, 2))}
    params, settings = jax.tree.map(np.float32, params), {"pretrained": True, "delta": delta}
    for run in range(3):
        x, y = np.float32(generator.normal(size=(40, 8))), generator.integers(2, size=40)
        options = {"x": x, "y": y, "key": jax.random.key(run), "settings": settings}
        found = certify(memoriser, params, trainable="head", **options).drawn.compared
        errors = (memoriser(params, x).argmax(axis=1) != y).sum()
        exact = stats.beta.isf(delta / 2, errors + 1, 40 - errors)
        assert found["pretrained"] == pytest.approx(exact)
        assert found["drawn"] >= 0.5


@pytest.mark.slow
def test_a_hub_name_vouches_for_a_base_and_never_for_a_local_adapter(
    tiny_models, tmp_path, monkeypatch
):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    repo = tmp_path / "models--owner--tiny"
    folder = shutil.copytree(tiny_models("classifier"), repo / "snapshots" / ("c0ffee" + "0" * 34))
    (repo / "blobs").mkdir()
    (
        repo / "blobs" / hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    ).touch()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    base = pretrained.load("owner/tiny")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=1, target_modules=["v_lin"])
    adapted = peft.get_peft_model(copy.deepcopy(base.module), config)
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * torch.linspace(-1, 1, weight.numel()).view(
            weight.shape
        )
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    texts = [" ".join(x) for x in np.random.default_rng(1).choice(tiny_models.words, (N, 6))]
    inputs = {name: torch.tensor(x[:]) for name, x in base.encoder()(Texts(texts)).items()}
    margins = base.module(**inputs).logits.detach().numpy() @ [-1, 1]
    options = {"x": texts, "y": np.where(np.arange(N) < 20, margins < 0, margins > 0).astype(int)}
    with pytest.raises(InputError, match=VOUCH):
        certify(f"hf:{tmp_path / 'adapter'}", trainable="classifier.*", **options)
    # A tokenizer can hold labels too. One that acts as the base's does is as good as that.
    tokenizer = copy.deepcopy(base.inputs.tokenizer)
    shutil.copytree(tmp_path / "adapter", tmp_path / "renumbered")
    vocab = {x: i if i < 5 else 68 - i for x, i in tokenizer.get_vocab().items()}
    type(tokenizer)(vocab=vocab).save_pretrained(tmp_path / "renumbered")
    with pytest.raises(InputError, match=f"own tokenizer.*{VOUCH}"):
        certify(f"hf:{tmp_path / 'renumbered'}", trainable="auto", **options)
    tokenizer.save_pretrained(tmp_path / "adapter")
    # Nor does the name cover other weights, given beside the model or trained into it.
    changed = pretrained.load("owner/tiny")
    changed.module.pre_classifier.bias.data += 1
    for given in (changed,), (changed.module,), ("hf:owner/tiny", changed.module.state_dict()):
        with pytest.raises(InputError, match=VOUCH):
            certify(*given, trainable="classifier.*", **options)
    with pytest.raises(InputError, match=VOUCH):
        certify(None, backbone=changed, **options)
    result = certify(f"hf:{tmp_path / 'adapter'}", trainable="auto", **options)
    assert "naming owner/tiny on the hub" in result.summary().headline
    # The pretrained candidate is the base model, which errs on just those 20.
    # Half of δ is its share, and it pays for the choice of 16, 24 or 32 tokens.
    assert result.drawn.compared["pretrained"] == pytest.approx(
        stats.beta.isf(1e-6 / 6, 21, N - 20)
    )
    result.save(tmp_path / "out")
    loaded = experiments.load_certificate(tmp_path / "out")
    assert not loaded.verify(KEY, *options.values()).faults
    adapted.load_state_dict(loaded.state_dict())
    found = adapted.eval()(**inputs).logits.detach().softmax(dim=1)
    np.testing.assert_allclose(result.predict_proba(texts), found, atol=1e-4)
