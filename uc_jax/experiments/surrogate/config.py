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
    text_option,
    whole_axis,
)
from uc_jax.experiments.surrogate import parts
from uc_jax.surrogate import Setting, choose_sampler, min_norm, one_step
from uc_jax.surrogate.distributions import Noise
from uc_jax.surrogate.model import MAX_TEST_POINTS
from uc_jax.surrogate.setting import MAX_M, MAX_NOISE_DIM, require_single

MAX_POOLED_TRIALS = 10**7

# (k1, k2²) of the paper's Figure 3, by how k1² compares with k2².
REGIMES = {"noise_stronger": (2.0, 32.0), "balanced": (4.0, 16.0), "signal_stronger": (5.0, 9.0)}
# The paper names no k1 and k2 for Figures 1 and 2. These are Nagarajan and Kolter's.
_K1, _K2_SQUARED = REGIMES["noise_stronger"]
# The fields that change the model, which `uc-jax reproduce` does not take.
MODEL_FIELDS = "learner", "label_noise", "decay", "noise", "test_points", "k1", "k2_squared"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SurrogateConfig:
    """Settings of `run_surrogate` and `uc-jax surrogate`. The defaults are the paper's experiment.

    The model is that of `surrogate.Setting`: m is the sample size, D the noise dimension, and k1
    and k2 the scales of the signal and the noise. `learner` and `noise` may also be functions.

    With another learner or law than the paper's, only the errors against m and against D are
    simulated, so `margin_dims`, `noise_ratios` and `epsilon` are unused.

    Raises:
        InputError: if a setting is out of range, or too large for the chosen sampler.
    """

    learner: parts.Part = text_option(  # noqa: RUF009
        "one_step (the paper's), min_norm, logistic, or file.py:name of a function of (x, y) that "
        "gives the weights.",
        "one_step",
    )
    label_noise: float = option(0.0, "The probability that a training or test label is flipped.")
    decay: float = option(0.0, "The variance of the noise's coordinate j falls as j^-decay.")
    noise: parts.Part = text_option(  # noqa: RUF009
        "The distribution of the noise's entries: gaussian (the paper's), rademacher, uniform, "
        "laplace, student (5 degrees of freedom), or file.py:name of a function of (key, shape) "
        "with mean 0 and variance 1.",
        "gaussian",
    )
    test_points: int = option(
        256,
        "The fresh points that each trial's test error is counted on, unless noise is gaussian.",
    )
    k1: float = option(_K1, "The signal's scale in the curves against m and D.", grid=True)
    k2_squared: float = option(
        _K2_SQUARED, "The noise's expected squared norm in the curves against m and D.", grid=True
    )
    trials: int = option(200, "The number of training sets simulated in each repeat of a setting.")
    repeats: int = option(5, "Repeats of each setting. Confidence intervals pool all their trials.")
    sampler: str = option(
        "auto",
        "direct draws the input vectors; exact draws only their Gram matrix, with the same "
        "distribution; auto is direct up to m·D = 1e5, or 1e6 if D ≤ 10·m, and exact beyond. "
        "exact needs the paper's law and learner.",
    )
    signal_dim: int = option(10, "K, the dimension of the signal.")
    fixed_m: int = option(100, "The sample size m wherever it is not varied.", grid=True)
    fixed_noise_dim: int = option(1000, "The noise dimension D wherever m is varied.", grid=True)
    sample_sizes: tuple[int, ...] = option(
        (10, 100, 200, 300, 400, 500),
        "The sample sizes m in the errors' figure, and Figures 1 and 2.",
        grid=True,
    )
    noise_dims: tuple[int, ...] = option(
        (10, 100, 1000, 2000, 3000, 4000, 5000),
        "The noise dimensions D in the errors' figure, and Figures 1 and 2. The test error of "
        "min_norm peaks at D = fixed_m - 1, if there is label noise.",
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
        law = Setting(1, 1, self.k1, self.k2_squared, self.signal_dim, self.label_noise, self.decay)
        require_single(law)
        _checks.assign(
            self,
            **{name: parts.checked(name, getattr(self, name)) for name in parts.BUILT_IN},
            **{
                x: getattr(law, x)
                for x in ("k1", "k2_squared", "signal_dim", "label_noise", "decay")
            },
            test_points=_checks.whole("test_points", self.test_points, 1, MAX_TEST_POINTS),
            trials=_checks.whole("trials", self.trials, 2, MAX_POOLED_TRIALS),
            repeats=_checks.whole("repeats", self.repeats, 1, 10_000),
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
        if self.sampler == "exact" and not self.is_papers:
            raise _checks.InputError(
                "the exact sampler holds only for the paper's law and learner: use sampler=auto"
            )
        # No user's file is run yet. Every other model has the limits of `min_norm`.
        for settings in self._series(Setting.noise).values():
            for setting in settings:
                choose_sampler(setting, self.sampler, one_step if self.is_papers else min_norm)

    @property
    def is_papers(self) -> bool:
        """Whether the law and the learner are the paper's, for which the exact results hold."""
        model = self.learner, self.noise, self.label_noise, self.decay
        return model == ("one_step", "gaussian", 0, 0)

    def series(self) -> dict[str, list[Setting]]:
        """Lists the model settings along each curve of the figures.

        Returns:
            The settings by the curve's name. `vary_m` and `vary_dim` are Figures 1 and 2.
            `noise_stronger`, `balanced` and `signal_stronger` vary D, for Figure 3.
            `signal_dominant` varies D with k1² > √m·k2², and `vary_ratio` varies r = (k2/k1)⁴.
            Another law or learner than the paper's has only the first two.
        """
        return self._series(parts.load("noise", self.noise))

    def _series(self, draw: Noise) -> dict[str, list[Setting]]:
        m, (_, noise) = self.fixed_m, REGIMES["signal_stronger"]
        law, base = (
            (self.signal_dim, self.label_noise, self.decay, draw),
            (self.k1, self.k2_squared),
        )

        def setting(m: int, noise_dim: int, k1: float, k2_squared: float) -> Setting:
            return Setting(m, noise_dim, k1, k2_squared, *law)

        curves = {
            "vary_m": [setting(size, self.fixed_noise_dim, *base) for size in self.sample_sizes],
            "vary_dim": [setting(m, dim, *base) for dim in self.noise_dims],
        }
        if not self.is_papers:
            return curves
        # k1² is about 1.1·√m·k2², where Theorem 1's conclusion is provable: k1 = 10 at m = 100.
        regimes = REGIMES | {"signal_dominant": (10 * (m / 100) ** 0.25, noise)}
        return {
            **curves,
            **{
                name: [setting(m, dim, *scales) for dim in self.margin_dims]
                for name, scales in regimes.items()
            },
            "vary_ratio": [
                setting(m, self.margin_dims[-1], math.sqrt(noise / math.sqrt(ratio)), noise)
                for ratio in self.noise_ratios
            ],
        }
