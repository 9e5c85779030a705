"""Minimum-norm interpolation of noisy labels: harmful near D = m, and benign far beyond it."""

import jax
import matplotlib.pyplot as plt
import numpy as np

from uc_jax import surrogate

M, LABEL_NOISE, TRIALS = 100, 0.1, 200
DIMENSIONS = [10, 30, 60, 85, 99, 115, 150, 250, 500, 1000, 3000]


def trials_at(noise_dim: int) -> surrogate.Trials:
    setting = surrogate.Setting(M, noise_dim, k1=5, k2_squared=9, label_noise=LABEL_NOISE)
    return surrogate.simulate(jax.random.key(0), setting, trials=TRIALS, learner=surrogate.min_norm)


results = [trials_at(noise_dim) for noise_dim in DIMENSIONS]
figure, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
for name in "test_error", "train_error":
    errors = np.array([getattr(trials, name) for trials in results])
    means, half = errors.mean(axis=1), 1.96 * errors.std(axis=1, ddof=1) / np.sqrt(TRIALS)
    axes.plot(DIMENSIONS, means, marker=".", label=name.replace("_", " "))
    axes.fill_between(DIMENSIONS, means - half, means + half, alpha=0.3)
    print(name, dict(zip(DIMENSIONS, np.float64(means).round(3).tolist(), strict=True)))
axes.axhline(LABEL_NOISE, color="gray", linestyle=":", label="label noise")
axes.set(xscale="log", xlabel="noise dimension D", ylabel="error", title=f"m = {M}")
axes.legend(title="means, with 95% intervals")
figure.savefig("benign_overfitting.png", dpi=150)
