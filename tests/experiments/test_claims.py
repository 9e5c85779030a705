"""Each verdict follows its evidence, whichever way that points."""

import numpy as np
import pandas as pd
import pytest

from uc_jax import experiments

TERMS = ["covering", "pac_bayes", "rademacher"]


def verdicts(results, **columns):
    changed = results._replace(table=results.table.assign(**columns))
    return {claim.id: claim.verdict for claim in experiments.surrogate_claims(changed)}


@pytest.mark.slow
def test_the_simulation_supports_all_but_the_uniform_half_of_theorem_1(surrogate_results):
    assert verdicts(surrogate_results) == {
        "eq1": "holds",
        "eq2": "holds",
        "eq3": "holds",
        "theorem1_generalization": "holds",
        "theorem1_negated_sample": "holds",
        "theorem1_uniform": "fails",
        "theorem1_uniform_amended": "holds",
        "lemma1": "holds",
    }


@pytest.mark.parametrize(
    ("claim", "columns", "verdict"),
    [
        ("eq1", {"cross_term_rms": lambda t: 32 * t.m / t.noise_dim**0.5}, "fails"),
        ("eq1", {"cross_term_rms_stderr": lambda t: t.cross_term_rms}, "inconclusive"),
        ("eq2", {"test_term_rms": lambda t: 32 * t.m**0.5 / t.noise_dim**0.25}, "fails"),
        ("eq2", {"test_term_rms_stderr": lambda t: t.test_term_rms}, "inconclusive"),
        ("eq3", {"negated_margin_std": 1.0}, "fails"),
        ("eq3", {"negated_margin": lambda t: t.k1**2}, "fails"),
        ("eq3", {"negated_margin_stderr": 1.0}, "inconclusive"),
        ("theorem1_generalization", {"train_gap_over_epsilon": 100}, "fails"),
        ("theorem1_generalization", {"train_gap_over_epsilon": 50}, "inconclusive"),
        ("theorem1_negated_sample", {"negated_gap_over_epsilon": 100}, "fails"),
        ("theorem1_negated_sample", {"negated_gap_over_epsilon": 50}, "inconclusive"),
        ("theorem1_uniform", {"reflected_gap_over_epsilon": 0, "gap_upper": 0.01}, "holds"),
        ("theorem1_uniform", {"reflected_gap_over_epsilon": 0}, "inconclusive"),
        ("theorem1_uniform_amended", {"reflected_gap_over_epsilon": 200, "gap_upper": 1}, "fails"),
        ("theorem1_uniform_amended", {"gap_upper": 1}, "inconclusive"),
        ("lemma1", {"train_gap_over_epsilon": 100}, "fails"),
        ("lemma1", {"negated_gap_near_one": 0, "gap_upper": 0.5}, "fails"),
        ("lemma1", {"negated_gap_near_one": 100}, "inconclusive"),
    ],
)
def test_other_evidence_gives_the_other_verdicts(surrogate_results, claim, columns, verdict):
    assert verdicts(surrogate_results, **columns)[claim] == verdict


def figure4(*, seeds=4, noise=0.02, status="ok", **slopes):
    """The claim on a table of power laws in m, with exponent -0.3 where none is given."""
    config = experiments.SweepConfig(input_dims=(7,), stopping=("margin",), seeds=seeds)
    table, generator = pd.DataFrame(config.runs()), np.random.default_rng(0)
    terms = [f"{term}_{margin}" for term in TERMS for margin in ("fixed", "median")]
    for name in ["test_error", "median_margin", "checkpoint_certificate", *terms]:
        scatter = np.exp(generator.normal(0, noise, len(table)))
        table[name] = 0.2 * (table["m"] / 128) ** slopes.get(name, -0.3) * scatter
    results = experiments.SweepResults(config, table.assign(status=status), {}, [])
    (claim,) = experiments.sweep_claims(results)
    assert claim.id == "figure4_dim7_margin"
    return claim


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "holds"),
        ({"test_error": -np.inf}, "holds"),
        ({"test_error": 0.1}, "fails"),
        *(({f"{term}_median": 0.1}, "fails") for term in TERMS),
        ({"covering_median": 0.0}, "inconclusive"),
        ({"test_error": 0.0}, "inconclusive"),
        ({"noise": 5}, "inconclusive"),
        ({"seeds": 1}, "inconclusive"),
        ({"status": "epoch_limit"}, "inconclusive"),
    ],
)
def test_figure_4_holds_only_if_the_error_and_every_term_fall(changes, verdict):
    assert figure4(**changes).verdict == verdict


def test_the_fixed_margin_gets_its_own_verdict():
    claim = figure4(covering_fixed=0.2)
    assert (claim.verdict, claim.evidence["verdict_at_fixed_margin"]) == ("holds", "fails")
    assert claim.evidence["covering_fixed_slope"]["estimate"] == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "cells"),
    [({"stopping": ("epochs",)}, {}), ({"depth": 1}, {}), ({}, {"own_parts": '["sample"]'})],
)
def test_the_paper_is_not_judged_on_another_experiment(sweep, changes, cells):
    grid = {"input_dims": (100,), "sizes": (256,), "stopping": ("margin",)}
    table = sweep.table.query("m == 100").assign(input_dim=100, m=256)
    papers = sweep._replace(config=experiments.SweepConfig(**grid), table=table)
    assert experiments.sweep_claims(papers)
    assert len(experiments.compare_with_published(papers))

    config = experiments.SweepConfig(**grid | changes)
    table = table[table["stopping"] == "margin"].assign(stopping=config.stopping[0], **cells)
    other = sweep._replace(config=config, table=table)
    assert not experiments.sweep_claims(other)
    assert experiments.compare_with_published(other).empty
