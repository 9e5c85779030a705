"""The choices that define a prior, with their defaults and their charges."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import _checks, losses
from uc_jax._checks import InputError
from uc_jax._keys import identity_key
from uc_jax.bounds.fixed_arrays import require_untrained_features
from uc_jax.data.images import feature_count, is_image, scattering_features
from uc_jax.data.inputs import Inputs
from uc_jax.data.several import packing_of
from uc_jax.networks.mlp import MAX_DEPTH, MAX_WIDTH
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.targets import TargetTransform
from uc_jax.pac_bayes.transforms import MAX_ROTATED

FeatureMap = Callable[[np.ndarray], np.ndarray]

FEATURES = ("auto", "none", "scattering")
# The scattering features were chosen on Fashion-MNIST, from far fewer than 2^16 variants.
SCATTERING_BITS = 16.0
# The built-in hidden layer: on raw inputs, and on scattering features under a learnt prior.
WIDTH, SCATTERING_WIDTH = 1000, 256


class Seeds(NamedTuple):
    """The two numbers from which every random key of a certificate is derived.

    They are stored with it, so that verification can repeat the split, the prior and the draw.
    """

    root_seed: int
    seed: int = 0

    @classmethod
    def of(cls, key: jax.Array) -> "Seeds":
        """A key's first 64 bits, and any others. `jax.random.key(s)` gives `Seeds(s, 0)`."""
        words = np.asarray(jax.random.key_data(key), ">u4")
        if words.ndim != 1:
            raise InputError(f"key must be one random key, not an array of {words.shape[:-1]}")
        return cls(*(int.from_bytes(part.tobytes()) for part in (words[:2], words[2:])))

    def as_key(self) -> jax.Array:
        """The inverse of `of`."""
        words = np.array(self, ">u8").view(">u4").astype(np.uint32)
        return jax.random.wrap_key_data(jax.device_put(words), impl="rbg")

    def key_for(self, purpose: str) -> jax.Array:
        return identity_key("certify", self.root_seed, self.seed, purpose)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """The network, what is done to its inputs and outputs, and the loss, with no default left.

    Attributes:
        seeds: the source of the random keys.
        hidden: the widths of the built-in network's hidden layers. None is the caller's model.
        features: `none`, `scattering`, `own` for a function of the caller's, or `backbone`.
        scale_inputs: whether the columns are brought to one size.
        rotate: whether the posterior is diagonal in the inputs' principal axes.
        test_fraction: the share of the points that was held out as a test set.
        given_prior: whether the caller gave the prior's weights or split, so no seed repeats them.
        feature_bits: the charge for the choice of the features, in bits.
        architectures: how many networks were trained, of which this is one.
        guarded: whether the guards were applied. They were not to the earliest stored folders.
        loss: what is certified, from `losses.describe`.
        default_cap: whether the loss's cap was taken from the prior's split.
        targets: what the network's outputs stand for.
        grouped: whether the independent units are groups of rows.
        encoder: the description of what turns raw images or text into numbers, with any pin.
        hub_model: the pin of a Hugging Face model that is the network itself.
        trainable: the patterns of the weights that get a posterior, if the model's own are kept.
        frozen_digest: a hash of the weights that are kept, and not stored.
        vouched_by: who says that kept weights never saw the points: `user`, or the hub's name.
        pretrained_candidate: whether the network with the model's own weights shares δ.
        lengths: how many values of `max_tokens` this one was picked from, by the texts.
        image_formats: how many formats the images' own sizes and colours picked this one from.
    """

    seeds: Seeds
    hidden: tuple[int, ...] | None
    features: str
    scale_inputs: bool
    rotate: bool
    test_fraction: float = 0.0
    given_prior: bool = False
    feature_bits: float = 0.0
    architectures: int = 1
    guarded: bool = True
    loss: dict[str, Any] = dataclasses.field(
        default_factory=lambda: losses.describe(losses.zero_one), hash=False
    )
    default_cap: bool = False
    targets: TargetTransform = dataclasses.field(default_factory=TargetTransform)
    grouped: bool = False
    encoder: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    hub_model: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    trainable: tuple[str, ...] = ()
    frozen_digest: str = ""
    vouched_by: str = ""
    pretrained_candidate: bool = False
    lengths: int = 1
    image_formats: int = 1

    def __post_init__(self) -> None:
        targets = TargetTransform.of(self.targets)
        _checks.assign(self, targets=targets, trainable=tuple(self.trainable))
        for name in "lengths", "image_formats":
            _checks.whole(name, getattr(self, name), 1, 2**20)

    @property
    def fills_missing(self) -> bool:
        """Whether an input may be missing, as for the built-in network with no features."""
        return self.hidden is not None and self.features == "none"

    def charges(self) -> dict[str, float]:
        """The nats that these choices cost, by a union bound over their alternatives."""
        return {
            "scattering features": self.feature_bits * math.log(2),
            "choice of hidden layer": math.log(self.architectures),
            "choice of max_tokens": math.log(self.lengths),
            "choice of image format": math.log(self.image_formats),
        }


def resolve_defaults(
    seeds: Seeds,
    x: Inputs,
    units: int,
    settings: Settings,
    *,
    regression: bool,
    default_cap: bool,
    built_in: bool,
    hidden: int | Sequence[int] | None,
    features: FeatureMap | str | None,
    scale_inputs: bool | None,
    rotate: bool | None,
    backbone: bool = False,
) -> tuple[list[Design], Settings]:
    """Fills in all that the caller of `certify` left as None.

    It looks only at the form of the inputs `x`, which may be a `backbone`'s features, and at the
    number of independent `units`.

    Returns:
        The designs to train, which differ only in `hidden`, and the settings with their number of
        `scaling_points`.
    """
    shape, learnt = x.shape[1:], settings.prior == "learnt"
    name = _name_of(features, default="scattering" if built_in and is_image(shape) else "none")
    name = "backbone" if backbone else name
    if name == "own" and not settings.pretrained:
        require_untrained_features(features)
    if packing := packing_of(x):
        if built_in:
            raise InputError(f"x has several inputs ({packing.describe()}): give your own model")
        if name != "none" or scale_inputs or rotate:
            raise InputError("features, scale_inputs and rotate are for one array of inputs")
    if hidden is not None and not built_in:
        raise InputError("hidden is for the built-in network, not a model")
    if rotate and learnt:
        raise InputError("rotate is for a data-free prior")
    if scale_inputs is None:
        scale_inputs = built_in and (learnt or name != "scattering")
    if rotate is None:
        rotate = built_in and not learnt and _width(name, features, x) <= MAX_ROTATED

    is_table = built_in and not learnt and name != "scattering" and len(shape) == 1
    taken = settings.scaling_points
    if taken is not None and taken > 0 and (learnt or not (scale_inputs or regression)):
        raise InputError(
            "scaling_points is for a regression, or for inputs that are scaled (scale_inputs, or "
            "the built-in network with no features), under a data-free prior"
        )
    if taken is None or taken < 0:
        wanted = regression or (scale_inputs and (is_table if built_in else taken is not None))
        # m rows cost a share m/n of the sample, and the error of what they estimate falls as 1/m.
        enough = math.isqrt(9 * units if backbone and scale_inputs else units)
        taken = min(max(enough, 16), units // 4) if wanted and not learnt else 0
    _checks.at_most("scaling_points", taken, units - 1, ": some must be left to certify on")

    choices: list[tuple[int, ...] | None] = [None]
    if hidden is not None:
        choices = [checked_widths(hidden)]
    elif built_in:
        is_open = is_table and not backbone
        choices = [(), (WIDTH,)] if is_open else [default_widths(name, learnt=learnt)]
    design = Design(
        seeds=seeds,
        hidden=None,
        features=name,
        scale_inputs=bool(scale_inputs),
        rotate=bool(rotate),
        feature_bits=SCATTERING_BITS * (name == "scattering"),
        architectures=len(choices),
        default_cap=default_cap,
    )
    designs = [dataclasses.replace(design, hidden=widths) for widths in choices]
    return designs, dataclasses.replace(settings, scaling_points=taken)


def default_widths(features: str, *, learnt: bool) -> tuple[int, ...]:
    if features == "scattering":
        return (SCATTERING_WIDTH,) if learnt else ()
    return () if features == "backbone" else (WIDTH,)


def checked_widths(hidden: int | Sequence[int]) -> tuple[int, ...]:
    """The hidden layers' widths. A lone 0 stands for no hidden layer."""
    widths = np.atleast_1d(hidden).tolist()
    _checks.at_most("the number of hidden layers", len(widths), MAX_DEPTH)
    if widths == [0]:
        return ()
    return tuple(_checks.whole("hidden", width, 1, MAX_WIDTH) for width in widths)


def feature_map(name: str, own: Any) -> FeatureMap:
    """The function that a design's `features` names. `own` is the caller's, if it is theirs."""
    # A backbone's features are computed from the raw inputs, before any feature map.
    maps = {"scattering": scattering_features, "own": own}
    return np.asarray if name in ("none", "backbone") else maps[name]


def _width(name: str, own: Any, x: Inputs) -> int:
    """The number of a point's features."""
    if name == "scattering":
        return feature_count(x.shape[1:])
    return math.prod(feature_map(name, own)(x[:1]).shape)


def _name_of(features: FeatureMap | str | None, default: str) -> str:
    if callable(features):
        return "scattering" if features is scattering_features else "own"
    name = _checks.one_of("features", "auto" if features is None else features, FEATURES)
    return default if name == "auto" else name
