"""`uc-jax sweep`."""

from pathlib import Path

from absl.flags import FlagValues

from uc_jax import experiments, figures
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.experiments.sweep.sources import open_source
from uc_jax.experiments.sweep.summary import slope_lines
from uc_jax.figures.folders import sweep_figures_folder


def define_flags() -> FlagValues:
    return flags.define(experiments.SweepConfig, experiments.Execution, Batch, Devices)


def run(values: FlagValues) -> None:
    config, batch = flags.build(experiments.SweepConfig, values), flags.build(Batch, values)
    execution = flags.build(experiments.Execution, values)
    out = flags.destination(values, "sweep")
    flags.build(Devices, values).start(batch.connect)

    def check(folder: Path) -> None:
        sweep_figures_folder(config, folder)
        # run_sweep checks the runs too, so the data is read here only to choose among folders.
        if out.on_move and folder.exists():
            open_source(config).store(folder)

    folder = out.folder(check)
    with terminal.show_progress("sweep") as progress:
        results = experiments.run_sweep(
            config, folder, execution=execution, progress=progress, **batch.options()
        )
    terminal.print_unstopped(results.table)
    if message := batch.leaves_the_rest():
        print(message)
        return
    page = figures.write_sweep_report(results, folder)
    if claims := experiments.sweep_claims(results):
        terminal.print_verdicts(claims)
    if slopes := slope_lines(results):
        terminal.print_table(slopes[0], slopes[1:])
    print(f"The table and figures are in {folder}, and its page is {page.name}")
