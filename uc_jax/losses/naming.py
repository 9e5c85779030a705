"""Losses by name: from flags and keywords, and to and from a stored description."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from uc_jax._checks import InputError
from uc_jax._options import option
from uc_jax.losses import built_in
from uc_jax.losses.loss import Loss, Targets

_FIXED = {
    loss.name: loss
    for loss in (built_in.zero_one, built_in.balanced, built_in.brier, built_in.hamming)
}
_CAPPED = {"absolute": built_in.absolute_error, "squared": built_in.squared_error}
SMOOTHED = {"log": built_in.log_loss, "next_token": built_in.next_token}
_CHOICES = (
    "zero_one, balanced, top_5 (or any k), brier, log, hamming, absolute, squared, next_token"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The flags that choose a loss. The command imports a `file.py:name`, and calls `named`."""

    loss: str = option(
        "zero_one",
        f"The loss to certify: {_CHOICES} (in bounds only), or file.py:name for your own "
        "losses.Loss.",
    )
    loss_cap: float | None = option(
        None,
        "With --loss=absolute or squared, the cap on |y - f(x)|, in the target's units. By "
        "default it is taken from rows that the certificate does not count.",
    )
    smoothing: float | None = option(
        None,
        "With --loss=log or next_token, the weight of the uniform distribution that is mixed into "
        f"the predicted probabilities. By default {built_in.SMOOTHING}.",
    )

    def check_loss(self, loss: Loss | str) -> Targets | None:
        """Refuses a wrong name, cap or smoothing, which needs no data.

        Args:
            loss: the value of `--loss`, or the `Loss` that was imported for it.

        Returns:
            The kind of targets that the loss declares, or None if the data must tell.
        """
        # Any cap stands in for the default one, which is taken from the data.
        cap = 1 if needs_cap(loss, self.loss_cap) else self.loss_cap
        return named(loss, cap, self.smoothing).targets


def named(
    loss: Loss | str | None, cap: float | None = None, smoothing: float | None = None
) -> Loss:
    """The loss for a value of `--loss`, `--loss_cap` and `--smoothing`, or a `Loss` as it is."""
    if needs_cap(loss, cap):
        raise InputError(f"the {loss} error has no upper limit without a cap: give --loss_cap")
    found = _by_name("zero_one" if loss is None else loss, cap, smoothing)
    for flag, argument, value, users in [
        ("loss_cap", "cap", cap, "absolute or squared"),
        ("smoothing", "smoothing", smoothing, "log or next_token"),
    ]:
        if value is not None and value != dict(found.arguments).get(argument):
            raise InputError(f"--{flag} is for --loss={users}, and the loss is the {found.words}")
    return found


def _by_name(name: Any, cap: Any, smoothing: float | None) -> Loss:
    if isinstance(name, Loss):
        return name
    if isinstance(name, str):
        if name in _FIXED:
            return _FIXED[name]
        if name in _CAPPED:
            return _CAPPED[name](cap)
        if name in SMOOTHED:
            return SMOOTHED[name](built_in.SMOOTHING if smoothing is None else smoothing)
        if match := re.fullmatch(r"top_(\d{1,9})", name):
            return built_in.top_k(int(match[1]))
    given = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
    raise InputError(
        f"loss must be {_CHOICES}, or a losses.Loss(function, upper, name), not {given}"
    )


def needs_cap(loss: Loss | str | None, cap: float | None) -> bool:
    """Whether `named` needs a cap that was not given, such as `default_cap`'s."""
    return cap is None and isinstance(loss, str) and loss in _CAPPED


def describe(loss: Loss) -> dict[str, Any]:
    """The loss as JSON values, for `rebuild`. A user's function is not among them."""
    limits = {"upper": loss.upper, "lower": loss.lower, "targets": loss.targets}
    found = {"name": loss.name, "words": loss.words, **limits, "arguments": dict(loss.arguments)}
    try:
        return found | {"built_in": _built_in(found) == loss}
    except InputError:
        return found | {"built_in": False}


def rebuild(description: Mapping[str, Any], given: Loss | str | None = None) -> Loss:
    """The loss that `describe` described. A user's own must be `given` again, and must match."""
    stored, name = description, description["name"]
    if stored["built_in"]:
        loss = _built_in(stored)
        # A log loss may be given without its number of classes.
        if given in (None, name) or (isinstance(given, Loss) and given.words == loss.words):
            return loss
        raise InputError(f"the certificate is for the {loss.words}: give no other loss")
    if not isinstance(given, Loss):
        raise InputError(
            f"the certificate is for your own loss, {name}, and functions are not stored: give it "
            "again, with loss= or --loss=file.py:name"
        )
    given = dataclasses.replace(given, targets=given.targets or stored["targets"])
    for field in "name", "upper", "lower", "targets":
        if getattr(given, field) != stored[field]:
            raise InputError(
                f"the certificate is for a loss whose {field} is {stored[field]!r}, not "
                f"{getattr(given, field)!r}: give the loss that was certified"
            )
    return given


def _built_in(description: Mapping[str, Any]) -> Loss:
    name, arguments = description["name"], description["arguments"]
    return SMOOTHED[name](**arguments) if name in SMOOTHED else named(name, arguments.get("cap"))
