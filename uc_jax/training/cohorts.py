"""The former name of `trainer.train_runs`, for callers that have not moved yet."""

from collections.abc import Iterator

from uc_jax.training.steps import Recipe
from uc_jax.training.trainer import AnyTrainee, train_runs


def train_together(
    recipe: Recipe, waiting: Iterator[AnyTrainee], count: int
) -> Iterator[AnyTrainee]:
    return train_runs(recipe._replace(shuffle=True), waiting, lanes=count)
