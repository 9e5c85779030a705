"""Release 9b2fc1f certified a model that ends in a softmax with that softmax left on."""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

from uc_jax import data, experiments

FOLDER, POINTS = (Path(__file__).parent / x for x in ("softmax", "9b2fc1f/points.csv"))


@pytest.mark.whole
def test_its_folder_verifies_and_predicts():
    model, stored = nn.Sequential([nn.Dense(2), nn.softmax]), experiments.load_certificate(FOLDER)
    found = experiments.verify_certificate(jax.random.key(0), FOLDER, POINTS, model=model)
    assert not found.faults
    assert found.drawn.certificate == pytest.approx(stored.drawn.certificate)
    x = np.asarray(data.load_data(POINTS).x)
    labels = np.array(stored.classes)[model.apply(stored.drawn_params, x).argmax(axis=1)]
    np.testing.assert_array_equal(stored.predict(x, model=model), labels)
