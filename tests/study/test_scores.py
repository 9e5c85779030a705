"""The scores against loops over all pairs, and on made tables whose answers are known."""

import collections
import itertools
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uc_jax import InputError, bounds, measures, study

AXES, GAP = ["width", "rate", "optimizer"], "generalization_gap"


def made(seed, seeds=4, values=(3, 3, 2), noise=0.03):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(itertools.product(*map(range, (*values, seeds))), columns=[*AXES, "seed"])
    trend = 0.05 * table["width"] - 0.04 * table["rate"] + 0.06 * table["optimizer"]
    table[GAP] = trend + generator.normal(0, noise, len(table))
    table["noisy"] = table[GAP] + generator.normal(0, 0.05, len(table))
    return table.assign(optimizer=table["optimizer"].map("opt{}".format))


def sign(x):
    return int(x > 0) - int(x < 0)


def tau(points):
    return np.mean(
        [sign(a[0] - b[0]) * sign(a[1] - b[1]) for a, b in itertools.combinations(points, 2)]
    )


def entropy(items):
    return stats.entropy([*collections.Counter(items).values()])


def brute_force(table, name, test_size):
    table = table.dropna(subset=[name])
    rows = [(tuple(x[:3]), x[3], x[4]) for x in table[[*AXES, name, GAP]].to_numpy()]
    seeds, found = collections.defaultdict(list), {"kendall_tau": tau([x[1:] for x in rows])}
    for setting, *point in rows:
        seeds[setting].append(point)
    for axis, title in enumerate(AXES):
        lines = collections.defaultdict(list)
        for setting, points in seeds.items():
            lines[setting[:axis] + setting[axis + 1 :]].append(np.mean(points, axis=0))
        found[f"granulated_tau_{title}"] = np.mean([tau(x) for x in lines.values() if len(x) > 1])
    found["granulated_tau"] = np.mean([found[f"granulated_tau_{title}"] for title in AXES])

    shares = []
    for given in (x for size in range(3) for x in itertools.combinations(range(3), size)):
        cells = collections.defaultdict(list)
        for a, b in itertools.permutations(rows, 2):
            cell = tuple((a[0][axis], b[0][axis]) for axis in given)
            cells[cell].append((sign(a[1] - b[1]), sign(a[2] - b[2])))
        parts = [[*map(entropy, zip(*x, strict=True)), entropy(x)] for x in cells.values()]
        of_measure, of_gap, of_both = np.mean(parts, axis=0)
        shares += [(of_measure + of_gap - of_both) / of_gap] if of_gap else []

    errors = []
    for first, second in itertools.combinations(seeds, 2):
        if sum(a != b for a, b in zip(first, second, strict=True)) == 1:
            c, g = np.transpose([np.subtract(a, b) for a in seeds[first] for b in seeds[second]])
            sure = np.maximum(0, 1 - 2 * np.exp(-2 * test_size * (g / 2) ** 2)) ** 2
            w = np.maximum(sure - 0.5, 0)
            if w.any() and w.sum() ** 2 / np.sum(w**2) >= 12 - 1e-9:
                errors.append(np.average((1 - np.sign(c) * np.sign(g)) / 2, weights=w))
    return found | {
        "cmi": min(shares),
        "sign_error_mean": np.mean(errors),
        "sign_error_p90": np.percentile(errors, 90),
        "sign_error_max": max(errors),
        "environments": len(errors),
        "networks": len(rows),
    }


@pytest.mark.parametrize("seed", range(3))
def test_ties_holes_and_missing_values_against_brute_force(seed, monkeypatch):
    for module in study.lines, study.information:
        monkeypatch.setattr(module, "_ENTRIES", [2**22, 700, 50][seed])
    table = made(seed, seeds=6).sample(frac=0.85, random_state=seed).query("width + rate < 4")
    # Sixty-fourths, so that equal means are equal in any order of summation.
    table[GAP] = np.round(table[GAP] * 64) / 64
    table["coarse"] = np.round(table["noisy"] * 8) / 8
    table["patchy"] = table["noisy"].where(table.index % 7 > 0)
    found = study.score(table, AXES, test_size=5000, resamples=3)
    assert list(found.index) == ["noisy", "coarse", "patchy"]
    for name, row in found.iterrows():
        expected = brute_force(table, name, 5000)
        assert row[list(expected)].to_dict() == pytest.approx(expected, abs=1e-9)


def test_measures_whose_scores_are_known():
    table = made(0, noise=1e-3)
    table = table.assign(same=table[GAP], opposite=-table[GAP], size=table["width"] + 0.1, flat=0.1)
    found = study.score(table, AXES, measures=["same", "opposite", "size", "flat"])
    scores = found[["kendall_tau", "granulated_tau", "cmi", "sign_error_mean", "sign_error_max"]]
    expected = [[1, 1, 1, 0, 0], [-1, -1, 1, 1, 1], [0, 0, 0, 0.5, 0.5]]
    np.testing.assert_allclose(scores.loc[["same", "opposite", "flat"]], expected, atol=1e-9)
    # It follows one hyperparameter, and says nothing once that is given.
    along = found.loc["size", [f"granulated_tau_{name}" for name in AXES]]
    assert [*along, found["cmi"]["size"]] == pytest.approx([1, 0, 0, 0], abs=1e-9)
    assert found.loc[
        "size", ["granulated_tau_low", "granulated_tau_high"]
    ].tolist() == pytest.approx([1 / 3] * 2)
    assert set(found["environments"]) == {2 * 6 * 3 + 9}


def test_means_of_seeds_that_differ_only_by_rounding_tie():
    table = pd.DataFrame({"width": [1, 1, 2, 2], GAP: [0.01, 0.03, 0.02, 0.02], "c": [1, 1, 2, 2]})
    assert study.score(table, ["width"])["granulated_tau"]["c"] == 0


@pytest.mark.slow
def test_intervals_are_as_wide_as_the_scores_vary_between_studies():
    found = pd.concat(
        study.score(made(seed, 6, noise=0.06), AXES, resamples=40) for seed in range(40)
    )
    for name in "kendall_tau", "granulated_tau", "cmi", "sign_error_mean":
        reach = np.maximum(
            found[f"{name}_high"] - found[name], found[name] - found[f"{name}_low"]
        ).mean()
        assert 0.75 < reach / (1.96 * found[name].std()) < 1.8


def test_nothing_from_test_data_is_ranked_and_unfinished_runs_are_counted():
    table = made(0)
    others = [
        "test_error",
        "valAcc",
        "loss_gap",
        "Held-out loss",
        "layer1_spectral",
        "noisy_stderr",
    ]
    table[[*others, "run_id", "spectral_gap", "latest"]] = np.c_[(table["noisy"],) * 9]
    table[others] += np.random.default_rng(0).normal(size=(72, 6))
    table["status"] = np.where(table.index < 5, "epoch_limit", "ok")
    table.loc[3:6, GAP] = math.nan
    found = study.score(table, AXES)
    assert list(found.index) == ["noisy", "spectral_gap", "latest"]
    assert set(found["networks"]) == {65}
    notes = " ".join(found.attrs["notes"])
    assert "5 of 72 networks did not reach" in notes
    assert "2 of 72 networks have no gap" in notes
    assert "test data: test_error, valAcc, loss_gap, Held-out loss." in notes


@pytest.mark.parametrize(
    ("table", "missing", "note"),
    [
        (made(0, seeds=1), "kendall_tau_low", "no intervals"),
        (made(0, seeds=3), "sign_error_mean", "four seeds"),
        (made(0, 1).assign(width=range(18), rate=range(18)), "granulated_tau", "No two settings"),
        (made(0, values=(1, 1, 1)), "granulated_tau", "No hyperparameter varies"),
        (made(0).assign(status="diverged"), "kendall_tau", "no scores from 0 of 72"),
    ],
)
def test_a_score_that_the_table_cannot_give_is_nan_with_a_reason(table, missing, note):
    found = study.score(table, AXES)
    assert math.isnan(found[missing]["noisy"])
    assert note in " ".join(found.attrs["notes"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"hyperparameters": ["widht"]}, "no column 'widht': it has width"),
        ({"hyperparameters": [*AXES, "seed"]}, "no hyperparameter"),
        ({"measures": ["test_error"]}, "from test data"),
        ({"measures": [GAP]}, "from test data"),
        ({}, "'typed' must hold numbers"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(arguments, cause):
    table = made(0).assign(test_error=0.1, typed=["1,5", *range(71)])
    with pytest.raises(InputError, match=cause):
        study.score(table, **{"hyperparameters": AXES} | arguments)


@pytest.mark.slow
def test_fifty_thousand_networks_need_no_matrix_of_pairs():
    table = made(0, seeds=50, values=(10, 10, 10))
    tracemalloc.start()
    found = study.score(table, AXES, resamples=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e8
    expected = stats.kendalltau(table["noisy"], table[GAP]).statistic
    assert found["kendall_tau"]["noisy"] == pytest.approx(expected, abs=1e-12)


def test_latex_tables_keep_a_users_text_as_text():
    name = r"[50%] a_b & \input{x} $~^#"
    escaped = r"{[}50\%] a\_b \& \textbackslash{}input\{x\} \$\textasciitilde{}\textasciicircum{}\#"
    table = made(0, seeds=1).assign(**{name: lambda x: -x[GAP]})
    lines = study.to_latex(study.score(table, AXES, measures=["noisy", name])).splitlines()
    assert lines[5].startswith(f"{escaped} & $-$1.00 & $-$1.00 & 1.000 & n/a")
    assert {line.count(" & ") for line in lines if line.endswith(r"\\")} == {6}
    own = measures.Measure(name, lambda context: 2)
    x = np.eye(2, dtype=np.float32)
    report = bounds.report(lambda w, x: x @ w, x, x, [0, 1], measures=[own, "vc_certificate"])
    assert f"{escaped} & measure & 2 &" in report.to_latex()
    assert report.to_latex().isascii()
