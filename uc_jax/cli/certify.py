"""`uc-jax certify`."""

import dataclasses
import functools
import secrets
from typing import Any

from absl.flags import FlagValues

from uc_jax import experiments, figures, pretrained
from uc_jax._keys import identity_key
from uc_jax._options import option, text_option
from uc_jax.bounds.table import rounded_up
from uc_jax.cli import flags, terminal
from uc_jax.cli.devices import Devices
from uc_jax.data.points import as_points
from uc_jax.data.several import first_two
from uc_jax.experiments.certify.curve import curve_folder
from uc_jax.experiments.certify.run import certify_files, save_and_tidy
from uc_jax.experiments.certify.stored import CHANGEABLE, read_for_verification
from uc_jax.pac_bayes import Certified, export
from uc_jax.pac_bayes.folder import OUTPUTS
from uc_jax.pac_bayes.fresh import has_weights
from uc_jax.pac_bayes.summary import summarise
from uc_jax.runs.trained import NetworkFlags, load_network, load_own_network
from uc_jax.runs.user_code import import_loss, import_model
from uc_jax.storage.destination import Destination

# The flags that describe a trained network of the user's, besides --model.
_TRAINED = {field.name for field in dataclasses.fields(NetworkFlags)} - {"model"}
_WITH_VERIFY = {"verify", "data", "test_data", "model", "drawn_model", "unlabelled", "loss"}
_WITH_VERIFY |= {"backbone"}
_WEIGHTS = {"params", "subtree", "mlp", "mlp_layout"}
_NEEDS_UNLABELLED = "without --unlabelled, which certifying your own network needs"
_NEEDS_A_USE = f"{_NEEDS_UNLABELLED}, or --trainable, which keeps weights that never saw the points"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags(NetworkFlags):
    model: str = text_option(
        "Your model: hf:NAME, file.onnx, or file.py:name of a linen, nnx, Equinox or PyTorch "
        "module. With --trainable, its weights or those in --params are kept. With --unlabelled, "
        "it is the trained network to certify, as in bounds. Alone, it is short for --drawn_model."
    )
    drawn_model: str = text_option(
        "The architecture of the network that is trained from fresh weights and drawn, as "
        "file.onnx or file.py:name. By default it is the built-in ReLU network."
    )
    verify: str = text_option("Recomputes the certificate in this folder on --data.")
    sizes: tuple[int, ...] = option((0,), "Plots the certificate on the spheres at these sizes m.")
    seeds: int = option(1, "How many seeds to run at each of --sizes.")


def define_flags() -> FlagValues:
    return flags.define(experiments.CertifyConfig, _Flags, Devices, out="results-certify")


def run(values: FlagValues) -> int:
    config, given = flags.build(experiments.CertifyConfig, values), flags.build(_Flags, values)
    typed, is_curve = flags.typed(values), given.sizes != (0,)
    _refuse_unused(typed, given, config, is_curve=is_curve)
    outputs = ("curve", "curve figure") if is_curve else (*OUTPUTS, "certify report")
    out = None if given.verify else flags.destination(values, *outputs)
    if config.backbone or given.verify:
        pretrained.leave_gpu_memory()
    flags.build(Devices, values).start()
    if config.unlabelled:
        given.check()
    architecture = given.drawn_model or ("" if config.unlabelled else given.model)
    if given.params and not config.unlabelled:
        model = _with_weights(given)
    else:
        model = import_model(architecture) if architecture else None
    loss = import_loss(config.loss)
    if out is None:
        # The file that a folder names is never imported.
        own_loss = loss if "loss" in typed else None
        stored = experiments.load_certificate(
            given.verify, model, own_loss, backbone=config.backbone or None
        )
        if not (stored.design.trainable or config.unlabelled):
            flags.refuse(typed & _WEIGHTS, _NEEDS_A_USE)
        return _verify(stored, config, given, typed & CHANGEABLE)
    if is_curve:
        _curve(config, given, out)
        return 0
    if has_weights(model) and not (config.trainable or config.backbone):
        print(
            f"Any trained weights in {architecture} are discarded: only its architecture is used, "
            "and a new network is trained. To keep weights that never saw these points, give "
            "--trainable. To certify the trained one, give it as --model with unseen inputs as "
            "--unlabelled, or use uc-jax bounds --test_data."
        )
    with terminal.Bar(_stages(config)) as progress:
        trained = functools.partial(_trained, given)
        result = certify_files(config, loss, model, trained, out, progress)
    # It is printed first, so that a full disk does not lose the figure.
    print(result.summary())
    folder = save_and_tidy(result, out, functools.partial(figures.write_certify_report, result))
    if (exported := folder / export.FILE).exists():
        part = ", with strict=False: it has only the weights that changed" * bool(config.trainable)
        what = (
            "The head, which takes the backbone's features," if config.backbone else "The network"
        )
        print(f"\n{what} is in {exported}, for PyTorch's load_state_dict{part}.")
    print(f"\nThe report is {folder / 'report.html'}")
    return 0


def _refuse_unused(
    typed: set[str], given: _Flags, config: experiments.CertifyConfig, *, is_curve: bool
) -> None:
    if given.verify:
        flags.refuse(
            typed - flags.EVERY_MODE - _WITH_VERIFY - _TRAINED - CHANGEABLE,
            "with --verify, which takes the folder's settings",
        )
    elif is_curve:
        flags.refuse(typed & {"model", "drawn_model", "m", "seed", "unlabelled"}, "with --sizes")
    else:
        flags.refuse(typed & {"seeds"}, "without --sizes")
    if not config.unlabelled:
        if not (config.trainable or given.verify):
            flags.refuse(typed & _WEIGHTS, _NEEDS_A_USE)
        flags.refuse(
            typed & {*(_TRAINED - _WEIGHTS), *["model"] * bool(given.drawn_model)},
            _NEEDS_UNLABELLED,
        )
    flags.refuse(typed & {"init_params"}, "here: nothing of your own network enters the prior")


def _with_weights(given: _Flags) -> Any:
    """A module that holds the weights of `--params`, or else the model paired with them."""
    model, weights, *_ = load_network(given, None)
    if isinstance(model, pretrained.HubModel) and has_weights(weights):
        return dataclasses.replace(pretrained.of(weights), inputs=model.inputs)
    return weights if has_weights(weights) else (model, weights)


def _trained(given: _Flags, files: dict[str, Any]) -> Any:
    """The user's trained network, if there are unlabelled points to certify it on."""
    if files["unlabelled"] is None:
        return None
    return load_own_network(given, first_two(as_points(files["x"], files["y"], targets=None).x))


def _stages(config: experiments.CertifyConfig) -> dict[str, float]:
    shares = {
        "inputs": 1,
        "features": 20 * bool(config.backbone),
        "frozen layers": 20 * bool(config.trainable),
        "prior": 8 * (config.prior == "learnt"),
        "posterior": 10,
        "Monte Carlo": 3,
        "drawing networks": 1 * bool(config.candidates),
        "last layer": 4 * bool(config.candidates),
    }
    return {stage: share for stage, share in shares.items() if share}


def _verify(
    stored: Certified, config: experiments.CertifyConfig, given: _Flags, typed: set[str]
) -> int:
    changes = {name: getattr(config, name) for name in typed}
    with terminal.Bar({"inputs": 1, "Monte Carlo": 2, "explicit draws": 2}) as progress:
        progress("inputs", 0, 1)
        paths = config.data, config.test_data, config.unlabelled
        files = read_for_verification(stored, *paths, changes)
        key = identity_key("verify", secrets.token_hex())
        found = stored.verify(key, **files, own_network=_trained(given, files), progress=progress)
    print(f"Recomputed:\n{summarise(found.fresh, found.drawn, found.own_network).details()}\n")
    if stored.own_network and not config.unlabelled:
        print("The disagreements were not recounted: give your own network and --unlabelled again.")
    kinds: list[Any] = [x for x in (stored.certificate, stored.drawn, stored.own_network) if x]
    if not stored.design.test_fraction and any(x.holdout_certificate is not None for x in kinds):
        print("The stored hold-out bounds were not checked: no folder identifies its test points.")
    if stored.design.vouched_by:
        print("That the pretrained weights never saw these points is taken on trust.")
    if stored.design.given_prior:
        print("The prior's weights or split were given in Python, and are taken on trust.")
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
