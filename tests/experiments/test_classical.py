import itertools
import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from uc_jax import InputError, cli, experiments, theory
from uc_jax.theory.simulations import thresholds
from uc_jax.theory.simulations.coverage import WRONG_BOUNDS
from uc_jax.theory.simulations.tails import occupancy_law, tail_table

SMALL = {"n": 100, "trials": 20_000, "curve_trials": 1000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("theory")
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    assert cli.main(["theory", f"--out={out}", "--sizes=10,5000", *flags]) == 0
    return out


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    config = experiments.TheoryConfig(**SMALL, sizes=(10, 5000))
    return experiments.run_theory(config, tmp_path_factory.mktemp("tables"))


def verdicts(results):
    return {claim.id: claim.verdict for claim in experiments.theory_claims(results)}


@pytest.mark.slow
def test_the_command_reports_that_the_theorems_hold_and_the_mistakes_fail(folder, results):
    claims = json.loads((folder / "claims.json").read_text())
    page = (folder / "report.html").read_text()
    assert [claim["verdict"] for claim in claims] == ["holds"] * 5 + ["fails"] * 2
    assert "Of 5 claims, 5 hold." in page
    assert "catches 2 of them" in page
    for name in experiments.TheoryResults._fields[1:]:
        pd.testing.assert_frame_equal(pd.read_csv(folder / f"{name}.csv"), getattr(results, name))
    assert claims[5]["id"] == "without_square_root"
    assert all(f'<tr id="{claim["id"]}">' in page for claim in claims)
    assert page.count("data:image/png") == len(list(folder.glob("*.pdf"))) == 4


@pytest.mark.slow
def test_another_commands_report_is_not_overwritten(folder, capsys):
    assert cli.main(["reproduce", f"--out={folder}"]) == 2
    assert "is from uc-jax theory" in capsys.readouterr().err


@pytest.mark.slow
def test_failure_rates_are_under_delta_and_agree_with_exact_laws(results):
    rows = results.coverage.set_index("bound")
    assert (rows.drop([*WRONG_BOUNDS])["rate_high"] < 0.05).all()
    one = 2 * stats.binom.sf(100 * (0.5 + theory.finite_class_radius(100, 64, 0.05)), 100, 0.5)
    exact = {
        "without_square_root": 2 * stats.binom.sf(51, 100, 0.5),
        "mill": 2 * stats.norm.sf(theory.mill_radius(1, 0.05)),
        "markov": stats.gamma.sf(1, 0.05),
        "finite_class": 1 - (1 - one) ** 64,
    }
    for bound, rate in exact.items():
        assert stats.binomtest(rows["failures"][bound], 20_000, rate).pvalue > 1e-3, bound


def test_the_curves_agree_with_their_exact_values(results):
    rows = results.bias_variance
    for name in theory.BiasVariance._fields:
        width = rows[f"{name}_high"] - rows[f"{name}_low"]
        assert (abs(rows[name] - rows[f"{name}_exact"]) < width).all(), name
    small = results.chain.iloc[0]
    assert abs(small.complexity_estimate - small.complexity) < 4 * small.complexity_stderr

    def positive(x):
        return 0.5 + 0.4 * np.sin(2.6 * np.pi * x)

    bayes = integrate.quad(lambda x: min(positive(x), 1 - positive(x)), 0, 1, limit=200)[0]
    share, one_bin = integrate.quad(positive, 0, 1)[0], results.estimation.iloc[0]
    assert one_bin.approximation == pytest.approx(1 - share - bayes)
    estimation = (2 * share - 1) * stats.binom.cdf(50, 100, share)
    assert abs(one_bin.estimation - estimation) < one_bin.estimation_high - one_bin.estimation_low


def test_each_verdict_turns_when_its_evidence_does(results):
    rising = {f"error{end}": results.bias_variance["degree"] for end in ("", "_low", "_high")}
    changed = results._replace(
        tails=results.tails.assign(tail=results.tails["tail"] / 2),
        chain=results.chain.assign(rademacher=results.chain["gap_mean"]),
        bias_variance=results.bias_variance.assign(**rising),
        estimation=results.estimation.assign(approximation=-results.estimation["bins"]),
        config=experiments.TheoryConfig(delta=0.01),
    )
    assert set(verdicts(changed).values()) == {"fails"}


def test_the_tails_hold_where_they_reach_the_last_atom(results):
    assert verdicts(results._replace(tails=tail_table(11)))["tails"] == "holds"


def test_the_exact_problems_against_brute_force():
    x, y = thresholds.noisy_thresholds(np.random.default_rng(0), 20, 9)
    cuts = np.linspace(0, 1, 20_001)
    empirical = ((x[:, None] >= cuts[:, None]) != y[:, None]).mean(axis=2)
    gaps = 0.1 + 0.8 * abs(cuts - 0.5) - empirical
    np.testing.assert_allclose(thresholds.largest_threshold_gap(x, y), gaps.max(axis=1), atol=5e-5)
    for n in 8, 9:
        losses = theory.threshold_labellings(x[0, :n]) != y[0, :n]
        assert thresholds.threshold_complexity(n) == pytest.approx(
            float(theory.exact_rademacher(losses))
        )
    occupied = [len(set(throws)) for throws in itertools.product(range(5), repeat=5)]
    np.testing.assert_allclose(occupancy_law(5), np.bincount(occupied) / 5**5)


@pytest.mark.parametrize(
    "changes", [{"n": 5}, {"delta": 1}, {"sizes": (3, 3)}, {"n": 10_000, "trials": 10**7}]
)
def test_a_bad_config_is_refused(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        experiments.TheoryConfig(**changes)
