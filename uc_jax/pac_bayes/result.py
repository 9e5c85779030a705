"""`Certified`, the result of `certify`: it predicts, prints, saves and verifies."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.data.inputs import as_inputs
from uc_jax.data.points import checked_inputs
from uc_jax.data.recipe import Recipe
from uc_jax.data.several import first_two, for_rows
from uc_jax.losses import Loss, rebuild
from uc_jax.networks.function import ApplyFn, weight_leaves, with_weights
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes import export, folder, verification
from uc_jax.pac_bayes.built_in import relu_network
from uc_jax.pac_bayes.certificate import Certificate
from uc_jax.pac_bayes.design import Design
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.given_data import check_data
from uc_jax.pac_bayes.given_model import GivenModel, column_of, describe_sources, new_inputs
from uc_jax.pac_bayes.input_form import Fingerprint, InputForm, has_fingerprint
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.predictor import DrawnNetwork, fixed_network, is_identity
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.stored_model import find_model, require_fitting, stored_function
from uc_jax.pac_bayes.summary import Summary, summarise
from uc_jax.pac_bayes.transforms import InputTransform
from uc_jax.storage.destination import Destination, PathLike


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Certified:
    """A trained network with its certificates, from `certify` or `experiments.load_certificate`.

    `summary().certificate` is the figure to quote.

    Attributes:
        drawn: the certificate of the network that `predict` runs: one drawn from the posterior, or
            a learnt prior's own if that has the lower limit. It is None with `candidates=0`.
        own_network: the certificate of the network that was given as `own_network`, if any.
        certificate: the certificate of the randomised predictor. It is None for the balanced error,
            and for a loss with no lower limit.
        drawn_params: the weights of the network that `predict` runs, as a plain tree for `apply`.
        classes: the label of each logit, or None if the targets are no classes.
        loss: what is certified. It is None if that is your own, and it was not given again.
        predictions: for a regression, up to 3000 rows of `prediction`, `target` and the number of
            the `output`, from the n points. They are not stored, so a folder holds no targets.
        transform: the features, scaling and rotation. The posterior's network takes `transform(x)`.
        prior: a Gaussian over the model's parameter tree.
        posterior: the Gaussian that defines the randomised predictor.
        draw: which candidate the drawn network is, and its last layer's posterior.
        split: the rows of the data that the prior saw, and those that the bound is on.
        history: the `step`, and estimates of the `error`, `kl` and `bound`, over training.
        config: the settings, with their defaults resolved. The command's are a `CertifyConfig`.
        design: the network, the features and the seeds.
        form: the shape and the columns that new inputs must have.
        fingerprint: a few logits of your own model, by which another model is refused.
        loss_fingerprint: a few values of your own loss, by which another loss is refused.
        data_digest: a hash of the points, by which other data is refused.
        comparison_digest: a hash of the weights of `own_network` and of the unlabelled inputs.
        environment: the versions and the device.
        model: your own model, if the certificate is for one and it is known. It is never stored.
        backbone: the backbone, if it was given again to `experiments.load_certificate`.
        given_model: the model and the encoder as `certify` had them. They are not stored.
        counted_network: the drawn network as `certify` counted its errors. A model that closes
            over an array may have changed since. It is not stored either.
        find_recipe: reads the columns from the data file, for a folder that does not name them.
        read_export: reads the folder's `drawn.safetensors`, for `verify` to check.
    """

    drawn: DrawnCertificate | None = None
    own_network: OwnNetworkCertificate | None = None
    certificate: Certificate | None
    drawn_params: Params = None
    classes: list[Any] | None
    loss: Loss | None = None
    predictions: pd.DataFrame | None = None
    transform: InputTransform
    prior: Gaussian
    posterior: Gaussian
    draw: Draw | None = None
    split: Split
    history: pd.DataFrame
    config: Settings
    design: Design
    form: InputForm
    fingerprint: Fingerprint | None = None
    loss_fingerprint: list[float | None] | None = None
    data_digest: str
    comparison_digest: str = ""
    environment: dict[str, str]
    model: Any = None
    backbone: Any = None
    given_model: GivenModel | None = None
    counted_network: DrawnNetwork | None = None
    find_recipe: Callable[[], Recipe | None] | None = None
    read_export: Callable[[], dict[str, np.ndarray]] | None = None

    def summary(self) -> Summary:
        """Returns all the certificates, led by the one to quote. It prints as text."""
        found = self.certificate, self.drawn, self.own_network
        summary = summarise(
            *found, default_cap=self.design.default_cap, vouched_by=self.design.vouched_by
        )
        if lines := describe_sources(self.design):
            summary.sections["The inputs and the model"] = lines
        return summary

    def __repr__(self) -> str:
        return self.summary().brief()

    @host_only("Certified.apply")
    @on_one_device
    def predict(self, x: Any, model: Any = None) -> np.ndarray:
        """Runs the network that `drawn` certifies.

        Args:
            x: inputs in the form of the training inputs, before any features or scaling. If those
                came from a table, a frame goes by its columns' names, in any order and letter
                case. Its categories are encoded as that table's, and other columns are ignored.
                Texts and images are given raw, as to `certify`. A single one counts as a list.
            model: your own model or backbone, for a certificate that was loaded without it.

        Returns:
            For each point, a target of the form that was trained on: one of `classes`, a row of 0s
            and 1s for several labels, or a regression's float64 values in the target's units.

        Raises:
            InputError: if the model is not the one that was certified.
        """
        return self._network_of(model).predict(x)

    @host_only("Certified.apply")
    @on_one_device
    def predict_proba(self, x: Any, model: Any = None) -> np.ndarray:
        """Gives that network's probabilities, which the log loss and the Brier score are for.

        Args:
            x: as for `predict`.
            model: as for `predict`.

        Returns:
            A float64 column for each of `classes`: the softmax, with the log loss's smoothing mixed
            in. The `k` largest are those of `losses.top_k(k)`. For several labels, their sigmoids.
        """
        return self._network_of(model).predict_proba(x)

    @host_only()
    @on_one_device
    def state_dict(self, model: Any = None) -> dict[str, Any]:
        """Gives the weights of the network that `predict` runs, for PyTorch's `load_state_dict`.

        For a module they are its whole state, and it then predicts the same in eval mode. For the
        built-in network they fit a `torch.nn.Linear`, or a `Sequential` of those with a `ReLU`
        between each two. That takes the features from `encoder`, or any others, with no scaling.

        Args:
            model: as for `predict`.

        Returns:
            Tensors on the CPU, by name. Logit i stands for `classes[i]`.
        """
        result = self._with_model(model)
        if self.design.hidden is None or not self.drawn:
            result._network_of(None)
        return export.state_dict(
            result, GivenModel() if self.design.hidden is not None else result._given
        )

    @property
    def encoder(self) -> Any:
        """The function from raw images or texts to the model's inputs or features, or None."""
        return self._given.encoder if self.design.encoder else None

    def _with_model(self, model: Any) -> "Certified":
        given: dict[str, Any] = {"model": model, "counted_network": None, "given_model": None}
        if self.given_model and self.given_model.backbone and self.design.hidden is None:
            given["backbone"] = self.given_model.backbone
        return self if model is None else dataclasses.replace(self, **given)

    def _network_of(self, model: Any) -> DrawnNetwork:
        if not (network := self._with_model(model).drawn_network):
            raise InputError("this certificate has no drawn network: certify with candidates")
        return network

    @functools.cached_property
    @on_one_device
    def drawn_network(self) -> DrawnNetwork | None:
        """The compiled network that `drawn` certifies, or None with `candidates=0`."""
        if not self.drawn:
            return None
        if self.counted_network:
            return dataclasses.replace(self.counted_network, prepare=self._by_name)
        (apply_fn, params), probes = self._function, self.form.probes()
        require_fitting(weights := weight_leaves(self.drawn_params), weight_leaves(params))
        params, transform = with_weights(params, weights), self.transform._replace(rotation=None)
        if frozen := self._given.frozen:
            transform = transform._replace(features=frozen.features)
        else:
            apply_fn = for_rows(apply_fn, probes)
        example, kind = self.form.example(transform)[:2], self.design.targets.kind
        model = RandomisedNetwork(apply_fn, params, example, targets=kind)
        classes = np.array(self.classes) if kind == "classes" else None
        network = DrawnNetwork(
            params, transform, classes, fixed_network(model, {}), probes, self.design, self._by_name
        )
        if self.fingerprint and not has_fingerprint(network, self.fingerprint):
            raise InputError(
                "this model gives other logits with the stored weights than the one that was "
                "certified: give the same architecture, with the same activations and options, "
                "and any features of your own"
            )
        return network

    def inputs(self, x: Any, *, drawn: bool = False) -> Any:
        """Applies the features, the scaling and the rotation.

        Args:
            x: a batch of inputs, as `predict` takes them.
            drawn: whether they are for `drawn_params`, which need no rotation.

        Returns:
            The inputs that `apply` takes.
        """
        x = self._by_name(x)
        transform = self.transform._replace(rotation=None) if drawn else self.transform
        if self.design.trainable and (frozen := self._given.frozen):
            x = frozen.features(checked_inputs("the new data", x, self.form.probes()))
            transform = transform._replace(features=None)
        x = x[:] if self.design.encoder and not isinstance(x, dict) else x
        return x if is_identity(transform) else transform(x)

    @separate_sums()
    def apply(self, params: Params, x: Any) -> Any:
        """Runs the model's function.

        Args:
            params: `drawn_params`, or a draw from `posterior`.
            x: a batch from `inputs`.

        Returns:
            Logits of shape (points, classes), or a regression's predictions in the target's units.
            These are in float32, where `predict` adds the target's centre in float64.
        """
        apply_fn, like = self._function
        outputs = apply_fn(with_weights(like, weight_leaves(params)), x)
        return self.design.targets.restored(outputs)

    def save(self, out: PathLike) -> Path:
        """Writes the folder that `uc-jax certify --verify` and `experiments.load_certificate` read.

        Args:
            out: the folder. A certificate in it is replaced if it is for the same data, and
                refused if not.

        Returns:
            The folder's path.
        """
        return folder.save_certificate(self, Destination(out, folder.OUTPUTS))

    @host_only()
    @on_one_device
    def verify(
        self,
        key: jax.Array,
        x: Any,
        y: Any = None,
        *,
        x_test: Any = None,
        y_test: Any = None,
        groups: Any = None,
        groups_test: Any = None,
        loss: Loss | None = None,
        own_network: Any = None,
        unlabelled: Any = None,
        keep_columns: Sequence[str | int] = (),
        natural_repeats: bool | None = None,
        pretrained: bool | None = None,
        progress: StageProgress | None = None,
    ) -> verification.Verification:
        """Recomputes the KL, n, the charges, the losses and every limit from the points.

        Other points are refused by their hash. The command's spheres have none, so verify those
        with `experiments.verify_certificate`, which draws them again.

        The randomised predictor's errors are counted twice, with new draws: as `certify` does, and
        with the model's own function on weights that are sampled explicitly. The drawn network is
        drawn again from the posterior, which gives its density ratio, and its losses are
        recounted, as are those of a learnt prior's own network. That checks arithmetic, and adds no
        confidence.

        A default cap, a target's centre and scale, and fill values are taken from the points again.
        A data-free prior is rebuilt from its seed. A learnt prior, and weights or a split that you
        gave, are taken on trust.

        Args:
            key: the random key of the new draws.
            x: the inputs that were certified on.
            y: their labels.
            x_test: inputs that must not contradict the certificates.
            y_test: their labels.
            groups: as for `certify`.
            groups_test: as for `certify`.
            loss: your own loss, for a certificate that was loaded without it. Another is refused.
            own_network: as for `certify`. Without it, the stored count of disagreements is trusted.
            unlabelled: the inputs on which that count was made.
            keep_columns: as for `certify`.
            natural_repeats: replaces the setting of that name.
            pretrained: replaces the setting of that name.
            progress: is called with a stage's name, its steps that are done, and their total.

        Returns:
            Fresh certificates, and any faults of the stored ones.
        """
        if unlabelled is not None and not self.own_network:
            raise InputError("this holds no certificate of your own network")
        loss = rebuild(
            self.design.loss, loss or (None if self.design.loss["built_in"] else self.loss)
        )
        settings = verification.vouched(self, natural_repeats, pretrained)
        if self.design.encoder:
            x, x_test = (column_of("x", part, self._column) for part in (x, x_test))
        data = check_data(
            self.design.seeds,
            x,
            y,
            x_test=x_test,
            y_test=y_test,
            groups=groups,
            groups_test=groups_test,
            targets=self.design.targets.kind,
            built_in=self.design.hidden is not None,
            test_fraction=self.design.test_fraction,
            own_network=own_network,
            unlabelled=unlabelled,
            keep_columns=keep_columns,
            natural_repeats=settings.natural_repeats,
        )
        return verification.verify(key, self, self._given, data, settings, loss, progress)

    @property
    def _column(self) -> str:
        return getattr(self.config, "text_column", "") or self.form.column

    @functools.cached_property
    @on_one_device
    def _given(self) -> GivenModel:
        return self.given_model or find_model(self)

    @functools.cached_property
    @on_one_device
    def _function(self) -> tuple[ApplyFn, Params]:
        given, example = self._given, None
        if given.model is not None and self.form.point and not given.frozen:
            example = first_two(self.form.example(self.transform._replace(rotation=None)))
        found = stored_function(self, given, example, pretrained=True)
        return found or (relu_network, self.prior.mean)

    def _by_name(self, x: Any) -> Any:
        """Raw inputs as the model's, or a frame as an array, by the training table's recipe."""
        if self.design.encoder:
            return new_inputs(self.encoder, x, self.form.raw, self._column)
        if not hasattr(x, "columns"):
            return x
        recipe = self.form.recipe
        if not recipe and self.find_recipe and any(isinstance(name, str) for name in x.columns):
            recipe = self.find_recipe()
        if not recipe:
            return x
        found = as_inputs("the new data", recipe.arranged("the new data", x))[:]
        # A few rows of a column of fractions may all be whole numbers.
        dtype = np.dtype(self.form.point.get("", {}).get("dtype", "float32"))
        return found.astype(dtype) if dtype.kind == "f" else found
