"""`uc-jax sweep`."""

from absl.flags import FlagValues

from uc_jax import experiments, figures
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices


def define_flags() -> FlagValues:
    return flags.define(experiments.SweepConfig, experiments.Execution, Batch, Devices)


def run(values: FlagValues) -> None:
    config, batch = flags.build(experiments.SweepConfig, values), flags.build(Batch, values)
    execution = flags.build(experiments.Execution, values)
    flags.build(Devices, values).start(batch.connect)
    with terminal.show_progress("sweep") as progress:
        results = experiments.run_sweep(
            config, values.out, execution=execution, progress=progress, **batch.options()
        )
    terminal.print_unstopped(results.table)
    if message := batch.leaves_the_rest():
        print(message)
        return
    figures.draw_sweep(results, values.out)
    terminal.print_verdicts(experiments.sweep_claims(results))
    print(f"The table and figures are in {values.out}")
