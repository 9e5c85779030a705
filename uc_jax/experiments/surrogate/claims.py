"""Verdicts on Eqs. (1) to (3), Theorem 1 and Lemma 1."""

from typing import Any

import pandas as pd

from uc_jax._tracing import host_only
from uc_jax.experiments.claims import Claim, Verdict, all_of, decide, within
from uc_jax.experiments.intervals import Interval, Z, exponent, share_interval
from uc_jax.experiments.surrogate.config import REGIMES
from uc_jax.experiments.surrogate.run import SurrogateResults

# Tight enough to single out an exponent of 1/2, and loose enough for the exact m - 1 in place of m.
EXPONENT_TOLERANCE = 0.05
MEAN_TOLERANCE = 0.01

_EXPONENT_RULE = (
    f"Holds if each exponent's 95% interval is within {EXPONENT_TOLERANCE} of the claimed one; "
    "fails if one is wholly outside that band."
)


@host_only()
def surrogate_claims(results: SurrogateResults) -> list[Claim]:
    """Tests the paper's claims about the surrogate model against the simulations.

    Args:
        results: the complete results of `run_surrogate`, not those of one shard.

    Returns:
        Eight claims with their verdicts: Eqs. (1) to (3) (`eq1`, `eq2`, `eq3`), the parts of
        Theorem 1 (`theorem1_generalization`, `theorem1_negated_sample`, `theorem1_uniform`), our
        version of its second half under a stronger condition (`theorem1_uniform_amended`), and
        Lemma 1 (`lemma1`). The list is empty for another law or learner than the paper's.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, Computer Science
        53(4):33–39, 2026.
    """
    if not results.config.is_papers:
        return []
    return [
        _scaling(results, "eq1", "cross_term_rms", "Eq. (1): a training point's cross term"),
        _scaling(results, "eq2", "test_term_rms", "Eq. (2): a fresh point's noise term"),
        _negated_margin(results),
        _generalization(results),
        _negated_sample(results),
        _uniform(
            results,
            "theorem1_uniform",
            "signal_stronger",
            "Theorem 1, second half: if k1² > k2², the uniform-convergence gap is at most ε for "
            "large D.",
        ),
        _uniform(
            results,
            "theorem1_uniform_amended",
            "signal_dominant",
            "Theorem 1's second half under the stronger condition k1² > √m·k2², which is ours and "
            "not the paper's.",
        ),
        _lemma(results),
    ]


def _exponent_is(interval: Interval, claimed: float) -> Verdict:
    return within(interval, claimed - EXPONENT_TOLERANCE, claimed + EXPONENT_TOLERANCE)


def _scaling(results: SurrogateResults, name: str, column: str, subject: str) -> Claim:
    in_m = exponent(results.series("vary_m"), column, "m")
    in_dim = exponent(results.series("vary_dim"), column, "noise_dim")
    return Claim(
        name,
        f"{subject} is of order sqrt(m/D).",
        all_of([_exponent_is(in_m, 0.5), _exponent_is(in_dim, -0.5)]),
        {
            "rule": f"The root mean square is fitted in logs. {_EXPONENT_RULE}",
            "summary": f"exponent {in_m.signed()} in m, {in_dim.signed()} in D",
            "exponent_in_m": in_m.as_evidence(),
            "exponent_in_noise_dim": in_dim.as_evidence(),
        },
    )


def _negated_margin(results: SurrogateResults) -> Claim:
    verdicts, evidence, slopes = [], {}, []
    for regime in REGIMES:
        slope = exponent(results.series(regime), "negated_margin_std", "noise_dim")
        row = _largest(results, regime)
        mean = Interval.around(row["negated_margin"], Z * row["negated_margin_stderr"])
        limit, slack = row["k1"] ** 2 - row["k2_squared"], MEAN_TOLERANCE * row["k2_squared"]
        verdicts += [_exponent_is(slope, -0.5), within(mean, limit - slack, limit + slack)]
        slopes.append(f"{slope.estimate:+.2f}")
        evidence[regime] = _where(row) | {
            "mean_margin": mean.as_evidence(),
            "spread_exponent": slope.as_evidence(),
        }
    return Claim(
        "eq3",
        "Eq. (3): the mean margin on the negated sample tends to k1² - k2² at the rate 1/√D.",
        all_of(verdicts),
        {
            "rule": f"In each regime the margin's spread is fitted in logs. {_EXPONENT_RULE} The "
            f"mean at the largest D is judged alike, within {MEAN_TOLERANCE:.0%} of k2².",
            "summary": f"spread exponents {', '.join(slopes)} in D",
            **evidence,
        },
    )


def _generalization(results: SurrogateResults) -> Claim:
    rows = {regime: _largest(results, regime) for regime in REGIMES}
    shares = {regime: _share(row, "train_gap_over_epsilon") for regime, row in rows.items()}
    config, worst = results.config, max(shares.values())
    return Claim(
        "theorem1_generalization",
        "Theorem 1, first half: for large D the generalization gap is at most ε with probability "
        "1 - δ, for any k1 and k2.",
        all_of(within(share, 0, config.delta) for share in shares.values()),
        {
            "rule": _rare_rule(results, "in each regime"),
            "summary": f"gap > {config.epsilon:g} in at most {worst.estimate:.1%} of trials",
            **{
                regime: _where(rows[regime]) | {"share_over_epsilon": share.as_evidence()}
                for regime, share in shares.items()
            },
        },
    )


def _negated_sample(results: SurrogateResults) -> Claim:
    row = _largest(results, "signal_stronger")
    share = _share(row, "negated_gap_over_epsilon")
    return Claim(
        "theorem1_negated_sample",
        "Theorem 1, the proof's check: if k1² > k2², the gap on the negated sample is at most ε "
        "for large D.",
        within(share, 0, results.config.delta),
        {
            "rule": _rare_rule(results, "on the negated sample"),
            "summary": f"gap > {results.config.epsilon:g} in {share.estimate:.1%} of trials",
            **_where(row),
            "share_over_epsilon": share.as_evidence(),
        },
    )


def _uniform(results: SurrogateResults, name: str, regime: str, statement: str) -> Claim:
    row, config = _largest(results, regime), results.config
    share = _share(row, "reflected_gap_over_epsilon")
    return Claim(
        name,
        statement,
        decide(holds=row["gap_upper"] <= config.epsilon, fails=share.low > 2 * config.delta),
        {
            "rule": f"{_judged_at(results)} Holds if the proved upper bound on the gap is at most "
            "ε. Fails if the 95% interval for the share of trials whose gap on the reflected "
            "sample exceeds ε is above 2δ: then no set of samples of probability 1 - δ avoids it.",
            "summary": f"gap in [{row['gap_lower']:.2f}, {row['gap_upper']:.2f}]; "
            f"reflected error {row['reflected_error']:.2f}",
            **_where(row),
            "gap_lower": float(row["gap_lower"]),
            "gap_upper": float(row["gap_upper"]),
            "share_over_epsilon": share.as_evidence(),
        },
    )


def _lemma(results: SurrogateResults) -> Claim:
    row, config = _largest(results, "noise_stronger"), results.config
    wide, near_one = _share(row, "train_gap_over_epsilon"), _share(row, "negated_gap_near_one")
    uniform = decide(
        holds=near_one.low > 2 * config.delta, fails=row["gap_upper"] < 1 - config.epsilon
    )
    return Claim(
        "lemma1",
        "Lemma 1: at k1 = 2 and k2² = 32 the model generalizes for large D, yet the "
        "uniform-convergence gap is at least 1 - ε.",
        all_of([within(wide, 0, config.delta), uniform]),
        {
            "rule": f"{_judged_at(results)} Generalization is judged as in Theorem 1's first half. "
            "The rest holds if the 95% interval for the share of trials whose gap on the negated "
            "sample is at least 1 - ε is above 2δ, and fails if the proved upper bound is below "
            "1 - ε.",
            "summary": f"test error {row['test_error']:.1e}; "
            f"negated error {row['negated_error']:.2f}",
            **_where(row),
            "gap_upper": float(row["gap_upper"]),
            "share_over_epsilon": wide.as_evidence(),
            "share_near_one": near_one.as_evidence(),
        },
    )


def _largest(results: SurrogateResults, regime: str) -> pd.Series:
    """The regime's row with the largest noise dimension D."""
    return results.series(regime).iloc[-1]


def _share(row: pd.Series, column: str) -> Interval:
    return share_interval(int(row[column]), int(row["trials"] * row["repeats"]))


def _where(row: pd.Series) -> dict[str, Any]:
    return {
        "m": int(row["m"]),
        "noise_dim": int(row["noise_dim"]),
        "k1": float(row["k1"]),
        "k2_squared": float(row["k2_squared"]),
    }


def _judged_at(results: SurrogateResults) -> str:
    config = results.config
    return (
        f"Judged at D = {config.margin_dims[-1]:,}, ε = {config.epsilon:g}, δ = {config.delta:g}."
    )


def _rare_rule(results: SurrogateResults, where: str) -> str:
    return (
        f"{_judged_at(results)} Holds if the 95% interval for the share of trials whose gap "
        f"exceeds ε is below δ {where}; fails if it is above δ."
    )
