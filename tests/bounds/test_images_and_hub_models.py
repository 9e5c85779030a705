"""Reports on images and texts, for a user's network and for Hugging Face's."""

import json
import math

import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax import InputError, bounds, cli, data
from uc_jax.bounds.image_fit import fitted_format
from uc_jax.data.raw import Images
from uc_jax.measures import sequences

Image = pytest.importorskip("PIL.Image")
NET = """
from torch import nn
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(),
                         nn.Linear(72, 2))
"""


def pictures(sizes, seed=0):
    """Noise in RGB, which is brighter in every second picture."""
    generator = np.random.default_rng(seed)
    arrays = (
        generator.integers(0, 120, (*size, 3)) + 100 * (row % 2) for row, size in enumerate(sizes)
    )
    return [Image.fromarray(x.astype(np.uint8)) for x in arrays]


WANTED = "holdout_certificate", "train_error"


def texts(words, count):
    generator = np.random.default_rng(0)
    return [" ".join(generator.choice(words, generator.integers(4, 40))) for _ in range(count)]


def pooled(w, x):
    return x.mean(axis=(1, 2)) @ w


def flattened(w, x):
    return x.reshape(-1, len(w)) @ w


MIXED = [(20, 24), (30, 34), (40, 30)]


@pytest.mark.parametrize(
    ("model", "inputs", "sizes", "expected"),
    [
        (pooled, 3, [(20, 24)] * 3, ((20, 24), False)),
        (pooled, 1, MIXED, ((30, 30), True)),
        (pooled, 3, [(300, 400), (400, 300)], ((224, 224), False)),
        (flattened, 784, MIXED, ((28, 28), True)),
        (flattened, 3072, [(64, 64)] * 2, ((32, 32), False)),
        (flattened, 3 * 48**2, MIXED, ((48, 48), False)),
    ],
)
def test_the_size_and_the_channels_are_the_models_or_else_the_images(
    model, inputs, sizes, expected
):
    images, w = Images(pictures(sizes)), jnp.zeros((inputs, 2))
    form, _ = fitted_format(model, w, images, data.ImageFormat(), are_counted=False)
    assert (form.size, form.grey, form.layout) == (*expected, "channels_last")


def test_a_size_is_never_fitted_to_the_images_that_are_counted():
    given = {"x_test": pictures(MIXED), "y_test": [0, 1, 0], "measures": ["test_error"]}
    with pytest.raises(InputError, match="--image_size"):
        bounds.report(pooled, np.zeros((3, 2), np.float32), **given)


def test_the_warning_names_the_normalisation_that_a_model_needs():
    w = np.float32([[-1, 1]] * 3)
    given = {"x": pictures([(8, 8)] * 64), "y": np.arange(64) % 2, "measures": ["train_error"]}
    assert "--image_mean=0.485,0.456,0.406" in bounds.report(pooled, w, **given).facts["warning"]
    found = bounds.report(pooled, w, image_format=data.ImageFormat(mean=0.45, std=0.2), **given)
    assert found["train_error"].value == 0
    assert "less 0.45 and divided by 0.2" in found.facts["images"]


@pytest.mark.whole
def test_a_checkpoint_on_a_folder_of_mixed_images_scores_as_in_pytorch(tmp_path, monkeypatch):
    torch, scope = pytest.importorskip("torch"), {}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    exec(NET, scope)
    net, images = scope["Net"](), pictures(MIXED * 20)
    torch.save({"epoch": 12, "model": net.state_dict()}, "epoch_12.pt")
    for row, image in enumerate(images):
        (folder := tmp_path / "images" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        image.convert("RGBA" if row % 5 else "L").save(folder / f"{row}.png")
    x = np.float32([x.convert("L").resize((28, 28), Image.Resampling.BILINEAR) for x in images])
    nats = torch.nn.functional.cross_entropy(
        net(torch.tensor(x[:, None] / 255)), torch.arange(60) % 2
    )
    flags = "--model=net.py:Net --params=epoch_12.pt --loss=log --smoothing=1e-12"
    flags += " --measures=train_error,test_error"
    for flag, name in ("data", "train_error"), ("test_data", "test_error"):
        assert not cli.main(["bounds", *flags.split(), f"--{flag}=images/", f"--out={flag}"])
        found = json.loads((tmp_path / flag / "bounds.json").read_text())
        assert found[name] == pytest.approx(nats.item(), rel=1e-4)


@pytest.mark.whole
def test_a_language_models_bits_are_those_of_transformers_own_loss(tiny_models, tmp_path):
    hf, folder = pytest.importorskip("transformers"), tiny_models("causal_lm")
    documents = texts(tiny_models.words, 60)
    lines = [json.dumps({"text": text}) for text in [*documents, "good"]]
    (file := tmp_path / "documents.jsonl").write_text("\n".join(lines))
    flags = f"--model=hf:{folder}", f"--test_data={file}", "--text_column=text", "--loss=next_token"
    assert not cli.main(["bounds", *flags, "--smoothing=1e-15", f"--out={tmp_path / 'out'}"])
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    tokens = (tokenizer(text, return_tensors="pt")["input_ids"][:, :32] for text in documents)
    bits = np.mean([model(x, labels=x).loss.item() for x in tokens]) / math.log(2)
    found = json.loads((tmp_path / "out" / "bounds.json").read_text())
    assert (found["n"], found["test_error"]) == (60, pytest.approx(bits, rel=1e-5))
    assert "nobody can check" in found["headline"]
    assert "bits per token" in (tmp_path / "out" / "report.html").read_text()
    masked = hf.BertForMaskedLM(hf.AutoConfig.from_pretrained(tiny_models("text_encoder")))
    with pytest.raises(InputError, match="looks ahead"):
        bounds.report(masked, x_test=np.arange(64).reshape(8, 8), loss="next_token")


@pytest.mark.slow
def test_a_text_classifier_scores_each_text_as_it_does_alone(tiny_models, monkeypatch):
    hf, folder = pytest.importorskip("transformers"), tiny_models("classifier")
    monkeypatch.setattr(sequences, "_COMPILATION", 0)
    x, y = texts(tiny_models.words, 80), np.array(["positive", "negative"] * 40)
    found = bounds.report(
        f"hf:{folder}", None, x[:50], y[:50], x_test=x[45:], y_test=y[45:], measures=WANTED
    )
    model = hf.AutoModelForSequenceClassification.from_pretrained(folder)
    encode = hf.AutoTokenizer.from_pretrained(folder)
    tokens = (encode(t, truncation=True, max_length=32, return_tensors="pt") for t in x[:50])
    logits = np.array([model(x["input_ids"]).logits[0].tolist() for x in tokens])
    margins = (logits[:, 1] - logits[:, 0]) * np.where(y[:50] == "positive", 1, -1)
    np.testing.assert_allclose(found.margins, margins, atol=1e-4)
    assert "5 of the 35 test points equal a training point" in found["holdout_certificate"].note
    with pytest.raises(InputError, match="--classes"):
        bounds.report(f"hf:{folder}", x_test=x, y_test=["great", "other"] * 40)


@pytest.mark.slow
def test_an_image_classifier_brings_its_own_processor(tiny_models):
    hf, folder = pytest.importorskip("transformers"), tiny_models("vit")
    images, y = pictures(MIXED * 4), np.arange(12) % 3
    labels = np.array(["cat", "dog", "bird"])[y]
    found = bounds.report(f"hf:{folder}", x_test=images, y_test=labels)
    pixels = hf.ViTImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    logits = hf.ViTForImageClassification.from_pretrained(folder)(**pixels).logits.detach().numpy()
    others = np.where(np.eye(3, dtype=bool)[y], -np.inf, logits).max(axis=1)
    np.testing.assert_allclose(found.margins, logits[range(12), y] - others, atol=1e-4)
    assert "--measures" in found.facts["left out"]
    assert "network" not in found.facts
    assert "--flatness" in bounds.report(f"hf:{folder}", None, images, labels)["flatness"].note
    with pytest.raises(InputError, match="only --image_size"):
        bounds.report(f"hf:{folder}", None, images, labels, image_format=data.ImageFormat(std=0.5))
