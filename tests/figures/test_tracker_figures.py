"""Curves against the step."""

import numpy as np
import pytest

from uc_jax import InputError, bounds, figures
from uc_jax.figures.tracker import Trajectory, by_step, trajectory_figures
from uc_jax.measures import Measure


def test_a_trackers_figures_show_its_values_in_the_order_of_the_steps():
    x = np.random.default_rng(0).normal(size=(60, 2)).astype(np.float32)
    y, own = (x[:, 0] < x[:, 1]).astype(int), Measure("$own_", lambda c: c.margins.mean())
    measures = ["holdout_certificate", "spectral", own]
    tracker = bounds.Tracker(
        lambda w, x: x @ w, x[:30], y[:30], x_test=x[30:], y_test=y[30:], measures=measures
    )
    with pytest.raises(InputError, match="no step yet"):
        figures.figures_of(tracker)
    logs = [tracker.log(step * np.eye(2, dtype=np.float32), step) for step in (1, 20)]
    made = figures.figures_of(tracker)
    names = {"errors": "holdout_certificate", "measures": "$own_", "layers": "layer1_spectral"}
    assert set(made) == {f"{kind}_by_step" for kind in names}
    for kind, name in names.items():
        steps, values = made[f"{kind}_by_step"].axes[0].lines[0].get_data()
        assert (list(steps), list(values)) == ([1, 20], [log[name] for log in logs])


def test_among_hundreds_of_steps_a_lone_value_is_marked_and_infinity_is_a_gap():
    rows = {step: {"a": step if step < 99 or step == 200 else np.inf} for step in range(300)}
    values = by_step(rows).assign(never=np.nan)
    run = Trajectory(values, values[[]], dict.fromkeys(values, "measure"), "error")
    [(_, figure)] = trajectory_figures(run)
    [axes] = figure.axes
    assert np.flatnonzero(axes.lines[0].get_markevery()).tolist() == [200]
    assert np.isnan(axes.lines[0].get_ydata()).sum() == 200
