"""Every route to a certificate refuses grouped or sorted rows, and `keep_columns` lifts that."""

import jax
import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, bounds, data, experiments, pac_bayes

GENERATOR = np.random.default_rng(0)
WHO = np.arange(240) // 4
X = GENERATOR.normal(size=(60, 3))[WHO] + GENERATOR.normal(size=(240, 3)) / 5
GROUPED = (
    pd.DataFrame(X).add_prefix("f").assign(v=WHO**2, label=GENERATOR.integers(2, size=60)[WHO])
)
SORTED = GROUPED.assign(v=np.cumsum(GENERATOR.exponential(size=240)), label=WHO // 30)
W = np.ones((4, 2), np.float32)
QUICK = {"steps": 5, "batch_size": 32, "draws": 240, "candidates": 0}


def linear(w, x):
    return x @ w


@pytest.mark.parametrize("frame", [GROUPED, SORTED], ids=["groups", "order"])
def test_in_python(frame):
    x, y = frame.drop(columns="label"), frame["label"]
    with pytest.raises(InputError, match=r"'v' in x .*--keep_columns"):
        bounds.report(linear, W, x, y)
    with pytest.raises(InputError, match=r"column 3 in x .*--keep_columns"):
        pac_bayes.certify(jax.random.key(0), linear, W, x.to_numpy(), y)
    assert bounds.report(linear, W, x, y, measures=["train_error"])["train_error"].value >= 0.5
    found = bounds.report(linear, W, x, y, measures=["holdout_certificate"], keep_columns="v")
    assert "needs test data" in found["holdout_certificate"].note


def test_a_dropped_column_of_groups(tmp_path):
    GROUPED.to_csv(path := tmp_path / "points.csv", index=False)
    given = {"data": path, "drop_columns": "v"}
    for certify in (
        lambda: experiments.run_certify(experiments.CertifyConfig(**given), tmp_path / "a"),
        lambda: experiments.run_certify(
            experiments.CertifyConfig(**given, test_fraction=0.2), tmp_path / "a"
        ),
        lambda: bounds.report(linear, W[:3], *data.load_data(path, drop_columns="v")[:2]),
    ):
        with pytest.raises(InputError, match=r"'v' in .*points.csv groups the rows"):
            certify()


def test_a_kept_column_is_stored_for_verification(tmp_path):
    SORTED.assign(id=range(240)).to_csv(path := tmp_path / "points.csv", index=False)
    config = experiments.CertifyConfig(data=path, keep_columns="v,id", hidden=0, **QUICK)
    experiments.run_certify(config, out := tmp_path / "out")
    assert not experiments.verify_certificate(jax.random.key(0), out, path).faults
    with pytest.raises(InputError, match=r"'v' in .* sorts the rows"):
        experiments.verify_certificate(jax.random.key(0), out, path, changes={"keep_columns": "id"})


def test_a_group_among_several_inputs():
    x = {"x": np.float32(X), "patient": WHO**2}
    given = lambda w, x: x["x"] @ w, W[:3], x, GROUPED["label"]
    with pytest.raises(InputError, match=r"'patient' in x groups the rows"):
        bounds.report(*given)
    found = bounds.report(*given, measures=["holdout_certificate"], keep_columns=["patient"])
    assert "needs test data" in found["holdout_certificate"].note


@pytest.mark.parametrize("patient", [WHO**2, np.char.add("P", WHO.astype(str))])
def test_an_array_of_groups_beside_images(tmp_path, patient):
    x, y = np.float32(X.reshape(-1, 1, 3)), GROUPED["label"]
    np.savez(path := tmp_path / "images.npz", x=x, y=y, Patient=patient, site=np.arange(240) % 3)
    with pytest.raises(InputError, match=r"'patient' in .*images.npz groups the rows"):
        experiments.run_certify(experiments.CertifyConfig(data=path), tmp_path / "out")
    config = experiments.CertifyConfig(data=path, keep_columns="Patient", hidden=0, **QUICK)
    assert experiments.run_certify(config, tmp_path / "out").certificate.n == 240
