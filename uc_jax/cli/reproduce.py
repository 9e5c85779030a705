"""`uc-jax reproduce`."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl.flags import FlagValues

from uc_jax import InputError, experiments
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.experiments.surrogate.config import MODEL_FIELDS
from uc_jax.experiments.surrogate.run import surrogate_store
from uc_jax.experiments.sweep.config import OWN_RULE
from uc_jax.experiments.sweep.sources import SweepSource, open_source
from uc_jax.experiments.sweep.summary import slope_lines
from uc_jax.figures.reproduce import finish_report
from uc_jax.figures.surrogate import draw_paper_figures
from uc_jax.runs.user_code import names_code


def define_flags() -> FlagValues:
    # The surrogate stays the paper's. The sweep comes first, since --label_noise is its flag.
    configs = experiments.SweepConfig, experiments.SurrogateConfig, experiments.Execution
    without = [name for name in MODEL_FIELDS if name != "label_noise"]
    return flags.define(*configs, Batch, Devices, without=without)


def run(values: FlagValues) -> None:
    linear = flags.build(experiments.SurrogateConfig, values, without=MODEL_FIELDS)
    network = flags.build(experiments.SweepConfig, values)
    execution, batch = flags.build(experiments.Execution, values), flags.build(Batch, values)
    if network.vary or network.plotted_against() != "m":
        flag = "--vary" if network.vary else "--x_axis"
        raise InputError(f"{flag} is for uc-jax sweep: the report has one Figure 4")
    if OWN_RULE in network.stopping or names_code(network.data):
        raise InputError("your own rule or sampler is for uc-jax sweep")
    out = flags.destination(
        values, "reproduce report", "surrogate", "surrogate figures", "sweep", "sweep figures"
    )
    flags.build(Devices, values).start(batch.connect)
    # A folder that suits only the first experiment is refused before that one runs.
    folder = out.folder(functools.partial(_check, linear, open_source(network)))
    with ThreadPoolExecutor(1) as beside, terminal.Bar({"surrogate": 1, "sweep": 3}) as bar:
        surrogate = experiments.run_surrogate(
            linear, folder, progress=bar.of_runs("surrogate"), **batch.options()
        )
        message = batch.leaves_the_rest()
        pictures = None if message else beside.submit(draw_paper_figures, surrogate, folder)
        sweep = experiments.run_sweep(
            network, folder, execution=execution, progress=bar.of_runs("sweep"), **batch.options()
        )
    terminal.print_unstopped(sweep.table)
    if pictures:
        terminal.print_verdicts(finish_report(surrogate, sweep, folder, pictures.result()))
        if slopes := slope_lines(sweep):
            terminal.print_table(slopes[0], slopes[1:])
    print(message or f"The report is {folder / 'report.html'}")


def _check(linear: experiments.SurrogateConfig, source: SweepSource, folder: Path) -> None:
    surrogate_store(linear, folder)
    source.store(folder)
