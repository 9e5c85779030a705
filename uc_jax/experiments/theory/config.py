"""The settings of the classical-theory experiment."""

import dataclasses

from uc_jax import _checks
from uc_jax._options import MAX_SEED, ROOT_SEED_HELP, option, whole_axis

_MAX_POINTS = 10**10


@dataclasses.dataclass(frozen=True, kw_only=True)
class TheoryConfig:
    """Settings of `run_theory` and `uc-jax theory`.

    Raises:
        InputError: if a setting is out of range, or the simulations would be too large.
    """

    n: int = option(
        200, "The sample size for the tail bounds, the failure rates and the estimation error."
    )
    delta: float = option(0.05, "The failure probability δ of every bound.")
    trials: int = option(100_000, "The number of samples simulated for each bound's failure rate.")
    sizes: tuple[int, ...] = option(
        (10, 30, 100, 300, 1000, 3000, 10_000),
        "The sample sizes at which the Rademacher, growth-function and VC bounds are compared.",
    )
    curve_trials: int = option(
        2000,
        "The number of samples simulated at each of --sizes, and at each model size of the "
        "bias-variance and approximation-estimation curves.",
    )
    root_seed: int = option(0, ROOT_SEED_HELP)

    def __post_init__(self) -> None:
        _checks.assign(
            self,
            n=_checks.whole("n", self.n, 10, 10_000),
            delta=_checks.real("delta", self.delta, 1e-30, 0.5, allow_low=True),
            trials=_checks.whole("trials", self.trials, 100, 10**7),
            sizes=whole_axis("sizes", self.sizes, 1, 10**6),
            curve_trials=_checks.whole("curve_trials", self.curve_trials, 100, 10**6),
            root_seed=_checks.whole("root_seed", self.root_seed, 0, MAX_SEED),
        )
        _checks.at_most("trials × n", self.trials * self.n, _MAX_POINTS)
        points = self.curve_trials * sum(self.sizes)
        _checks.at_most("curve_trials × the sum of sizes", points, _MAX_POINTS)
