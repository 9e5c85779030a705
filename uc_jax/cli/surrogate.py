"""`uc-jax surrogate`."""

import functools

from absl.flags import FlagValues

from uc_jax import experiments, figures
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.experiments.surrogate.run import ERRORS, surrogate_store


def define_flags() -> FlagValues:
    return flags.define(experiments.SurrogateConfig, Batch, Devices)


def run(values: FlagValues) -> None:
    config, batch = flags.build(experiments.SurrogateConfig, values), flags.build(Batch, values)
    out = flags.destination(values, "surrogate", "surrogate figures")
    flags.build(Devices, values).start(batch.connect)
    folder = out.folder(functools.partial(surrogate_store, config))
    with terminal.show_progress("surrogate") as progress:
        results = experiments.run_surrogate(config, folder, progress=progress, **batch.options())
    if message := batch.leaves_the_rest():
        print(message)
        return
    figures.draw_surrogate(results, folder)
    if config.is_papers:
        terminal.print_verdicts(experiments.surrogate_claims(results))
    else:
        _print_errors(results)
    print(f"The table and figures are in {folder}")


def _print_errors(results: experiments.SurrogateResults) -> None:
    table = results.table.drop_duplicates(["m", "noise_dim"])
    names = [name for name in ERRORS if name in table]
    rows = [
        [str(row["m"]), str(row["noise_dim"])]
        + [f"{row[name]:.3f} ± {row[f'{name}_stderr']:.3f}" for name in names]
        for row in table.to_dict("records")
    ]
    terminal.print_table(["m", "D", *(name.removesuffix("_error") for name in names)], rows)
    print("Mean errors ± standard errors. The paper's claims are not about this model.")
    for name, needed in ("negated", "symmetric"), ("reflected", "Gaussian"):
        if f"{name}_error" not in table:
            print(f"There is no {name} sample: it keeps the law only for {needed} noise.")
