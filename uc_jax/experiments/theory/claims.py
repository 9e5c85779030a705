"""Verdicts on the classical results."""

from typing import Any

import pandas as pd

from uc_jax.experiments.claims import Claim, all_of, decide, within
from uc_jax.experiments.intervals import Interval
from uc_jax.experiments.theory.run import TheoryResults
from uc_jax.theory.simulations.coverage import WRONG_BOUNDS

# A relative tolerance: the general Chernoff bound is computed in float32, and is tight at the
# extreme value of a binomial.
_ROUNDING = 1e-4
_ENDS = "", "_low", "_high"


def theory_claims(results: TheoryResults) -> list[Claim]:
    """Tests the classical bounds and trade-offs against exact values and simulations.

    Args:
        results: the results of `run_theory`.

    Returns:
        Seven claims with their verdicts: `tails`, `chain`, `bias_variance`,
        `estimation_approximation` and `coverage`, then two bounds that are wrong on purpose and
        should fail, `without_square_root` and `chosen_after_the_sample`.
    """
    coverage, delta = results.coverage.set_index("bound"), results.config.delta
    rows = results.estimation
    totals = {f"error{end}": rows["approximation"] + rows[f"estimation{end}"] for end in _ENDS}
    return [
        _tails(results.tails),
        _chain(results.chain),
        _u_shape("bias_variance", "Squared error", "degree", results.bias_variance),
        _u_shape(
            "estimation_approximation", "Error above the Bayes error", "bins", rows.assign(**totals)
        ),
        _coverage(
            "coverage", "No bound fails more often than δ.", coverage.drop([*WRONG_BOUNDS]), delta
        ),
        *(_coverage(id, text, coverage.loc[[id]], delta) for id, text in WRONG_BOUNDS.items()),
    ]


def _interval(row: Any, name: str) -> Interval:
    return Interval(*(float(row[name + end]) for end in _ENDS))


def _tails(rows: pd.DataFrame) -> Claim:
    ratios = (rows["tail"] / rows["exact"]).groupby(rows["bound"], sort=False).min()
    above = bool(ratios.min() >= 1 - _ROUNDING) and not rows["tail"].isna().any()
    evidence = {
        "rule": f"Holds if no bound is under the exact tail by more than a share {_ROUNDING:g}.",
        "summary": f"the least of {len(rows)} ratios to the exact tail is {ratios.min():.4f}",
        "least_ratio": ratios.to_dict(),
    }
    statement = "Each tail bound is at least the exact tail."
    return Claim("tails", statement, decide(holds=above, fails=not above), evidence)


def _chain(rows: pd.DataFrame) -> Claim:
    ordered = ((rows["rademacher"] <= rows["growth"]) & (rows["growth"] <= rows["vc"])).all()
    gaps = [_interval(row, "gap_quantile") for _, row in rows.iterrows()]
    covered = map(within, gaps, [-1] * len(rows), rows["rademacher"])
    last = rows.iloc[-1]
    values = ", ".join(f"{last[x]:.3g}" for x in ("gap_quantile", "rademacher", "growth", "vc"))
    evidence = {
        "rule": "Holds if, at every n, the three radii are in order, and the interval for the "
        "1 − δ quantile of the largest gap is under the first.",
        "summary": f"at n = {last['n']:.0f} the gap and the three bounds are {values}",
        "gap_quantile": {f"n = {n}": x.as_evidence() for n, x in zip(rows["n"], gaps, strict=True)},
    }
    statement = "For thresholds, true gap ≤ Rademacher bound ≤ growth bound ≤ VC bound."
    verdict = all_of([*covered, decide(holds=ordered, fails=not ordered)])
    return Claim("chain", statement, verdict, evidence)


def _u_shape(id: str, quantity: str, against: str, rows: pd.DataFrame) -> Claim:
    errors = {int(row[against]): _interval(row, "error") for _, row in rows.iterrows()}
    first, *inner, last = errors
    best, ends = min(inner, key=errors.__getitem__), (errors[first], errors[last])
    verdict = decide(
        holds=all(errors[best].high < end.low for end in ends),
        fails=any(all(end.high < errors[size].low for size in inner) for end in ends),
    )
    shown = {f"{against} {size}": errors[size] for size in (first, best, last)}
    evidence = {
        "rule": "Holds if the best model in between has an interval under those of both ends.",
        "summary": ", ".join(f"{found.estimate:.3g} at {name}" for name, found in shown.items()),
        "error": {name: found.as_evidence() for name, found in shown.items()},
    }
    return Claim(id, f"{quantity} falls and then rises with the model's size.", verdict, evidence)


def _coverage(id: str, statement: str, rows: pd.DataFrame, delta: float) -> Claim:
    rates = {str(bound): _interval(row, "rate") for bound, row in rows.iterrows()}
    worst = max(rates, key=rates.__getitem__)
    among = f"the highest of {len(rates)} is that of {worst}: " if len(rates) > 1 else ""
    evidence = {
        "rule": "Holds if every interval for a failure rate is under δ, and fails if one is above.",
        "summary": f"{among}a failure rate of {rates[worst].estimate:.3g}, for δ = {delta:g}",
        "rate": {bound: rate.as_evidence() for bound, rate in rates.items()},
    }
    return Claim(id, statement, all_of(within(x, 0, delta) for x in rates.values()), evidence)
