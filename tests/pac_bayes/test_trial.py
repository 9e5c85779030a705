"""A table's wide network is dropped after a short trial only if it is far behind."""

import jax
import numpy as np
import pytest

from uc_jax import data, pac_bayes
from uc_jax.pac_bayes import stages

pytestmark = pytest.mark.whole

SETTINGS = pac_bayes.Settings(steps=900, draws=10_000, candidates=8)


def certified(x, y, monkeypatch):
    """The result, and the hidden layers of each network that was trained in full."""
    trained, training = [], stages.Stages.training

    def noting(own, progress):
        trained.append(own.problem.design.hidden)
        return training(own, progress)

    monkeypatch.setattr(stages.Stages, "training", noting)
    return pac_bayes.certify(jax.random.key(0), x=x, y=y, settings=SETTINGS), trained


def test_a_table_that_needs_the_hidden_layer_gets_the_certificate_of_no_trial(monkeypatch):
    x, y = data.sample_spheres(jax.random.key(0), 600, 2, radii=(0.5, 2.0))
    x = np.c_[x, np.random.default_rng(0).normal(1, 0.01, len(x))]
    found, trained = certified(x, y, monkeypatch)
    assert (found.design.hidden, trained) == ((1000,), [(), (1000,)])
    monkeypatch.setattr(stages, "_TRIAL_STEPS", 10**9)
    assert certified(x, y, monkeypatch)[0].drawn.certificate == found.drawn.certificate < 0.3


def test_a_linear_table_trains_no_wide_network_and_still_pays_for_the_choice(monkeypatch):
    x = np.random.default_rng(0).normal(size=(600, 3))
    found, trained = certified(x, x[:, 0] > 0, monkeypatch)
    assert trained == [()]
    assert found.drawn.charges["choice of hidden layer"] == pytest.approx(np.log(2))
