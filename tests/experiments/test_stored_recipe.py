"""A stored network reads a frame as its training table was read, and knows its own model."""

import dataclasses
import json
import re
import shutil

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pyarrow
import pytest

from uc_jax import InputError, data, experiments, pac_bayes

GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "ID": range(120),
        "Height": GENERATOR.normal(size=120).round(3),
        "colour": GENERATOR.choice(["red", "Green", "blue"], 120),
        "zone": GENERATOR.choice(["01", "07"], 120),
        "weight": GENERATOR.normal(size=120).round(3),
    }
)
FRAME["label"] = np.where(FRAME["Height"] + (FRAME["colour"] == "red") > 0.3, "yes", "no")
DUMMIES = pd.get_dummies(FRAME.drop(columns=["ID", "label"]))
X = np.float32(DUMMIES)
READING = {"categorical": ("zone", "colour"), "drop_columns": ("id",)}
QUICK = {"steps": 60, "batch_size": 32, "draws": 240, "candidates": 2}


class Net(nn.Module):
    activation: str = "relu"

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(getattr(nn, self.activation)(nn.Dense(4)(x)))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    FRAME.to_csv(path := tmp_path_factory.mktemp("recipe") / "table.csv", index=False)
    return path


@pytest.fixture(scope="module")
def folder(table):
    config = experiments.CertifyConfig(data=table, hidden=0, **READING, **QUICK)
    experiments.run_certify(config, table.parent / "out")
    return table.parent / "out"


def labels_by_numpy(stored):
    layer, scaling = stored.drawn_params["params"]["Dense_0"], stored.transform
    logits = (X - scaling.shift) / scaling.scale @ layer["kernel"] + layer["bias"]
    return np.array(stored.classes)[logits.argmax(axis=1)]


def frames(table):
    yield FRAME[FRAME.columns[::-1]].rename(columns=str.upper).assign(note="x")
    yield FRAME.drop(columns=["ID", "label"]).astype({"colour": "category"}).set_index(X[:, 0])
    # pandas reads the zone 07 as the number 7.
    yield pd.read_csv(table).assign(colour=FRAME["colour"].str.upper())
    yield DUMMIES[DUMMIES.columns[::-1]]
    yield pyarrow.table(FRAME[FRAME.columns[::-1]])
    yield X


def test_a_frame_goes_by_name_with_no_need_of_the_data(folder, table):
    stored = experiments.load_certificate(folder)
    stored = dataclasses.replace(stored, find_recipe=None)
    expected, network = labels_by_numpy(stored), stored.drawn_network
    assert len(set(expected)) == 2
    for frame in frames(table):
        np.testing.assert_array_equal(network.predict(frame), expected)
    np.testing.assert_array_equal(stored.predict(FRAME[7:8]), expected[7:8])
    np.testing.assert_array_equal(stored.inputs(FRAME), stored.inputs(X))
    for name in "weight", "colour":
        with pytest.raises(InputError, match=f"lacks the input column '{name}'"):
            network.predict(FRAME.drop(columns=name))


def test_a_folder_with_no_recipe_rebuilds_it_or_refuses_a_frame(folder, table, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    facts = json.loads((old / "certificate.json").read_text())
    del facts["draw"]["recipe"], facts["draw"]["fingerprint"], facts["settings"]["keep_columns"]
    facts["settings"]["data"] = str(moved := shutil.copy(table, tmp_path))
    (old / "certificate.json").write_text(json.dumps(facts))
    expected = labels_by_numpy(stored := experiments.load_certificate(old))
    np.testing.assert_array_equal(stored.predict(next(frames(table))), expected)
    FRAME[FRAME.columns[::-1]].to_csv(moved, index=False)
    network = experiments.load_certificate(old).drawn_network
    np.testing.assert_array_equal(network.predict(X), expected)
    with pytest.raises(InputError, match=r"does not name its columns.*load_unlabelled"):
        network.predict(FRAME)


def test_another_model_is_refused(table, tmp_path, numpy_semantics):
    config = experiments.CertifyConfig(data=table, **READING, **QUICK)
    experiments.run_certify(config, tmp_path, model=Net())
    stored = experiments.load_certificate(tmp_path)
    expected = np.array(stored.classes)[Net().apply(stored.drawn_params, X).argmax(axis=1)]
    np.testing.assert_array_equal(stored.predict(FRAME, model=Net()), expected)
    for activation in "tanh", "gelu", "relu6":
        with pytest.raises(InputError, match="give the same architecture"):
            stored.predict(X, model=Net(activation))


def test_the_network_from_python_knows_the_files_columns(table):
    x, y, *_ = data.load_data(table, **READING)
    settings, start = pac_bayes.Settings(**QUICK), np.zeros((7, 2), np.float32)
    found = pac_bayes.certify(jax.random.key(0), lambda w, x: x @ w, start, x, y, settings)
    expected = np.array(["no", "yes"])[(X @ found.drawn_network.params).argmax(axis=1)]
    for frame in frames(table):
        np.testing.assert_array_equal(found.drawn_network.predict(frame), expected)


def test_apply_asks_for_full_float32_and_the_repr_is_short(folder):
    stored = experiments.load_certificate(folder)
    program = str(jax.make_jaxpr(stored.apply)(stored.drawn_params, X))
    assert len(re.findall(r"precision=\(Precision.HIGHEST", program)) == program.count(
        "dot_general"
    )
    assert "dot_general" in program
    assert repr(stored).startswith(stored.summary().headline)
    assert len(repr(stored)) < 500
