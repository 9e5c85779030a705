"""`uc-jax bounds`."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from absl.flags import FlagValues

from uc_jax import InputError, _checks, bounds, data, experiments, figures, losses, pretrained
from uc_jax._options import names_option, option, text_option
from uc_jax.bounds.reference import PRETRAINED_HELP
from uc_jax.bounds.rows import chosen, default_names
from uc_jax.cli import flags, terminal
from uc_jax.cli.devices import Devices
from uc_jax.cli.series import Job, run_series
from uc_jax.data.files import load_logits, load_test_points
from uc_jax.data.image_format import ImageOptions
from uc_jax.data.inputs import Inputs
from uc_jax.data.labels import find_classes
from uc_jax.data.options import RAW_DATA_HELP, GroupedDataOptions
from uc_jax.data.points import as_points
from uc_jax.data.raw import Raw
from uc_jax.data.recipe import TableArray, origin_of
from uc_jax.data.repeats import NATURAL_REPEATS_HELP
from uc_jax.data.several import first_two
from uc_jax.data.targets import as_targets
from uc_jax.experiments.series.files import find_series
from uc_jax.experiments.sweep.stored import redrawn
from uc_jax.networks.statistics import STATISTICS_HELP
from uc_jax.runs.trained import NetworkFlags, load_network, weights_of
from uc_jax.runs.user_code import import_loss, import_measures

_WITH_LOGITS = {"logits", "test_logits", "delta", "natural_repeats", *flags.EVERY_MODE}
_WITH_LOGITS |= {field.name for field in dataclasses.fields(losses.LossOptions)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _BoundsFlags(
    GroupedDataOptions, NetworkFlags, ImageOptions, pretrained.HubOptions, losses.LossOptions
):
    data: str = text_option(
        f"The points that the network was trained on. {RAW_DATA_HELP} For a run of the sweep, give "
        "the sweep's own --data, if it had any."
    )
    test_data: str = text_option(
        "Points that had no part in training, in a form that --data takes. They alone give the "
        "hold-out certificate."
    )
    logits: str = text_option(
        "A data file of a model's logits or predictions on its training points, with their labels."
    )
    test_logits: str = text_option("The same on test points, which gives the hold-out certificate.")
    measures: tuple[str, ...] = names_option(
        "The measures, terms or certificates to compute, by name, in place of the default set. "
        "file.py:name adds your own measures.Measure, or a list of them."
    )
    natural_repeats: bool = option(False, NATURAL_REPEATS_HELP)
    pretrained: bool = option(False, PRETRAINED_HELP)
    statistics: tuple[str, ...] = names_option(STATISTICS_HELP)
    delta: float = option(0.05, "The probability with which each certificate may be false.")
    margin: float = option(0.0, "The margin γ of the terms. 0 takes it from --margin_quantile.")
    margin_quantile: float = option(0.5, "Sets γ to this quantile of the training margins.")
    flatness: bool = option(
        True,
        "Computes the two flatness measures, which need a search. For a Hugging Face model, only "
        "if the flag is given.",
    )
    batch_size: int | None = option(
        None,
        "How many points to evaluate at once: by default 512 on a CPU, and 4096 on an accelerator. "
        "Lower it to save memory.",
    )
    root_seed: int = option(0, "The random seed, for the measures that draw noise.")

    def __post_init__(self) -> None:
        GroupedDataOptions.__post_init__(self)
        ImageOptions.__post_init__(self)
        pretrained.HubOptions.__post_init__(self)


def define_flags() -> FlagValues:
    return flags.define(_BoundsFlags, Devices, out="results-bounds")


def run(values: FlagValues) -> None:
    given = flags.build(_BoundsFlags, values)
    if from_logits := bool(given.logits or given.test_logits):
        others = flags.typed(values) - _WITH_LOGITS - given.reading().keys()
        flags.refuse(others, "with a file of logits")
    elif not (given.params or given.model):
        raise InputError("name the weights with --params")
    loss = import_loss(given.loss)
    given.check_loss(loss)
    if from_logits and losses.declared_targets(loss) == "tokens":
        raise InputError("next_token needs the model, and not its logits: give --model")
    series = find_series(given.params, given.init_params)
    destination = flags.destination(values, "series report" if series else "bounds report")
    flags.build(Devices, values).start()
    flatness = given.flatness if values["flatness"].present else None
    if series:
        run_series(given, series, destination, lambda one: _job(one, loss, flatness), _of_weights)
        return
    folder = destination.folder()
    found = _of_logits(given, loss) if from_logits else _of_network(given, loss, flatness)
    figures.write_bounds_report(found, folder)
    print(f"{found}\n\nThe report is {folder / 'report.html'}")


def _of_network(
    given: _BoundsFlags, loss: losses.Loss | str, flatness: bool | None
) -> bounds.Report:
    if _has_no_data(given):
        return _of_weights(given)
    job = _job(given, loss, flatness)
    model, params, initial, description, _ = job.network
    with terminal.Bar({"measures": 1}) as progress:
        found = bounds.report(model, params, init_params=initial, progress=progress, **job.options)
    about = {"weights": given.params or "the model's own", "model": description}
    return dataclasses.replace(found, facts=about | dict(found.facts) | job.facts)


def _has_no_data(given: _BoundsFlags) -> bool:
    """A run of the sweep brings its own points."""
    return not (given.data or given.test_data or given.is_run)


def _of_weights(given: _BoundsFlags) -> bounds.Report:
    wanted = list(import_measures(given.measures))
    seed = _checks.whole("root_seed", given.root_seed, 0, 2**31 - 1)
    params, initial = weights_of(given)
    with terminal.Bar({"measures": 1}) as progress:
        found = bounds.report(
            None,
            params,
            init_params=initial,
            statistics=() if given.statistics == ("none",) else given.statistics or None,
            measures=wanted or None,
            key=jax.random.key(seed, impl="philox4x32"),
            progress=progress,
        )
    about = {"weights": given.params or f"those of {given.model}"}
    return dataclasses.replace(found, facts=about | dict(found.facts))


def _job(given: _BoundsFlags, loss: losses.Loss | str, flatness: bool | None) -> Job:
    """Reads the data and the network."""
    seed = _checks.whole("root_seed", given.root_seed, 0, 2**31 - 1)
    if wanted := list(import_measures(given.measures)):
        # A misspelt name is refused before the files are read.
        chosen(wanted)
    given.check()
    stored = experiments.load_run(given.params) if given.is_run else None
    on_runs_points = bool(stored and (stored.needs_source or not given.data))
    kind = losses.declared_targets(loss) or ("classes" if given.classes or stored else None)
    if on_runs_points and (given.group_column or kind != "classes"):
        raise InputError(
            "a sweep's run has classes and no groups: leave out --loss or --group_column"
        )
    points, withheld = _data(given, stored if on_runs_points else None, kind)
    entries = chosen(wanted or default_names(with_test=points.y_test is not None))
    if asked := [x.name for x in entries if x.name in withheld]:
        if wanted:
            raise InputError(f"this run has no {asked[0]}, so leave it out: {withheld[asked[0]]}")
        wanted = [x.name for x in entries if x.name not in withheld]
    statistics = () if given.statistics == ("none",) else given.statistics or None
    has_training = points.x is not None
    x, y, groups = (points.x, points.y, points.groups) if has_training else _test_points(points)
    # `report` makes the model's inputs from these, and checks the model on them.
    is_encoded = isinstance(x, Raw) or given.image_format() or kind == "tokens"
    if is_encoded or pretrained.is_hub_name(given.model):
        if given.input_shape != (0,) or given.input_scale != 1:
            raise InputError(
                "--input_shape and --input_scale are for a plain array: for images, give "
                "--image_size, --image_layout, --image_mean and --image_std"
            )
        network = load_network(given, example := None, targets=kind or "values")
        classes, facts = list(given.classes) or None, {}
    else:
        ranges = (
            f"from {float(z.min()) * given.input_scale:g} to {float(z.max()) * given.input_scale:g}"
            for z in jax.tree.leaves(x)
        )
        facts = {"inputs": ", ".join(ranges)}
        # A run's columns were checked when the sweep read their file.
        kept = range(x.shape[1]) if withheld else ()
        x = as_points(_scaled(x, given), y, groups, targets=kind, keep_columns=kept).x
        network = load_network(given, example := first_two(x), statistics, targets=kind or "values")
        kind = kind or losses.kind_of_targets(loss, y, network.outputs)
        labels = [points.y, points.y_test]
        classes = None if on_runs_points else _classes(given, kind, labels, network.outputs)
    options = {
        "x": x if has_training else None,
        "y": points.y,
        "delta": given.delta,
        "x_test": _scaled(points.x_test, given) if has_training else x,
        "y_test": points.y_test,
        "loss": loss,
        "loss_cap": given.loss_cap,
        "smoothing": given.smoothing,
        "groups": points.groups,
        "groups_test": points.groups_test,
        "classes": classes,
        "margin": given.margin or None,
        "margin_quantile": given.margin_quantile,
        "flatness": flatness,
        "key": jax.random.key(seed, impl="philox4x32"),
        "batch_size": given.batch_size,
        # A run's own points are independent draws from the spheres.
        "natural_repeats": given.natural_repeats or (on_runs_points and not given.data),
        "pretrained": given.pretrained,
        "statistics": statistics,
        "measures": wanted or None,
        "max_tokens": given.max_tokens or None,
        "image_format": given.image_format(),
    }
    facts |= {"left out": f"{', '.join(asked)}: {withheld[asked[0]]}"} if asked else {}
    return Job(network, example, kind or "values", points, options, facts)


def _of_logits(given: _BoundsFlags, loss: losses.Loss | str) -> bounds.Report:
    kind = losses.declared_targets(loss) or ("classes" if given.classes else None)
    if kind is None:
        file = load_logits(given.logits or given.test_logits, given, None)
        kind = losses.kind_of_targets(loss, file.y, file.x[0].size)
    train: Any = [None] * 3
    test = train
    if given.logits:
        file = load_logits(given.logits, given, kind)
        train, test = (file.x, file.y, file.groups), (file.x_test, file.y_test, file.groups_test)
    if given.test_logits:
        test = _test_points(load_logits(given.test_logits, given, kind))
    columns = math.prod(np.shape(train[0] if given.logits else test[0])[1:])
    return bounds.report_logits(
        train[0],
        train[1],
        given.delta,
        logits_test=test[0],
        y_test=test[1],
        loss=loss,
        loss_cap=given.loss_cap,
        smoothing=given.smoothing,
        groups=train[2],
        groups_test=test[2],
        classes=_classes(given, kind, [train[1], test[1]], columns),
        natural_repeats=given.natural_repeats,
    )


def _classes(given: _BoundsFlags, kind: str, targets: list[Any], outputs: int) -> list[Any] | None:
    """The label of each logit. Labels that may count from 0 or from 1 are refused."""
    if kind != "classes":
        return None
    labels = [as_targets("the labels", y, kind) for y in targets if y is not None]
    return list(find_classes(labels, outputs, given.classes or None))


def _data(
    given: _BoundsFlags, run: experiments.StoredRun | None, kind: str | None
) -> tuple[data.DataFile, dict[str, str]]:
    """The points of `--data` or of a run, and the certificates that they rule out, with why."""
    withheld: dict[str, str] = {}
    targets = "none" if kind == "tokens" else kind
    if run:
        if run.is_on_a_file and given.input_scale != 1:
            raise InputError("a sweep's run has its own scale: leave out --input_scale")
        reading = given.reading() | {"natural_repeats": given.natural_repeats}
        del reading["group_column"]
        source, training, test = redrawn(run, given.data, given.test_data, reading)
        withheld = source._replace(dependent=source.dependence(run.row["m"])).withheld()
        points = data.DataFile(*training, *test)
    elif given.data:
        points = data.load_data(
            given.data, test_path=given.test_data, targets=targets, **given.reading()
        )
    elif given.test_data:
        points = load_test_points(given.test_data, given, targets)
    else:
        raise InputError("name the training points with --data, or test points with --test_data")
    x, x_test = _reshaped(points.x, given), _reshaped(points.x_test, given)
    return points._replace(x=x, x_test=x_test), withheld


def _test_points(file: data.DataFile) -> tuple[Any, Any, Any]:
    """The inputs, targets and groups of a file's test split if it has one, and else of it all."""
    if file.x_test is None:
        return file.x, file.y, file.groups
    return file.x_test, file.y_test, file.groups_test


def _reshaped(x: Any, given: _BoundsFlags) -> Any:
    """Keeps the file's other columns and arrays with the rows, since they may show groups."""
    if isinstance(x, Raw):
        return x
    reshaped, origin = given.reshaped(x), origin_of(x)
    return TableArray.of(reshaped, origin) if origin and reshaped is not x else reshaped


def _scaled(x: np.ndarray | None, given: _BoundsFlags) -> Any:
    """Scales each batch as it is read, so that a file of bytes is never all held as floats."""
    scale = given.input_scale
    return x if x is None or scale == 1 else Inputs(x, np.dtype(np.float32), scale)
