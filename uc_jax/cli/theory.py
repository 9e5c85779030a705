"""`uc-jax theory`."""

from absl.flags import FlagValues

from uc_jax import experiments, figures
from uc_jax.cli import flags, terminal
from uc_jax.cli.devices import Devices


def define_flags() -> FlagValues:
    return flags.define(experiments.TheoryConfig, Devices, out="results-theory")


def run(values: FlagValues) -> None:
    config = flags.build(experiments.TheoryConfig, values)
    folder = flags.destination(values, "theory", "theory figures", "theory report").folder()
    flags.build(Devices, values).start()
    with terminal.show_progress("theory") as progress:
        results = experiments.run_theory(config, folder, progress=progress)
    terminal.print_verdicts(figures.write_theory_report(results, folder))
    print(f"The report is {folder / 'report.html'}")
