import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uc_jax import InputError, cli, experiments
from uc_jax.data import load_data
from uc_jax.experiments.sweep.sources import open_source


def drawn(source):
    return [draw.on_host() for draw in source.flattened().draws(4, 300, 0)]


@pytest.fixture
def sorted_file(tmp_path):
    y = np.repeat([0, 1, 2], 200)
    x = np.random.default_rng(0).normal(size=(600, 4)) + 6 * np.eye(4)[y]
    np.savez(tmp_path / "Points.npz", x=100 * x.reshape(600, 2, 2), y=np.array(list("abc"))[y])
    return tmp_path / "Points.npz"


def test_a_sorted_file_is_split_at_random_and_scaled(small_sweep, sorted_file):
    source = open_source(small_sweep(data=sorted_file))
    sample, test = drawn(source)
    assert (source.classes, source.config.input_dims, len(test.y)) == (3, (4,), 120)
    assert len(np.unique(np.vstack([sample.x, test.x]), axis=0)) == 420
    assert min(np.bincount(test.y).min(), np.bincount(sample.y[-120:]).min()) > 25
    assert np.square(test.x).sum(axis=1).mean() == pytest.approx(1)
    with pytest.raises(InputError, match="480 points to train on"):
        open_source(small_sweep(data=sorted_file, sizes=(481,)))


def test_label_noise_moves_its_share_to_each_other_class(small_sweep, sorted_file):
    clean, noisy = (
        drawn(open_source(small_sweep(data=sorted_file, label_noise=noise))) for noise in (0, 0.4)
    )
    for before, after in zip(clean, noisy, strict=True):
        assert np.array_equal(before.x, after.x)
        moves = np.bincount((after.y - before.y) % 3)
        assert stats.chisquare(moves, moves.sum() * np.array([0.6, 0.2, 0.2])).pvalue > 0.01


@pytest.mark.whole
def test_the_sweep_on_a_file_is_tied_to_its_contents(sorted_file, tmp_path, capsys):
    flags = "--sizes=100,300 --seeds=2 --width=8 --depth=3 --batch_size=7 --loss=softmax"
    flags = ["sweep", *flags.split(), f"--out={tmp_path / 'out'}", "--stopping=validation"]
    assert cli.main([*flags, f"--data={sorted_file}"]) == 0
    table = pd.read_csv(tmp_path / "out/sweep.csv")
    assert (table["test_error"] < 0.1).all()
    assert table[["witness_error", "vc_certificate"]].isna().all(axis=None)
    assert (table["covering_certificate_log10"] > 0).all()
    assert (tmp_path / "out/figure4.png").exists()

    stored = experiments.load_run(tmp_path / "out/runs/sweep/d4_validation_m100_seed0.npz")
    assert stored.params["params"]["Dense_2"]["bias"].shape == (3,)
    with np.load(sorted_file) as file:
        np.savez(tmp_path / "other.npz", x=file["x"] + 1, y=file["y"])
    assert cli.main([*flags, f"--data={tmp_path / 'other.npz'}"]) == 2
    assert "data_digest" in capsys.readouterr().err


def test_the_share_that_is_held_out_and_the_order_of_the_classes(
    small_sweep, sorted_file, tmp_path
):
    config = small_sweep(data=sorted_file, sizes=(50,))
    plain = open_source(config)
    points, names = (
        len(plain.pool.points.y) + len(plain.test.points.y),
        sorted(set(load_data(sorted_file).y)),
    )
    assert (
        len(open_source(dataclasses.replace(config, test_fraction=0.5)).test.points.y) == points / 2
    )
    listed, turned = (
        open_source(dataclasses.replace(config, classes=x)) for x in (names, names[::-1])
    )
    np.testing.assert_array_equal(turned.pool.points.y, len(names) - 1 - plain.pool.points.y)
    plain.store(tmp_path).claim()
    listed.store(tmp_path)
    with pytest.raises(InputError, match="classes="):
        turned.store(tmp_path)
