"""`uc-jax certify`."""

import dataclasses
import functools
import secrets
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from uc_jax import experiments, figures
from uc_jax._keys import identity_key
from uc_jax._options import option, text_option
from uc_jax.bounds.table import rounded_up
from uc_jax.cli import flags, terminal
from uc_jax.cli.devices import Devices
from uc_jax.experiments.certify.curve import curve_folder
from uc_jax.experiments.certify.problem import BuiltOnExample
from uc_jax.experiments.certify.run import CERTIFICATE, keep_certificate, make_certificate
from uc_jax.experiments.certify.verification import CHANGEABLE
from uc_jax.experiments.importing import import_model
from uc_jax.experiments.trained import NetworkFlags, load_own_network
from uc_jax.networks.frameworks import holds_weights
from uc_jax.pac_bayes.summary import summarise
from uc_jax.storage.destination import Destination

_OWN = {field.name for field in dataclasses.fields(NetworkFlags)} - {"model"} | {"drawn_model"}
_WITH_VERIFY = {
    "verify",
    "data",
    "test_data",
    "model",
    "unlabelled",
    "cores",
    "compile_cache",
    "out",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(NetworkFlags):
    model: str = text_option(
        "An architecture in place of the built-in one: file.onnx, or file.py:name of a module of "
        "linen, nnx, Equinox or PyTorch. Its weights are drawn afresh. With --unlabelled it is "
        "instead your own trained network, as in bounds."
    )
    drawn_model: str = text_option("With --unlabelled: an architecture for the drawn network.")
    verify: str = text_option("A certificate's folder, to recompute on --data with fresh draws.")
    sizes: tuple[int, ...] = option((0,), "Draws the certificate on the spheres against these m.")
    seeds: int = option(1, "How many seeds to run at each of --sizes.")


def define_flags() -> FlagValues:
    return flags.define(experiments.CertifyConfig, _Flags, Devices, out="results-certify")


def run(values: FlagValues) -> int:
    config, given = flags.build(experiments.CertifyConfig, values), flags.build(_Flags, values)
    typed = {name for name in values if values[name].present}
    curve = given.sizes != (0,)
    if given.verify:
        flags.refuse(
            typed - _WITH_VERIFY - _OWN - CHANGEABLE,
            "with --verify, which takes the folder's settings",
        )
    elif curve:
        flags.refuse(typed & {"model", "m", "seed", "unlabelled"}, "with --sizes")
    else:
        flags.refuse(typed & {"seeds"}, "without --sizes")
    if not config.unlabelled:
        flags.refuse(typed & _OWN, "without --unlabelled, which certifying your own network needs")
    flags.refuse(typed & {"init_params"}, "here: nothing of your own network enters the prior")
    outputs = ("curve", "curve figure") if curve else (*CERTIFICATE, "certify report")
    out = None if given.verify else flags.destination(values, *outputs)
    flags.build(Devices, values).start()
    architecture = given.drawn_model if config.unlabelled else given.model
    model = import_model(architecture) if architecture else None
    if out and (isinstance(model, Path) or holds_weights(model)):
        print(_discarded(architecture, drawn=bool(config.unlabelled)), flush=True)
    # The network is loaded once the data's form is known.
    own = BuiltOnExample(functools.partial(load_own_network, given)) if config.unlabelled else None
    if own:
        given.stored_run()
    if out is None:
        return _verify(given.verify, config, model, own, typed & CHANGEABLE)
    if curve:
        _curve(config, given, out)
        return 0
    with terminal.Bar(_stages(config)) as progress:
        stored = make_certificate(config, model, own, out, progress)
    # It is printed first, so that a full disk does not lose the figure.
    print(stored.summary(), flush=True)
    report = functools.partial(figures.write_certify_report, stored)
    # A job on other data may have taken the default folder meanwhile.
    folder = out.folder(lambda folder: keep_certificate(stored, folder, report))
    print(f"\nThe report is {folder / 'report.html'}")
    return 0


def _discarded(architecture: str, *, drawn: bool) -> str:
    remedy = (
        "give it as --model"
        if drawn
        else "give unseen inputs as --unlabelled, or use uc-jax bounds --test_data"
    )
    return (
        f"Any trained weights in {architecture} are discarded: only its architecture is used, and "
        f"a new network is trained. To certify the trained one, {remedy}."
    )


def _stages(config: experiments.CertifyConfig) -> dict[str, float]:
    shares = {
        "inputs": 1,
        "prior": 8 * (config.prior == "learnt"),
        "posterior": 10,
        "Monte Carlo": 3,
        "drawing networks": 1 * bool(config.candidates),
        "last layer": 4 * bool(config.candidates),
    }
    return {stage: share for stage, share in shares.items() if share}


def _verify(
    folder: str, config: experiments.CertifyConfig, model: Any, own: Any, typed: set[str]
) -> int:
    key = identity_key("verify", secrets.token_hex())
    with terminal.Bar({"inputs": 1, "Monte Carlo": 2, "explicit draws": 2}) as progress:
        progress("inputs", 0, 1)
        found = experiments.verify_certificate(
            key,
            folder,
            config.data,
            test_data=config.test_data,
            model=model,
            progress=progress,
            changes={name: getattr(config, name) for name in typed},
            own_network=own,
            unlabelled=config.unlabelled,
        )
    stored = experiments.load_certificate(folder)
    print(f"Recomputed:\n{summarise(found.fresh, found.drawn, found.own_network).details()}\n")
    if stored.own_network and not own:
        print("The disagreements were not recounted: give your own network and --unlabelled again.")
    verdict = f"rejected: {'; '.join(found.faults)}" if found.faults else "confirmed"
    print(f"The stored certificate of {rounded_up(stored.summary().certificate)} is {verdict}.")
    return int(bool(found.faults))


def _curve(config: experiments.CertifyConfig, given: _Flags, out: Destination) -> None:
    folder = out.open(functools.partial(curve_folder, config, given.sizes, given.seeds))
    with terminal.show_progress("certify") as progress:
        curve = experiments.run_certificate_curve(
            config, given.sizes, given.seeds, folder, progress=progress
        )
    means = curve.table.groupby("m")[["certificate", "test_error", "kl"]].mean()
    rows = [
        [str(m), rounded_up(limit), f"{error:.4f}", f"{kl:.0f}"]
        for m, limit, error, kl in means.itertuples()
    ]
    terminal.print_table(["m", "certificate", "test error", "KL"], rows)
    figure = figures.draw_certificate_curve(curve, folder)
    print(f"These are means over seeds. The figure is {figure}")
