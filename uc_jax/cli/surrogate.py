"""`uc-jax surrogate`."""

import functools

from absl.flags import FlagValues

from uc_jax import experiments, figures
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.experiments.surrogate.run import surrogate_store


def define_flags() -> FlagValues:
    return flags.define(experiments.SurrogateConfig, Batch, Devices)


def run(values: FlagValues) -> None:
    config, batch = flags.build(experiments.SurrogateConfig, values), flags.build(Batch, values)
    out = flags.destination(values, "surrogate", "surrogate figures")
    folder = out.folder(functools.partial(surrogate_store, config))
    flags.build(Devices, values).start(batch.connect)
    with terminal.show_progress("surrogate") as progress:
        results = experiments.run_surrogate(config, folder, progress=progress, **batch.options())
    if message := batch.leaves_the_rest():
        print(message)
        return
    figures.draw_surrogate(results, folder)
    terminal.print_verdicts(experiments.surrogate_claims(results))
    print(f"The table and figures are in {folder}")
