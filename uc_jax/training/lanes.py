"""The former names of `trainer`, for callers that have not moved yet."""

import itertools
from collections.abc import Iterator
from typing import Generic, NamedTuple

from uc_jax.training.steps import Recipe
from uc_jax.training.trainer import AnyTrainee, Trainee, train_runs

__all__ = ["Entry", "Trainee", "entry_of", "train_in_lanes"]


class Entry(NamedTuple, Generic[AnyTrainee]):
    run: AnyTrainee
    rows: int
    input_dim: int


entry_of = Entry


def train_in_lanes(
    recipe: Recipe, waiting: Iterator[Entry[AnyTrainee]], count: int
) -> Iterator[AnyTrainee]:
    for first in itertools.islice(waiting, 1):
        runs = (entry.run for entry in itertools.chain([first], waiting))
        yield from train_runs(recipe, runs, lanes=count, rows=first.rows, input_dim=first.input_dim)
