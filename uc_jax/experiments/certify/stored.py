"""A certificate's folder. docs/results.md describes the format."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from flax import traverse_util

from uc_jax._checks import InputError
from uc_jax._files import atomic_write
from uc_jax._jax import separate_sums
from uc_jax._options import assumed_settings, require_known
from uc_jax._tuples import WithExtras
from uc_jax.data import DataFile
from uc_jax.data.files import read_labelled_table, recipe_of
from uc_jax.data.formats.arrays import existing, read_npz, reading
from uc_jax.data.formats.tables import is_table_name
from uc_jax.data.inputs import as_inputs
from uc_jax.data.labels import flat_labels
from uc_jax.data.recipe import Recipe
from uc_jax.data.several import first_two, for_rows
from uc_jax.experiments.certify.architecture import architecture
from uc_jax.experiments.certify.config import CertifyConfig
from uc_jax.experiments.certify.drawn import StoredDraw
from uc_jax.experiments.certify.problem import features, key_of, nested, relu_network
from uc_jax.networks.function import ApplyFn, weight_leaves, with_weights
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes import (
    Certificate,
    DrawnCertificate,
    Gaussian,
    InputTransform,
    OwnNetworkCertificate,
    Split,
)
from uc_jax.pac_bayes.predictor import DrawnNetwork, fixed_network
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.summary import Summary, summarise
from uc_jax.storage.destination import PathLike
from uc_jax.storage.files import atomic_files, latest, write_json, write_table
from uc_jax.storage.formats import FORMAT_VERSION, require_readable
from uc_jax.storage.outputs import report_owner

SUMMARY = "certificate.json"
_KIND = "a certificate's folder"
_REPORT: tuple[str, ...] = ("report.html", "training.png", "training.pdf")
_DRAWN = ("drawn.npz", "head_posterior.npz")
_FACTS = ("classes", "data_digest", "own_model", "environment")


class _Stored(NamedTuple):
    certificate: Certificate
    config: CertifyConfig
    prior: Gaussian
    posterior: Gaussian
    split: Split
    history: pd.DataFrame
    transform: dict[str, np.ndarray]
    classes: list[Any]
    data_digest: str
    own_model: bool
    environment: dict[str, str]


class StoredCertificate(WithExtras, _Stored):
    """Certificates with all that they rest on, as `run_certify` stores them.

    It unpacks into the attributes up to `environment`.

    Attributes:
        certificate: the randomised predictor's bound, and its parts.
        config: the settings that it was made with.
        prior: a Gaussian over the network's parameter tree.
        posterior: the Gaussian whose randomised predictor is certified.
        split: the rows of the data that the prior saw, and that the bound is on.
        history: the error, the KL and the bound over training.
        transform: the `shift`, `scale` and `rotation` of the inputs, those that are used.
        classes: the label of each logit.
        data_digest: a hash of a file's training points.
        own_model: whether the network is the caller's module, and not the built-in one.
        environment: the versions and the device.
        drawn: the drawn network's certificate, or None if the folder holds no such network.
        drawn_params: its weights, as a plain tree. They are for `inputs(x, drawn=True)`.
        own_network: the certificate of the user's own network, if one was given.
        record: which draw the network is, and the form of its inputs.
    """

    drawn: DrawnCertificate | None = None
    drawn_params: Params = None
    own_network: OwnNetworkCertificate | None = None
    record: StoredDraw | None = None

    def summary(self) -> Summary:
        """Returns all the certificates, led by the one to quote. It prints as text."""
        return summarise(self.certificate, self.drawn, self.own_network)

    def __repr__(self) -> str:
        data = f"It is for {self.config.data}, with n = {self.certificate.n:,}"
        return f"{self.summary().headline}\n{data}. `summary()` has the parts."

    def predict(self, x: Any, model: Any = None) -> np.ndarray:
        """Runs the drawn network. For many calls, keep `drawn_network(model)`, which compiles once.

        Args:
            x: a frame with the training table's input columns, which are matched by name and
                encoded as they were, or an array such as `data.load_unlabelled` gives.
            model: the architecture that `run_certify` was given, if it was not the built-in one.

        Returns:
            One of `classes` for each point.
        """
        return self.drawn_network(model).predict(x)

    def drawn_network(self, model: Any = None) -> DrawnNetwork:
        """Rebuilds the function that `drawn` certifies.

        Args:
            model: the architecture that `run_certify` was given, if it was not the built-in one.

        Returns:
            The network, with its weights and its `predict`.

        Raises:
            InputError: if `model` is not the architecture that was certified.
        """
        if not self.record:
            raise InputError("this certificate has no drawn network: run certify again")
        self.require_its(model, "this")
        like, weights = self.record.example(), flat(self.drawn_params)
        transform, params, example = self._transform(drawn=True), self.drawn_params, like[:2]
        apply_fn: ApplyFn = relu_network
        if self.own_model:
            key = key_of(self.config, "weights")
            apply_fn, params = architecture(key, model, first_two(like), pretrained=True)
            require_fitting(weights, weight_leaves(params))
            params = with_weights(params, weights)
        else:
            example = transform(example)
        network = RandomisedNetwork(for_rows(apply_fn, like), params, example)
        classes = np.array(self.classes)
        fixed = fixed_network(network, {})
        drawn = DrawnNetwork(params, transform, classes, fixed, like, self._by_name)
        if not self.record.is_of(drawn):
            raise InputError(
                "this model gives other logits with the stored weights than the one that was "
                "certified: give the same architecture, with the same activations and options"
            )
        return drawn

    def inputs(self, x: Any, *, drawn: bool = False) -> np.ndarray:
        """Applies the features, the scaling and the rotation.

        Args:
            x: a batch of inputs, as `predict` takes them.
            drawn: whether they are for `drawn_params`, which need no rotation.

        Returns:
            The inputs that the network takes.
        """
        x = self._by_name(x)
        return x if self.own_model else self._transform(drawn)(x)

    def _by_name(self, x: Any) -> Any:
        """A frame as an array of inputs. Anything else stays as it is."""
        if not hasattr(x, "columns"):
            return x
        recipe = self.record.recipe if self.record else None
        if not recipe and any(isinstance(name, str) for name in x.columns):
            recipe = self._recipe_from_data
        if not recipe:
            return x
        found = as_inputs("the new data", recipe.arranged("the new data", x))[:]
        # A table's inputs are float32, and a matrix's are as they were stored.
        return found.astype(np.float32) if recipe.label else found

    @functools.cached_property
    def _recipe_from_data(self) -> Recipe | None:
        """For a folder that holds no recipe. None if its data had no names of columns."""
        path = Path(self.config.data).expanduser()
        if not (is_table_name(path) and self.config.header):
            return None
        with contextlib.suppress(InputError):
            x, y = read_labelled_table(existing(path), self.config, quiet=True)
            if DataFile(x, flat_labels("y", y)).digest() == self.data_digest:
                return recipe_of(x)
        raise InputError(
            f"this folder does not name its columns, and {path} no longer holds its points: give "
            "an array, such as data.load_unlabelled(file, like=training_file), or certify again"
        )

    def require_its(self, model: Any, what: str) -> None:
        """:meta private:"""
        if self.own_model != (model is not None):
            which = "a model of your own: name it" if self.own_model else "the built-in network"
            raise InputError(f"{what} is a certificate for {which}")

    def _transform(self, drawn: bool) -> InputTransform:
        if self.own_model:
            return InputTransform()
        whole = InputTransform(functools.partial(features, self.config), **self.transform)
        return whole._replace(rotation=None) if drawn else whole

    @separate_sums()
    def apply(self, params: Params, x: Any) -> Any:
        """Runs the built-in network.

        Args:
            params: `drawn_params`, or a draw from `posterior`.
            x: a batch from `inputs`.

        Returns:
            Logits of shape (points, classes).
        """
        if self.own_model:
            raise InputError("this certificate is for your own model: use its apply")
        return relu_network(params, x)


def flat(tree: Any) -> dict[str, np.ndarray]:
    return traverse_util.flatten_dict(tree, sep="/")


def require_fitting(stored: dict[str, Any], weights: dict[str, Any]) -> None:
    if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, weights):
        raise InputError("the stored weights do not fit the network")


def save_certificate(
    stored: StoredCertificate, folder: Path, add_report: Callable[[Path], Any] | None = None
) -> None:
    """Replaces the folder's certificate whole, with the files that `add_report` writes."""
    outdated = _REPORT if report_owner(folder) == "certify" else ()
    outdated += _DRAWN * (folder / SUMMARY).exists()
    with atomic_files(folder, SUMMARY, outdated) as staging:
        _write(stored, staging)
        if add_report:
            add_report(staging)


def _write(stored: StoredCertificate, folder: Path) -> None:
    files = {
        "prior": flat(stored.prior._asdict()),
        "posterior": flat(stored.posterior._asdict()),
        "split": dataclasses.asdict(stored.split),
        "transform": stored.transform,
    }
    facts = {name: getattr(stored, name) for name in _FACTS}
    if stored.drawn and stored.record:
        files |= {"drawn": flat(stored.drawn_params), "head_posterior": stored.record.arrays()}
        facts |= {"drawn": stored.drawn._asdict(), "draw": stored.record.facts()}
    if stored.own_network:
        facts["own_network"] = stored.own_network._asdict()
    for name, arrays in files.items():
        with atomic_write(folder / f"{name}.npz") as file:
            # Half of the head's factor is zeros.
            (np.savez_compressed if name == "head_posterior" else np.savez)(file, **arrays)
    write_table(folder / "history.csv", stored.history)
    about = {"format_version": FORMAT_VERSION, "settings": dataclasses.asdict(stored.config)}
    write_json(folder / SUMMARY, stored.certificate._asdict() | about | facts)


def load_certificate(path: PathLike) -> StoredCertificate:
    """Reads the folder that `uc-jax certify` wrote. It needs no device and no data.

    Args:
        path: the folder.

    Returns:
        The certificates, with the drawn network, the prior, the posterior and the settings.
    """
    folder = existing(Path(path))
    summary = read_summary(folder)

    def arrays(name: str) -> dict[str, Any]:
        return read_npz(existing(latest(folder, f"{name}.npz")))

    with reading(folder, _KIND, AttributeError, KeyError, TypeError):
        require_known(CertifyConfig, summary["settings"], str(folder))
        settings = assumed_settings(CertifyConfig, tied_only=False) | summary["settings"]
        stored = StoredCertificate(
            _parsed(Certificate, summary),
            CertifyConfig(**settings),
            Gaussian(**nested(arrays("prior"))),
            Gaussian(**nested(arrays("posterior"))),
            Split(**arrays("split")),
            pd.read_csv(existing(latest(folder, "history.csv"))),
            arrays("transform"),
            *(summary[name] for name in _FACTS),
        )
        if summary.keys() & {"drawn", "own_network"}:
            stored.drawn = _parsed(DrawnCertificate, summary["drawn"])
            stored.drawn_params = nested(arrays("drawn"))
            stored.record = StoredDraw.read(summary["draw"], arrays("head_posterior"))
        if "own_network" in summary:
            stored.own_network = _parsed(OwnNetworkCertificate, summary["own_network"])
    return stored


def _parsed(kind: Any, fields: dict[str, Any]) -> Any:
    # A field that was added since takes the value that stands for the earlier behaviour.
    found = kind(**{name: fields[name] for name in kind._fields if name in fields})
    return found._replace(notes=tuple(found.notes))


def read_summary(folder: Path) -> dict[str, Any]:
    with reading(folder, _KIND, KeyError, TypeError):
        summary = json.loads(existing(latest(folder, SUMMARY)).read_bytes())
        require_readable(folder, summary["format_version"])
    return summary
