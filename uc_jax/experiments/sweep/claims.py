"""Verdicts on Figure 4, one for each input dimension and stopping rule."""

from uc_jax.experiments.claims import Claim, Verdict, all_of, decide
from uc_jax.experiments.intervals import Interval, exponent_over_seeds
from uc_jax.experiments.sweep.measurements import MARGINS, TERMS
from uc_jax.experiments.sweep.run import SweepResults

PAPER_RULES = "validation", "margin"
_RULE = (
    "Each seed's values are fitted against m in logs, and the slopes give a 95% interval. Holds if "
    "the intervals of the test error and of every term, at the median training margin, are below "
    "0; fails if one is above 0. A test error that is 0 for every seed at the largest m counts as "
    "fallen. The paper states no margin, so the verdict at the fixed margin is given too."
)


def sweep_claims(results: SweepResults) -> list[Claim]:
    """Judges the paper's claim that the terms and the test error fall together as m grows.

    Args:
        results: the outcome of `run_sweep`.

    Returns:
        A claim with its verdict for each input dimension, stopping rule and varied setting. The
        claim is about a ReLU network with validation or margin stopping, so there is none for
        another rule, a linear model, a part of your own, or another x-axis than m.
    """
    if results.x_axis != "m" or results.own_parts:
        return []
    return [
        claim._replace(id=f"{claim.id}_{setting}") if setting else claim
        for setting, part in results.by_setting().items()
        if part.config.depth > 1
        for dim in part.config.input_dims
        for claim in (
            _figure4(part, dim, rule) for rule in PAPER_RULES if rule in part.config.stopping
        )
    ]


def _falls(slope: Interval) -> Verdict:
    return decide(holds=slope.high < 0, fails=slope.low > 0)


def _figure4(results: SweepResults, input_dim: int, rule: str) -> Claim:
    config, rows = results.config, results.stopped(input_dim, rule)
    # Half an error keeps the logarithm finite where no test point is misclassified.
    floored = rows.assign(test_error=rows["test_error"] + 0.5 / config.test_size)
    test_slope = exponent_over_seeds(floored, "test_error")
    at_largest = rows.loc[rows["m"] == config.sizes[-1], "test_error"]
    vanished = len(at_largest) > 1 and not at_largest.any()
    test_verdict = "holds" if vanished else _falls(test_slope)

    terms = [term for term in TERMS if term != "rademacher" or config.depth == 2]
    slopes = {
        margin: {term: exponent_over_seeds(rows, f"{term}_{margin}") for term in terms}
        for margin in MARGINS
    }
    verdicts = {
        margin: all_of([test_verdict, *map(_falls, slopes[margin].values())]) for margin in MARGINS
    }
    never_errs = len(rows) and not rows["test_error"].any()
    test_text = "0 throughout" if never_errs else test_slope.signed()
    left_out = config.seeds * len(config.sizes) - len(rows)
    return Claim(
        f"figure4_dim{input_dim}_{rule}",
        f"Figure 4 at input dimension {input_dim}, with {rule} stopping: the terms and the test "
        "error fall together as m grows.",
        verdicts["median"],
        {
            "rule": _RULE,
            "summary": f"slopes: test error {test_text}, "
            f"covering {slopes['median']['covering'].signed()}; "
            f"at margin {config.margin:g}: {verdicts['fixed']}"
            + (f"; {left_out} runs left out" if left_out else ""),
            "verdict_at_fixed_margin": verdicts["fixed"],
            "test_error_slope": test_slope.as_evidence(),
            "test_error_is_zero_at_largest_m": vanished,
            **{
                f"{term}_{margin}_slope": slope.as_evidence()
                for margin in reversed(MARGINS)
                for term, slope in slopes[margin].items()
            },
            "checkpoint_certificate_slope": exponent_over_seeds(
                rows, "checkpoint_certificate"
            ).as_evidence(),
            "runs": len(rows),
            "runs_left_out": left_out,
            "runs_without_positive_median_margin": int((rows["median_margin"] <= 0).sum()),
        },
    )
