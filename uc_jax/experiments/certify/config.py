"""The data, the network and the settings of a certificate."""

import dataclasses
import os

from uc_jax import _checks
from uc_jax._options import MAX_SEED, ROOT_SEED_HELP, option, text_option
from uc_jax.data import spheres
from uc_jax.data.options import DATA_HELP, TEST_DATA_HELP, TEST_FRACTION_HELP, DataOptions
from uc_jax.experiments.sweep.config import MAX_RUNS
from uc_jax.networks.mlp import MAX_DEPTH, MAX_WIDTH
from uc_jax.pac_bayes import Settings
from uc_jax.pac_bayes.settings import DESIGN_BITS_HELP, SCALING_POINTS_HELP

SPHERES = "spheres"
FEATURES = ("auto", "none", "scattering")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CertifyConfig(DataOptions, Settings):
    """`pac_bayes.Settings`, with the data and the network. The defaults are the paper's spheres."""

    data: str = text_option(f"{DATA_HELP} Or {SPHERES}.", SPHERES)
    test_data: str = text_option(TEST_DATA_HELP)
    test_fraction: float = option(0.0, TEST_FRACTION_HELP)
    unlabelled: str = text_option(
        "A data file of further inputs, on which your own network is compared with the drawn one. "
        "It needs no labels, and your network must not have seen it."
    )
    input_dim: int = option(100, "The spheres' dimension.")
    m: int = option(16_384, "Points on the spheres.")
    seed: int = option(0, "Picks the sample on the spheres, as in the sweep.")
    features: str = option("auto", "none, scattering, or auto: scattering for images.")
    hidden: tuple[int, ...] = option(
        (-1,),
        "The widths of the hidden ReLU layers, or 0 for none. -1 is 1000; with scattering, it is "
        "none for a data-free prior and 256 for a learnt one. On a table, a data-free prior tries "
        "none and 1000, for one more design bit.",
    )
    rotate: bool = option(True, "Whether a data-free posterior is diagonal in the principal axes.")
    design_bits: float = option(
        16.0,
        f"{DESIGN_BITS_HELP} The default covers the choices that uc_jax made on Fashion-MNIST: add "
        "to it for those that you make.",
    )
    scaling_points: int = option(-1, SCALING_POINTS_HELP, before=0)
    root_seed: int = option(0, ROOT_SEED_HELP)

    def __post_init__(self) -> None:
        DataOptions.__post_init__(self)
        Settings.__post_init__(self)
        widths = tuple(self.hidden) if isinstance(self.hidden, tuple | list) else (self.hidden,)
        _checks.at_most("the number of hidden layers", len(widths), MAX_DEPTH)
        low = -1 if len(widths) == 1 else 1
        _checks.assign(
            self,
            data=os.fspath(self.data) or SPHERES,
            test_data=os.fspath(self.test_data),
            unlabelled=os.fspath(self.unlabelled),
            test_fraction=_checks.real("test_fraction", self.test_fraction, 0, 1, allow_low=True),
            input_dim=_checks.whole("input_dim", self.input_dim, 1, spheres.MAX_INPUT_DIM),
            m=_checks.whole("m", self.m, 1, spheres.MAX_ENTRIES),
            seed=_checks.whole("seed", self.seed, 0, MAX_RUNS),
            features=_checks.one_of("features", self.features, FEATURES),
            hidden=tuple(_checks.whole("hidden", x, low, MAX_WIDTH) for x in widths) or (0,),
            root_seed=_checks.whole("root_seed", self.root_seed, 0, MAX_SEED),
        )
        if self.unlabelled and self.test_fraction:
            raise _checks.InputError(
                "your own network may have seen any row of the data, so test_fraction holds none "
                "out from it: give test_data"
            )
        if self.data == SPHERES:
            self.require_a_file()
            for name in "test_data", "test_fraction":
                if getattr(self, name):
                    raise _checks.InputError(f"{name} needs data")
        for name in "input_dim", "m", "seed":
            if self.data != SPHERES and getattr(self, name) != getattr(CertifyConfig, name):
                raise _checks.InputError(f"{name} is for the spheres: a file is used whole")

    def widths(self) -> tuple[int, ...]:
        """Returns the widths of the hidden layers, for a config whose `features` is not `auto`."""
        if self.hidden != (-1,):
            return tuple(filter(None, self.hidden))
        if self.features == "scattering":
            return (256,) if self.prior == "learnt" else ()
        return (1000,)
