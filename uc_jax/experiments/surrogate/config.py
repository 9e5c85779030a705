"""The grids of the surrogate experiment."""

import dataclasses
import math

from uc_jax import _checks
from uc_jax._options import (
    DELTA_HELP,
    MAX_SEED,
    ROOT_SEED_HELP,
    axis,
    option,
    whole_axis,
)
from uc_jax.surrogate import Setting, choose_sampler
from uc_jax.surrogate.setting import MAX_M, MAX_NOISE_DIM

MAX_POOLED_TRIALS = 10**7

# (k1, k2²) of the paper's Figure 3, by how k1² compares with k2².
REGIMES = {"noise_stronger": (2.0, 32.0), "balanced": (4.0, 16.0), "signal_stronger": (5.0, 9.0)}
# The paper names no k1 and k2 for Figures 1 and 2. These are Nagarajan and Kolter's.
_BASE = REGIMES["noise_stronger"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurrogateConfig:
    """Settings of `run_surrogate` and `uc-jax surrogate`. The defaults are the paper's experiment.

    The model is that of `surrogate.Setting`: m is the sample size, D the noise dimension, and k1
    and k2 the scales of the signal and the noise.

    Raises:
        InputError: if a setting is out of range, or too large for the chosen sampler.
    """

    trials: int = option(200, "The number of training sets simulated in each repeat of a setting.")
    repeats: int = option(5, "Repeats of each setting. Confidence intervals pool all their trials.")
    sampler: str = option(
        "auto",
        "direct draws the input vectors; exact draws only their Gram matrix, with the same "
        "distribution; auto is direct up to m·D = 1e5, or 1e6 if D ≤ 10·m, and exact beyond.",
    )
    signal_dim: int = option(10, "K, the dimension of the signal.")
    fixed_m: int = option(100, "The sample size m wherever it is not varied.", grid=True)
    fixed_noise_dim: int = option(
        1000, "The noise dimension D where Figures 1 and 2 vary m.", grid=True
    )
    sample_sizes: tuple[int, ...] = option(
        (10, 100, 200, 300, 400, 500), "The sample sizes m in Figures 1 and 2.", grid=True
    )
    noise_dims: tuple[int, ...] = option(
        (10, 100, 1000, 2000, 3000, 4000, 5000),
        "The noise dimensions D in Figures 1 and 2.",
        grid=True,
    )
    margin_dims: tuple[int, ...] = option(
        (100, 316, 1000, 3162, 10_000, 31_623, 100_000),
        "The noise dimensions D in Figure 3 and the figure of the uniform-convergence gap. "
        "Theorem 1 is tested at the largest.",
        grid=True,
    )
    noise_ratios: tuple[float, ...] = option(
        (0.005, 0.015, 0.025, 0.055, 0.105, 0.205, 0.405, 0.605, 0.805, 1.0, 1.5, 3.0),
        "The noise-to-signal ratios r = (k2/k1)⁴ in the figure of the uniform-convergence gap.",
        grid=True,
    )
    epsilon: float = option(
        0.05, "The tolerance ε on the gap at which Theorem 1 and Lemma 1 are tested.", grid=True
    )
    delta: float = option(0.05, DELTA_HELP)
    root_seed: int = option(0, ROOT_SEED_HELP)

    def __post_init__(self) -> None:
        ratios = axis("noise_ratios", self.noise_ratios, lambda n, r: _checks.real(n, r, 1e-9, 1e9))
        _checks.assign(
            self,
            trials=_checks.whole("trials", self.trials, 2, MAX_POOLED_TRIALS),
            repeats=_checks.whole("repeats", self.repeats, 1, 10_000),
            signal_dim=Setting(signal_dim=self.signal_dim).signal_dim,
            fixed_m=_checks.whole("fixed_m", self.fixed_m, 2, MAX_M),
            fixed_noise_dim=_checks.whole(
                "fixed_noise_dim", self.fixed_noise_dim, 1, MAX_NOISE_DIM
            ),
            sample_sizes=whole_axis("sample_sizes", self.sample_sizes, 2, MAX_M),
            noise_dims=whole_axis("noise_dims", self.noise_dims, 1, MAX_NOISE_DIM),
            margin_dims=whole_axis("margin_dims", self.margin_dims, 1, MAX_NOISE_DIM),
            noise_ratios=tuple(sorted(ratios)),
            epsilon=_checks.real("epsilon", self.epsilon, 0, 0.5),
            delta=_checks.real("delta", self.delta, 1e-100, 0.5),
            root_seed=_checks.whole("root_seed", self.root_seed, 0, MAX_SEED),
        )
        _checks.at_most("trials × repeats", self.trials * self.repeats, MAX_POOLED_TRIALS)
        for settings in self.series().values():
            for setting in settings:
                choose_sampler(setting, self.sampler)

    def series(self) -> dict[str, list[Setting]]:
        """Lists the model settings along each curve of the figures.

        Returns:
            The settings by the curve's name. `vary_m` and `vary_dim` are Figures 1 and 2.
            `noise_stronger`, `balanced` and `signal_stronger` vary D, for Figure 3.
            `signal_dominant` varies D with k1² > √m·k2², and `vary_ratio` varies r = (k2/k1)⁴.
        """
        m, (_, noise) = self.fixed_m, REGIMES["signal_stronger"]

        def setting(m: int, noise_dim: int, k1: float, k2_squared: float) -> Setting:
            return Setting(m, noise_dim, k1, k2_squared, self.signal_dim)

        # k1² is about 1.1·√m·k2², where Theorem 1's conclusion is provable: k1 = 10 at m = 100.
        regimes = REGIMES | {"signal_dominant": (10 * (m / 100) ** 0.25, noise)}
        return {
            "vary_m": [setting(size, self.fixed_noise_dim, *_BASE) for size in self.sample_sizes],
            "vary_dim": [setting(m, dim, *_BASE) for dim in self.noise_dims],
            **{
                name: [setting(m, dim, *scales) for dim in self.margin_dims]
                for name, scales in regimes.items()
            },
            "vary_ratio": [
                setting(m, self.margin_dims[-1], math.sqrt(noise / math.sqrt(ratio)), noise)
                for ratio in self.noise_ratios
            ],
        }
