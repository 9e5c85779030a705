"""Writes and reads a certificate's folder. docs/files.md describes the format."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
import safetensors.numpy
from flax import traverse_util

from uc_jax._checks import InputError
from uc_jax._files import atomic_write
from uc_jax._options import assumed_settings, require_known
from uc_jax.data.formats.arrays import existing, read_npz, reading
from uc_jax.data.recipe import Recipe
from uc_jax.losses import Loss, rebuild
from uc_jax.networks.function import weight_leaves, with_weights
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes import export
from uc_jax.pac_bayes.certificate import Certificate
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.design import Design, Seeds, default_widths
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import NETWORKS, DrawnCertificate
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.given_model import describe_sources
from uc_jax.pac_bayes.input_form import InputForm
from uc_jax.pac_bayes.problem import features_of
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.transforms import InputTransform
from uc_jax.storage.destination import Destination
from uc_jax.storage.files import atomic_files, latest, require_own_pending, write_json, write_table
from uc_jax.storage.formats import FORMAT_VERSION, NEWEST_CERTIFICATE_FORMAT, require_readable
from uc_jax.storage.outputs import report_owner
from uc_jax.storage.ownership import TakenError, is_ours, locked

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified

SUMMARY = "certificate.json"
# The groups of `storage.outputs` that a certificate writes.
OUTPUTS = ("certificate", "drawn network")
_KIND = "a certificate's folder"
_FIGURES = ("certificate", "training", "classes", "predictions")
_REPORT = ("report.html", *(f"{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf")))
_DRAWN = ("drawn.npz", "head_posterior.npz", export.FILE)
# The settings that pick a sample on the spheres, which has no digest.
_SAMPLE = ("input_dim", "m", "seed", "root_seed")
# The fields of a design that are stored among the settings as they are.
_DESIGN = ("features", "test_fraction", "given_prior", "feature_bits", "architectures", "guarded")
# The format that each other one needs. They are stored under "design", unless at their defaults.
_LATER_DESIGN = {
    **dict.fromkeys(("loss", "default_cap", "targets", "grouped"), 2),
    **dict.fromkeys(("encoder", "hub_model", "lengths", "trainable", "frozen_digest"), 3),
    **dict.fromkeys(("vouched_by", "pretrained_candidate", "image_formats"), 3),
}
_FOR_FORMAT_3 = ("backbone", "trainable", "text_column", "max_tokens", "image_")
_BY_LABEL = ("per_class", "class_errors", "class_counts")


def save_certificate(
    result: "Certified", out: Destination, add_report: Callable[[Path], Any] | None = None
) -> Path:
    """Replaces the folder's certificate whole, with the files that `add_report` writes."""

    def save(folder: Path) -> None:
        # Another job may finish in the same folder at any time.
        with locked(folder):
            require_room(folder, settings_of(result), result.data_digest)
            outdated = _REPORT * (report_owner(folder) == "certify")
            outdated += _DRAWN * (folder / SUMMARY).exists()
            with atomic_files(folder, SUMMARY, outdated) as staging:
                _write(result, staging)
                if add_report:
                    add_report(staging)

    return out.folder(save)


def require_room(folder: Path, settings: Mapping[str, Any], digest: str) -> None:
    """Refuses a folder that holds a certificate for other points."""
    require_own_pending(folder, SUMMARY)
    if not is_ours(folder / SUMMARY) and latest(folder, SUMMARY) == folder / SUMMARY:
        return
    summary = read_summary(folder)
    held, spheres = summary["settings"], not (digest or summary["data_digest"])
    other = [f"{x}={held[x]}" for x in _SAMPLE if spheres and held[x] != settings[x]]
    if other or summary["data_digest"] != digest:
        data = " ".join([held.get("data", "arrays given in Python"), *other])
        raise TakenError(
            f"{folder} holds a certificate for other data ({data}): choose another folder"
        )


def settings_of(result: "Certified") -> dict[str, Any]:
    """The settings and the design, as `certificate.json` holds them."""
    design = result.design
    hidden = (-1,) if design.hidden is None else design.hidden or (0,)
    found = dataclasses.asdict(result.config) | design.seeds._asdict() | {"hidden": hidden}
    if not (design.encoder or design.trainable):
        # A release that does not know these would refuse a folder that it can read.
        found = {name: x for name, x in found.items() if not name.startswith(_FOR_FORMAT_3)}
    return found | {name: getattr(design, name) for name in _DESIGN}


def _write(result: "Certified", folder: Path) -> None:
    files = {
        "prior": weight_leaves(result.prior._asdict()),
        "posterior": weight_leaves(result.posterior._asdict()),
        "split": dataclasses.asdict(result.split),
        "transform": result.transform.arrays(),
    }
    plain = Design(seeds=Seeds(0), hidden=None, features="none", scale_inputs=False, rotate=False)
    later = {x: getattr(result.design, x) for x in _LATER_DESIGN}
    later = {name: x for name, x in later.items() if x != getattr(plain, name)}
    is_later = "indicated" in files["transform"] or (result.drawn and result.drawn.compared)
    summary = (
        result.certificate._asdict() if result.certificate else dict.fromkeys(Certificate._fields)
    )
    summary |= {
        "format_version": max(
            [2 if is_later else FORMAT_VERSION, *(_LATER_DESIGN[x] for x in later)]
        ),
        "settings": settings_of(result),
        "classes": result.classes,
        "data_digest": result.data_digest,
        "own_model": result.design.hidden is None,
        "tree": _layout_of(result.prior.mean),
        "environment": result.environment,
    }
    if later:
        summary |= {"design": later, "loss_fingerprint": result.loss_fingerprint}
    if result.design.encoder or result.design.trainable:
        summary["form"] = {name: getattr(result.form, name) for name in ("point", "raw", "column")}
    if result.drawn and result.draw:
        head, recipe = result.draw.head_posterior, result.form.recipe
        files["drawn"] = weight_leaves(result.drawn_params)
        # The factor was rounded to float32 before any draw, so nothing is lost.
        files["head_posterior"] = (
            head._replace(factor=head.factor.astype(np.float32))._asdict() if head else {}
        )
        summary["drawn"] = result.drawn._asdict()
        summary["draw"] = {
            "body": result.draw.body,
            "head": result.draw.head,
            "point": result.form.point,
            "comparison_digest": result.comparison_digest,
            "recipe": recipe and dataclasses.asdict(recipe),
            "features_shape": result.form.features_shape,
            "fingerprint": result.fingerprint,
        }
        if exported := export.stored_arrays(result, result.given_model):
            with atomic_write(folder / export.FILE) as file:
                # transformers asks for the format.
                file.write(safetensors.numpy.save(exported, {"format": "pt"}))
    if result.own_network:
        summary["own_network"] = result.own_network._asdict()
    for name, arrays in files.items():
        with atomic_write(folder / f"{name}.npz") as file:
            np.savez(file, **arrays)
    write_table(folder / "history.csv", result.history)
    write_json(folder / SUMMARY, summary)


def read_summary(folder: Path) -> dict[str, Any]:
    with reading(folder, _KIND, KeyError, TypeError):
        summary = json.loads(existing(latest(folder, SUMMARY)).read_bytes())
        require_readable(folder, summary["format_version"], NEWEST_CERTIFICATE_FORMAT)
    return summary


def read_fields(
    folder: Path, config_type: type[Settings], features: Any, loss: Loss | str | None = None
) -> dict[str, Any]:
    """The fields of the folder's `Certified`, with any `features` and `loss` of the caller's."""
    summary = read_summary(folder)

    def arrays(name: str) -> dict[str, Any]:
        return read_npz(existing(latest(folder, f"{name}.npz")))

    def gaussian(name: str) -> Gaussian:
        stored = arrays(name)
        return Gaussian(*(_tree(stored, summary.get("tree"), f"{x}/") for x in Gaussian._fields))

    with reading(folder, _KIND, AttributeError, KeyError, TypeError):
        stored, transform = summary["settings"], InputTransform(**arrays("transform"))
        settings = assumed_settings(config_type, tied_only=False)
        require_known(
            config_type, stored.keys() - {*_DESIGN, *Seeds._fields, "hidden"}, str(folder)
        )
        design = _design(stored, summary["own_model"], transform)
        design = dataclasses.replace(design, **summary.get("design", {}))
        if design.features != "own" and features is not None:
            raise InputError(f"{folder} is a certificate with no features of your own")
        has_loss = loss is not None or design.loss["built_in"]
        is_drawn_alone = summary["certificate"] is None and "drawn" in summary
        fields = {
            "certificate": None if is_drawn_alone else _parsed(Certificate, summary),
            "loss": rebuild(design.loss, loss) if has_loss else None,
            "loss_fingerprint": summary.get("loss_fingerprint"),
            "config": config_type(**{name: stored.get(name, x) for name, x in settings.items()}),
            "design": design,
            "transform": transform._replace(features=features_of(design, features or _not_given)),
            "prior": gaussian("prior"),
            "posterior": gaussian("posterior"),
            "split": Split(**arrays("split")),
            "history": pd.read_csv(existing(latest(folder, "history.csv"))),
            "form": InputForm({}),
            **{name: summary[name] for name in ("classes", "data_digest", "environment")},
        }
        if summary.keys() & {"drawn", "own_network"}:
            draw = summary["draw"]
            head = {name: x.astype(float) for name, x in arrays("head_posterior").items()}
            recipe = Recipe.read(draw["recipe"]) if draw.get("recipe") else None
            fields |= {
                "drawn": _drawn(summary["drawn"], summary["classes"]),
                "drawn_params": _tree(arrays("drawn"), summary.get("tree")),
                "draw": Draw(
                    int(draw["body"]),
                    int(draw["head"]),
                    CorrelatedGaussian(**head) if head else None,
                ),
                "form": InputForm(draw["point"], recipe, draw.get("features_shape")),
                "fingerprint": draw.get("fingerprint"),
                "comparison_digest": draw["comparison_digest"],
            }
            if (exported := latest(folder, export.FILE)).exists():
                fields["read_export"] = functools.partial(export.read, exported)
        fields["form"] = fields["form"]._replace(**summary.get("form", {}))
        # Malformed pins fail here, with the folder's name.
        describe_sources(design)
        if "own_network" in summary:
            fields["own_network"] = _parsed(OwnNetworkCertificate, summary["own_network"])
    return fields


def _design(settings: dict[str, Any], own_model: bool, transform: InputTransform) -> Design:
    """In a folder of 0.1.0, `design_bits` pays for the features and the hidden layer too."""
    hidden = tuple(filter(None, settings["hidden"]))
    if hidden == (-1,):
        hidden = default_widths(settings["features"], learnt=settings["prior"] == "learnt")
    given: dict[str, Any] = {"guarded": "natural_repeats" in settings} | settings
    if "data" in settings:
        # The command takes no prior from its user.
        given["given_prior"] = False
    return Design(
        seeds=Seeds(settings["root_seed"], settings["seed"]),
        hidden=None if own_model else hidden,
        scale_inputs=transform.scale is not None,
        rotate=transform.rotation is not None,
        **{name: given[name] for name in _DESIGN if name in given},
    )


def _layout_of(params: Params) -> Any:
    """The tree with each weight's name in its place, or None if JSON cannot hold it."""
    named = with_weights(params, {name: name for name in weight_leaves(params)})
    with contextlib.suppress(TypeError, ValueError):
        layout = json.loads(json.dumps(named, allow_nan=False))
        if sorted(jax.tree.leaves(layout), key=str) == sorted(weight_leaves(params)):
            return layout
    return None


def _tree(arrays: dict[str, Any], layout: Any, prefix: str = "") -> Params:
    """The arrays whose names start with `prefix`, in this layout or else in nested dicts."""
    own = {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
    if layout is None:
        return traverse_util.unflatten_dict(own, sep="/")
    return jax.tree.map(own.__getitem__, layout)


def _parsed(kind: Any, fields: dict[str, Any]) -> Any:
    # A field that a folder lacks takes its default, which stands for the earlier behaviour.
    found = kind(**{name: fields[name] for name in kind._fields if name in fields})
    return found._replace(certificate=float(found.certificate), notes=tuple(found.notes))


def _drawn(fields: dict[str, Any], classes: list[Any] | None) -> DrawnCertificate:
    found = _parsed(DrawnCertificate, fields)
    if not {found.network, *(found.compared or ())} <= NETWORKS.keys():
        raise InputError("the stored network is none of the candidates that were paid for")
    # JSON turns every key into text.
    labels = dict(
        zip(json.loads(json.dumps(dict.fromkeys(classes or ()))), classes or (), strict=True)
    )
    tables = {name: fields[name] for name in _BY_LABEL if fields.get(name)}
    return found._replace(
        **{name: {labels[key]: x for key, x in table.items()} for name, table in tables.items()}
    )


def _not_given(x: np.ndarray) -> np.ndarray:
    raise InputError(
        "this certificate is for features of your own: give them to load_certificate as features="
    )
