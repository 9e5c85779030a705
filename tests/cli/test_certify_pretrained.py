"""`certify` on raw images and text, with a backbone or a model's own weights, and its folder."""

import dataclasses
import json
import shutil
from pathlib import Path

import flax
import jax
import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, cli, data, experiments, pac_bayes, pretrained

torch, Image = pytest.importorskip("torch"), pytest.importorskip("PIL.Image")
safetensors = pytest.importorskip("safetensors.torch")
load_file = safetensors.load_file
pytestmark = [pytest.mark.whole, pytest.mark.usefixtures("in_a_folder")]

SMALL = pac_bayes.Settings(steps=100, batch_size=32, draws=2000, candidates=8, pretrained=True)
FLAGS = "--steps=100 --batch_size=32 --draws=2000 --candidates=8 --out=out"
TEXT = "--data=reviews.csv --text_column=review"
KEY = jax.random.key(0)
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.fc = nn.Linear(36, 2)

    def forward(self, x):
        return self.fc(self.body(x))
"""


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reviews(tiny_models):
    generator = np.random.default_rng(0)
    labels = generator.choice(["negative", "positive"], 200)
    words = [generator.choice(tiny_models.words, generator.integers(6, 20)) for _ in labels]
    mood = np.where(labels == "positive", "great good", "awful bad")
    texts = [" ".join([first, *rest]) for first, rest in zip(mood, words, strict=True)]
    table = pd.DataFrame({"review": texts, "label": labels})
    table.to_csv("reviews.csv", index=False)
    return table


@pytest.fixture
def paths():
    generator, found = np.random.default_rng(0), []
    for index in range(120):
        found.append(Path("images", ["cat", "dog"][index % 2], f"{index}.png"))
        found[-1].parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 200, (12 + index % 5, 14, 3))
        pixels[..., 0] += 50 * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(found[-1])
    return found


def run(line):
    return cli.main(["certify", *line.split()])


def refusal(line, capsys):
    capsys.readouterr()
    assert run(line) == 2
    return capsys.readouterr().err


def edit(change):
    stored = json.loads((path := Path("out/certificate.json")).read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def assert_an_edited_export_is_rejected(verify, name, capsys):
    kept, state = (path := Path("out/drawn.safetensors")).read_bytes(), load_file(path)
    path.write_bytes(safetensors.save(state | {name: state[name] + 0.01}))
    assert run(verify) == 1
    assert "drawn.safetensors is not the certified" in " ".join(capsys.readouterr().out.split())
    path.write_bytes(kept)


def probabilities(module, *inputs, **named):
    with torch.no_grad():
        outputs = module.eval()(*map(torch.tensor, inputs), **named)
    return getattr(outputs, "logits", outputs).softmax(1).numpy()


def test_a_backbone_is_pinned_and_its_head_predicts_alike_in_pytorch(tiny_models, reviews, capsys):
    shutil.copytree(tiny_models("text_encoder"), "encoder")
    assert "--pretrained" in refusal(f"{TEXT} {FLAGS} --backbone=encoder", capsys)
    assert run(f"{TEXT} {FLAGS} --backbone=encoder --pretrained --max_tokens=12") == 0
    printed, page = capsys.readouterr().out, Path("out/report.html").read_text()
    for words in "never saw these points", "up to 12 tokens", "texts were cut":
        assert words in printed
        assert words in page
    assert json.loads(Path("out/certificate.json").read_text())["format_version"] == 3
    assert not any(reviews.review[0].encode() in x.read_bytes() for x in Path("out").glob("*.*"))

    stored = experiments.load_certificate("out")
    predicted = stored.predict(reviews)
    assert stored.design.hidden == ()
    errors = (predicted != reviews.label)[stored.split.bound]
    assert errors.mean() == pytest.approx(stored.drawn.train_error)
    assert stored.predict(reviews.review[3]).tolist() == [predicted[3]]
    head = torch.nn.Linear(16, 2)
    head.load_state_dict(load_file("out/drawn.safetensors"))
    features = pretrained.Backbone("encoder", max_tokens=12)(list(reviews.review))
    expected = stored.predict_proba(reviews.review)
    np.testing.assert_allclose(probabilities(head, features), expected, atol=1e-3)

    verify = "--verify=out --data=reviews.csv"
    assert run(verify) == 0
    assert_an_edited_export_is_rejected(verify, "bias", capsys)
    assert "--pretrained" in refusal(f"{verify} --nopretrained", capsys)
    Path("encoder").rename("moved")
    assert "encoder" in refusal(verify, capsys)
    assert (experiments.load_certificate("out", "moved").predict(reviews) == predicted).all()
    assert "other weights" in refusal(f"{verify} --backbone={tiny_models('classifier')}", capsys)
    edit(lambda x: x["design"].update(vouched_by="owner/public-model"))
    assert run(f"{verify} --backbone=moved") == 1
    edit(lambda x: x["design"]["encoder"]["pin"].update(weights="0" * 64))
    assert "other weights" in refusal(f"{verify} --backbone=moved", capsys)


def test_a_regression_on_groups_of_images_exports_its_hidden_layer(tiny_models, paths):
    y = 1000 + 10 * (np.arange(120) % 2) + np.random.default_rng(0).normal(size=120)
    groups, backbone = np.arange(120) // 2, tiny_models("image_encoder")
    options = {"loss": "absolute", "hidden": 8, "test_fraction": 0.25, "backbone": backbone}
    result = pac_bayes.certify(KEY, x=paths, y=y, settings=SMALL, groups=groups, **options)
    head = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    head.load_state_dict(result.state_dict())
    found = head(torch.tensor(result.encoder(paths))).detach().numpy().ravel()
    np.testing.assert_allclose(found, result.predict(list(map(Image.open, paths))), atol=1e-2)
    assert result.drawn.unit == "groups"
    assert not result.verify(KEY, paths, y, groups=groups).faults
    with pytest.raises(InputError, match="other points"):
        result.verify(KEY, paths[::-1], y, groups=groups)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hamming", "brier", "top_2"])
def test_a_backbone_counts_each_loss_as_it_predicts(loss, tiny_models, reviews):
    generator, texts = np.random.default_rng(1), list(reviews.review)
    y = generator.integers(2, size=(200, 3)) if loss == "hamming" else np.arange(200) % 3
    # The last text is the first again, under other labels.
    texts[-1], y[-1] = texts[0], 1 - y[0]
    head = torch.nn.Linear(16, 3) if loss == "brier" else None
    options = {"loss": loss, "backbone": tiny_models("text_encoder")}
    settings = dataclasses.replace(SMALL, scaling_points=0 if head is None else None)
    result = pac_bayes.certify(KEY, head, x=texts, y=y, settings=settings, **options)
    stored = experiments.load_certificate(result.save("out"), head)
    found = stored.predict_proba(texts)
    losses = {
        "hamming": lambda: ((found > 0.5) != y).mean(axis=1),
        "brier": lambda: ((found - np.eye(3)[y]) ** 2).sum(axis=1),
        "top_2": lambda: found.argmin(axis=1) == y,
    }[loss]()
    rows = stored.drawn.n
    assert stored.drawn.train_error == pytest.approx(losses[:rows].mean(), abs=1e-5)
    assert "copies" in " ".join(stored.drawn.notes)
    assert not stored.verify(KEY, texts, y).faults
    (module := torch.nn.Linear(16, 3)).load_state_dict(load_file("out/drawn.safetensors"))
    logits = module(torch.tensor(stored.encoder(texts))).detach()
    exported = logits.sigmoid() if loss == "hamming" else logits.softmax(1)
    np.testing.assert_allclose(exported, found, atol=1e-3)


def test_a_hub_models_head_is_stored_alone_and_loads_into_it(tiny_models, reviews, capsys):
    hf, folder = pytest.importorskip("transformers"), tiny_models("classifier")
    line = f"{FLAGS} --text_column=review --model=hf:{folder} --trainable=classifier.* --pretrained"
    reviews.replace({"negative": "b", "positive": "a"}).to_csv("renamed.csv", index=False)
    assert "--classes" in refusal(f"{line} --data=renamed.csv", capsys)
    assert run(f"{line} --data=renamed.csv --classes=b,a") == 0
    assert run("--verify=out --data=renamed.csv") == 0
    stored = experiments.load_certificate("out")
    names = {"classifier.weight", "classifier.bias"}
    assert stored.classes == ["b", "a"]
    assert set(np.load("out/drawn.npz")) == set(load_file("out/drawn.safetensors")) == names

    # The second text is longer than any that was trained on.
    texts = [reviews.review[0], " ".join(tiny_models.words[:29])]
    tokens = hf.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    tokens = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    for state, strict in (stored.state_dict(), True), (load_file("out/drawn.safetensors"), False):
        module = hf.AutoModelForSequenceClassification.from_pretrained(folder)
        module.load_state_dict(state, strict=strict)
        found = probabilities(module, **tokens)
        np.testing.assert_allclose(found, stored.predict_proba(texts), atol=1e-4)


def test_a_checkpoints_weights_are_kept_and_others_are_refused(paths, capsys):
    Path("net.py").write_text(NET)
    exec(NET, names := {})
    for name in "epoch_12.pt", "other.pt":
        torch.save({"epoch": 12, "model": names["Net"]().state_dict()}, name)
    model = "--data=images --model=net.py:Net"
    line = f"{model} {FLAGS} --image_size=8 --image_mean=0.5 --params=epoch_12.pt"
    assert "--trainable" in refusal(line, capsys)
    assert "--pretrained" in refusal(f"{line} --trainable=fc.*", capsys)
    assert run(f"{line} --trainable=fc.* --pretrained") == 0
    verify = f"--verify=out {model} --params=epoch_12.pt"
    assert run(verify) == 0
    assert_an_edited_export_is_rejected(verify, "fc.bias", capsys)
    assert "other weights" in refusal(f"--verify=out {model} --params=other.pt", capsys)
    assert "name it" in refusal("--verify=out --data=images", capsys)

    module, kept = names["Net"](), torch.load("epoch_12.pt")["model"]
    module.load_state_dict(kept)
    stored = experiments.load_certificate("out", module)
    # The images' colours chose the channels.
    assert stored.drawn.charges["choice of image format"] == pytest.approx(np.log(2))
    (blank := names["Net"]()).load_state_dict(state := stored.state_dict())
    assert state["body.0.weight"].equal(kept["body.0.weight"])
    images = [Image.open(x).resize((8, 8), Image.Resampling.BILINEAR) for x in paths]
    pixels = np.float32(images).transpose(0, 3, 1, 2) / 255 - 0.5
    np.testing.assert_allclose(probabilities(blank, pixels), stored.predict_proba(paths), atol=1e-4)


def test_a_module_that_is_trained_afresh_is_exported_whole():
    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))

    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    result = pac_bayes.certify(KEY, build(), x=x, y=x[:, 0] > 0, settings=SMALL, rotate=True)
    stored = experiments.load_certificate(result.save("out"), build())
    for state in result.state_dict(), stored.state_dict(), load_file("out/drawn.safetensors"):
        (module := build()).load_state_dict(state)
        np.testing.assert_allclose(probabilities(module, x), result.predict_proba(x), atol=1e-5)
    assert not stored.verify(KEY, x, x[:, 0] > 0).faults
    scaling = result.transform._replace(shift=np.ones(3), scale=np.ones(3))
    with pytest.raises(InputError, match="scaled inputs"):
        dataclasses.replace(result, transform=scaling).state_dict()


def test_the_built_in_network_takes_a_folder_of_images(paths):
    small = "--image_channels=1 --prior=learnt --prior_steps=20 --hidden=4"
    assert run(f"--data=images {FLAGS} {small}") == 0
    stored, file = experiments.load_certificate("out"), data.load_data("images")
    assert (stored.design.features, stored.encoder.size) == ("scattering", (32, 32))
    assert "choice of image format" not in stored.drawn.charges
    errors = (stored.predict(file.x) != file.y)[stored.split.bound]
    assert errors.mean() == pytest.approx(stored.drawn.train_error)
    for one in paths[0], str(paths[0]), np.asarray(Image.open(paths[0])):
        assert stored.predict(one).tolist() == stored.predict(paths[:1]).tolist()
    with pytest.raises(InputError, match="certified on images"):
        stored.predict(data.Texts(["a cat"]))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "add --backbone"),
        ("--backbone=ENCODER --features=scattering", "features does not go with backbone"),
        ("--backbone=ENCODER --trainable=auto", "frozen whole"),
        ("--backbone=ENCODER --unlabelled=reviews.csv --model=hf:x", "unlabelled does not go"),
        ("--backbone=ENCODER --sizes=100", "for the spheres"),
        ("--backbone=ENCODER --image_mean=0.5", "give only --image_size"),
        ("--backbone=ENCODER --loss=top_5", "top"),
        ("--backbone=ENCODER --loss=next_token", "uc-jax bounds"),
        ("--backbone=ENCODER --scaling_points=500", "scaling_points"),
        ("--trainable=auto", "give that as --model"),
    ],
)
def test_what_does_not_combine_is_refused_before_the_features(
    flags, words, tiny_models, reviews, capsys, monkeypatch
):
    def few(self, x, progress=None):
        assert len(x) < len(reviews)
        return np.ones((len(x), 16), np.float32)

    monkeypatch.setattr(pretrained.Backbone, "__call__", few)
    flags = flags.replace("ENCODER", str(tiny_models("text_encoder")))
    assert words in refusal(f"{TEXT} --pretrained {flags}", capsys)


def test_a_linen_models_file_is_kept_and_verified_with_no_drawn_network(capsys):
    Path("net.py").write_text("from uc_jax import networks\nnet = networks.MLP(width=4)\n")
    exec(Path("net.py").read_text(), names := {})
    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    np.savez("data.npz", x=x, y=x[:, 0] > 0)
    Path("w.msgpack").write_bytes(flax.serialization.to_bytes(names["net"].init(KEY, x)))
    given = "--data=data.npz --model=net.py:net --params=w.msgpack"
    assert run(f"{given} {FLAGS} --trainable=Dense_1/* --pretrained --candidates=0") == 0
    assert all("Dense_1" in name for name in np.load("out/posterior.npz"))
    assert run(f"--verify=out {given}") == 0
    assert "--pretrained" in refusal(f"--verify=out {given} --nopretrained", capsys)
    edit(lambda x: x["design"].pop("vouched_by"))
    assert run(f"--verify=out {given}") == 1
