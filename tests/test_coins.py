"""On labels from a fair coin the true error is 1/2, so no certificate may be lower.

Nor may one be below the best constant's loss, on any other target that is noise.
"""

import contextlib
import json
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
import pytest

from uc_jax import InputError, bounds, cli, experiments, pac_bayes

# With this δ, chance cannot fail a test.
DELTA, N, DIM = 1e-6, 300, 600
TRAINING = {"steps": 200, "prior_steps": 100, "batch_size": 64, "draws": 20_000, "delta": DELTA}
SLIPS = ("none", "twice", "copies", "overlap", "test copies", "seen reference")


class Coins(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def coins(generator, slip, scale):
    """There are more dimensions than points, so a linear model can memorise them."""
    x, y = generator.normal(size=(2 * N, DIM)) * scale, generator.integers(2, size=2 * N)
    train, test = np.arange(N), np.arange(N, 2 * N)
    train = generator.permutation(train % {"twice": N // 2, "copies": 8}.get(slip, N))
    if slip == "overlap":
        test = generator.permutation(N)
    elif slip == "test copies":
        test = N + test % 4
    return Coins(np.float32(x[train]), y[train], np.float32(x[test]), y[test])


def memorised(x, y):
    return np.float32(np.linalg.lstsq(np.float64(x), 2.0 * y[:, None] - 1, rcond=1e-6)[0])


def cases(seed, each):
    """Each slip at the scale 1, where no refusal is allowed, and at random ones."""
    powers = np.random.default_rng(seed).permutation(np.linspace(-30, 30, each * len(SLIPS)))
    scaled = zip(SLIPS * each, powers.round().tolist(), strict=True)
    return [*((slip, 0) for slip in SLIPS), *scaled]


def allowing_a_refusal(power):
    return contextlib.suppress(*[InputError] * (power != 0))


@pytest.mark.parametrize(("slip", "power"), cases(0, 4))
def test_the_report(slip, power):
    generator = np.random.default_rng([SLIPS.index(slip), int(power) + 30])
    data = coins(generator, slip, 10.0**power)
    w = memorised(data.x, data.y)
    params, apply_fn = [
        ([w], lambda p, x: x @ p[0]),
        ([np.c_[-w, w], np.eye(2, dtype=np.float32)], lambda p, x: nn.relu(x @ p[0]) @ p[1]),
        ([np.c_[-w, w], np.eye(2, dtype=np.float32)], lambda p, x: nn.tanh(x @ p[0]) @ p[1]),
        (
            [np.c_[-w, w], np.eye(2, dtype=np.float32)],
            lambda p, x: (z := x @ p[0]) + nn.relu(z @ p[1]),
        ),
    ][generator.integers(4)]
    start = [array * np.float32(0.99999) for array in params] if slip == "seen reference" else None
    test = {"x_test": data.x_test, "y_test": data.y_test}
    # Test points could refute a false certificate, and so hide it.
    for given in test, {}:
        found = bounds.report(apply_fn, params, *data[:2], start, DELTA, flatness=False, **given)
        assert found["train_error"].value == 0
        assert found.to_frame().query("kind == 'certificate'")["value"].min() >= 0.5


MODELS = [
    nn.Dense(2, use_bias=False, kernel_init=nn.initializers.zeros),
    nn.Dense(1),
    nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)]),
]


@pytest.mark.parametrize(("slip", "power"), [*cases(1, 1), ("none", -20)])
@pytest.mark.slow
def test_certify(slip, power):
    generator = np.random.default_rng([SLIPS.index(slip), int(power) + 30, 1])
    data, key = coins(generator, slip, 10.0**power), jax.random.key(generator.integers(1000))
    model = MODELS[1 if slip == "seen reference" else 0 if power == -20 else generator.integers(3)]
    start = model.init(key, data.x[:1])
    if slip == "seen reference":
        start["params"]["kernel"] = memorised(data.x, data.y)
    prior = "learnt" if slip == "twice" else "data_free"
    settings = pac_bayes.Settings(
        prior=prior, learning_rate=0.3, prior_learning_rate=0.02, candidates=256, **TRAINING
    )
    test = (
        {"x_test": data.x_test, "y_test": data.y_test}
        if "test" in slip or slip == "overlap"
        else {}
    )
    memoriser = lambda w, x: x @ w[0], [memorised(data.x, data.y)]
    own = {"own_network": memoriser, "unlabelled": data.x_test}
    with allowing_a_refusal(power):
        result = pac_bayes.certify(key, model.apply, start, *data[:2], settings, **test, **own)
        if slip == "seen reference" and not power:
            assert result.drawn.charges["prior of mean zero"] == pytest.approx(np.log(5))
        limits = [result.certificate.prior_holdout_certificate]
        for found in result.certificate, result.drawn, result.own_network:
            limits += found.certificate, found.holdout_certificate
        assert min(limit for limit in limits if limit is not None) >= 0.5


def noise(generator, loss, slip, units=60):
    """Inputs that can be memorised, with their targets and groups. No true loss is under 1/2.

    A unit is an input that is measured 30 times, or a group of near rows, that share a target.
    """
    sizes = generator.geometric(1 / 30, units) if slip == "groups" else np.full(units, 30)
    unit = generator.permutation(np.arange(units).repeat(sizes))
    x = generator.normal(size=(units, 100))[unit]
    if loss == "absolute":
        y = generator.uniform(-1, 1, units)[unit] + generator.normal(0, 0.1, len(unit))
    else:
        y = generator.integers(2, size=(units, 3) if loss == "hamming" else units)[unit]
    if slip == "groups":
        return np.float32(x + generator.normal(0, 0.05, x.shape)), y, unit
    return np.float32(x), y, None


@pytest.mark.parametrize(
    ("loss", "slip", "prior"),
    [
        ("absolute", "replicates", "data_free"),
        ("absolute", "groups", "learnt"),
        ("balanced", "groups", "data_free"),
    ],
)
@pytest.mark.slow
def test_certify_on_noise_of_any_kind(loss, slip, prior):
    x, y, groups = noise(np.random.default_rng(4), loss, slip)
    settings = pac_bayes.Settings(prior=prior, learning_rate=0.3, **TRAINING)
    options = {"loss": loss, "loss_cap": 3 if loss == "absolute" else None, "groups": groups}
    result = pac_bayes.certify(jax.random.key(0), x=x, y=y, settings=settings, hidden=0, **options)
    drawn, randomised = result.drawn, result.certificate
    limits = [drawn.certificate, drawn.balanced, *(drawn.compared or {}).values()]
    limits += [randomised.certificate, randomised.prior_holdout_certificate] if randomised else []
    limits += [np.mean(list(drawn.per_class.values()))] if drawn.per_class else []
    assert min(limit for limit in limits if limit is not None) >= 0.5


@pytest.mark.parametrize("slip", ["replicates", "groups"])
@pytest.mark.parametrize("loss", ["absolute", "hamming", "balanced"])
def test_the_report_on_noise_whose_test_rows_share_the_training_units(loss, slip):
    x, y, groups = noise(np.random.default_rng(5), loss, slip)
    signs = y if loss == "absolute" else 2.0 * y - 1
    w = np.float32(np.linalg.lstsq(x[::2], signs[::2].reshape(len(x[::2]), -1), rcond=1e-3)[0])
    options = {"loss": loss, "loss_cap": 3 if loss == "absolute" else None}
    if groups is not None:
        options |= {"groups": groups[::2], "groups_test": groups[1::2]}
    found = bounds.report(
        *(lambda w, x: x @ w, w, x[::2], y[::2]),
        **{"x_test": x[1::2], "y_test": y[1::2], "delta": DELTA, **options},
        measures=["test_error", "holdout_certificate"],
    )
    assert found["test_error"].value < 0.25
    assert found["holdout_certificate"].value >= 0.5


@pytest.mark.parametrize(
    ("slip", "power", "prior"),
    [
        ("twice", 0, "learnt"),
        ("copies", -30, "data_free"),
        ("overlap", 30, "learnt"),
    ],
)
@pytest.mark.whole
def test_the_certify_command(slip, power, prior, tmp_path, capsys):
    data = coins(np.random.default_rng(2), slip, 10.0**power)
    np.savez(tmp_path / "coins.npz", **dict(list(data._asdict().items())[: 4 if power > 0 else 2]))
    flags = [f"--{name}={value}" for name, value in TRAINING.items()]
    flags += [f"--prior={prior}", "--hidden=0", "--prior_learning_rate=0.1", "--learning_rate=0.3"]
    given = f"--data={tmp_path / 'coins.npz'}"
    assert cli.main(["certify", given, *flags, f"--out={tmp_path}"]) == 0
    summary = json.loads((tmp_path / "certificate.json").read_text())
    assert min(x for name, x in summary.items() if name.endswith("certificate") and x) >= 0.5
    assert summary["drawn"]["certificate"] >= 0.5
    assert "--natural_repeats" in capsys.readouterr().out
    assert cli.main(["certify", given, f"--verify={tmp_path}"]) == 0


@pytest.mark.whole
def test_the_sweep_and_a_folder_that_it_filled_without_the_guard(tmp_path):
    data = coins(np.random.default_rng(3), "copies", 1)
    np.savez(tmp_path / "coins.npz", **data._asdict())
    flags = [f"--data={tmp_path / 'coins.npz'}", f"--delta={DELTA}", f"--out={tmp_path}"]
    flags += [f"--sizes={N}", "--seeds=1", "--width=16", "--stopping=validation", "--shard=0/1"]
    limits = []
    for lift in True, False, True:
        assert cli.main(["sweep", *flags, f"--natural_repeats={lift}"]) == 0
        table = experiments.load_sweep_table(tmp_path)
        limits.append(table.filter(regex="certificate$").min(axis=None))
        assert ("count as errors" in table["note"][0]) != lift
    assert limits[0] == limits[2] < 0.5 <= limits[1]
