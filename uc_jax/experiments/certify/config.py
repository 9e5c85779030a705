"""The data, the network and the settings of a certificate."""

import dataclasses
import os

import numpy as np

from uc_jax import _checks
from uc_jax._options import MAX_SEED, ROOT_SEED_HELP, names_option, option, text_option
from uc_jax.data import spheres
from uc_jax.data.image_format import ImageOptions
from uc_jax.data.options import (
    RAW_DATA_HELP,
    TEST_DATA_HELP,
    TEST_FRACTION_HELP,
    GroupedDataOptions,
)
from uc_jax.losses import LossOptions
from uc_jax.pac_bayes import Settings
from uc_jax.pac_bayes.design import FEATURES, checked_widths
from uc_jax.pac_bayes.settings import SCALING_POINTS_HELP
from uc_jax.pac_bayes.trainable import patterns_of
from uc_jax.pretrained import HubOptions

SPHERES = "spheres"


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertifyConfig(GroupedDataOptions, ImageOptions, HubOptions, LossOptions, Settings):
    """`pac_bayes.Settings`, with the data, the loss and the network. By default, the spheres."""

    data: str = text_option(f"{RAW_DATA_HELP} Or {SPHERES}.", SPHERES)
    test_data: str = text_option(TEST_DATA_HELP)
    test_fraction: float = option(0.0, TEST_FRACTION_HELP)
    unlabelled: str = text_option(
        "A file of inputs that your trained network has not seen. Its certificate adds its "
        "disagreement with the drawn network on them. No labels are needed."
    )
    input_dim: int = option(100, "The spheres' dimension.")
    m: int = option(16_384, "The number of points on the spheres.")
    seed: int = option(0, "Which sample of the spheres to draw, as in the sweep.")
    backbone: str = text_option(
        "A Hugging Face model, whose frozen features of the images or texts the network takes: a "
        "name on the hub, NAME@revision, or a folder, which needs --pretrained."
    )
    trainable: tuple[str, ...] = names_option(
        "Keeps the weights of --model, and gives a posterior only to those whose names match these "
        "globs, such as 'classifier.*' or '*.bias'. auto follows requires_grad. A model that is "
        "not named on the hub needs --pretrained."
    )
    features: str = option("auto", "none, scattering, or auto: scattering for images.")
    hidden: tuple[int, ...] = option(
        (-1,),
        "The widths of the hidden ReLU layers, or 0 for none. -1 is 1000; with scattering, it is "
        "none for a data-free prior and 256 for a learnt one. On a table, a data-free prior tries "
        "none and 1000, and pays one bit for the choice. On a backbone it is none.",
    )
    rotate: bool = option(
        True, "Rotates the inputs to their principal axes, where a data-free posterior is diagonal."
    )
    scaling_points: int = option(-1, SCALING_POINTS_HELP, before=0)
    root_seed: int = option(0, ROOT_SEED_HELP)

    def __post_init__(self) -> None:
        GroupedDataOptions.__post_init__(self)
        ImageOptions.__post_init__(self)
        HubOptions.__post_init__(self)
        Settings.__post_init__(self)
        is_default = np.atleast_1d(self.hidden).tolist() == [-1]
        _checks.assign(
            self,
            data=os.fspath(self.data) or SPHERES,
            test_data=os.fspath(self.test_data),
            unlabelled=os.fspath(self.unlabelled),
            test_fraction=_checks.real("test_fraction", self.test_fraction, 0, 1, allow_low=True),
            input_dim=_checks.whole("input_dim", self.input_dim, 1, spheres.MAX_INPUT_DIM),
            m=_checks.whole("m", self.m, 1, spheres.MAX_ENTRIES),
            seed=_checks.whole("seed", self.seed, 0, MAX_SEED),
            backbone=os.fspath(self.backbone),
            trainable=patterns_of(self.trainable or None),
            features=_checks.one_of(
                "features", self.features, FEATURES + ("backbone",) * bool(self.backbone)
            ),
            hidden=(-1,) if is_default else checked_widths(self.hidden) or (0,),
            root_seed=_checks.whole("root_seed", self.root_seed, 0, MAX_SEED),
        )
        if self.data == SPHERES:
            self.require_a_file()
            for name in "test_data", "test_fraction", "backbone", "max_tokens", "image_size":
                if getattr(self, name):
                    raise _checks.InputError(f"{name} needs data")
        for name in "input_dim", "m", "seed":
            if self.data != SPHERES and getattr(self, name) != getattr(CertifyConfig, name):
                raise _checks.InputError(f"{name} is for the spheres: a file is used whole")
