"""The local learning coefficient, from SGLD chains that choose their own step and localisation."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from uc_jax import _checks
from uc_jax.measures import sgld
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    PaddedBatch,
    batch_loss,
    differentiating,
    finite,
    sum_over_batches,
    weight_vector,
)
from uc_jax.measures.measure import Measure, NotApplicable, Value, joined
from uc_jax.measures.thresholds import generator_of
from uc_jax.networks.function import CheckedModel, batch_entries

# The most weights for a full preconditioner, and for long chains on large minibatches.
_DENSE, _SMALL = 256, 4096
_MOST_RUNGS, _MOST_TRIES, _MOST_R_HAT, _NEGLIGIBLE = 20, 3, 1.1, 0.05
# Shares of the estimate: a change that counts as none, and an error that leaves no value.
_LEVEL, _LARGE = 0.05, 0.2
_NO_MINIMUM = "the weights are not at a local minimum of the loss"


@dataclasses.dataclass(frozen=True)
class LearningCoefficient:
    """The measure's settings, which a name can state: `learning_coefficient:gamma=10:steps=500`.

    Attributes:
        step_size: ε in the step -ε/2·gradient + √ε·noise, which then has no preconditioner. By
            default it follows from the curvature and the minibatches' noise where the chains are.
        gamma: the localisation γ. By default it falls by factors of 10 until the estimate levels
            off, or the chains no longer mix.
        steps: the recorded steps of each chain at each γ, after half as many that are discarded.
            By default 2000, or 400 for more than 4096 weights.
        chains: their number.
    """

    step_size: float | None = None
    gamma: float | None = None
    steps: int | None = None
    chains: int = 4

    def __post_init__(self) -> None:
        for name in "step_size", "gamma":
            if getattr(self, name) is not None:
                _checks.real(name, getattr(self, name), 1e-30, 1e30)
        if self.steps is not None:
            _checks.whole("steps", self.steps, 40, 10**7)
        _checks.whole("chains", self.chains, 2, 1024)

    def __call__(self, context: Context) -> Value:
        return _estimate(self, context)


class _Rung(NamedTuple):
    """The chains at one γ. `bias` is the minibatches', and `descent` the loss's fall beside w."""

    gamma: float
    step: float
    trace: np.ndarray
    bias: float
    descent: float

    @property
    def value(self) -> float:
        return float(self.trace.mean())

    @property
    def error(self) -> float:
        """The larger of the standard errors between chains, and between stretches of time."""
        means = self.trace.mean(0), [x.mean() for x in np.array_split(self.trace, 10)]
        return max(float(np.std(x, ddof=1)) / len(x) ** 0.5 for x in means)

    @property
    def r_hat(self) -> float:
        """Split R-hat of means of 5 steps, since the minibatches' noise hides differences."""
        halves = np.hstack(np.split(self.trace[len(self.trace) % 10 :], 2))
        means = halves.reshape(-1, 5, halves.shape[1]).mean(1)
        return math.sqrt(1 + means.mean(0).var(ddof=1) / max(means.var(0, ddof=1).mean(), 1e-300))

    @property
    def is_heated(self) -> bool:
        return self.bias > 1.5 * _LARGE * abs(self.value)

    @property
    def slope_fault(self) -> str:
        return (
            f"{_NO_MINIMUM}, whose slope takes about {self.descent:.2g} from an estimate of "
            f"{self.value:.3g} at γ = {self.gamma:g}: train further"
        )

    @property
    def fault(self) -> str:
        """Why these chains give no value, if they do not."""
        at = f"at γ = {self.gamma:g} and step size {self.step:.2g}"
        if math.isnan(self.value):
            return f"the chains diverge {at}: state a smaller step_size or a larger gamma"
        if self.value < -3 * self.error:
            return f"{_NO_MINIMUM}, since the estimate is {self.value:.3g} {at}: train further"
        if self.descent > max(self.value, 3 * self.error):
            return self.slope_fault
        if self.is_heated:
            return f"the minibatches' noise heats the chains {at}: state a smaller step_size"
        halves = np.array_split(self.trace, 2)
        drift = halves[1].mean() - halves[0].mean()
        noise = math.hypot(*(self._replace(trace=x).error for x in halves))
        drifts = abs(drift) > max(3 * noise, _LEVEL * self.value)
        if drifts or self.r_hat > _MOST_R_HAT or self.error >= _LARGE / 2 * self.value:
            return (
                f"the chains have not mixed {at} (split R-hat {self.r_hat:.2f}, a drift of "
                f"{drift:.2g} in {self.value:.3g} ± {self.error:.2g}): state more steps or a "
                "larger gamma"
            )
        return ""


class _Sampler:
    """The chains of one network, which go on from each γ to the next."""

    def __init__(self, context: Context, settings: LearningCoefficient) -> None:
        self._context, self._stated = context, float(settings.step_size or 0)
        n, center, model = context.n, weight_vector(context), context.classifier
        if n < 3:
            raise NotApplicable("it needs at least 3 training points")
        self._dense, small = len(center) <= _DENSE, len(center) <= _SMALL
        # The share of the estimate that the minibatches' noise may add.
        self._bias = 0.015 if small else 0.12
        self._steps = settings.steps or (2000 if small else 400)
        self._size = min(n, model.batch_size, 256 if small else 128)
        self._generator = generator_of(context)
        at_center = sum_over_batches(context, _loss_and_gradient, [(), center.shape])
        loss, slope = map(finite, jax.device_get(at_center))
        self.n_beta, variance, self.note = n / math.log(n), 1.0, ""
        # `smooth_losses` averages over a point's targets, and a likelihood multiplies.
        scale = self.n_beta * context.y[0].size
        if context.targets == "values":
            # The residuals' would be 0 for an exact fit, and would differ between networks.
            variance = float(np.var(context.y, 0, float).mean() or loss or 1)
            scale /= 2 * variance
            self.note = f"of Gaussian noise with the targets' variance, {variance:.3g}"
        # Only the loss's curvature is taken from these points, if they are not all.
        held = max(8 * batch_entries() // math.prod(context.inputs.shape[1:]), self._size)
        rows = np.sort(self._generator.permutation(n)[:held])
        if held < n:
            self.note = joined(self.note, f"minibatches are drawn from {held} of the points")
        numbers = map(np.float32, (scale * slope, scale, variance**0.5))
        given = context.inputs[rows], context.y[rows], center, *numbers
        self._posterior = jax.device_put(sgld.Posterior(*given))
        self._offsets: Any = np.zeros((settings.chains, len(center)), np.float32)
        self._loss, self._level = scale * float(loss), 0.0
        self.fisher = self._fisher()

    def _run(self, program: Any, count: int, *arguments: Any) -> Any:
        """Runs a program on `count` new minibatches, which are all the points if those are few."""
        model, held = self._context.classifier, len(self._posterior.y)
        batches = self._generator.integers(held, size=(count, self._size), dtype=np.int32)
        if self._size == held:
            batches[:] = np.arange(held)
        key = jax.random.key(self._generator.integers(2**31), impl="threefry2x32")
        return model.run(program, self._posterior, self._offsets, batches, key, *arguments)

    def _fisher(self) -> np.ndarray:
        """nβ times the Fisher information where the chains are, or its diagonal."""
        self._posterior = self._posterior._replace(gamma=np.float32(0), root=None)
        count = 4 * self._offsets.shape[1] + 16 if self._dense else 12
        rows = np.asarray(self._run(sgld.scores, count), float)
        moment = rows.T @ rows if self._dense else np.einsum("ij,ij->j", rows, rows)
        return np.nan_to_num(moment, posinf=0, neginf=0) / (count * self.n_beta)

    def _tune(self, gamma: float) -> tuple[float, float]:
        """Fixes the preconditioner. Gives the step, and the minibatch gradient's variance."""
        if self._stated:
            root = np.eye(len(self.fisher)) if self._dense else np.ones(len(self.fisher))
        else:
            fisher = self._fisher()
            values, vectors = np.linalg.eigh(fisher) if self._dense else (fisher, 1)
            # The step is that of the stiffest direction, and the others' are longer.
            root = vectors * np.sqrt((values.max() + gamma) / (values.clip(0) + gamma))
        changes = {"gamma": np.float32(gamma), "root": jax.device_put(root.astype(np.float32))}
        self._posterior = self._posterior._replace(**changes)
        top, variance = map(float, self._run(sgld.stiffness, 32 if self._dense else 4))
        # Minibatches add up to step·variance/(8 - 2·step·top) to the estimate.
        quiet = 5 * self._bias * self._level / variance if variance and self._level else math.inf
        return self._stated or min(1.5 / top, quiet), variance

    def _advance(self, gamma: float, blocks: int) -> _Rung:
        """Runs blocks of half the steps. If they diverge, it tries again with a shorter step."""
        (longest, variance), start = self._tune(gamma), self._offsets
        for step in [longest / 4**k for k in range(1 if self._stated else 4)]:
            self._offsets, traces = start, []
            for _ in range(blocks):
                found = self._run(sgld.run_chains, self._steps // 2, np.float32(step))
                self._offsets = found[0]
                traces.append(found[1])
            trace = np.concatenate(jax.device_get(traces), dtype=float)
            # Far past this, the chains have blown up without overflowing.
            if (abs(trace) < 100 * start.shape[1] + self._loss).all():
                self._level = abs(float(trace[len(trace) // 2 :].mean()))
                moved = np.asarray(self._offsets, float).mean(0)
                descent = -moved @ np.asarray(self._posterior.slope) / 2
                return _Rung(
                    gamma, step, trace, step * variance / 5, min(float(descent), self._loss)
                )
        self._offsets = start
        return _Rung(gamma, step, np.full_like(trace, np.nan), 0, 0)

    def rung(self, gamma: float) -> _Rung:
        found = self._advance(gamma, 1)
        if np.isnan(found.value):
            return found
        # The step follows the estimate before it, which a heated burn-in makes far too large.
        for _ in range(1 if self._stated else _MOST_TRIES):
            found = self._advance(gamma, 2)
            if not found.is_heated:
                break
        return found


@differentiating()
def _estimate(settings: LearningCoefficient, context: Context) -> Value:
    context.require_paired_outputs()
    sampler = _Sampler(context, settings)
    curvatures, weights = _curvatures(sampler.fisher), np.asarray(weight_vector(context), float)
    # The first γ holds the chains about as tightly as the loss does, and within the weights' size.
    square = np.mean(weights**2) or 1 / sampler.n_beta
    top = 10.0 ** math.ceil(math.log10(max(curvatures.sum() / 3, 1 / square)))
    ladder = [settings.gamma] if settings.gamma else [top / 10**k for k in range(_MOST_RUNGS)]
    mixed, level = list[_Rung](), False
    for gamma in context.tracked("the learning coefficient", ladder, len(ladder)):
        rung = sampler.rung(gamma)
        if not mixed and abs(rung.value) < _NEGLIGIBLE and gamma != ladder[-1]:
            continue
        if fault := rung.fault:
            if not mixed or fault.startswith(_NO_MINIMUM):
                raise NotApplicable(fault)
            break
        mixed.append(rung)
        # A plateau may come before weights of a small scale count. A direction with no curvature
        # counts only once the chains can go about as far as the weights are large.
        hidden = np.sum(gamma / (curvatures + gamma)) / 2
        free = len(curvatures) == len(weights) or gamma * np.mean(weights**2) <= 1
        rise = rung.value - mixed[-2].value if mixed[1:] else math.inf
        if level := bool(free and max(rise, hidden) < _LEVEL * rung.value):
            break
    if (best := mixed[-1]).descent > _LARGE * best.value:
        raise NotApplicable(best.slope_fault)
    note = joined(
        f"± {best.error:.2g} (Monte Carlo error alone, of {settings.chains} chains of "
        f"{len(best.trace)} steps, with split R-hat {best.r_hat:.2f})",
        f"nβ = {sampler.n_beta:.4g}, γ = {best.gamma:g}, step size {best.step:.2g}"
        + " (preconditioned)" * (not settings.step_size),
        "it had not levelled off at the least γ at which the chains mixed, so compare it only at "
        "equal γ" * (not level and not settings.gamma),
        f"minibatches add up to {best.bias:.2g}" * (best.bias > best.error),
        f"the loss's slope takes away about {best.descent:.2g}" * (best.descent > best.error),
        sampler.note,
    )
    traces = pd.DataFrame(best.trace).add_prefix("chain_").rename_axis("step").reset_index()
    related = {"gamma": Value(best.gamma)}
    return Value(best.value, note, uncertainty=best.error, details=traces, related=related)


def _curvatures(fisher: np.ndarray) -> np.ndarray:
    """The eigenvalues that are not zero, whatever each weight's units; or such diagonal entries."""
    if fisher.ndim == 1:
        return fisher[fisher > 0]
    lengths = np.sqrt(np.diag(fisher)) + 1e-100
    rank = np.sum(np.linalg.eigvalsh(fisher / np.outer(lengths, lengths)) > 1e-9)
    return abs(np.linalg.eigvalsh(fisher)[::-1][:rank])


def _loss_and_gradient(model: CheckedModel, batch: PaddedBatch, vector: jax.Array) -> Any:
    return list(jax.value_and_grad(functools.partial(batch_loss, model, batch))(vector))


LEARNING_COEFFICIENT = Measure(
    "learning_coefficient",
    LearningCoefficient(),
    formula=r"$n\beta\,(\mathbb E\,L(v) - L(w))$ for the mean negative log-likelihood $L$, "
    r"$n\beta = n/\ln n$, and $v$ of density $\propto e^{-n\beta L(v)-\gamma\lVert v-w\rVert^2/2}$",
    cost="4 SGLD chains of 600 to 3000 minibatch gradients, for each γ that is tried",
    needs=f"{DIFFERENTIABLE}, at a local minimum",
    source="Lau, Furman, Wang, Murfet and Wei 2023",
)
