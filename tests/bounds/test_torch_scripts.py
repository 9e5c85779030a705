"""Models as PyTorch's users write them, in training scripts."""

import sys

import numpy as np
import pytest

from uc_jax import InputError, bounds, data, networks
from uc_jax.bounds.chance import _normalised
from uc_jax.bounds.image_fit import fitted_format
from uc_jax.runs.user_code import import_model

torch = pytest.importorskip("torch")
nn = torch.nn
TOKENS = np.random.default_rng(0).integers(20, size=(6, 24))
SCRIPT = """
import argparse
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=5, required={required})
flags = parser.parse_args()
class Net(nn.Linear):
    def __init__(self, classes):
        super().__init__(flags.width, classes)
model = Net(3)
"""


class Generator(nn.Module):
    """It scores only the last position unless it has targets, and gives a loss too."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 20), nn.Embedding(24, 20)

    def forward(self, idx, targets=None):
        assert idx.size(1) <= 24, "too long"
        logits = self.words(idx) + self.places(torch.arange(idx.size(1)))
        if targets is None:
            return logits[:, [-1], :], None
        return logits, nn.functional.cross_entropy(logits.view(-1, 20), targets.view(-1))


def test_a_language_model_takes_any_length_and_scores_every_position():
    module, short = Generator(), torch.tensor(TOKENS[:, :7])
    apply_fn, params = networks.from_torch(module, TOKENS)
    expected = module(short, short)[0].detach()
    np.testing.assert_allclose(apply_fn(params, TOKENS[:, :7]), expected, atol=1e-6)
    assert module(short)[0].shape[1] == 1


def test_documents_past_a_language_models_limit_ask_for_max_tokens():
    with pytest.raises(InputError, match=r"too long.*--max_tokens"):
        bounds.report(Generator(), x_test=np.tile(TOKENS, 2), loss="next_token")


def test_a_script_does_not_see_our_flags_and_its_faults_have_remedies(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ours := ["uc-jax", "bounds", "--width=7"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "train.py").write_text(SCRIPT.format(required=False))
    assert import_model(f"{path}:model").in_features == 5
    assert sys.argv is ours
    with pytest.raises(InputError, match=r"add `model = Net\(\.\.\.\)`"):
        import_model(f"{path}:Net")
    with pytest.raises(InputError, match="it defines Net, model, and no net"):
        import_model(f"{path}:net")
    path.write_text(SCRIPT.format(required=True))
    with pytest.raises(InputError, match="exits when it is imported"):
        import_model(f"{path}:model")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"train\.py needs torch: pip install torch"):
        import_model(f"{path}:model")


def test_a_report_reads_a_checkpoint_by_its_path(tmp_path):
    trained, x = nn.Linear(24, 2), np.float32(TOKENS)
    checkpoint = {"epoch": 12, "model": trained.state_dict(), "loss": torch.tensor(0.3)}
    torch.save(checkpoint, path := tmp_path / "a.pt")
    given = {"x_test": x, "y_test": [1] * 6, "classes": [0, 1], "measures": ["test_margin_q00"]}
    least = trained(torch.tensor(x)).diff().min().item()
    found = bounds.report(nn.Linear(24, 2), path, **given)
    assert found["test_margin_q00"].value == pytest.approx(least, abs=1e-4)
    with pytest.raises(InputError, match="such as 'model'"):
        bounds.report(trained, checkpoint, **given)
    with pytest.raises(InputError, match="load_weights"):
        bounds.report(lambda w, x: x @ w, path, **given)
    with pytest.raises(InputError, match="load_data"):
        bounds.report(trained, path, "images/")


@pytest.mark.parametrize("as_tree", [False, True])
def test_an_mlp_gets_pictures_flattened_in_pytorchs_order(as_tree):
    pytest.importorskip("PIL")
    pixels = np.random.default_rng(0).integers(256, size=(3, 6, 6, 3), dtype=np.uint8)
    images, model = data.Images.of_array(pixels), (nn.Linear(108, 2), None)
    if as_tree:
        model = lambda w, x: x @ w["weight"].T, {"weight": np.zeros((2, 108), np.float32)}
    form, words = fitted_format(*model, images, data.ImageFormat(), are_counted=False)
    expected = np.float32(pixels.transpose(0, 3, 1, 2).reshape(3, -1) / 255)
    np.testing.assert_allclose(form(images)[:], expected, rtol=1e-6)
    assert (form(images).shape, "flattened" in words) == (expected.shape, True)
    # The second normalisation that a warning tries is to [-1, 1].
    np.testing.assert_allclose([*_normalised(expected, form)][1][1], 2 * expected - 1, atol=1e-6)
