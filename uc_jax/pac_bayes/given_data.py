"""The data that `certify` and verification are given, checked once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import pretrained
from uc_jax._checks import InputError
from uc_jax._keys import host_generator
from uc_jax.data import DataFile
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.inputs import Inputs
from uc_jax.data.points import (
    Points,
    as_points,
    as_test_points,
    checked_inputs,
    refuse_a_second_test_set,
    split_test_rows,
)
from uc_jax.data.raw import Encoder
from uc_jax.data.several import as_given, first_two
from uc_jax.losses import Loss, kind_of_targets
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.design import Seeds
from uc_jax.pac_bayes.disagreement import as_pair
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split, split_points

_ONLY_NUMBERS = (
    "your own network is certified on arrays of numbers, and not on raw images or text: give "
    "labelled test points to uc-jax bounds, for a hold-out bound"
)


class GivenData(NamedTuple):
    """Checked points, and the caller's own network with the points to compare it on.

    Attributes:
        train: the points that the prior and the bound share.
        test: the test points, if any.
        rows: where each training point stands among the points that were given.
        digest: a hash of the points that were given, with any that `test_fraction` holds out.
        own_network: the function and weights of a network to certify as it is, if any.
        unlabelled: further inputs, on which that network is compared with the drawn one.
        encoder: what turns the points into the model's inputs. Until then, the guards see them.
        sample: the first few training points, with the model's inputs.
        undivided: if `test_fraction` held some out, all the points and the rows of those.
    """

    train: Points
    test: Points | None
    rows: np.ndarray
    digest: str
    own_network: tuple[ApplyFn, Params] | None
    unlabelled: Inputs | None
    sample: Points
    undivided: tuple[Points, np.ndarray] | None
    encoder: Encoder | None = None

    @property
    def parts(self) -> dict[str, Points]:
        return {"x": self.train} | ({"x_test": self.test} if self.test else {})

    def with_encoder(self, encoder: Encoder | None, *, built_in: bool) -> "GivenData":
        """The same data, of which only the sample is encoded as yet."""
        if encoder is None:
            return self
        if self.own_network:
            raise InputError(_ONLY_NUMBERS)
        # The built-in network takes any width, so a backbone whose features are kept need not run.
        is_open = built_in and isinstance(encoder, pretrained.Backbone)
        encode: Any = (lambda x: np.zeros((len(x), 1), np.float32)) if is_open else encoder
        return self._replace(encoder=encoder, sample=self.train.take(slice(8)).encoded(encode))

    def encoded(self, progress: StageProgress | None) -> "GivenData":
        """The same data with the model's inputs, which may take long."""
        if (encode := self.encoder) is None:
            return self
        # Kept features are found again under any other split, if they are those of all the points.
        parts = [self.undivided[0]] if self.undivided else [*self.parts.values()]
        found = list[Points]()

        def tell(done: int, _: int = 0) -> None:
            if progress:
                progress("features", sum(map(len, found)) + done, sum(map(len, parts)))

        if isinstance(encode, pretrained.Backbone | pretrained.Preprocessor):
            encode.notes.clear()
            encode = functools.partial(encode, progress=tell)  # type: ignore[assignment]
        for part in parts:
            tell(0)
            found.append(part.encoded(encode))
        if self.undivided:
            found = [found[0].take(rows) for rows in (self.rows, self.undivided[1])]
        return self._replace(train=found[0], test=self.test and found[-1], encoder=None)

    def split(self, key: jax.Array, settings: Settings) -> Split:
        """A random split of the training points that keeps each group whole."""
        share = settings.prior_share(self.train.units)
        return split_points(key, len(self.train), share, self.train.groups)

    def in_given_rows(self, split: Split) -> Split:
        """Renumbers a split of the training points by the rows that they were given in."""
        return Split(self.rows[split.prior], self.rows[split.bound])


def check_data(
    seeds: Seeds,
    x: Any,
    y: Any,
    *,
    x_test: Any,
    y_test: Any,
    groups: Any,
    groups_test: Any,
    targets: Loss | str,
    built_in: bool,
    test_fraction: float,
    own_network: Any,
    unlabelled: Any,
    keep_columns: Sequence[str | int],
    natural_repeats: bool,
) -> GivenData:
    """Checks these arguments of `certify`, and holds out the test points.

    `targets` is their kind, or a loss that tells it. Only the `built_in` network takes a NaN input.
    """
    if x is None:
        raise InputError("give the points as x and y: certify(key, x=x, y=y)")
    if (own_network is None) != (unlabelled is None):
        raise InputError("own_network and unlabelled must be given together")
    declared = targets.targets if isinstance(targets, Loss) else targets
    missing = built_in and own_network is None
    train = as_points(x, y, groups, targets=declared, missing=missing, keep_columns=keep_columns)
    train = train.with_targets(
        kind_of_targets(targets, train.y) if isinstance(targets, Loss) else targets
    )
    if own_network is not None and train.groups is not None:
        raise InputError(
            "your own network's certificate counts disagreements on independent rows, and these "
            "have groups: give labelled test groups to uc-jax bounds, for a hold-out bound"
        )
    if own_network is not None and train.raw is not None:
        raise InputError(_ONLY_NUMBERS)
    rows, undivided = np.arange(len(train)), None
    given = as_given(train.x, train.x[:]) if train.raw is None else train.raw
    digest = DataFile(given, train.y, groups=train.groups).digest()
    test = as_test_points(
        train, x_test, y_test, groups_test=groups_test, natural_repeats=natural_repeats
    )
    if test_fraction:
        refuse_a_second_test_set(test.y if test else None)
        if own_network is not None:
            raise InputError(
                "your own network may have seen any row of the data, so test_fraction holds none "
                "out from it: give test_data, or x_test"
            )
        generator = host_generator(seeds.key_for("test split"))
        held_out, rows = split_test_rows(generator, train, test_fraction)
        train, test, undivided = train.take(rows), train.take(held_out), (train, held_out)
    if own_network is not None:
        own_network = as_pair(own_network, first_two(train.x))
        unlabelled = checked_inputs("unlabelled", unlabelled, train.x)
    guard_columns(train, test, unlabelled)
    return GivenData(train, test, rows, digest, own_network, unlabelled, train, undivided)
