"""`uc-jax reproduce`."""

from concurrent.futures import ThreadPoolExecutor

from absl.flags import FlagValues

from uc_jax import InputError, experiments, figures
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.experiments.sweep.sources import open_source
from uc_jax.figures.page import report_folder
from uc_jax.figures.reports.reproduce import finish_report


def define_flags() -> FlagValues:
    configs = experiments.SurrogateConfig, experiments.SweepConfig, experiments.Execution
    return flags.define(*configs, Batch, Devices)


def run(values: FlagValues) -> None:
    linear = flags.build(experiments.SurrogateConfig, values)
    network = flags.build(experiments.SweepConfig, values)
    execution, batch = flags.build(experiments.Execution, values), flags.build(Batch, values)
    if network.vary:
        raise InputError("--vary is for uc-jax sweep: the report has one Figure 4")
    folder = report_folder(values.out, "reproduce")
    flags.build(Devices, values).start(batch.connect)
    # A folder that suits only the first experiment is refused before that one runs.
    open_source(network).store(values.out)
    with terminal.show_progress("surrogate") as progress:
        surrogate = experiments.run_surrogate(
            linear, values.out, progress=progress, **batch.options()
        )
    message = batch.leaves_the_rest()
    with ThreadPoolExecutor(1) as beside, terminal.show_progress("sweep") as progress:
        pictures = None if message else beside.submit(figures.draw_surrogate, surrogate, folder)
        sweep = experiments.run_sweep(
            network, values.out, execution=execution, progress=progress, **batch.options()
        )
    terminal.print_unstopped(sweep.table)
    if pictures:
        terminal.print_verdicts(finish_report(surrogate, sweep, folder, pictures.result()))
    print(message or f"The report is {folder / 'report.html'}")
