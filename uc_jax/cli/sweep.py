"""`uc-jax sweep`."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from uc_jax import InputError, experiments, figures
from uc_jax._options import names_option, option, text_option
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.data.options import DATA_HELP
from uc_jax.experiments.sweep.config import OPTIMIZER_HELP, OWN_RULE, STOPPING_HELP, SweepConfig
from uc_jax.experiments.sweep.parts import Parts
from uc_jax.experiments.sweep.run import SweepJob
from uc_jax.experiments.sweep.summary import slope_lines
from uc_jax.figures.folders import sweep_figures_folder
from uc_jax.runs.folder import Store
from uc_jax.runs.user_code import import_measures, import_named, names_code


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags:
    """Those that may name a user's code. Three take the place of the config's."""

    model: str = text_option(
        "mlp, the default; linear; or file.py:name of a linen module, or of a function that builds "
        "one from any of width, depth and classes."
    )
    measures: tuple[str, ...] = names_option(
        "Further columns, each with a curve and a slope: names of measures, all, or file.py:name "
        "of a measures.Measure, a function of a measures.Context, or a list of them."
    )
    data: str = text_option(
        f"Points to use in place of the spheres. {DATA_HELP} Or file.py:name of a function "
        "sample(key, m, input_dim) that gives (x, y)."
    )
    bad_sample: str = text_option(
        "file.py:name of a function from a run's training points to its bad sample. Both are a "
        "data.Dataset."
    )
    optimizer: str = option(
        SweepConfig.optimizer,
        f"{OPTIMIZER_HELP} Or file.py:name of an optax optimizer, or of a function that builds one "
        "from any of learning_rate, momentum and weight_decay.",
    )
    stopping: tuple[str, ...] = option(
        SweepConfig.stopping,
        f"{STOPPING_HELP} One may be file.py:name of a training.StoppingRule.",
    )


def define_flags() -> FlagValues:
    return flags.define(_Flags, SweepConfig, experiments.Execution, Batch, Devices)


def run(values: FlagValues) -> None:
    given, batch = flags.build(_Flags, values), flags.build(Batch, values)
    config, named = _config(given, values)
    execution = flags.build(experiments.Execution, values)
    out = flags.destination(values, "sweep")
    # A user's file may make arrays, so it is imported once the devices have started.
    flags.build(Devices, values).start(batch.connect)
    parts: Any = {
        part: import_named(x) if names_code(x) else x.lower() for part, x in named.items()
    }
    job = SweepJob(config, Parts(**parts), list(import_measures(given.measures)))

    def opened(folder: Path) -> Store:
        sweep_figures_folder(job.grid.config, folder)
        return job.grid.store(folder)

    store = out.open(opened)
    with terminal.Bar({"sweep": 1}) as bar:
        progress, measuring = bar.of_runs("sweep"), functools.partial(bar, "measuring stored runs")
        results = job.run(
            store, execution=execution, progress=progress, measuring=measuring, **batch.options()
        )
    folder = store.folder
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


def _config(given: _Flags, values: FlagValues) -> tuple[SweepConfig, dict[str, str]]:
    """The config, and the text of each part that is not left to it."""
    fields: dict[str, Any] = {x.name: values[x.name].value for x in dataclasses.fields(SweepConfig)}
    named = {"model": given.model.strip(), "bad_sample": given.bad_sample.strip()}
    if named["bad_sample"] and not names_code(named["bad_sample"]):
        raise InputError(f"--bad_sample must be file.py:name, not {given.bad_sample!r}")
    if names_code(given.data):
        named["sample"], fields["data"] = given.data, ""
    if names_code(given.optimizer):
        named["optimizer"], fields["optimizer"] = given.optimizer, SweepConfig.optimizer
    if len(own := [*filter(names_code, given.stopping)]) > 1:
        raise InputError("--stopping takes one rule of your own: give each its own --out")
    named["rule"] = "".join(own)
    fields["stopping"] = [OWN_RULE if rule in own else rule for rule in given.stopping]
    return SweepConfig(**fields), {part: text for part, text in named.items() if text}
