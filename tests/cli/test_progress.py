"""What a command says while it works."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special

from uc_jax import InputError, cli, experiments
from uc_jax.cli import certify, terminal

SMALL = ["--steps=20", "--prior_steps=20", "--batch_size=8", "--draws=500", "--candidates=4"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(terminal, "_LOG_EVERY_SECONDS", -1)
    y = np.arange(200) % 2
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(200, 2)) + 50 * y[:, None], y=y)
    np.savez("weights.npz", **{"Dense_0/kernel": np.eye(2), "Dense_0/bias": np.zeros(2)})
    return "--data=data.npz"


def percentages(log):
    return [int(x) for x in re.findall(r"\((\d+)%, after", log)]


def test_the_bar_goes_through_its_stages_and_never_back(data, capsys):
    with terminal.Bar({"one": 1, "skipped": 1, "two": 2}) as bar:
        for call in ("one: 0.5", 1, 2), ("a loop", 9, 9), ("one", 0, 2), ("two", 1, 2):
            bar(*call)
    log = capsys.readouterr().err
    assert percentages(log) == [12, 12, 12, 75]
    assert "[1/3] one: 0.5, a loop 9/9" in log
    assert "[3/3] two" in log


@pytest.mark.whole
def test_each_command_has_one_rising_bar(data, capsys):
    for line in (
        ["certify", *SMALL, data],
        ["certify", *SMALL, data, "--prior=learnt", "--hidden=0"],
        ["certify", data, "--verify=results-certify"],
        ["bounds", data, "--params=weights.npz", "--mlp=relu", "--noflatness"],
    ):
        assert cli.main(line) == 0
        log = capsys.readouterr().err
        shown = percentages(log)
        assert shown == sorted(shown)
        assert shown[0] == 0
        assert shown[-1] >= 60
        # The bar does not stand still while a second architecture trains.
        training = percentages("\n".join(x for x in log.splitlines() if "posterior" in x))
        assert all(training.count(x) <= 3 for x in training)


@pytest.mark.whole
def test_a_study_counts_the_networks_that_get_your_own_measure(data, capsys):
    Path("spread.py").write_text("def spread(context): return context.margins.std()")
    grid = "--input_dim=2 --widths=16 --depths=3 --learning_rates=0.1 --sizes=70,90 --seeds=2"
    flags = [*grid.split(), "--batch_sizes=16", "--cross_entropy=0.3", "--test_size=500"]
    assert cli.main(["study", *flags, "--measures=spread.py:spread"]) == 0
    assert re.findall(r"measuring stored runs (\d)/4", capsys.readouterr().err) == [*"1234"]


@pytest.mark.whole
def test_the_bound_that_is_shown_pays_for_its_kl_when_no_point_is_wrong(data):
    config = experiments.CertifyConfig(
        data="data.npz", hidden=0, steps=20, learning_rate=3, draws=500, candidates=0
    )
    stages = []
    stored = experiments.run_certify(config, "out", progress=lambda *told: stages.append(told[0]))
    shown = np.float64(re.findall(r"error (\S+), KL (\S+), bound (\S+)", "\n".join(stages)))
    np.testing.assert_allclose(shown[:, 2], stored.history["bound"], atol=5e-4)
    error, kl = stored.history[["error", "kl"]].iloc[-1]
    assert error < 1e-6

    def excess(p):
        return special.rel_entr([error, 1 - error], [p, 1 - p]).sum() - kl / stored.certificate.n

    assert shown[-1, 2] >= optimize.brentq(excess, error + 1e-9, 1 - 1e-15) > 0.01


@pytest.mark.parametrize(
    ("flags", "is_said"),
    [
        ("--model=net.onnx", True),
        ("--model=net.py:holding", True),
        ("--drawn_model=net.py:holding", True),
        ("--drawn_model=net.onnx --model=net.py:holding --unlabelled=data.npz", True),
        ("--model=net.py:bare", False),
    ],
)
def test_certify_says_first_that_trained_weights_are_discarded(
    data, flags, is_said, capsys, monkeypatch
):
    def stop(*arguments, **options):
        raise InputError("the work would start here")

    monkeypatch.setattr(certify, "certify_files", stop)
    Path("net.onnx").touch()
    Path("net.py").write_text(
        "from flax import linen, nnx\n"
        "bare, holding = linen.Dense(2), nnx.Linear(2, 2, rngs=nnx.Rngs(0))\n"
    )
    assert cli.main(["certify", data, *flags.split()]) == 2
    said = capsys.readouterr()
    assert "would start here" in said.err
    assert re.fullmatch("Any trained weights .* discarded.*--unlabelled.*\n" * is_said, said.out)


def test_help_shows_a_boolean_flag_as_its_text_describes_it(capsys):
    assert cli.main(["bounds", "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "  --pretrained (off by default)" in lines
    assert "  --flatness (on by default: --noflatness turns it off)" in lines
    assert not [line for line in lines if line.startswith("  --no")]
