"""From the problems of one or two architectures to the best posterior, its bound and its draw."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from uc_jax import _checks
from uc_jax.pac_bayes import deterministic
from uc_jax.pac_bayes.betting import has_kl_bound
from uc_jax.pac_bayes.certificate import Certificate
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.evaluation import evaluate_posterior, has_randomised_bound
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.monte_carlo import StageProgress, compile_errors_by_point
from uc_jax.pac_bayes.posterior_training import TrainedPosterior, Training, posterior_training
from uc_jax.pac_bayes.prior_training import train_prior
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.selection import Selection

# Of one layer's activations in a training step: 8 GB, and its gradient as much again.
MAX_STEP_ENTRIES = 2**31
# A trial has at least so many passes over the points and so many steps, or there is none.
_TRIAL_PASSES, _TRIAL_STEPS = 100, 250
# A whole training is taken to keep at least this share of its trial's bound. On nine small tables
# it kept 0.96 or more.
_KEPT = 0.9


def train_the_best(
    problems: list[Problem], progress: StageProgress, checkpoints: str | os.PathLike[str] | None
) -> tuple[Problem, TrainedPosterior, Certificate | None, Draw | None]:
    """The problem whose posterior trains best, with it, its certificate and its draw.

    The choice is paid for, and comes before the Monte Carlo draws. After the first problem, one
    that is far behind in a short trial is dropped.
    """
    first, *others = stages = [Stages(problem, checkpoints) for problem in problems]
    # The later ones are larger, and take longer to compile.
    later = [x.trial() or x.training(progress) for x in others]
    trainings = [first.training(progress), *later]
    first.compile_the_rest()
    posteriors: dict[Stages, TrainedPosterior] = {}
    for index, (each, train) in enumerate(zip(stages, trainings, strict=True)):
        tell = _part_of(progress, index, len(stages))
        if index and each.trial_steps:
            if (
                _KEPT * train(lambda *_: None).estimated_bound()
                > posteriors[first].estimated_bound()
            ):
                continue
            train = each.training(progress)
        posteriors[each] = train(tell)

    draws, scores = dict[Stages, Draw](), {x: z.estimated_bound() for x, z in posteriors.items()}
    is_drawn = bool(first.problem.settings.candidates)
    if is_drawn and not has_kl_bound(first.problem):
        # The head's own posterior may gain far more over one diagonal posterior than another.
        for each, posterior in posteriors.items():
            draws[each], scores[each] = each.draw(posterior, progress)
    best = list(scores)[int(np.argmin([*scores.values()]))]
    best.compile_the_rest()
    found = evaluate_posterior(
        best.key_for("Monte Carlo"), best.rotated, *posteriors[best][:2], progress
    )
    if is_drawn and not draws:
        draws[best], _ = best.draw(posteriors[best], progress)
    return best.problem, posteriors[best], found and found.certificate, draws.get(best)


def check_step(batch_size: int, widest: int) -> None:
    size = batch_size * widest
    _checks.at_most("batch_size × the widest layer", size, MAX_STEP_ENTRIES, ": lower either")


class Stages:
    """One problem's training and draws, whose programs compile side by side.

    Attributes:
        rotated: the problem in the axes in which the posterior is diagonal.
        trial_steps: those of a short training that shows what a whole one would reach, or 0.
    """

    def __init__(self, problem: Problem, checkpoints: str | os.PathLike[str] | None) -> None:
        settings = problem.settings
        check_step(settings.batch_size, problem.network.widest)
        self.problem, self.rotated = problem, problem.rotated()
        self.key_for: Callable[[str], jax.Array] = problem.design.seeds.key_for
        self._folder = Path(checkpoints) if checkpoints else None
        steps = max(_TRIAL_PASSES * len(problem.points.y) // settings.batch_size, _TRIAL_STEPS)
        # Under any other bound it is the draws that are compared, and not the posteriors.
        self.trial_steps = steps if has_kl_bound(problem) and 3 * steps <= settings.steps else 0

    def training(self, progress: StageProgress) -> Training:
        """Trains the prior if it is learnt, and starts to compile the posterior's training."""
        problem, mean = self.rotated, self.rotated.initial
        if problem.settings.prior == "learnt" and problem.start is None:
            mean = train_prior(
                self.key_for("prior"), problem.standardised(), progress, self._folder
            )
        return posterior_training(self.key_for("posterior"), problem, mean, self._folder)

    def trial(self) -> Training | None:
        """Starts to compile any trial. Only data-free priors compete, so there is none to train."""
        if not self.trial_steps:
            return None
        settings = dataclasses.replace(self.problem.settings, steps=self.trial_steps)
        short = self.rotated._replace(settings=settings)
        return posterior_training(self.key_for("trial"), short, short.initial, None)

    def compile_the_rest(self) -> None:
        """Starts to compile the Monte Carlo draws and the choice of a drawn network."""
        problem = self.rotated
        if has_randomised_bound(problem.loss):
            given = problem.network, problem.points, problem.loss, problem.test
            compile_errors_by_point(self.key_for("Monte Carlo"), *given)
        if problem.settings.candidates:
            _ = self._selection

    def draw(self, trained: TrainedPosterior, progress: StageProgress) -> tuple[Draw, float]:
        """The best draw from a trained posterior, and a score that rises with its bound."""
        candidates = deterministic.candidates_of(self.problem, trained.prior, trained.posterior)
        nats = sum(deterministic.drawn_charges(self.problem, candidates).values())
        return self._selection(candidates, nats, progress)

    @functools.cached_property
    def _selection(self) -> Selection:
        like = Gaussian(self.problem.initial, jax.tree.map(np.ones_like, self.problem.initial))
        return Selection(self.problem, deterministic.candidates_of(self.problem, like, like))


def _part_of(progress: StageProgress, index: int, count: int) -> StageProgress:
    """Reports training `index` of `count` as a part of one stage."""
    return lambda stage, done, total: progress(stage, index * total + done, count * total)
